"""Configurations, and the one rule that labels them, at any safety margin."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Any

from vrambench.errors import InputError, first_few
from vrambench.spec import PREDICTABLE, Job, Run, Stage, State

BENCHMARK = "benchmark"  # the panel of the published benchmark's configurations
SEEDS_FOR_A_LABEL = 3
_TRAINER = ("algorithm", "lora_rank", "micro_batch", "batch_size", "param_offload")


def label(runs: Iterable[Run]) -> State:
    """The worst outcome of at least three eligible seeds; with fewer, unresolved."""
    eligible = [run for run in runs if run.state is not State.UNRESOLVED]
    if len({run.seed for run in eligible}) < SEEDS_FOR_A_LABEL:
        return State.UNRESOLVED
    return max((run.state for run in eligible), key=PREDICTABLE.index)


def short_id(prefix: str, *parts: object) -> str:
    """A stable id in the published style, such as `cfg-00e028aa49d34e64`."""
    return f"{prefix}-{sha256(chr(31).join(map(str, parts)).encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Configuration:
    """A job within one study and condition, with its runs and the label that they give it."""

    id: str
    job: Job
    study: str = ""
    panel: str = ""  # "benchmark", or the name of the run table
    condition: str = ""
    level: str = ""  # the study's name for the setting, such as "c2"
    case_id: str = ""  # configurations of one model, workload and GPU count share it
    state: State = State.UNRESOLVED
    peak_mib: float | None = None  # the highest of the runs that completed
    runs: tuple[Run, ...] = ()
    eligible_runs: int = 0
    recorded_attempts: int = 0  # with those that the study excluded and that are not among the runs
    assumed: dict[str, str] = field(default_factory=dict)  # as in `Reading`
    settings: dict[str, str] = field(default_factory=dict)  # the settings in their table's own cells
    published: dict[str, str] = field(default_factory=dict)  # the outcome row that the study published

    @property
    def completed(self) -> bool:
        """Whether it has a label and no run failed, so that its peak is what the job needs."""
        return self.state in (State.WITHIN_MARGIN, State.ABOVE_MARGIN)

    @property
    def stage_peaks_mib(self) -> dict[Stage, float]:
        """Each stage's highest peak over the runs that completed."""
        peaks = [run.stage_peaks_mib for run in self.runs if run.completed]
        seen = {stage: [each[stage] for each in peaks if stage in each] for stage in Stage}
        return {stage: max(values) for stage, values in seen.items() if values}

    @property
    def failing_stage(self) -> Stage | None:
        """Where most of its failed runs died, if that was recorded."""
        died = Counter(run.terminal_stage for run in self.runs if run.state is State.MEMORY_FAILURE)
        return max((stage for stage in Stage if died[stage]), key=died.__getitem__, default=None)

    def with_runs(self, runs: Iterable[Run]) -> "Configuration":
        """This configuration with these runs, and the label and peak that follow from them."""
        ordered = tuple(sorted(runs, key=lambda run: run.run_id))
        peaks = [run.observed_peak_mib for run in ordered if run.completed]
        return replace(
            self,
            runs=ordered,
            state=label(ordered),
            peak_mib=max((peak for peak in peaks if peak is not None), default=None),
            eligible_runs=sum(run.state is not State.UNRESOLVED for run in ordered),
            recorded_attempts=max(self.recorded_attempts, len(ordered)),
        )


@dataclass(frozen=True)
class Dataset:
    """Configurations in the order of their ids."""

    configurations: tuple[Configuration, ...]

    @cached_property
    def runs(self) -> tuple[Run, ...]:
        """Every run, unresolved ones too."""
        return tuple(run for configuration in self.configurations for run in configuration.runs)

    @cached_property
    def by_id(self) -> dict[str, Configuration]:
        """The configurations by id."""
        return {configuration.id: configuration for configuration in self.configurations}

    @property
    def labelled(self) -> tuple[Configuration, ...]:
        """The configurations that have a label."""
        return tuple(each for each in self.configurations if each.state is not State.UNRESOLVED)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self.configurations)} configurations and {len(self.runs)} runs>"


def default_case_id(job: Job) -> str:
    """The case of a job whose table names none."""
    return short_id("case", job.model.name, job.lengths.workload, job.device.name, job.gpus)


def assemble(runs: Iterable[Run], described: Iterable[Configuration] = ()) -> Dataset:
    """Runs grouped into configurations and labelled, whatever their order.

    `described` supplies what runs do not say, such as the assumptions: pass an earlier data set's
    configurations to keep them. A run without a configuration id gets one from its study, condition and job.
    """
    known = {configuration.id: configuration for configuration in described}
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in _distinct(runs):
        key = run.configuration_id or short_id("cfg", run.study, run.condition, run.job.id)
        groups[key].append(run if run.configuration_id else replace(run, configuration_id=key))
    return Dataset(tuple(_configuration(key, groups[key], known.get(key)) for key in sorted(groups)))


def _distinct(runs: Iterable[Run]) -> list[Run]:
    ordered = sorted(runs, key=lambda run: run.run_id)
    if repeated := [name for name, count in Counter(run.run_id for run in ordered).items() if count > 1]:
        raise InputError(f"each run needs an id of its own, and these are repeated: {first_few(repeated)}.")
    return ordered


def _configuration(key: str, runs: list[Run], known: Configuration | None) -> Configuration:
    first = runs[0]
    known = known or Configuration(
        key, first.job, first.study, first.panel, first.condition, case_id=default_case_id(first.job)
    )
    for run in runs:
        same_job = run.job == known.job or run.job.id == known.job.id
        if not same_job or (run.study, run.condition) != (known.study, known.condition):
            raise InputError(
                f"the run {run.run_id} has another job, study or condition than the rest of the "
                f"configuration {key}. Give it a configuration id of its own."
            )
    return known.with_runs(replace(run, job=known.job, panel=known.panel) for run in runs)


def job_summary(job: Job) -> dict[str, Any]:
    """The settings that tell jobs apart, to filter and group by; the job itself says everything."""
    return {
        "framework": job.framework,
        "model": job.model.name,
        "gpu": job.device.name,
        "gpus": job.gpus,
        "capacity_mib": job.device.capacity_mib,
        "margin_mib": job.margin_mib,
        "workload": job.lengths.workload,
        "max_prompt": job.lengths.max_prompt,
        "max_response": job.lengths.max_response,
        **{name: getattr(job.trainer, name, None) for name in _TRAINER},
        "samples": job.rollout.samples,
        "utilization": job.rollout.utilization,
        "sleep": job.rollout.sleep,
        "steps": job.schedule.steps,
    }


def with_margin(dataset: Dataset, margin_mib: int) -> Dataset:
    """Every job with this margin. A failure stays a failure; a completed run is judged by its peak."""
    return Dataset(tuple(_at_margin(each, margin_mib) for each in dataset.configurations))


def _state(peak_mib: float | None, job: Job) -> State:
    if peak_mib is None:
        return State.UNRESOLVED
    return State.ABOVE_MARGIN if peak_mib > job.limit_mib else State.WITHIN_MARGIN


def _at_margin(old: Configuration, margin_mib: int) -> Configuration:
    capacity_mib = old.job.device.capacity_mib
    if not 0 <= margin_mib < capacity_mib:
        raise InputError(
            f"the margin is {margin_mib} MiB; it must be at least 0 and below the GPU's {capacity_mib} MiB."
        )
    job = replace(old.job, margin_mib=margin_mib)
    new = replace(
        old, job=job, published={}, settings=old.settings | {"margin_limit_mib": str(job.limit_mib)}
    )
    if not old.runs:
        return replace(new, state=_state(old.peak_mib, job)) if old.completed else new
    return new.with_runs(
        replace(run, job=job, state=_state(run.observed_peak_mib, job) if run.completed else run.state)
        for run in old.runs
    )
