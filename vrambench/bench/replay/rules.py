"""Policies, and their walk through a case: each screen is paid for before the policy sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Protocol

from vrambench.bench.replay.cases import CandidateView, ReplayCase
from vrambench.dataset.model import Configuration
from vrambench.errors import InputError, first_few
from vrambench.spec import Run, State

_GUARD_MIB = 2048  # the study's headroom, on top of the margin

Screens = Mapping[str, Run | None]  # the latest attempt by candidate id; None if it never started


class Decision(StrEnum):
    APPROVE = "approve"
    REJECT = "reject"
    ABSTAIN = "abstain"


class Policy(Protocol):
    """Made anew for each case and budget. Unless it `uses_donors`, it neither sees nor pays for them."""

    uses_donors: bool

    def next_screen(self, options: Sequence[CandidateView], screens: Screens) -> str | None:
        """The id of a candidate that has not been screened, or `None` to stop."""

    def decide(self, options: Sequence[CandidateView], screens: Screens) -> Mapping[str, Decision]:
        """A decision for each candidate id."""


def decision_for(state: State) -> Decision:
    """What a measurement alone says."""
    if state is State.UNRESOLVED:
        return Decision.ABSTAIN
    return Decision.APPROVE if state is State.WITHIN_MARGIN else Decision.REJECT


class DirectScreen:
    """Screens in the given order, lets each screen decide, and abstains on the rest."""

    uses_donors = False

    def unscreened(self, option: CandidateView) -> Decision:
        return Decision.ABSTAIN

    def next_screen(self, options: Sequence[CandidateView], screens: Screens) -> str | None:
        return next((each.candidate_id for each in options if each.candidate_id not in screens), None)

    def decide(self, options: Sequence[CandidateView], screens: Screens) -> dict[str, Decision]:
        screened = {key: decision_for(run.state) if run else Decision.ABSTAIN for key, run in screens.items()}
        return {each.candidate_id: self.unscreened(each) for each in options} | screened


class SourceCopy(DirectScreen):
    """Until it is screened, a candidate is approved if its donor was within the margin."""

    uses_donors = True

    def unscreened(self, option: CandidateView) -> Decision:
        within = option.donor is not None and option.donor.state is State.WITHIN_MARGIN
        return Decision.APPROVE if within else Decision.REJECT


class HeadroomGuard(SourceCopy):
    """As `SourceCopy`, but the donor must also have left 2,048 MiB below the limit."""

    def unscreened(self, option: CandidateView) -> Decision:
        peak_mib = option.donor.peak_mib if option.donor else None
        if peak_mib is None or peak_mib > option.job.limit_mib - _GUARD_MIB:
            return Decision.REJECT
        return super().unscreened(option)


RULES: dict[str, type[Policy]] = {
    "source_copy": SourceCopy,
    "headroom_guard": HeadroomGuard,
    "direct_screen": DirectScreen,
}


@dataclass(frozen=True, slots=True)
class Walk:
    """What a rule decided, and the evidence that it is charged for."""

    decisions: Mapping[str, Decision]
    attempts: tuple[Run, ...] = ()
    donors: tuple[Configuration, ...] = ()


def walk(case: ReplayCase, rule: Policy, budget: int) -> Walk:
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
    said, ids = rule.decide(options, screens), [option.candidate_id for option in options]
    if wrong := [key for key in ids if said.get(key) not in tuple(Decision)]:  # plain words will do
        raise InputError(f"the rule's decision on {first_few(wrong)} is not one of {', '.join(Decision)}.")
    return Walk({key: Decision(said[key]) for key in ids}, tuple(paid), tuple(donors.values()))
