"""Try it with: vrambench baseline --rule examples.my_estimator:Shifted --output mine.jsonl"""

from collections.abc import Iterator

from vrambench.bench.predictor import Prediction, TaskView
from vrambench.spec import Job, State, state_of_peak


def rough_mib(job: Job) -> float:
    """vLLM's reservation, and the trainer's fp32 shards unless they are offloaded."""
    resident = job.trainer is not None and not job.trainer.param_offload
    shards_mib = 4 * job.model.parameters / job.gpus / 2**20 if resident else 0
    return job.rollout.utilization * job.device.capacity_mib + shards_mib


class Shifted:
    """The matched source's measured peak, moved by the difference between two rough estimates."""

    def predict(self, task: TaskView) -> Iterator[Prediction]:
        for query in task.queries:
            job, source = query.job, query.matched_source
            if source is None or source.peak_mib is None:
                yield Prediction(query.query_id, State.MEMORY_FAILURE)
                continue
            peak_mib = source.peak_mib + rough_mib(job) - rough_mib(source.job)
            state = state_of_peak(peak_mib, job.device.capacity_mib, job.margin_mib)
            yield Prediction(query.query_id, state, peak_mib)
