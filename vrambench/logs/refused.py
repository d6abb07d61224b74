"""The messages with which libraries refuse a job's settings. Only this module knows their table."""

from functools import cache

from vrambench.frameworks.refusals.printed import printed_refusals, refusal_in
from vrambench.logs.diagnosis import Outcome
from vrambench.logs.messages import Message, Weight

_FRAMEWORKS = ("verl", "trl")


@cache
def refusal_fragments() -> frozenset[bytes]:
    """Lower-case text, some of which every such message holds."""
    rules = (rule for framework in _FRAMEWORKS for rule in printed_refusals(framework))
    return frozenset(fragment.encode() for rule in rules for fragment in rule.fragments if fragment)


def refusal_message(text: str) -> Message | None:
    """The refusal that the text reports, under the rule's name."""
    rule = next(filter(None, (refusal_in(text, framework) for framework in _FRAMEWORKS)), None)
    return Message(rule.name, Outcome.OTHER_FAILURE, Weight.CAUSE_BY_NAME, rule.phrases) if rule else None


def refusal_fix(kind: str, *, trl: bool) -> str | None:
    """The sentence that `predict` gives for the same rule."""
    frameworks = reversed(_FRAMEWORKS) if trl else _FRAMEWORKS
    fixes = (
        rule.fix for framework in frameworks for rule in printed_refusals(framework) if rule.name == kind
    )
    return next(fixes, None)
