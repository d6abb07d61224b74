"""What to change so that a job fits, or to use the room that it leaves."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from importlib import import_module
from typing import Any

from vrambench.advice.choices import WORTH_A_PLAN, Choices
from vrambench.advice.fastest import SpeedSearch
from vrambench.advice.largest import Maximum, maximum
from vrambench.advice.levers import saving_levers, spending_levers
from vrambench.advice.options import Option, PlanContext, brief, refusal_keys, repaired
from vrambench.advice.search import SAFE, UNCHANGED, Choice, LeverSearch, Overshoot
from vrambench.advice.setups import Setups, priced_devices, setups
from vrambench.advice.sizing import Sizing, fewest_gpus
from vrambench.catalog.devices import speed_of
from vrambench.errors import InputError, first_few
from vrambench.frameworks.overrides import refusals_in
from vrambench.memory.constants import Constants, shipped
from vrambench.memory.forecast import unmodelled_of
from vrambench.memory.levers import Lever
from vrambench.spec import Device, Forecast, Job, Reading, Stage, State
from vrambench.spec.forecast import gib
from vrambench.timing.forecast import forecast_reading

OBJECTIVES = ("changes", "time", "cost")
_OPTIONS, _OPTIONS_THAT_CHANGE_TRAINING = 3, 2
_PATIENCE = 350  # of a search for the fastest settings
_CLEAR_GAIN = 0.2  # the difference from which the time model has been tested to name the faster job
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
    objective: str = "changes"
    other_gpus: tuple[Option, ...] = ()  # by cost: the cheapest setup of each card that has no price
    maximum: Maximum | None = None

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
            "objective": self.objective,
            "time": self.forecast.time and self.forecast.time.to_dict(),
            "fits": self.fits,
            "options": [option.to_dict() for option in self.options],
            "has_room": self.has_room,
            "blocked_by": list(self.blocked_by),
            "withheld": [option.to_dict() for option in self.withheld],
            "min_gpus": self.min_gpus and self.min_gpus.to_dict(),
            "gpu_table": [sizing.to_dict() for sizing in self.gpu_table],
            "other_gpus": [option.to_dict() for option in self.other_gpus],
            "maximum": self.maximum and self.maximum.to_dict(),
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
    objective: str = "changes",
    prices: Mapping[str, float] | None = None,
    steps: int | None = None,
    maximize: str | None = None,
) -> Plan:
    """Search a job's settings.

    `devices` asks for a table across GPU types. `failed_stage` is where the job really ran out of memory,
    whatever its forecast says. `among` limits the options to those jobs. `prices`, in dollars for an hour
    of one GPU, and `steps` belong to the objective `cost`. `maximize` names one of the user's options.
    """
    priced = priced_devices(reading.job.device, prices or {})
    _check_request(reading.job.device, objective, priced, devices, steps, maximize)
    constants = constants or shipped()
    reading = replace(reading, assumed=reading.assumed | {e.key: e.sentence for e in refusals_in(reading)})
    result = forecast_reading(reading, constants, worst_case=worst_case, allow_unmodelled=allow_unmodelled)
    runnable, repair = repaired(reading)
    starts = all(check.passed for check in result.checks)  # else its cache, and so its time, means nothing
    own_step_s = result.time.step_s if result.time and starts else None
    context = PlanContext(runnable, constants, worst_case, allow_unmodelled, repair, own_step_s)
    corrections, notes = _corrections(result, failed_stage)
    overshoot = Overshoot(
        constants, corrections, runnable.unmodelled, result.host_mib, refusal_keys(context.job)
    )
    fits = result.safe and not corrections
    has_room = fits or (not corrections and overshoot.safe(context.job))
    table, most = Setups([], [], []), None
    if among is not None:
        found = _among(context, overshoot, among)
    elif maximize is not None:
        most = maximum(context, overshoot, maximize)
        limits = {each.value: each.option for each in (most.with_changes, most.unchanged) if each.option}
        found = list(limits.values())
    elif objective == "cost":
        table = setups(context, overshoot, priced, devices, steps)
        found, devices = table.table, ()
    elif objective == "time":
        found = _fastest(context, overshoot, has_room)
    elif fits:
        found = _spending(context, overshoot)
    elif has_room:
        found = list(filter(None, [context.option({}, [])] if repair.overrides else []))
    else:
        found = _saving(context, overshoot)
    needs_more = not has_room and among is None and all(option.changes_training for option in found)
    needs_more &= objective != "cost" and not (most and found)
    options = tuple(option for option in found if option.forecast.safe)
    if table.too_small:
        names = first_few(device.name for device in table.too_small)
        notes += (f"No number of {names} up to 64 nodes is enough without altering the training.",)
    if objective == "time" and options and fits and (options[0].time_ratio or 0) > 1 - _CLEAR_GAIN:
        notes += ("A gain of less than a fifth is within the time model's error; time a few steps of both.",)
    if most and most.at_caps:
        notes += ("The job's real lengths are set aside, since they were seen under its present caps.",)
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
        objective=objective,
        other_gpus=tuple(option for option in table.others if option.forecast.safe),
        maximum=most,
    )


def _check_request(
    own: Device,
    objective: str,
    prices: Mapping[Device, float],
    devices: Sequence[Device],
    steps: int | None,
    maximize: str | None,
) -> None:
    if objective not in OBJECTIVES:
        raise InputError(f"--objective is {objective!r:.40}; it must be changes, time or cost.")
    if objective != "cost" and (prices or steps is not None):
        raise InputError(
            f"--{'price' if prices else 'steps'} belongs to a plan by cost. Add --objective cost."
        )
    if objective == "cost" and maximize is not None:
        raise InputError(
            "--maximize is for the job's own GPUs, and --objective cost chooses others. Give one."
        )
    if steps is not None and (not isinstance(steps, int) or not 1 <= steps < 10**9):
        raise InputError(f"--steps is {steps!r:.40}; it must be a whole number of training steps, 1 or more.")
    timed = {"changes": [], "time": [own], "cost": [*(prices or [own]), *devices]}[objective]
    for device in (each for each in timed if speed_of(each) is None):
        raise InputError(
            f"the speed of {device.name} is not known, so it cannot be planned by {objective}. "
            "Name a known card like it with --gpu, and give its size with --gpu-memory."
        )


def _fastest(context: PlanContext, overshoot: Overshoot, has_room: bool) -> list[Option]:
    """The fastest settings, then those that keep half of the gain or more with fewer changes."""
    search = SpeedSearch(Choices(context), overshoot, _PATIENCE)
    best = search.fastest()
    first = best and search.best_option(best, explained=True)
    if not (best and first and first.overrides):
        return []
    options, own_s = [first], context.own_step_s or 0
    ceiling = min((own_s + first.step_s) / 2, own_s * (1 - WORTH_A_PLAN)) if has_room else 0
    for point in search.simpler(best):
        if len(options) < _OPTIONS and point.step_s < ceiling:
            option = search.option(point, explained=True)
            last = options[-1]
            if option and len(option.overrides) < len(last.overrides) and option.step_s >= last.step_s:
                options.append(option)
    return options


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
    options = _in_order(_options(context, search, search.cheapest(_OPTIONS)))
    # Beside harmless options, a change to the training is worth listing only if it is enough alone.
    search = LeverSearch(
        context.job, [lever for lever in levers if lever.changes_training or not options], overshoot
    )
    others = _options(context, search, search.cheapest(_OPTIONS_THAT_CHANGE_TRAINING))
    return options + _in_order(option for option in others if option.changes_training)


def _in_order(options: Iterable[Option]) -> list[Option]:
    """The fewest overrides first, and of as many, the faster."""
    return sorted(options, key=lambda option: (len(option.overrides), option.step_s))


def _spending(context: PlanContext, overshoot: Overshoot) -> list[Option]:
    """Each lever as far as it goes: all together, then each alone. None that is clearly slower is kept."""
    levers = context.expressible(spending_levers(context.job))
    search = LeverSearch(context.job, levers, overshoot)
    indices = range(len(levers))
    together = reduce(search.furthest, indices, search.start)
    choices = dict.fromkeys([together, *(search.furthest(search.start, index) for index in indices)])
    options = [
        each for each in _options(context, search, choices) if (each.time_ratio or 0) < 1 + WORTH_A_PLAN
    ]
    return sorted(options, key=lambda option: (-len(option.changes), option.step_s))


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
