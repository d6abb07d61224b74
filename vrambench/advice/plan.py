"""What to change so that a job fits, or to use the room that it leaves."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from importlib import import_module
from typing import Any

from vrambench.advice.levers import saving_levers, spending_levers
from vrambench.advice.options import Option, PlanContext, brief, refusal_keys, repaired
from vrambench.advice.search import SAFE, UNCHANGED, Choice, LeverSearch, Overshoot
from vrambench.advice.sizing import Sizing, fewest_gpus
from vrambench.errors import first_few
from vrambench.frameworks.overrides import refusals_in
from vrambench.memory.constants import Constants, shipped
from vrambench.memory.forecast import forecast_reading, unmodelled_of
from vrambench.memory.levers import Lever
from vrambench.spec import Device, Forecast, Job, Reading, Stage, State
from vrambench.spec.forecast import gib

_OPTIONS, _OPTIONS_THAT_CHANGE_TRAINING = 3, 2
_BEYOND_THE_CRASH = 1.1  # a crash shows only that the need was above capacity, not by how much


@dataclass(frozen=True, slots=True)
class Plan:
    """Options come best first; those that change the training result come after all that do not.

    All `options` are safe. While something is in `blocked_by`, those that would fit are `withheld` instead.
    """

    forecast: Forecast
    fits: bool  # as it is; the options then use the room that is left
    options: tuple[Option, ...]
    min_gpus: Sizing | None = None
    gpu_table: tuple[Sizing, ...] = ()
    notes: tuple[str, ...] = ()
    has_room: bool = False  # the memory that is counted needs no change, though the job may be unsafe
    blocked_by: tuple[str, ...] = ()  # what no override cures, each with what to do
    withheld: tuple[Option, ...] = ()

    def __repr__(self) -> str:
        blocked = ", blocked" if self.blocked_by else ""
        return f"<Plan of {len(self.options)} option(s){blocked}, for {self.forecast!r}>"

    def _repr_html_(self) -> str:
        # By name, because the reports are built on this module, and only a notebook calls this.
        return str(import_module("vrambench.report.notebook").plan_html(self))

    def to_dict(self) -> dict[str, Any]:
        """The plan as JSON values."""
        return {
            "format_version": 1,
            **brief(self.forecast),
            "fits": self.fits,
            "options": [option.to_dict() for option in self.options],
            "has_room": self.has_room,
            "blocked_by": list(self.blocked_by),
            "withheld": [option.to_dict() for option in self.withheld],
            "min_gpus": self.min_gpus and self.min_gpus.to_dict(),
            "gpu_table": [sizing.to_dict() for sizing in self.gpu_table],
            "notes": list(self.notes),
            "forecast": self.forecast.to_dict(),
        }


def plan(
    reading: Reading,
    constants: Constants | None = None,
    *,
    worst_case: bool = False,
    allow_unmodelled: bool = False,
    min_gpus: bool = False,
    devices: Sequence[Device] = (),
    failed_stage: Stage | None = None,
    among: Collection[Job] | None = None,
) -> Plan:
    """Search a job's settings.

    `devices` asks for a table across GPU types. `failed_stage` is where the job really ran out of memory,
    whatever its forecast says. `among` limits the options to those jobs.
    """
    constants = constants or shipped()
    reading = replace(reading, assumed=reading.assumed | {e.key: e.sentence for e in refusals_in(reading)})
    result = forecast_reading(reading, constants, worst_case=worst_case, allow_unmodelled=allow_unmodelled)
    runnable, repair = repaired(reading)
    context = PlanContext(runnable, constants, worst_case, allow_unmodelled, repair)
    corrections, notes = _corrections(result, failed_stage)
    overshoot = Overshoot(
        constants, corrections, runnable.unmodelled, result.host_mib, refusal_keys(context.job)
    )
    fits = result.safe and not corrections
    has_room = fits or (not corrections and overshoot.safe(context.job))
    if among is not None:
        found = _among(context, overshoot, among)
    elif fits:
        found = _spending(context, overshoot)
    elif has_room:
        found = list(filter(None, [context.option({}, [])] if repair.overrides else []))
    else:
        found = _saving(context, overshoot)
    needs_more = not has_room and among is None and all(option.changes_training for option in found)
    options = tuple(option for option in found if option.forecast.safe)
    return Plan(
        forecast=result,
        fits=fits,
        options=options,
        min_gpus=fewest_gpus(context, overshoot, reading.job.device) if min_gpus or needs_more else None,
        gpu_table=tuple(
            fewest_gpus(context, replace(overshoot, corrections={}), device) for device in devices
        ),
        notes=notes,
        has_room=has_room,
        blocked_by=() if options else _blocked_by(context),
        withheld=() if options else tuple(found),
    )


def _blocked_by(context: PlanContext) -> tuple[str, ...]:
    reasons = [f"No override clears this. {refusal}" for refusal in context.reading.refusals]
    unmodelled = dict.fromkeys((*context.reading.unmodelled, *unmodelled_of(context.job)))
    if unmodelled and not context.allow_unmodelled:
        reasons.append(
            f"Some memory is not counted ({first_few([part.rstrip('.') for part in unmodelled], 2)}). "
            "Leave room for it with --already-used, or measure the job; then give --allow-unmodelled."
        )
    return tuple(reasons)


def _corrections(result: Forecast, failed: Stage | None) -> tuple[dict[Stage, float], tuple[str, ...]]:
    if failed is None or result.state is State.MEMORY_FAILURE:
        return {}, ()
    stage = failed if failed in result.stages else result.limiting_stage
    peak = result.stages[stage].peak_mib
    note = (
        f"The run died in {stage.value}, where {gib(peak)} GiB were forecast, so something took more than "
        "its forecast: another process, other lengths or versions, or a part that is not modelled. "
        "The options cut that stage as if it had needed a tenth more than the GPU has."
    )
    return {stage: _BEYOND_THE_CRASH * result.job.device.capacity_mib / peak}, (note,)


def _options(context: PlanContext, search: LeverSearch, choices: Iterable[Choice]) -> list[Option]:
    found = (
        context.option(search.changes(choice), [lever for lever, _ in search.pulled(choice)])
        for choice in choices
        if choice != search.start
    )
    # Different levers can lead to the same overrides.
    return list({frozenset(option.overrides): option for option in found if option}.values())


def _saving(context: PlanContext, overshoot: Overshoot) -> list[Option]:
    levers = context.expressible(saving_levers(context.job))
    harmless = [lever for lever in levers if not lever.changes_training]
    search = LeverSearch(context.job, harmless, overshoot)
    options = _options(context, search, search.cheapest(_OPTIONS))
    # Beside harmless options, a change to the training is worth listing only if it is enough alone.
    search = LeverSearch(
        context.job, [lever for lever in levers if lever.changes_training or not options], overshoot
    )
    others = _options(context, search, search.cheapest(_OPTIONS_THAT_CHANGE_TRAINING))
    return options + [option for option in others if option.changes_training]


def _spending(context: PlanContext, overshoot: Overshoot) -> list[Option]:
    """Each lever as far as it goes: all together, then each alone."""
    levers = context.expressible(spending_levers(context.job))
    search = LeverSearch(context.job, levers, overshoot)
    indices = range(len(levers))
    together = reduce(search.furthest, indices, search.start)
    choices = dict.fromkeys([together, *(search.furthest(search.start, index) for index in indices)])
    return _options(context, search, choices)


def _among(context: PlanContext, overshoot: Overshoot, jobs: Collection[Job]) -> list[Option]:
    """The jobs that the levers reach, by the cost of getting there."""
    own = context.reading.job
    levers = saving_levers(own)
    paths = {path for lever in levers for step in lever.steps for path in step}
    ranked = []
    for job in dict.fromkeys(jobs):
        changes = {path: job.at(path) for path in sorted(paths) if job.at(path) != own.at(path)}
        if (
            changes
            and own.changed(changes) == job
            and overshoot.pressure(context.job.changed(changes)) == SAFE
        ):
            pulled = [(lever, _step_reaching(lever, own, job)) for lever in levers]
            pulled = [(lever, step) for lever, step in pulled if step != UNCHANGED]
            if option := context.option(changes, [lever for lever, _ in pulled]):
                ranked.append(
                    (option.changes_training, sum(lever.cost(step) for lever, step in pulled), option)
                )
    return [option for *_, option in sorted(ranked, key=lambda entry: entry[:2])][:_OPTIONS]


def _step_reaching(lever: Lever, own: Job, job: Job) -> int:
    """The lever's step that comes nearest to what `job` has."""
    path = next(iter(lever.steps[0]))
    old, new = own.at(path), job.at(path)
    values = [step[path] for step in lever.steps]
    if new in values:
        return values.index(new)
    moves_its_way = (
        isinstance(new, int | float) and isinstance(old, int | float) and (new - old) * (values[0] - old) > 0
    )
    return min(range(len(values)), key=lambda step: abs(values[step] - new)) if moves_its_way else UNCHANGED
