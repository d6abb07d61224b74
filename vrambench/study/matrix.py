"""A design, spelt out: its configurations, and one slot for each planned run."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path, PurePath

from vrambench.catalog.devices import resolve_device
from vrambench.catalog.models import resolve_model
from vrambench.catalog.study import study_job
from vrambench.catalog.workloads import resolve_workload
from vrambench.errors import InputError, first_few
from vrambench.measure.launch import job_to_run
from vrambench.measure.request import Request
from vrambench.memory.validate import validate
from vrambench.spec import Job
from vrambench.study.design import DesignGrid, NamedJob, Protocol


@dataclass(frozen=True, slots=True)
class Target:
    """A configuration: what one prediction is made for, and one label given to."""

    configuration_id: str
    job: Job
    command: tuple[str, ...] = ()
    variables: dict[str, str] | None = None
    data: str | None = None


@dataclass(frozen=True, slots=True)
class Slot:
    """One planned run. The slots of a pair differ in their arm alone, and run one after the other."""

    slot_id: str
    configuration_id: str
    seed: int
    screen: bool = False
    pair_id: str | None = None
    period: int | None = None  # its turn in the pair, from 1


@dataclass(frozen=True)
class Matrix:
    """Slots stand in the order in which they run."""

    targets: tuple[Target, ...]
    slots: tuple[Slot, ...]

    @cached_property
    def target(self) -> dict[str, Target]:
        """The targets by configuration id."""
        return {target.configuration_id: target for target in self.targets}

    @cached_property
    def slot(self) -> dict[str, Slot]:
        """The slots by id."""
        return {slot.slot_id: slot for slot in self.slots}

    @property
    def planned(self) -> dict[str, int]:
        """The counts that are known before anything runs."""
        return {
            "planned_processes": len(self.slots),
            "planned_pairs": len({slot.pair_id for slot in self.slots} - {None}),
            "planned_configurations": len(self.targets),
        }


def slug(text: str) -> str:
    """Text as part of an id, which is also a folder's name."""
    return re.sub(r"[^a-z0-9_]+", "-", text.lower().replace(".", "")).strip("-_")[:60].rstrip("-_")


def expand(protocol: Protocol) -> Matrix:
    """A seed is run for every configuration before the next, so that drift falls on all alike."""
    if twice := set(protocol.seeds) & set(protocol.screen_seeds):
        raise InputError(f"{first_few(sorted(twice))} cannot be both a seed and a screen seed.")
    jobs = [*(_grid_jobs(protocol.grid) if protocol.grid else ()), *protocol.jobs]
    if not jobs:
        raise InputError("the design has nothing to run. Give it a grid or jobs.")
    targets = tuple(_target(protocol, named) for named in jobs)
    _refuse_repeats(target.configuration_id for target in targets)
    arms = defaultdict(list)
    for named in jobs:
        arms[named.name].append(named.arm)
    slots = [
        slot
        for turn, seed in enumerate((*protocol.screen_seeds, *protocol.seeds))
        for place, name in enumerate(arms)
        for slot in _slots(protocol, name, arms[name], seed, turn + place)
    ]
    _refuse_repeats(slot.slot_id for slot in slots)
    if unknown := protocol.arm_order.keys() - {slot.pair_id for slot in slots}:
        raise InputError(f"arm_order names pairs that the design lacks: {first_few(sorted(unknown))}.")
    return Matrix(targets, tuple(slots))


def _id(*parts: str | None) -> str:
    return "-".join(filter(None, parts))


def _refuse_repeats(ids: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(ids).items() if count > 1]:
        raise InputError(
            f"the design has {first_few(repeated)} twice. Give each job a name or arm of its own."
        )


def _target(protocol: Protocol, named: NamedJob) -> Target:
    key = _id(protocol.name, named.name, named.arm)
    job = named.job.changed({"margin_mib": protocol.margin_mib, "schedule.steps": protocol.measuring.steps})
    target = Target(key, job, named.command, named.variables, named.data)
    try:
        validate(job)
        # Predictions are for the lengths that the run will have, which synthetic prompts change.
        as_run = None if protocol.imported else job_to_run(request_of(target, protocol, Path()), None)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    return replace(target, job=replace(job, lengths=(as_run or job).lengths))


def request_of(target: Target, protocol: Protocol, output: Path) -> Request:
    """What the runner is asked for, but for the seed and the device."""
    return Request(
        output,
        target.job,
        (sys.executable, *target.command) if target.command else (),
        variables=target.variables or {},
        timeout_s=protocol.stopping.timeout_s,
        grace_s=protocol.stopping.grace_s,
        **asdict(replace(protocol.measuring, data=protocol.measuring.data or target.data)),
    )


def _slots(protocol: Protocol, name: str, arms: list[str | None], seed: int, turn: int) -> Iterator[Slot]:
    pair_id, first, paired = _id(protocol.name, name, f"s{seed}"), turn % len(arms), len(arms) > 1
    order = [*protocol.arm_order.get(pair_id, ())] or arms[first:] + arms[:first]
    if Counter(order) != Counter(arms):
        raise InputError(f"arm_order of {pair_id} must name each of its arms once: {first_few(arms)}.")
    for period, arm in enumerate(order, 1):
        slot = Slot(_id(pair_id, arm), _id(protocol.name, name, arm), seed, seed in protocol.screen_seeds)
        yield replace(slot, pair_id=pair_id, period=period) if paired else slot


def _grid_jobs(grid: DesignGrid) -> Iterator[NamedJob]:
    device = resolve_device(grid.gpu)[0]
    models = {name: resolve_model(name)[0] for name in grid.models}
    names = short_names([model.name for model in models.values()])
    for model, workload_name, level, gpus in product(models.values(), grid.workloads, grid.levels, grid.gpus):
        workload = resolve_workload(workload_name)
        job = replace(study_job(level, model, device, gpus, workload), versions=grid.versions)
        arm = f"{gpus}gpu" if len(grid.gpus) > 1 else None
        yield NamedJob(_id(names[model.name], workload.name, slug(level)), job, arm)


def short_names(models: list[str]) -> dict[str, str]:
    """`Qwen/Qwen2.5-7B-Instruct` as `qwen25-7b`, and at more length where two would be alike."""
    short = {
        name: re.sub(r"-(instruct|it|chat)\b", "", slug(PurePath(name).name)) or "model" for name in models
    }
    taken = Counter(short.values())
    return {name: own if taken[own] == 1 else slug(name[-60:]) for name, own in short.items()}
