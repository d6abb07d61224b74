"""The walk through one case: each screen is paid for before the rule sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from vrambench.bench.replay.cases import Case, Option
from vrambench.bench.replay.rules import Decision, Rule
from vrambench.dataset.model import Configuration
from vrambench.errors import InputError, first_few
from vrambench.spec import Run


@dataclass(frozen=True, slots=True)
class Walk:
    """What a rule decided, and the evidence that it is charged for."""

    decisions: Mapping[str, Decision]
    attempts: tuple[Run, ...] = ()
    donors: tuple[Configuration, ...] = ()


def walk(case: Case, rule: Rule, budget: int) -> Walk:
    """Screen as the rule asks until `budget` attempts are spent.

    A replacement is read next and charged too. A screen that never started is free and ends the walk.
    """
    uses_donors = getattr(rule, "uses_donors", False)
    options = tuple(
        each.option if uses_donors else replace(each.option, donor=None) for each in case.candidates
    )
    waiting = {each.option.candidate_id: each.screen for each in case.candidates}
    screens: dict[str, Run | None] = {}
    paid: list[Run] = []
    while waiting and len(paid) < budget and (chosen := rule.next_screen(options, {**screens})) is not None:
        if chosen not in waiting:
            raise InputError(f"the rule asked to screen {chosen!r}, which is unknown or already screened.")
        attempts = waiting.pop(chosen)[: budget - len(paid)]
        paid += attempts
        screens[chosen] = attempts[-1] if attempts else None
        if not attempts:
            break
    donors = {option.donor.id: option.donor for option in options if option.donor}
    return Walk(_checked(rule.decide(options, screens), options), tuple(paid), tuple(donors.values()))


def _checked(decisions: Mapping[str, Decision], options: Sequence[Option]) -> dict[str, Decision]:
    """A plug-in may answer in plain words."""
    ids = [option.candidate_id for option in options]
    if wrong := [key for key in ids if decisions.get(key) not in tuple(Decision)]:
        raise InputError(f"the rule's decision on {first_few(wrong)} is not one of {', '.join(Decision)}.")
    return {key: Decision(decisions[key]) for key in ids}
