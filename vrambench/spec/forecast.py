"""A forecast: a timeline of stages, the checks between them, and how sure it is."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from importlib import import_module
from typing import Any, Literal

from vrambench.spec import codec
from vrambench.spec.job import Job
from vrambench.spec.labels import Stage, State


def gib(mib: float, beside: float | None = None) -> str:
    """MiB as GiB for people, without the unit, and with the digits that tell it from zero and `beside`."""
    for digits in range(1, 4):
        text = f"{mib / 1024:,.{digits}f}"
        if all(
            other is None or other == mib or text != f"{other / 1024:,.{digits}f}" for other in (0, beside)
        ):
            break
    return text


def figure(value: float) -> str:
    """Two significant digits, which is as many as a time, or what follows from one, is known to."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:g}"


def duration(seconds: float, beside: float | None = None) -> str:
    """Such as `45 s`, `7.5 min` or `3.2 h`; with `beside`, in the unit that suits that time."""
    scale = beside or seconds
    unit, size = ("s", 1) if scale < 120 else ("min", 60) if scale < 7200 else ("h", 3600)
    return f"{figure(seconds / size)} {unit}"


class Evidence(StrEnum):
    """Whether runs like this job were measured."""

    MEASURED = "measured"
    INTERPOLATED = "interpolated"
    EXTRAPOLATED = "extrapolated"


@dataclass(frozen=True, slots=True)
class StageForecast:
    """The fullest moment of a stage, on the fullest device. The terms are in MiB and add up to the peak."""

    peak_mib: float
    terms: dict[str, float]


@dataclass(frozen=True, slots=True)
class PipelineStage:
    """The GPUs that hold one run of the model's layers. The fullest of them all gives the forecast."""

    layers: float
    peak_mib: float
    limiting_stage: Stage


@dataclass(frozen=True, slots=True)
class Check:
    """A test that a library makes before it goes on: `vllm_admission` or `kv_cache_room`."""

    name: str
    stage: Stage
    needed_mib: float
    available_mib: float
    message: str

    @property
    def passed(self) -> bool:
        return self.needed_mib <= self.available_mib


@dataclass(frozen=True, slots=True)
class Verdict:
    """The answer in short, for the lengths that the forecast itself does not use."""

    lengths: str
    state: State
    peak_mib: float
    limiting_stage: Stage

    def to_dict(self) -> dict[str, Any]:
        """The verdict as JSON values."""
        return {
            "lengths": self.lengths,
            "state": self.state.value,
            "peak_mib": self.peak_mib,
            "limiting_stage": self.limiting_stage.value,
        }


@dataclass(frozen=True, slots=True)
class Pool:
    """The verdict for one group of a job's GPUs, such as the trainer's or a teacher's."""

    name: str
    model: str
    gpus: int
    state: State
    peak_mib: float
    interval_mib: tuple[float, float]
    limiting_stage: Stage
    terms: dict[str, float]  # of that stage
    safe: bool  # as far as these GPUs' memory goes
    unsafe_because: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class FittingLengths:
    """The mean lengths at which a job safely fits its GPUs, although it does not at the worst ones."""

    mean_response_tokens: int
    mean_prompt_tokens: int  # at most; at least, with `or_longer`
    or_longer: bool = False  # short sequences are the worst, where they are padded under a token budget
    safely: bool = True  # False if no lengths are safe, and at these it only does not fail


@dataclass(frozen=True, slots=True)
class Logged:
    """What the job's own log would print, by its versions' rules. A figure that it would lack is None."""

    max_memory_allocated_gib: float | None = None
    max_memory_reserved_gib: float | None = None
    kv_cache_gib: float | None = None
    kv_cache_tokens: int | None = None
    interval_gib: dict[str, tuple[float, ...]] = field(default_factory=dict)  # 90%, by the figure's name


@dataclass(frozen=True, slots=True)
class PublicRun:
    """Someone's logged run, as far as it tells whether a job is like it."""

    url: str
    outcome: str
    model: str
    parameters: int
    gpu: str
    gpus: int
    framework: str
    version: str
    strategy: str
    lora: bool


@dataclass(frozen=True, slots=True)
class AmpleCache:
    """What a KV cache that held every sequence would give, where the job's own starves the rollout."""

    cache_mib: float  # on each GPU
    concurrent_sequences: int
    step_s: float
    own_cache_mib: float
    doubled_step_s: float  # with twice the job's own cache


@dataclass(frozen=True, slots=True)
class StepTime:
    """One training step, without reward functions, tools, validation and checkpoints."""

    step_s: float
    interval_s: tuple[float, float]  # 90%
    stages: dict[Stage, float]  # they add up to the step
    tokens_per_gpu_s: float  # prompts and responses, as verl's `perf/throughput`
    concurrent_sequences: int  # in one engine
    gpu_hours: float | None = None  # where the number of steps is known
    gpus: int = 1  # of every pool
    lengths: Literal["known", "assumed", "caps"] = "known"
    # A search has no use for these, so they come only with a forecast.
    ample_cache: AmpleCache | None = None
    assumptions: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The time as JSON values. Their four digits serve to compare jobs; see the interval for the rest."""
        document: dict[str, Any] = _rounded(codec.encode(self))
        return document


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


@dataclass(frozen=True, slots=True)
class Forecast:
    """Memory is per device, as NVML counts it. For a failure, the peak is what the job would have needed."""

    job: Job
    state: State
    peak_mib: float
    interval_mib: tuple[float, float]  # 90%
    failure_probability: float
    limiting_stage: Stage  # the first to fail, else the largest
    stages: dict[Stage, StageForecast]
    checks: tuple[Check, ...]
    host_mib: float  # per node
    evidence: Evidence
    safe: bool  # what `--check` and `plan` ask: that the job will run
    lengths: str = "caps"  # or "typical"
    other_verdict: Verdict | None = None
    evidence_notes: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    unmodelled: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()  # the assumptions that say why the framework would not start at all
    constants: str = "shipped"  # or the name of a local profile
    unsafe_because: tuple[str, ...] = ()
    fits_while: FittingLengths | None = None  # only where the real lengths are unknown
    logged: Logged = field(default_factory=Logged)
    long_run_peak_mib: float | None = None  # with the allocator's cache grown, which is no danger
    evidence_runs: tuple[PublicRun, ...] = ()  # the nearest first
    measured: Logged | None = None  # where the input is a log: what it did print
    disagreements: tuple[str, ...] = ()  # where that log, of this very job, is far from the forecast
    # If several, the trainer's first. `state` is the worst of theirs; the peak is the trainer's.
    pools: tuple[Pool, ...] = ()
    pipeline_stages: tuple[PipelineStage, ...] = ()  # first to last; empty without a pipeline
    time: StepTime | None = None  # from `timing`; None if the card's speed is unknown

    @property
    def host_fits(self) -> bool:
        """False only if the node's memory is known and too small."""
        return self.job.host_memory_mib is None or self.host_mib <= self.job.host_memory_mib

    def __repr__(self) -> str:
        job, safety = self.job, "safe" if self.safe else "not safe"
        subject = " ".join(f"{job.model.name} on {job.gpus} x {job.device.name}".split())
        peak = f"{gib(self.peak_mib)} of {gib(job.device.capacity_mib)} GiB in {self.limiting_stage.value}"
        return f"<Forecast {self.state.value}, {safety}: {peak}; {subject}>"

    def _repr_html_(self) -> str:
        # By name, because the reports are built on this module, and only a notebook calls this.
        return str(import_module("vrambench.report.notebook").forecast_html(self))

    def to_dict(self) -> dict[str, Any]:
        """The forecast as JSON values."""
        return {
            "format_version": 1,
            "state": self.state.value,
            "peak_mib": self.peak_mib,
            "interval_mib": list(self.interval_mib),
            "failure_probability": self.failure_probability,
            "limiting_stage": self.limiting_stage.value,
            "safe": self.safe,
            "unsafe_because": list(self.unsafe_because),
            "stages": {
                stage.value: {"peak_mib": part.peak_mib, "terms": dict(part.terms)}
                for stage, part in self.stages.items()
            },
            "pipeline_stages": codec.encode(self.pipeline_stages),
            "checks": [
                {
                    "name": check.name,
                    "stage": check.stage.value,
                    "passed": check.passed,
                    "needed_mib": check.needed_mib,
                    "available_mib": check.available_mib,
                    "message": check.message,
                }
                for check in self.checks
            ],
            "pools": codec.encode(self.pools),
            "time": self.time and self.time.to_dict(),
            "host_mib": self.host_mib,
            "host_fits": self.host_fits,
            "lengths": self.lengths,
            "other_verdict": self.other_verdict and self.other_verdict.to_dict(),
            "fits_while": self.fits_while and asdict(self.fits_while),
            "evidence": self.evidence.value,
            "evidence_notes": list(self.evidence_notes),
            "evidence_runs": [asdict(run) for run in self.evidence_runs],
            "logged": asdict(self.logged) | {"interval_gib": codec.encode(self.logged.interval_gib)},
            "measured": self.measured
            and {k: v for k, v in asdict(self.measured).items() if k != "interval_gib"},
            "disagreements": list(self.disagreements),
            "long_run_peak_mib": self.long_run_peak_mib,
            "assumptions": list(self.assumptions),
            "unmodelled": list(self.unmodelled),
            "refusals": list(self.refusals),
            "constants": self.constants,
            "job": self.job.to_dict(),
        }
