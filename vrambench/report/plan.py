"""A plan in the terminal."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from vrambench.advice.plan import Plan
from vrambench.report import words
from vrambench.report.assumptions import Assumptions
from vrambench.report.console import console, figure_table, print_list, say
from vrambench.report.forecast import print_small_print, print_verdict

if TYPE_CHECKING:
    from vrambench.advice.options import Option


def print_plan(plan: Plan, brief: Assumptions | None = None) -> None:
    """The verdict, then the options, each ready to paste. Without `brief`, every assumption follows."""
    out, first = console(), 1
    print_verdict(plan.forecast, out)
    for note in plan.notes:
        say(note, "yellow")
    print_list("Nothing is recommended as safe", plan.blocked_by, out, "yellow")
    for title, options in words.plan_sections(plan):
        _print_options(title, options, (f"{number}." for number in range(first, first + len(options))))
        first += len(options)
    if plan.min_gpus:
        _print_options(*words.fewest_section(plan.min_gpus), ["  "])
    if plan.gpu_table:
        headers, *rows = words.gpu_rows(plan)
        out.print()
        out.print(figure_table("", headers, rows))
        if any(sizing.withheld for sizing in plan.gpu_table):
            say(words.UNSAFE_COUNTS, "yellow")
        say("For a row's overrides, plan again with its --gpu and --min-gpus.", "dim")
    print_small_print(plan.forecast, out, brief)


def _print_options(title: str, options: list["Option"], labels: Iterable[str]) -> None:
    say(f"\n{title}", "bold" if options else "")
    for option, label in zip(options, labels, strict=False):
        say(f"\n{label} {words.option_sentence(option)}")
        if option.overrides:
            say(words.pasteable(option.overrides, "     "), "green")
        for cost in option.costs:
            say(f"   - {cost}", "dim")
        if other := words.other_verdict(option.forecast):
            say(f"   {other}")
