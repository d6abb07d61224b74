"""A choice's sizes, the passes' micro-batches and the utilization, fitted to the room that it leaves."""

import math
from typing import NamedTuple

from vrambench.advice.choices import WORTH_A_CHANGE, Choices
from vrambench.advice.levers import UTILIZATION, PassSize
from vrambench.advice.search import Choice, Overshoot
from vrambench.advice.trials import SpeedTrial, trial_of
from vrambench.memory.levers import Changes
from vrambench.spec import Job, Profile, Stage
from vrambench.timing import step_time
from vrambench.timing.lengths import are_assumed

_WORTH_A_NOTCH = 0.004  # of the step, for a size that moves anyway
TIMING_WORK = 0.2  # of a trial's
_CORRECTIONS = 3  # of the utilization, from the room that each trial shows
Seconds = dict[Stage, float]


class SizedChoice(NamedTuple):
    """A choice of the levers, with the sizes that go with it. One that is refused has no `seconds`."""

    choice: Choice
    sizes: Changes
    trial: SpeedTrial
    seconds: Seconds
    penalty: float

    @property
    def safe(self) -> bool:
        return not self.trial.pressure

    @property
    def step_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def score(self) -> float:
        """Lower is better."""
        return score_of(self.seconds, self.penalty) if self.safe else math.inf

    def could_save(self, stage: Stage, least: Seconds) -> bool:
        """Whether a stage is far enough from its least to matter."""
        return self.seconds.get(stage, 0) - least.get(stage, 0) > _WORTH_A_NOTCH * self.step_s


def score_of(seconds: Seconds, penalty: float) -> float:
    """The step's logarithm, and what the levers have to gain."""
    return math.log(sum(seconds.values()) or math.inf) + penalty


class SizeFitter:
    """It counts its `work` in trials."""

    def __init__(self, choices: Choices, overshoot: Overshoot) -> None:
        self._choices, self._overshoot, self.work = choices, overshoot, 0.0
        self.first_tried: dict[Choice, SizedChoice] = {}  # at the sizes that each choice was first given

    def tried(self, choice: Choice, sizes: Changes) -> SizedChoice:
        """A choice at these very sizes."""
        self.work += 1
        if not (unsized := self._choices.unsized(choice)):
            return SizedChoice(choice, sizes, SpeedTrial(self._choices.job, other_excess=math.inf), {}, 0)
        trial = trial_of(unsized.job.changed(sizes), self._overshoot)
        seconds = self._timed(trial.job, trial.cache_mib) if trial.excess else {}
        return SizedChoice(choice, sizes, trial, seconds, self._choices.penalty(choice))

    def seconds(self, choice: Choice, sizes: Changes, cache_mib: float) -> Seconds:
        """With so much KV cache, whether there is room for it or not."""
        self.work += TIMING_WORK
        unsized = self._choices.unsized(choice)
        return self._timed(unsized.job.changed(sizes), cache_mib) if unsized else {}

    def least(self, choice: Choice, sizes: Changes) -> Seconds:
        """Each stage's seconds if memory were no object."""
        if not (unsized := self._choices.unsized(choice)):
            return {}
        job, passes = unsized
        least = self.seconds(choice, sizes | {each.path: each.values[-1] for each in passes}, math.inf)
        if job.trainer and job.trainer.model_parallel > 1:  # fewer micro-batches leave a pipeline more idle
            for other in (sizes, sizes | {each.path: each.values[0] for each in passes}):
                seconds = self.seconds(choice, other, math.inf)
                least = {stage: min(least[stage], seconds[stage]) for stage in least}
        return least

    def fitted(self, choice: Choice, like: Job, to_beat: float = math.inf) -> SizedChoice | None:
        """The choice at its best sizes, starting from another job's. None if it cannot beat that score."""
        sizes = self._choices.sizes_like(choice, like)
        unsized, least = self._choices.unsized(choice), self.least(choice, sizes)
        if not unsized or score_of(least, self._choices.penalty(choice)) >= to_beat:
            return None
        point = self._with_cache(choice, sizes, least, to_beat)
        while point and not point.safe:
            before, excess = point, point.trial.excess
            above = [each for each in unsized.passes if point.sizes[each.path] > each.values[0]]
            if not above or excess.get(Stage.INITIALIZING, 0) > 0 or _only_lacks_cache(point.trial):
                return point
            # A pass's cache can outlive it, so where no pass is at fault itself, all go to their least.
            blamed = [each for each in above if excess.get(each.stage, 0) > 0]
            smaller = {each.path: _next(each.values, point.sizes[each.path], -1) for each in blamed}
            smaller = smaller or {each.path: each.values[0] for each in above}
            point = self._with_cache(choice, point.sizes | smaller, least, to_beat)
            for stage in (each.stage for each in blamed if point and each.stage in point.seconds):
                assert point
                least[stage] = max(least[stage], min(point.seconds[stage], before.seconds[stage]))
            if score_of(least, self._choices.penalty(choice)) >= to_beat:
                return None
        for size in unsized.passes:
            for direction in (1, -1):
                point = point and self._climbed(point, size, direction, least)
        return point

    def eased(self, point: SizedChoice) -> SizedChoice:
        """Each size back at the job's own, or else as near to that as it can be at about the same speed."""
        unsized = self._choices.unsized(point.choice)
        assert unsized
        ladders = {each.path: each.values for each in unsized.passes} | {UTILIZATION: self._choices.shares}
        for path, now in point.sizes.items():
            own, step_s = unsized.job.at(path), point.step_s
            if own == now:
                continue
            back = self.tried(point.choice, point.sizes | {path: own})
            if back.safe and back.step_s <= step_s * (1 + WORTH_A_CHANGE):
                point = back
                continue
            between = (value for value in ladders[path] if min(own, now) < value < max(own, now))
            for value in sorted(between, key=lambda value: abs(value - now)):
                nearer = self.tried(point.choice, point.sizes | {path: value})
                if not nearer.safe or nearer.step_s > step_s * (1 + WORTH_A_CHANGE / 2):
                    break
                point = nearer
        return point

    def _climbed(self, point: SizedChoice, size: PassSize, direction: int, least: Seconds) -> SizedChoice:
        """One size moved on for as long as that is faster. It may look past one value that gains nothing."""
        if direction > 0 and not point.could_save(size.stage, least):
            return point
        # Beside an engine that stays awake, a smaller pass leaves room for a larger cache.
        trades = (
            direction < 0 and not point.trial.job.rollout.sleep and point.could_save(Stage.ROLLOUT, least)
        )
        value: int | None = point.sizes[size.path]
        idle = 0
        while idle < 1 + (direction > 0 or trades) and (value := _next(size.values, value or 0, direction)):
            sizes, limit = point.sizes | {size.path: value}, point.step_s * (1 - _WORTH_A_NOTCH)
            seconds = self.seconds(point.choice, sizes, math.inf if trades else point.trial.cache_mib)
            other = self._with_cache(point.choice, sizes, least) if sum(seconds.values()) < limit else None
            if other and other.safe and other.step_s < limit:
                point, idle = other, 0
            elif other and not other.safe and other.seconds:
                break
            else:
                idle += 1
        return point

    def _with_cache(
        self, choice: Choice, sizes: Changes, least: Seconds, to_beat: float = math.inf
    ) -> SizedChoice | None:
        """With the highest utilization that is safe and of use. None if the rollout is too slow even then."""
        point, ceiling, shares = self.tried(choice, sizes), math.inf, self._choices.shares
        self.first_tried.setdefault(choice, point)
        for _ in range(_CORRECTIONS if shares and point.seconds else 0):
            trial, share, mib = point.trial, point.sizes[UTILIZATION], point.trial.job.device.usable_mib
            lowest = share + trial.cache_shortfall / mib
            ceiling = min(share - trial.engine_excess / mib, ceiling)
            allowed = [each for each in shares if lowest <= each <= ceiling]
            if not allowed and not trial.job.rollout.sleep:  # a smaller pass may make the room
                allowed = [each for each in shares if lowest <= each][:1]
            if not allowed or share in (allowed[-1:] if point.could_save(Stage.ROLLOUT, least) else allowed):
                break
            sizes = sizes | {UTILIZATION: allowed[-1]}
            if to_beat < math.inf and trial.job.rollout.sleep:
                seconds = self.seconds(choice, sizes, trial.cache_mib + (allowed[-1] - share) * mib)
                if score_of(least | {Stage.ROLLOUT: seconds[Stage.ROLLOUT]}, point.penalty) >= to_beat:
                    return None
            point = self.tried(choice, sizes)
        return point

    def _timed(self, job: Job, cache_mib: float) -> Seconds:
        """On a card of unknown speed, all jobs take as long."""
        context = self._choices.context
        if context.worst_case:
            job = job.changed({"lengths.profile": Profile(job.lengths.max_prompt, job.lengths.max_response)})
        elif job.rollout.utilization < context.job.rollout.utilization and are_assumed(job.lengths):
            cache_mib /= 2  # a cache is given up only if responses twice as long would not miss it
        time = step_time(job, context.constants, cache_mib if job.rollout.colocated else None)
        return dict(time.stages) if time else {Stage.ROLLOUT: 1.0}


def _only_lacks_cache(trial: SpeedTrial) -> bool:
    return trial.cache_shortfall > 0 > trial.engine_excess and trial.job.rollout.sleep


def _next(values: tuple[int, ...], value: int, direction: int) -> int | None:
    return next((each for each in values[::direction] if (each - value) * direction > 0), None)
