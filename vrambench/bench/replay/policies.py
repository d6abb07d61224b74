"""Rules that choose their own order: bisection, and the policy of `vrambench tune`."""

from collections.abc import Sequence
from functools import cached_property

from vrambench.bench.replay.cases import CandidateView
from vrambench.bench.replay.panels import ladder_rank
from vrambench.bench.replay.rules import Decision, Screens, decision_for
from vrambench.fitting.fit import fit_constants
from vrambench.memory.constants import Constants
from vrambench.spec import Run, State
from vrambench.tuning.policy import Outlook, Standing, outlook

_DECISIONS = {
    Standing.FITS: Decision.APPROVE,
    Standing.RULED_OUT: Decision.REJECT,
    Standing.OPEN: Decision.ABSTAIN,
}


class SourceRuns:
    """What a rule may learn from for free: every run but those of the case's model, on any GPU.

    A rule that has a method `prepare` is given them before it screens. Cases of one model share one object,
    so it can be the key of a cache.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = tuple(runs)
        self.outlooks: dict[object, Outlook] = {}

    @cached_property
    def constants(self) -> Constants:
        """vrambench's constants, fitted to these runs alone."""
        return fit_constants(self.runs)


class Bisection:
    """Orders the candidates by `gpu_memory_utilization`, then micro-batch, and halves what is unknown."""

    uses_donors = False

    def next_screen(self, options: Sequence[CandidateView], screens: Screens) -> str | None:
        decisions = self.decide(options, screens)
        unknown = [key for key in decisions if decisions[key] is Decision.ABSTAIN and key not in screens]
        return unknown[len(unknown) // 2] if unknown else None

    def decide(self, options: Sequence[CandidateView], screens: Screens) -> dict[str, Decision]:
        ladder = [each.candidate_id for each in sorted(options, key=lambda each: ladder_rank(each.job))]
        seen = {key: decision_for(run.state if run else State.UNRESOLVED) for key, run in screens.items()}
        decisions = dict.fromkeys(ladder, Decision.ABSTAIN)
        for rung, key in enumerate(ladder):
            if seen.get(key) is Decision.APPROVE:
                decisions |= dict.fromkeys(ladder[:rung], Decision.APPROVE)
            elif seen.get(key) is Decision.REJECT:
                decisions |= dict.fromkeys(ladder[rung:], Decision.REJECT)
        return decisions | seen


class Tune:
    """`tuning.policy`, from constants that never saw the case's model."""

    uses_donors = False

    def prepare(self, sources: SourceRuns) -> None:
        self._sources = sources

    def next_screen(self, options: Sequence[CandidateView], screens: Screens) -> str | None:
        known = self._outlook(options, screens)
        trial = known.next_trial
        return options[known.beliefs.index(trial)].candidate_id if trial else None

    def decide(self, options: Sequence[CandidateView], screens: Screens) -> dict[str, Decision]:
        beliefs = zip(options, self._outlook(options, screens).beliefs, strict=True)
        return {option.candidate_id: _DECISIONS[belief.standing] for option, belief in beliefs}

    def _outlook(self, options: Sequence[CandidateView], screens: Screens) -> Outlook:
        """Each budget walks the first steps again, so they are remembered."""
        jobs, runs = tuple(each.job for each in options), [run for run in screens.values() if run]
        key, known = (jobs, *(run.run_id for run in runs)), self._sources.outlooks
        if key not in known:
            known[key] = outlook(jobs, runs, self._sources.constants)
        return known[key]
