"""The bundled leaderboards and measured runs, as the page shows them."""

from dataclasses import asdict
from functools import cache
from typing import Any

from vrambench.dataset.field import ALLOCATED, KV_CACHE, RESERVED, FieldRecord, load_field
from vrambench.dataset.field_jobs import model_of
from vrambench.dataset.load import load_dataset
from vrambench.dataset.model import Configuration
from vrambench.files.locations import bundled
from vrambench.files.schema import read_json
from vrambench.logs import Diagnosis, Outcome
from vrambench.memory.evidence import describe_run
from vrambench.report.html.benchmark import TRACKS
from vrambench.report.scores import leaderboard_notes, leaderboard_table
from vrambench.report.words import RUN_VERDICTS, diagnosis_headline
from vrambench.spec import State

Json = dict[str, Any]

_STUDY, _STUDY_URL = "RLVRAMBench", "https://doi.org/10.57967/hf/10780"
_AXES = {
    "parameters_b": "Parameters, billions",
    "gpus": "GPUs",
    "device_gib": "Peak by NVML, GiB",
    "allocated_gib": "max_memory_allocated, GiB",
    "reserved_gib": "max_memory_reserved, GiB",
    "stated_gib": "Peak as its authors state it, GiB",
    "kv_cache_gib": "KV cache, GiB",
    "step_s": "Step, seconds",
    "response_tokens": "Mean response, tokens",
    "micro_batch": "Micro-batch",
    "utilization": "gpu_memory_utilization",
}
_PEAKS = {
    "device_gib": "by NVML",
    "allocated_gib": "allocated",
    "reserved_gib": "reserved",
    "stated_gib": "stated",
}
_TONES = {"ran": "good", State.WITHIN_MARGIN: "good", State.ABOVE_MARGIN: "warn"}
# What tells apart the study's runs of one model and cluster.
_SETTINGS = {
    "lengths.workload": "{}",
    "trainer.micro_batch": "micro-batch {}",
    "rollout.utilization": "gpu_memory_utilization {}",
    "trainer.lora_rank": "LoRA rank {}",
    "trainer.param_offload": "offload",
}


def benchmark() -> Json:
    """All that the benchmark's view needs."""
    tracks = []
    for path in sorted(bundled("baselines").glob("**/leaderboard.json"), key=lambda path: len(path.parts)):
        board = read_json(path)
        for track, rows in board["tracks"].items():
            if rows:
                title, headers, cells = leaderboard_table(track, rows)
                tracks.append(
                    {
                        "name": track,
                        "about": f"{title}. {TRACKS.get(track, '')}".strip(),
                        "headers": [" ".join(header.split()) or "Rank" for header in headers],
                        "rows": [list(map(str, row)) for row in cells],
                        "notes": list(leaderboard_notes(board | {"tracks": {track: rows}})),
                    }
                )
    credit = [bundled("releases", name, "NOTICE").read_text("utf-8") for name in ("rlvrambench", "field")]
    return {"tracks": tracks, "axes": _AXES, "runs": measured_runs(), "credit": credit}


@cache
def measured_runs() -> list[Json]:
    """A row for each public record, and for each configuration of the study that has a label."""
    records = sorted(load_field(), key=lambda record: (record.task != "rl", not record.stock, not record.gpu))
    return [*map(_of_record, records), *map(_of_configuration, load_dataset().labelled)]


def _of_record(record: FieldRecord) -> Json:
    model, measured = model_of(record), record.measured
    figures = {
        "parameters_b": model and model.parameters / 1e9,
        "gpus": record.gpus,
        "device_gib": measured.get("device_peak_gib"),
        "allocated_gib": measured.get(ALLOCATED),
        "reserved_gib": measured.get(RESERVED),
        "stated_gib": measured.get("stated_gib"),
        "kv_cache_gib": measured.get(KV_CACHE),
        "step_s": record.timing.get("step_s"),
        "response_tokens": record.timing.get("response_mean"),
    }
    gpu = f"{record.gpu} (inferred)" if record.gpu and record.gpu_basis == "inferred" else record.gpu
    outcome = Outcome(record.outcome or Outcome.UNDETERMINED)
    ending = "Ran" if record.ran else diagnosis_headline(Diagnosis(outcome, ""))[0]
    return _row(outcome, ending, figures) | {
        "source": record.source,
        "url": record.url,
        "framework": record.framework,
        "model": record.model or "",
        "gpu": gpu or "",
        "gpus": record.gpus,
        "about": ", ".join(filter(None, (record.task, record.trainer, record.engine, record.date))),
    }


def _of_configuration(configuration: Configuration) -> Json:
    """A run that failed has no peak, since where it died is not what it needed."""
    job, peak = configuration.job, configuration.peak_mib
    settings = {path: job.at(path) for path in _SETTINGS}
    figures = {
        "parameters_b": job.model.parameters / 1e9,
        "gpus": job.gpus,
        "device_gib": peak / 1024 if peak and configuration.completed else None,
        "micro_batch": job.at("trainer.micro_batch"),
        "utilization": job.rollout.utilization,
    }
    about = [_SETTINGS[path].format(value) for path, value in settings.items() if value]
    ending = RUN_VERDICTS[configuration.state][0]
    if not configuration.completed:  # in the words that a log's has, so that one filter finds both
        ending = diagnosis_headline(Diagnosis(Outcome.MEMORY_FAILURE, ""))[0]
    return _row(configuration.state, ending, figures) | {
        "source": _STUDY,
        "url": _STUDY_URL,
        "framework": job.framework,
        "model": job.model.name,
        "gpu": job.device.name,
        "gpus": job.gpus,
        "about": ", ".join([*about, f"{configuration.eligible_runs} runs"]),
        "settings": settings,
        "alike": asdict(describe_run(job)),
    }


def _row(result: str, outcome: str, figures: Json) -> Json:
    known = {name: round(value, 3) for name, value in figures.items() if value is not None}
    peak = next((f"{known[name]:,.1f} GiB {how}" for name, how in _PEAKS.items() if name in known), "")
    verdict = {"words": outcome, "tone": _TONES.get(result, "bad")}
    return {"result": result, "verdict": verdict, "figures": known, "peak": peak}
