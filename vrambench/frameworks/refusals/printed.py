"""What the libraries print when they refuse a job, as plain data for reading logs."""

import re
from dataclasses import dataclass
from functools import cache

from vrambench.frameworks.refusals.table import fix_of, rules_of

_SPECIAL = re.compile(r"\\.|\(\?:.*?\)|\{.*?\}|[.*+?]")


@dataclass(frozen=True, slots=True)
class Printed:
    """`phrases` are regular expressions over lower-case text, one a line."""

    name: str
    library: str
    phrases: str
    fix: str

    @property
    def fragments(self) -> tuple[str, ...]:
        """Lower-case literal text, of which a line with this message holds at least one."""
        return tuple(max(_SPECIAL.split(phrase), key=len) for phrase in self.phrases.splitlines())


@cache
def printed_refusals(framework: str = "verl") -> tuple[Printed, ...]:
    """The messages of a framework and its engine, each with the fix in that framework's option names."""
    rules = rules_of(framework)
    return tuple(
        Printed(rule.name, rule.library, rule.prints, fix_of(rule, framework))
        for rule in rules
        if rule.prints
    )


def refusal_in(text: str, framework: str = "verl") -> Printed | None:
    """The refusal that a log's line, or an exception's text, reports."""
    lower = text.lower()
    for printed in printed_refusals(framework):
        if any(re.search(phrase, lower) for phrase in printed.phrases.splitlines()):
            return printed
    return None
