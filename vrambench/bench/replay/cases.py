"""Cases with their runs: what a rule may see, what it can pay to see, and the hidden truth."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from vrambench.bench.replay.design import CandidateDesign, Design
from vrambench.dataset.cells import flag, whole
from vrambench.dataset.model import Configuration, Dataset
from vrambench.errors import InputError, first_few
from vrambench.spec import PREDICTABLE, Job, Run, State

Attempts = tuple[Run, ...]  # of one slot, in order; none if it never started


@dataclass(frozen=True, slots=True)
class CandidateView:
    """A candidate as a rule sees it."""

    candidate_id: str
    job: Job
    donor: Configuration | None = None


@dataclass(frozen=True, slots=True)
class ReplayCandidate:
    """A setting to approve or reject."""

    option: CandidateView
    screen: Attempts
    evaluation: tuple[Attempts, ...]

    def ever(self, state: State) -> bool:
        """Whether any hidden attempt ended so, even if the candidate has no label."""
        return any(run.state is state for slot in self.evaluation for run in slot)

    @property
    def truth(self) -> State:
        """The worst of the hidden slots' last attempts; unresolved if any of them is."""
        states = [slot[-1].state if slot else State.UNRESOLVED for slot in self.evaluation]
        if not states or State.UNRESOLVED in states:
            return State.UNRESOLVED
        return State.MEMORY_FAILURE if self.ever(State.MEMORY_FAILURE) else max(states, key=PREDICTABLE.index)


@dataclass(frozen=True, slots=True)
class ReplayCase:
    """Candidates that share one budget, in the order in which the published rules screen them."""

    case_id: str
    candidates: tuple[ReplayCandidate, ...]


def gather_cases(design: Design, dataset: Dataset) -> tuple[ReplayCase, ...]:
    """The design's cases, with their runs. A replacement names its `slot_id` and its `attempt_number`."""
    planned = [candidate for case in design.cases for candidate in case.candidates]
    roles = [(each.screen_slot, "screen") for each in planned]
    roles += [(slot, "evaluation") for each in planned for slot in each.evaluation_slots]
    ids = Counter([slot for slot, _ in roles] + [each.candidate_id for each in planned])
    if repeated := [name for name, count in ids.items() if count > 1]:
        raise InputError(f"the decision design repeats the ids {first_few(repeated)}.")
    slots = _slots(dataset.runs, dict(roles), {each.candidate_id for each in planned})
    for slot, attempts in slots.items():
        _check_attempts(slot, attempts, design)
    if sum(len(attempts) - 1 for attempts in slots.values()) > design.replacements_in_all:
        raise InputError(f"the decision runs hold more than {design.replacements_in_all} replacements.")
    return tuple(
        ReplayCase(case.case_id, tuple(_candidate(each, slots, dataset) for each in case.candidates))
        for case in design.cases
    )


def _number(run: Run) -> int:
    return whole(run.details.get("attempt_number", ""), f"the attempt_number of {run.run_id}") or 1


def _slots(runs: Iterable[Run], roles: dict[str, str], candidates: set[str]) -> dict[str, Attempts]:
    slots = defaultdict(list)
    for run in runs:
        slot = run.details.get("slot_id", run.run_id)
        if slot in roles:
            if run.details.get("role", roles[slot]) != roles[slot]:
                raise InputError(f"the run {run.run_id} has another role than its slot, {roles[slot]}.")
            slots[slot].append(run)
        elif run.details.get("candidate_id") in candidates:
            raise InputError(f"the run {run.run_id} belongs to no slot of the decision design.")
    return {slot: tuple(sorted(attempts, key=_number)) for slot, attempts in slots.items()}


def _check_attempts(slot: str, attempts: Attempts, design: Design) -> None:
    if [_number(run) for run in attempts] != list(range(1, len(attempts) + 1)):
        raise InputError(f"the attempts of {slot} must be numbered 1, 2 and so on, without gaps.")
    if len(attempts) - 1 > design.replacements_per_slot or not all(
        run.state is State.UNRESOLVED and run.failure_kind in design.replacement_reasons
        for run in attempts[:-1]
    ):
        raise InputError(
            f"{slot} was run again against the design, which allows {design.replacements_per_slot} "
            f"replacement, after an attempt left unresolved by {' or '.join(design.replacement_reasons)}."
        )
    for run in attempts:
        peak_mib, above = run.observed_peak_mib, run.state is State.ABOVE_MARGIN
        if run.completed and (peak_mib is None or (peak_mib > run.job.limit_mib) != above):
            raise InputError(
                f"the run {run.run_id} is {run.state}, which its peak of {peak_mib} contradicts."
            )


def _candidate(design: CandidateDesign, slots: dict[str, Attempts], dataset: Dataset) -> ReplayCandidate:
    recorded = [slots.get(slot, ()) for slot in (design.screen_slot, *design.evaluation_slots)]
    job = next((run.job for attempts in recorded for run in attempts), None)
    if job is None or design.donor not in dataset.by_id:
        raise InputError(
            f"the data lacks the runs or the donor of {design.candidate_id}. "
            "Give a whole release, or leave out --data."
        )
    screen, *evaluation = (
        tuple(run for run in attempts if flag(run.details.get("launched", ""), "launched") is not False)
        for attempts in recorded
    )
    return ReplayCandidate(
        CandidateView(design.candidate_id, job, dataset.by_id[design.donor]), screen, tuple(evaluation)
    )
