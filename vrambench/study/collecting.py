"""`results.json`: every planned slot, every label, and the sealed predictions' scores."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrambench.bench.predictions import prediction_row
from vrambench.bench.predictor import Prediction
from vrambench.bench.scoring.answers import Answer
from vrambench.bench.scoring.labels import label_scores
from vrambench.bench.scoring.peaks import peak_scores
from vrambench.bench.tasks import Task
from vrambench.dataset.model import Configuration, Dataset
from vrambench.files.atomic import json_text, write_text
from vrambench.files.schema import check
from vrambench.measure.isolation import is_locked
from vrambench.spec import State, codec
from vrambench.study.accounting import SlotResult
from vrambench.study.checks import differences
from vrambench.study.hashing import FORMAT_VERSION, bytes_digest, file_digest
from vrambench.study.layout import LOCK, RESULTS
from vrambench.study.ledger import Collection, LedgerEntry, open_launches
from vrambench.study.opening import Study, read_study
from vrambench.study.recording import record_ended
from vrambench.study.seal import this_code
from vrambench.study.verifying import check_study

_TASK = Task("study", "study", (), ())


def collect_study(folder: Path) -> dict[str, Any]:
    """Write a sealed study's results, unless they are as they were."""
    verification = check_study(folder).without_results()
    ledger = verification.ledger()
    if open_launches(verification.entries) and not is_locked(folder / LOCK):
        record_ended(ledger)
    entries = ledger.entries()
    results = results_of(read_study(replace(verification, entries=tuple(entries))))
    text = json_text(results)
    sha256 = bytes_digest(text.encode())
    if file_digest(folder / RESULTS) != sha256:
        write_text(folder / RESULTS, text)
    if [entry.collection.results_sha256 for entry in entries if entry.collection][-1:] != [sha256]:
        ledger.append(Collection(sha256, this_code()))
    return results


def results_of(study: Study) -> dict[str, Any]:
    """The content of `results.json`. It follows from the seal, the ledger and the raw evidence alone."""
    protocol, entries, failed = study.protocol, study.verification.entries, known_failures(study)
    seconds: dict[str, float] = defaultdict(float)
    for result in study.slots:
        seconds[result.state] += result.gpu_seconds
    results = {
        "format_version": FORMAT_VERSION,
        "name": protocol.name,
        "description": protocol.description,
        "kind": study.verification.kind,
        "credit": protocol.imported.credit if protocol.imported else None,
        "rehearsal": study.rehearsal,
        "seal_sha256": study.seal.sha256 if study.seal else None,
        "protocol_sha256": study.seal.protocol_sha256 if study.seal else None,
        "evidence_sha256": evidence_sha256(entries),
        "margin_mib": protocol.margin_mib,
        "counts": study.counts,
        "recorded_attempts": sum(map(_attempts, study.slots)),
        "gpu_hours": round(study.gpu_hours, 6),
        "gpu_hours_by_state": {state: round(seconds[state] / 3600, 6) for state in sorted(seconds)},
        "scores": {name: score(study, predictions) for name, predictions in study.predictions.items()},
        "configurations": [_configuration(study, each, each.id in failed) for each in study.configurations],
        "pairs": list(_pairs(study)),
        "slots": [slot_row(study, result) for result in study.slots],
        "amendments": [amendment_row(entry) for entry in entries if entry.amendment],
        "execution_commits": study.execution_commits,
    }
    document: dict[str, Any] = json.loads(json_text(results))
    check(document, "study_results", RESULTS)
    return document


def evidence_sha256(entries: tuple[LedgerEntry, ...]) -> str | None:
    """The hash of the last entry that results depend on."""
    return next((entry.sha256 for entry in reversed(entries) if not (entry.collection or entry.stamp)), None)


def amendment_row(entry: LedgerEntry) -> dict[str, Any]:
    """An amendment as JSON values."""
    assert entry.amendment
    return {
        "amended_at_utc": entry.recorded_at_utc,
        "before_any_run": not entry.amendment.launches_before,
        **codec.encode(entry.amendment),
        "previous_sha256": entry.previous_sha256,
        "sha256": entry.sha256,
    }


def slot_row(study: Study, result: SlotResult) -> dict[str, Any]:
    """What became of a slot, as JSON values. A rehearsal gives no peak."""
    slot, run = result.slot, result.run
    planned = study.matrix.target[slot.configuration_id].job
    measured = run if run and run.job.device.vendor != "cpu" else None
    return {
        "slot_id": slot.slot_id,
        "configuration_id": slot.configuration_id,
        "seed": slot.seed,
        "screen": slot.screen,
        "pair_id": slot.pair_id,
        "period": slot.period,
        "state": result.state,
        "recorded_state": result.recorded_state,
        "failure_kind": run and run.failure_kind,
        "observed_peak_mib": measured and measured.observed_peak_mib,
        "launched": result.launched,
        "attempts": _attempts(result),
        "gpu_seconds": round(result.gpu_seconds, 3),
        "run_id": run and run.run_id,
        "deviations": list(differences(planned.to_dict(), measured.job.to_dict())) if measured else [],
    }


def _attempts(result: SlotResult) -> int:
    return len(result.attempts) or int(result.run is not None and result.launched is not False)


def _configuration(study: Study, configuration: Configuration, failed: bool) -> dict[str, Any]:
    rows = {name: prediction_row(own[configuration.id]) for name, own in study.predictions.items()}
    return {
        "configuration_id": configuration.id,
        "state": configuration.state,
        "peak_mib": None if study.rehearsal else configuration.peak_mib,
        "limit_mib": configuration.job.limit_mib,
        "run_states": dict(sorted(Counter(run.state for run in configuration.runs).items())),
        "known_memory_failure": failed,
        "predictions": {
            name: {k: v for k, v in row.items() if k != "query_id"} for name, row in rows.items()
        },
    }


def _pairs(study: Study) -> Iterator[dict[str, Any]]:
    pairs = defaultdict(list)
    for result in study.slots:
        if result.slot.pair_id:
            pairs[result.slot.pair_id].append(result)
    order = {key: place for place, key in enumerate(study.matrix.target)}
    for pair_id, results in pairs.items():
        arms = sorted(results, key=lambda result: order[result.slot.configuration_id])
        peaks = [arm.run.observed_peak_mib if arm.run and arm.run.completed else None for arm in arms]
        first, last = (None, None) if study.rehearsal else (peaks[0], peaks[-1])
        yield {
            "pair_id": pair_id,
            "states": {arm.slot.slot_id: arm.state for arm in arms},
            "last_minus_first_peak_mib": None if first is None or last is None else last - first,
        }


def known_failures(study: Study) -> set[str]:
    """The configurations of which any attempt ran out of GPU memory, whether or not they have a label."""
    return {
        result.slot.configuration_id
        for result in study.slots
        if result.state is State.MEMORY_FAILURE or result.memory_evidence
    }


def score(study: Study, predictions: Mapping[str, Prediction]) -> dict[str, Any]:
    """The benchmark's scores, of resolved configurations alone. The rest is counted beside them."""
    answers = [Answer(target.id, _TASK, target, predictions[target.id]) for target in study.configurations]
    resolved = [answer for answer in answers if answer.target.state is not State.UNRESOLVED]
    blind = [a.query_id for a in answers if a.approved and a.target.state is State.UNRESOLVED]
    above = {result.slot.configuration_id for result in study.slots if result.state is State.ABOVE_MARGIN}
    labels = label_scores(resolved, Dataset(()))
    # A rehearsal's peaks are host memory.
    measured = [replace(a, prediction=Prediction(a.query_id, a.prediction.state)) for a in resolved]
    return {key: value for key, value in labels.items() if "source" not in key} | {
        "unresolved_targets": len(answers) - len(resolved),
        "approved_unresolved": len(blind),
        "approved_unresolved_configurations": blind,
        "approved_unresolved_known_memory_failure": len(known_failures(study).intersection(blind)),
        "approved_unresolved_known_above_margin": len(above.intersection(blind)),
        "fallbacks": sum(answer.prediction.fallback for answer in answers),
        "saw_targets": sum(answer.prediction.saw_targets for answer in answers),
        "peaks": peak_scores(measured if study.rehearsal else resolved),
    }
