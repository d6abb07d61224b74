"""A plan in sections, for the terminal, the page and the notebook. Standard library only."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from vrambench.advice.largest import Largest, Maximum
from vrambench.advice.options import Cost, Option
from vrambench.advice.plan import Plan
from vrambench.advice.sizing import Sizing
from vrambench.report import words
from vrambench.spec.forecast import duration, figure, gib

STEPS_IF_UNKNOWN = 100
_NO_HARMLESS_CHANGE = "No change that leaves the training result as it is makes it fit on these GPUs."
_UNSAFE_COUNTS = "These counts are not safe until what blocks the plan is dealt with."
_RUNGS = "For a row's overrides, set its value and give --objective time; --json has them all."
Row = tuple[str, ...]


class Section(NamedTuple):
    """In the order shown. A title with nothing under it is a sentence. A table's first row is its heading."""

    title: str
    table: Sequence[Row] = ()
    remarks: Sequence[str] = ()
    options: Sequence[Option] = ()


def own_step(plan: Plan) -> str:
    """The time that the options are set against; nothing for a job whose engine would not start."""
    time = plan.forecast.time
    if time is None or not all(check.passed for check in plan.forecast.checks):
        return ""
    low, high = map(duration, time.interval_s)
    lengths = {"assumed": ", at assumed lengths", "caps": ", at the caps", "known": ""}[time.lengths]
    verb = "takes" if plan.has_room else "would take"
    return f"As written, a step {verb} about {duration(time.step_s)} (90%: {low} to {high}){lengths}."


def sections(plan: Plan, *, every_row: bool = False) -> Iterator[Section]:
    """All that follows the verdict. Of a table by cost, only the best value is spelt out, or `every_row`."""
    options = (*plan.options, *plan.withheld)
    caveat = ", if that is dealt with" if plan.withheld else ""
    if plan.maximum:
        yield from _maximum(plan.maximum, caveat)
    elif plan.objective == "cost":
        yield from _by_cost(plan, options, caveat, every_row)
    elif plan.objective == "time":
        yield from _by_time(plan, options, caveat)
    else:
        yield from _by_changes(plan, options, caveat)
    if plan.min_gpus:
        yield _fewest(plan.min_gpus)
    if plan.gpu_table:
        remarks = [_UNSAFE_COUNTS] * any(sizing.withheld for sizing in plan.gpu_table)
        remarks.append("For a row's overrides, plan again with its --gpu and --min-gpus.")
        yield Section("The fewest GPUs of each type", list(_fewest_rows(plan)), remarks)
    if plan.objective != "cost" and (plan.min_gpus or plan.gpu_table):
        yield Section("The fewest GPUs are seldom the best buy; --objective cost weighs them against time.")


def _by_changes(plan: Plan, options: Sequence[Option], caveat: str) -> Iterator[Section]:
    harmless = [option for option in options if not option.changes_training]
    if plan.fits:
        full = "Neither the micro-batch nor gpu_memory_utilization can rise safely."
        yield Section("To use the room that is left" if harmless else full, options=harmless)
        if plan.forecast.time:
            yield Section("For the fastest settings of every kind, give --objective time.")
        return
    if harmless:
        yield Section(f"Changes that leave the training result as it is{caveat}", options=harmless)
    elif not plan.has_room:
        yield Section(_NO_HARMLESS_CHANGE)
    elif not options:
        yield Section("The memory that is counted fits with no change.")
    if others := [option for option in options if option.changes_training]:
        yield Section(f"Changes that alter the training result{caveat}", options=others)


def _fewest(sizing: Sizing) -> Section:
    name, option = sizing.device.name, sizing.option or sizing.withheld
    if option is None:
        return Section(f"No number of {name} up to 64 nodes is enough without altering the training.")
    as_it_is = f"; {sizing.gpus_unchanged} with no other change" if sizing.gpus_unchanged else ""
    caveat = "" if sizing.option else ", not yet safe"
    return Section(
        f"The fewest GPUs{caveat}: {option.forecast.job.gpus} x {name}{as_it_is}", options=[option]
    )


def _by_time(plan: Plan, options: Sequence[Option], caveat: str) -> Iterator[Section]:
    if options:
        yield Section(f"The fastest safe settings on these GPUs{caveat}", options=options[:1])
    elif plan.has_room:
        yield Section("No safe change is forecast to shorten the step by 5% or more.")
    else:
        yield Section(_NO_HARMLESS_CHANGE)
    if options[1:]:
        yield Section("With fewer changes", options=options[1:])


def _maximum(most: Maximum, caveat: str) -> Iterator[Section]:
    def section(how: str, largest: Largest) -> Section:
        if largest.option is None:
            return Section(f"{how}, {most.key} has no largest safe value.", remarks=[largest.limited_by])
        title = f"{how}, the largest safe {most.key} is {largest.value:,}{caveat}"
        return Section(title, remarks=[largest.limited_by], options=[largest.option])

    yield section("With no other change", most.unchanged)
    if most.with_changes.value != most.unchanged.value:
        yield section("With changes", most.with_changes)
        if most.on_the_way:
            rungs = (*most.on_the_way, most.with_changes)
            yield Section("The values on the way, each at its fastest", list(_rung_rows(rungs)), [_RUNGS])
    elif most.with_changes.limited_by not in ("", most.unchanged.limited_by):
        yield Section("No other change raises it.", remarks=[most.with_changes.limited_by])


def _rung_rows(rungs: Sequence[Largest]) -> Iterator[Row]:
    yield "Value", "Step", "Speed", "Overrides", "Host GiB"
    step = _in_one_unit([each.option for each in rungs])
    for value, option in ((each.value, each.option) for each in rungs if each.option):
        host = option.forecast.host_mib / 1024
        yield f"{value:,}", step(option), _speed(option), str(len(option.overrides)), f"{host:,.0f}"


def _by_cost(plan: Plan, options: Sequence[Option], caveat: str, every_row: bool) -> Iterator[Section]:
    costs = [option.cost for option in options if option.cost]
    priced = any(cost.price for cost in costs)
    steps = next((each.cost.steps for each in (*options, *plan.other_gpus) if each.cost), None)
    run = words.counted(steps or STEPS_IF_UNKNOWN, "step")
    if options:
        remarks = ["The best value is the fastest of those that cost within 15% of the least."]
        remarks += ["For the whole run, give --steps."] * (not steps)
        remarks += [f"For dollars, give --price {options[0].forecast.job.device.name}=DOLLARS."] * (
            not priced
        )
        title = f"The setups that no other beats on both time and cost, for {run}{caveat}"
        marks = ["", *("best value" * cost.best_value or "cheapest" * (cost is costs[0]) for cost in costs)]
        rows = [(*row, mark) for row, mark in zip(_cost_rows(options, priced), marks, strict=True)]
        yield Section(title, rows, remarks)
    if plan.other_gpus:
        own = plan.forecast.job.device.name
        unit = "in dollars an hour" if priced else f"a multiple of the price of the {own}"
        heading, *rows = _cost_rows(plan.other_gpus, False)
        evens = [each.cost and each.cost.break_even for each in plan.other_gpus]
        table = [(*row, f"{even:.2g}" if even else "-") for row, even in zip(rows, evens, strict=True)]
        remarks = [f"A card is the cheaper one below its break-even, {unit}."] * any(evens)
        yield Section("The cheapest setup of other cards", [(*heading, "Break-even"), *table], remarks)
    for option in (*options, *plan.other_gpus):
        if every_row or (option.cost and option.cost.best_value):
            job = option.forecast.job
            yield Section(f"On {job.gpus} x {job.device.name}", options=[option])
    if len(options) + len(plan.other_gpus) > 1 and not every_row:
        yield Section("--verbose and --json have every row's overrides.")


def _cost_rows(options: Sequence[Option], priced: bool) -> Iterator[Row]:
    yield "GPUs", "Nodes", "Step", "Speed", "Hours", "GPU-hours", *["Dollars"] * priced
    step = _in_one_unit(options)
    for option in options:
        job, cost = option.forecast.job, option.cost or Cost(0, 0)
        steps, elsewhere = cost.steps or STEPS_IF_UNKNOWN, cost.gpus - job.gpus
        yield (
            f"{job.gpus}{f' + {elsewhere}' if elsewhere else ''} x {job.device.name}",
            str(job.nodes),
            step(option),
            _speed(option),
            _aligned(steps * cost.step_s / 3600),
            _aligned(steps * cost.gpu_hours_per_step),
            *[_aligned(steps * cost.per_step)] * priced,
        )


def _fewest_rows(plan: Plan) -> Iterator[Row]:
    step = _in_one_unit(
        [each for row in plan.gpu_table for each in (row.unchanged, row.option, row.withheld)]
    )

    def counted(option: Option | None) -> Row:
        return (str(option.forecast.job.gpus), step(option), _speed(option)) if option else ("-", "-", "-")

    yield "GPU", "As it is", "Step", "Speed", "With changes", "Step", "Speed", "Peak GiB"
    for sizing in plan.gpu_table:
        option = sizing.option or sizing.withheld
        peak = gib(option.forecast.peak_mib) if option else "-"
        yield sizing.device.name, *counted(sizing.unchanged), *counted(option), peak


def _in_one_unit(options: Sequence[Option | None]) -> Callable[[Option], str]:
    """How to write a column of steps."""
    middle = median([each.step_s for each in options if each and each.step_s] or [1])

    def written(option: Option) -> str:
        number, unit = duration(option.step_s, middle).split()
        return f"{_aligned(float(number.replace(',', '')))} {unit}" if option.step_s else "-"

    return written


def _aligned(value: float) -> str:
    """Two digits, with a last zero kept, as a column of figures has it."""
    return f"{value:#.2g}" if 0.001 <= value < 9.95 else figure(value)


def _speed(option: Option) -> str:
    """Against the job as it is written."""
    return f"{_aligned(1 / option.time_ratio)}x" if option.time_ratio else "-"
