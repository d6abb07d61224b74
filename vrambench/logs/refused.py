"""What the registered frameworks know of logs: their marks, their refusals and their options' names."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol, cast

from vrambench.logs.diagnosis import Outcome
from vrambench.logs.messages import Message, Weight
from vrambench.memory.behaviour import FRAMEWORKS

_SPECIAL = re.compile(r"\\.|\(\?:.*?\)|\{.*?\}|[.*+?]")


class Logging(Protocol):
    """The part of a framework that reading a log needs. `frameworks.base.Framework` is the whole."""

    name: str
    built_on: str
    log_mark: str
    progress_bar: str
    processes_per_gpu: int
    option_names: Mapping[str, str]
    rules: Sequence[Any]

    def fix_of(self, rule: Any) -> str: ...

    def __hash__(self) -> int: ...


class Printed(NamedTuple):
    """A refusal's message. `phrases` are regular expressions over lower-case text, one a line."""

    name: str
    library: str
    phrases: str
    fix: str

    @property
    def fragments(self) -> tuple[str, ...]:
        """Lower-case literal text, of which a line with this message holds at least one."""
        return tuple(max(_SPECIAL.split(phrase), key=len) for phrase in self.phrases.splitlines())


def known_frameworks() -> list[Logging]:
    """Those that stand by themselves come first, and of those the ones that name the most options."""
    known = (cast(Logging, FRAMEWORKS[name]) for name in FRAMEWORKS.names())
    return sorted(known, key=lambda framework: (bool(framework.built_on), -len(framework.option_names)))


def framework_in(text: str, progress_bar: str) -> Logging | None:
    """By the frames and settings in a piece of a log, else by the log's progress bar."""
    known = known_frameworks()
    marked = [each for each in known if each.log_mark and re.search(each.log_mark, text)]
    marked.sort(key=lambda each: not each.built_on)
    return next(iter(marked or [each for each in known if each.progress_bar == progress_bar != ""]), None)


@cache
def printed_refusals(framework: Logging) -> tuple[Printed, ...]:
    """The messages of a framework and its engine, each with the fix in that framework's option names."""
    rules = (rule for rule in framework.rules if rule.prints)
    return tuple(Printed(rule.name, rule.library, rule.prints, framework.fix_of(rule)) for rule in rules)


def _refusals(first: Logging | None = None) -> list[Printed]:
    frameworks = filter(None, (first, *known_frameworks()))
    return [printed for framework in frameworks for printed in printed_refusals(framework)]


def refusal_fragments() -> set[bytes]:
    """Lower-case text, some of which every such message holds."""
    return {fragment.encode() for printed in _refusals() for fragment in printed.fragments if fragment}


def refusal_message(text: str) -> Message | None:
    """The refusal that a log's line, or an exception's text, reports, under the rule's name."""
    lower = text.lower()
    for name, _, phrases, _ in _refusals():
        if any(re.search(phrase, lower) for phrase in phrases.splitlines()):
            return Message(name, Outcome.OTHER_FAILURE, Weight.CAUSE_BY_NAME, phrases)
    return None


def refusal_fix(kind: str, framework: Logging | None = None) -> str | None:
    """The sentence that `predict` gives for the same rule."""
    return next((printed.fix for printed in _refusals(framework) if printed.name == kind), None)
