"""Rules: what to screen next, and what to decide. They never see a cost or a hidden seed."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Protocol

from vrambench.bench.replay.cases import Option
from vrambench.spec import Run, State

_GUARD_MIB = 2048  # the study's headroom, on top of the margin

Screens = Mapping[str, Run | None]  # the latest attempt by candidate id; None if it never started


class Decision(StrEnum):
    APPROVE = "approve"
    REJECT = "reject"
    ABSTAIN = "abstain"


class Rule(Protocol):
    """Made anew for each case and budget. Unless it `uses_donors`, it neither sees nor pays for them."""

    uses_donors: bool

    def next_screen(self, options: Sequence[Option], screens: Screens) -> str | None:
        """The id of a candidate that has not been screened, or `None` to stop."""
        ...

    def decide(self, options: Sequence[Option], screens: Screens) -> Mapping[str, Decision]:
        """A decision for each candidate id."""
        ...


def decision_for(state: State) -> Decision:
    """What a measurement alone says."""
    if state is State.UNRESOLVED:
        return Decision.ABSTAIN
    return Decision.APPROVE if state is State.WITHIN_MARGIN else Decision.REJECT


class DirectScreen:
    """Screens in the given order, lets each screen decide, and abstains on the rest."""

    uses_donors = False

    def unscreened(self, option: Option) -> Decision:
        return Decision.ABSTAIN

    def next_screen(self, options: Sequence[Option], screens: Screens) -> str | None:
        return next((each.candidate_id for each in options if each.candidate_id not in screens), None)

    def decide(self, options: Sequence[Option], screens: Screens) -> dict[str, Decision]:
        screened = {key: decision_for(run.state) if run else Decision.ABSTAIN for key, run in screens.items()}
        return {each.candidate_id: self.unscreened(each) for each in options} | screened


class SourceCopy(DirectScreen):
    """Until it is screened, a candidate is approved if its donor was within the margin."""

    uses_donors = True

    def unscreened(self, option: Option) -> Decision:
        within = option.donor is not None and option.donor.state is State.WITHIN_MARGIN
        return Decision.APPROVE if within else Decision.REJECT


class HeadroomGuard(SourceCopy):
    """As `SourceCopy`, but the donor must also have left 2,048 MiB below the limit."""

    def unscreened(self, option: Option) -> Decision:
        peak_mib = option.donor.peak_mib if option.donor else None
        if peak_mib is None or peak_mib > option.job.limit_mib - _GUARD_MIB:
            return Decision.REJECT
        return super().unscreened(option)


RULES: dict[str, type[Rule]] = {
    "source_copy": SourceCopy,
    "headroom_guard": HeadroomGuard,
    "direct_screen": DirectScreen,
}
