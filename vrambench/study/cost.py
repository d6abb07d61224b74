"""What a study will take, from how long similar measured runs took."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import log
from statistics import median

from vrambench.catalog.workloads import profile_of
from vrambench.dataset.load import load_dataset
from vrambench.spec import Job, Run, Trainer
from vrambench.study.matrix import Matrix, Slot

_NEIGHBOURS = 5
_FAR = log(4)  # in all ratios together


@dataclass(frozen=True, slots=True)
class Duration:
    """Of one run: the median, shortest and longest of the nearest measured jobs."""

    seconds: float
    low_s: float
    high_s: float
    runs: tuple[Run, ...]
    far: bool


class Timings:
    """The jobs whose runs completed and were timed. A failure ends sooner, which no plan can count on."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs: dict[Job, list[Run]] = defaultdict(list)
        for run in runs:
            if run.completed and run.elapsed_seconds:
                self._runs[run.job].append(run)
        self._sizes = {job: _sizes(job) for job in self._runs}

    def duration(self, job: Job) -> Duration:
        """By the jobs nearest in model size, steps, tokens for each GPU, GPU count and vendor."""
        own = _sizes(job)
        apart = {
            other: sum(abs(a - b) for a, b in zip(own, sizes, strict=True))
            for other, sizes in self._sizes.items()
        }
        nearest = sorted(apart, key=apart.__getitem__)[:_NEIGHBOURS]
        times = [median(run.elapsed_seconds or 0 for run in self._runs[other]) for other in nearest]
        runs = tuple(run for other in nearest for run in self._runs[other])
        return Duration(median(times), min(times), max(times), runs, apart[nearest[0]] > _FAR)


def _sizes(job: Job) -> tuple[float, ...]:
    lengths, profile = job.lengths, profile_of(job.lengths)
    response = lengths.forced_response or min(lengths.max_response, profile.mean_response if profile else 1e9)
    tokens = (job.trainer or Trainer()).batch_size * job.rollout.samples * max(response, 1) / job.gpus
    sizes = (job.model.parameters, job.schedule.steps or 1, tokens, job.gpus)
    return (*map(log, sizes), float(job.device.vendor == "amd"))


def estimate_cost(matrix: Matrix, slots: Sequence[Slot]) -> dict[str, object]:
    """Of some slots, each run once, with a sentence on where it comes from."""
    timings = Timings(load_dataset().runs)
    each = {
        key: timings.duration(matrix.target[key].job) for key in {slot.configuration_id for slot in slots}
    }
    planned = [(matrix.target[slot.configuration_id].job.gpus, each[slot.configuration_id]) for slot in slots]
    similar = {run.run_id: run.job.device.name for duration in each.values() for run in duration.runs}
    basis = (
        f"Estimated from the measured times of {len(similar)} similar bundled runs that completed, "
        f"on {' and '.join(sorted(set(similar.values())))}; a run that fails ends sooner."
    )
    if far := sum(duration.far for duration in each.values()):
        basis += f" None is close to {far} of the jobs, whose time may be many times off."
    return {
        "gpu_hours": round(sum(gpus * duration.seconds for gpus, duration in planned) / 3600, 2),
        "low_gpu_hours": round(sum(gpus * duration.low_s for gpus, duration in planned) / 3600, 2),
        "high_gpu_hours": round(sum(gpus * duration.high_s for gpus, duration in planned) / 3600, 2),
        "hours_in_turn": round(sum(duration.seconds for _, duration in planned) / 3600, 2),
        "basis": basis,
    }
