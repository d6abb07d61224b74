"""The RLVRAMBench study's three prospective designs, rebuilt from their runs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vrambench.bench.replay.design import Design
from vrambench.dataset.model import Dataset
from vrambench.errors import InputError
from vrambench.files.atomic import write_json
from vrambench.spec import Run
from vrambench.study.design import ImportedStudy, Measuring, NamedJob, Protocol, Replacing, read_protocol
from vrambench.study.layout import PROTOCOL, refuse_in_package

_CREDIT = (
    "Designed and measured by Ondřej Kobza and Jan Šedivý (RLVRAMBench, DOI 10.57967/hf/10780, MIT licence). "
    "Imported, and not sealed by vrambench: the design was rebuilt from the runs, after they were known."
)
_ABOUT = {
    "decision": "Twelve candidate settings, each with a screening run and three hidden evaluation runs.",
    "estimation": "Qwen2.5-7B on two and four GPUs, in pairs, to test estimators fitted to smaller models.",
    "host_capacity": "The c2 pairs of the estimation study again, with new seeds.",
}
_RUN_ID = re.compile(r"(?P<prefix>[a-z]+)-(?P<name>.+)-s\d+(?:-(?P<arm>\d+gpu))?")


def imported_designs(dataset: Dataset, replay: Design | None) -> dict[str, Protocol]:
    """Those of the three that a release has runs of, by name."""
    designs = {}
    for study in _ABOUT:
        if runs := sorted((run for run in dataset.runs if run.study == study), key=lambda run: run.run_id):
            designs[study] = _rebuilt(study, runs)
    if replay and "decision" in designs:
        rules = Replacing(
            replay.replacements_per_slot, replay.replacements_in_all, replay.replacement_reasons, False
        )
        designs["decision"] = replace(designs["decision"], replacing=rules)
    return designs


def _rebuilt(study: str, runs: Sequence[Run]) -> Protocol:
    jobs: dict[tuple[str, str | None], NamedJob] = {}
    periods: dict[str, dict[str, str]] = defaultdict(dict)
    for run in runs:
        parts = _RUN_ID.fullmatch(run.run_id)
        if parts is None:
            raise InputError(f"the run {run.run_id} of {study} has no slot id, so no design can be rebuilt.")
        jobs.setdefault((parts["name"], parts["arm"]), NamedJob(parts["name"], run.job, parts["arm"]))
        if parts["arm"] and "period" in run.details:
            periods[run.run_id.removesuffix(f"-{parts['arm']}")][run.details["period"]] = parts["arm"]
    seeds = {run.seed: run.condition == "screen" for run in runs if run.seed is not None}
    return Protocol(
        name=runs[0].run_id.partition("-")[0],
        seeds=tuple(sorted(seed for seed in seeds if not seeds[seed])),
        description=_ABOUT[study],
        imported=ImportedStudy(study, _CREDIT),
        screen_seeds=tuple(sorted(seed for seed in seeds if seeds[seed])),
        margin_mib=runs[0].job.margin_mib,
        measuring=Measuring(steps=runs[0].job.schedule.steps or 1),
        jobs=tuple(jobs.values()),
        arm_order={pair: tuple(arms[period] for period in sorted(arms)) for pair, arms in periods.items()},
    )


def write_imported(output: Path, designs: dict[str, Protocol]) -> list[Path]:
    """Each design in a folder of its name. Only an earlier import is ever replaced."""
    refuse_in_package(output)
    paths = {output / name / PROTOCOL: protocol.to_dict() for name, protocol in designs.items()}
    for path in paths:
        if path.exists() and not read_protocol(path).imported:
            raise InputError(f"{path} is a design of your own, and is not overwritten. Give another folder.")
    for path, document in paths.items():
        write_json(path, document)
    return list(paths)
