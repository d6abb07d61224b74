"""The reference rules on `step_time`. Those that learn get the study's timed runs and the task's sources."""

import math
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from vrambench.bench.field.rules import miss
from vrambench.bench.field.tasks import FieldTask
from vrambench.bench.predictor import Prediction
from vrambench.bench.rules.learned import Matrix, boosted_trees
from vrambench.catalog.devices import speed_of
from vrambench.dataset.times import STEP, STUDY, TimedRun, as_it_was_timed, timed_record, timed_runs
from vrambench.errors import InputError
from vrambench.fitting.times import fit_times
from vrambench.memory.constants import Constants, shipped
from vrambench.spec import Job, State
from vrambench.timing import step_time
from vrambench.timing.lengths import step_lengths
from vrambench.timing.stages import sequences_of
from vrambench.timing.work import work_of

Estimate = tuple[float, tuple[float, float] | None]  # seconds, and their interval

_MFU, _BANDWIDTH_SHARE = 0.4, 0.8  # the customary round figures


def _answers(task: FieldTask, estimate: Callable[[Job], Estimate | None]) -> Iterator[Prediction]:
    """For each query that has a job on a card of known speed, at its lengths where they are given."""
    for query in task.queries:
        job, found = query.job, None
        if job and job.trainer and speed_of(job.device):
            steady = job.changed({"schedule.steps": None})
            found = estimate(as_it_was_timed(steady, query.record.timing, query.record.lengths) or steady)
        if found:
            yield Prediction(query.query_id, State.WITHIN_MARGIN, step_s=found[0], interval_s=found[1])
        else:
            yield miss(query)


def _known(task: FieldTask) -> list[TimedRun]:
    study = [run for run in timed_runs() if run.source.startswith(STUDY)]
    return [*study, *filter(None, map(timed_record, task.sources))]


@cache
def _features(job: Job) -> tuple[float, ...]:
    trainer, rollout, speed = job.trainer, job.rollout, speed_of(job.device)
    assert trainer and speed
    lengths = step_lengths(job.lengths, sequences_of(job))
    sizes = (
        *(job.model.parameters, work_of(job.model).layer_flops, job.gpus, speed.tflops, speed.memory_gb_s),
        *(sequences_of(job), lengths.prompt, lengths.response, lengths.longest_response),
        *(trainer.token_budget or trainer.micro_batch * lengths.sequence, rollout.tensor_parallel),
    )
    switches = (trainer.lora_rank, trainer.reference, trainer.critic, trainer.param_offload, trainer.megatron)
    return *map(math.log, sizes), *(float(bool(each)) for each in (*switches, rollout.enforce_eager))


def _table(task: FieldTask) -> tuple[Matrix, list[float]]:
    runs = [run for run in _known(task) if STEP in run.seconds]
    return np.array([_features(run.job) for run in runs]), [run.seconds[STEP] for run in runs]


def roofline_s(job: Job) -> float | None:
    """FLOP at a fixed share of the peak, and the bytes that decoding reads. Nothing is fitted."""
    trainer, speed, model = job.trainer, speed_of(job.device), job.model
    if trainer is None or speed is None:
        return None
    sequences, work = sequences_of(job), work_of(model)
    lengths = step_lengths(job.lengths, sequences)
    backward = (1 if trainer.lora_rank else 2) + trainer.gradient_checkpointing
    passes = 3 + trainer.reference + backward + bool(trainer.critic) * (2 + backward)
    flops = passes * (work.layer_flops + work.head_flops) * sequences * lengths.sequence / job.gpus
    weights = 2 * model.parameters * lengths.longest_response / job.rollout.tensor_parallel
    token = 2 * sum(kind.layers * kind.token_elements for kind in model.caches(1))
    cached = token * sequences * lengths.response * (lengths.prompt + lengths.response / 2) / job.gpus
    return flops / (_MFU * speed.tflops * 1e12) + (weights + cached) / (
        _BANDWIDTH_SHARE * speed.memory_gb_s * 1e9
    )


class Roofline:
    """A plain roofline."""

    def predict(self, task: FieldTask) -> Iterator[Prediction]:
        return _answers(task, lambda job: (seconds, None) if (seconds := roofline_s(job)) else None)


class StepSourceLabel:
    """The step of the nearest timed run."""

    def predict(self, task: FieldTask) -> Iterator[Prediction]:
        rows, seconds = _table(task)
        return _answers(
            task, lambda job: (seconds[np.argmin(np.abs(rows - _features(job)).sum(axis=1).round(6))], None)
        )


class StepLightGBM:
    """Gradient-boosted trees on logarithms of the job's sizes and of its step."""

    def predict(self, task: FieldTask) -> Iterator[Prediction]:
        rows, seconds = _table(task)

        def estimate(job: Job) -> Estimate:
            asked = np.array([_features(job)])
            return math.exp(boosted_trees({"objective": "l2"}, rows, np.log(seconds), asked)[0]), None

        return _answers(task, estimate)


class StepTimelineRule:
    """vrambench's time model, fitted without the task's own source."""

    def constants(self, task: FieldTask) -> Constants:
        return fit_times(_known(task), shipped())

    def predict(self, task: FieldTask) -> Iterator[Prediction]:
        constants = self.constants(task) if any(query.job for query in task.queries) else None

        def estimate(job: Job) -> Estimate | None:
            try:
                time = step_time(job, constants)
            except InputError:
                return None
            return (time.step_s, time.interval_s) if time else None

        return _answers(task, estimate)


class StepShipped(StepTimelineRule):
    """The time as `predict` gives it. Its constants were fitted to every bundled record."""

    saw_targets = True

    def constants(self, task: FieldTask) -> Constants:
        return shipped()
