"""A plan in the terminal."""

from itertools import count

from vrambench.advice.plan import Plan
from vrambench.report import plan_words, words
from vrambench.report.assumptions import Assumptions
from vrambench.report.console import console, figure_table, print_list, say
from vrambench.report.forecast import print_small_print, print_verdict


def print_plan(plan: Plan, brief: Assumptions | None = None) -> None:
    """The verdict, then the options, each ready to paste. Without `brief`, nothing is left out."""
    out, numbers = console(), count(1)
    print_verdict(plan.forecast, out)
    if step := plan_words.own_step(plan):
        say(step)
    for note in plan.notes:
        say(note, "yellow")
    print_list("Nothing is recommended as safe", plan.blocked_by, out, "yellow")
    for title, table, remarks, options in plan_words.sections(plan, every_row=brief is None):
        say(f"\n{title}", "bold" if options or table else "")
        if table:
            out.print(figure_table("", table[0], table[1:]))
        for remark in remarks:
            say(remark, "dim")
        for option in options:
            say(f"\n{next(numbers)}. {words.option_sentence(option)}")
            if option.overrides:
                say(words.arguments_of(option, "     "), "green")
            for cost in option.costs:
                say(f"   - {cost}", "dim")
            if other := words.other_verdict(option.forecast):
                say(f"   {other}")
    print_small_print(plan.forecast, out, brief)
