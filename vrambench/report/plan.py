"""A plan in the terminal."""

import shlex
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from vrambench.advice.options import Option
from vrambench.advice.plan import Plan
from vrambench.advice.sizing import Sizing
from vrambench.report.console import console, printable
from vrambench.report.forecast import other_verdict_text, print_small_print, print_verdict


def print_plan(plan: Plan) -> None:
    """The verdict, then the options, each ready to paste."""
    out = console()
    print_verdict(plan.forecast, out)
    for note in plan.notes:
        out.print(note, style="yellow", soft_wrap=True)
    if plan.blocked_by:
        out.print("\nNothing is recommended as safe", style="bold yellow")
        for reason in plan.blocked_by:
            out.print(f"   - {printable(reason)}", style="yellow", soft_wrap=True)
    _print_choices(plan, out)
    if plan.min_gpus:
        _print_fewest(plan.min_gpus, out)
    if plan.gpu_table:
        _print_table(plan.gpu_table, out)
    print_small_print(plan.forecast, out)


def _print_choices(plan: Plan, out: Console) -> None:
    options = (*plan.options, *plan.withheld)
    harmless = [option for option in options if not option.changes_training]
    others = [option for option in options if option.changes_training]
    caveat = ", if that is dealt with" if plan.withheld else ""
    if plan.fits:
        _print_options("To use the room that is left", harmless, 1, out)
        if not harmless:
            out.print("\nNeither the micro-batch nor gpu_memory_utilization can rise safely.")
        return
    if plan.has_room and not options:
        out.print("\nThe memory that is counted fits with no change.")
    elif not plan.has_room and not harmless:
        out.print(
            "\nNo change that leaves the training result as it is makes it fit on these GPUs.", soft_wrap=True
        )
    _print_options(f"Changes that leave the training result as it is{caveat}", harmless, 1, out)
    _print_options(f"Changes that alter the training result{caveat}", others, len(harmless) + 1, out)


def _print_options(title: str, options: Sequence[Option], first: int, out: Console) -> None:
    if options:
        out.print(f"\n{title}", style="bold")
    for number, option in enumerate(options, first):
        _print_option(f"{number}.", option, out)


def _print_option(label: str, option: Option, out: Console) -> None:
    result = option.forecast
    out.print(
        f"\n{label} Peak {result.peak_mib:,.0f} MiB in {result.limiting_stage.value}, up to "
        f"{result.interval_mib[1]:,.0f} ({result.evidence.value}); "
        f"host RAM about {result.host_mib / 1024:,.0f} GiB.",
        soft_wrap=True,
    )
    if option.overrides:
        pasted = " \\\n".join(f"     {shlex.quote(override)}" for override in option.overrides)
        out.print(printable(pasted), style="green", soft_wrap=True)
    for cost in option.costs:
        out.print(f"   - {printable(cost)}", style="dim", soft_wrap=True)
    if other := other_verdict_text(result):
        out.print("   ", other, sep="", soft_wrap=True)


def _print_fewest(sizing: Sizing, out: Console) -> None:
    name = printable(sizing.device.name)
    option = sizing.option or sizing.withheld
    if option is None:
        out.print(
            f"\nNo number of {name} up to 64 nodes is enough without altering the training.", soft_wrap=True
        )
        return
    as_it_is = f"; {sizing.gpus_unchanged} with no other change" if sizing.gpus_unchanged else ""
    caveat = "" if sizing.option else ", not yet safe"
    out.print(
        f"\nThe fewest GPUs{caveat}: {option.forecast.job.gpus} x {name}{as_it_is}",
        style="bold",
        soft_wrap=True,
    )
    _print_option("  ", option, out)


def _print_table(sizings: Sequence[Sizing], out: Console) -> None:
    table = Table("GPU", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in ("MiB", "GPUs, as it is", "GPUs, with changes", "Peak MiB then"):
        table.add_column(title, justify="right")
    for sizing in sizings:
        option = sizing.option or sizing.withheld
        best = option and option.forecast
        fewest = (str(best.job.gpus), f"{best.peak_mib:,.0f}") if best else ("-", "-")
        table.add_row(
            printable(sizing.device.name),
            f"{sizing.device.capacity_mib:,}",
            str(sizing.gpus_unchanged or "-"),
            *fewest,
        )
    out.print()
    out.print(table)
    if any(sizing.withheld for sizing in sizings):
        out.print("These counts are not safe until what blocks the plan is dealt with.", style="yellow")
    out.print("For a row's overrides, plan again with its --gpu and --min-gpus.", style="dim")
