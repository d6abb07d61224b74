"""Where a step's time goes, and what each setup costs against how long it takes."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from vrambench.advice.options import Cost, Option
from vrambench.report.html.drawing import BLUE, INK, MUTED, Chart, is_narrow, new_axes, pens_for
from vrambench.report.html.text import label, time_unit
from vrambench.report.plan_words import STEPS_IF_UNKNOWN
from vrambench.spec.forecast import StepTime, duration, figure


def time_chart(time: StepTime) -> Chart:
    """The stages in their order, each beginning where the last one ends."""
    return Chart(
        "time", f"Time by stage, of a step of about {duration(time.step_s)}.", partial(_draw_time, time)
    )


def _draw_time(time: StepTime, width: float) -> Figure:
    drawn, axes = new_axes(width, 0.7 + 0.32 * len(time.stages))
    (unit, size), start = time_unit(time.step_s), 0.0
    for row, seconds in enumerate(time.stages.values()):
        axes.barh(
            row, seconds / size, 0.62, start / size, color=BLUE, edgecolor=BLUE, linewidth=0.6, zorder=2
        )
        share = f"{seconds / time.step_s:.0%}"
        words = share if is_narrow(width) else f"{duration(seconds)}, {share}"
        axes.text(1.01, row, words, transform=axes.get_yaxis_transform(), va="center")
        start += seconds
    axes.set_yticks(range(len(time.stages)), [stage.value for stage in time.stages], color=INK)
    axes.set(xlim=(0, start / size), ylim=(len(time.stages) - 0.4, -0.6), xlabel=f"{unit} into the step")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    return drawn


def cost_chart(options: Sequence[Option], own: Cost | None) -> Chart:
    """`options` are a plan's by cost, and `own` is the job as it is written, if it runs."""
    description = "The cost of each setup against its hours. The table below has the same figures."
    return Chart("cost", description, partial(_draw_cost, options, own))


def _place(cost: Cost) -> tuple[float, float]:
    steps = cost.steps or STEPS_IF_UNKNOWN
    return steps * cost.step_s / 3600, steps * cost.per_step


def _draw_cost(options: Sequence[Option], own: Cost | None, width: float) -> Figure:
    drawn, axes = new_axes(width, 3.0 if is_narrow(width) else 3.4)
    rows = [(option.forecast.job, option.cost) for option in options if option.cost]
    pens = pens_for(job.device.name for job, _ in rows)
    axes.plot(*zip(*(_place(cost) for _, cost in rows), strict=True), color=MUTED, linewidth=0.8)
    for name, pen in pens.items():
        places = (_place(cost) for job, cost in rows if job.device.name == name)
        axes.plot(*zip(*places, strict=True), pen.marker, color=pen.colour, ms=7, label=label(name))
    for job, cost in rows:
        words, weight = (f"{job.gpus}, best value", "bold") if cost.best_value else (str(job.gpus), "normal")
        axes.annotate(
            words, _place(cost), xytext=(0, -14), textcoords="offset points", ha="center", weight=weight
        )
    if own:
        axes.plot(*_place(own), "o", color=INK, mfc="none", ms=9, label="as written")
    first = rows[0][1]
    run, unit = f"{first.steps or STEPS_IF_UNKNOWN:,} steps", "dollars" if first.price else "GPU-hours"
    axes.set(xscale="log", xlabel=f"hours for {run}", ylabel=unit)
    axes.margins(0.12)
    axes.set_ylim(bottom=0)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 4 * low else range(1, 10)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda hours, _: figure(hours)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid()
    axes.legend(loc="best")
    return drawn
