"""`run.json`: what was run, where, and what came of it. `exit.json`: how the job's process ended."""

from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from vrambench.errors import InputError
from vrambench.files.atomic import write_json
from vrambench.files.schema import read_json
from vrambench.measure.gpus.base import Gpu
from vrambench.measure.layout import ENDING
from vrambench.spec import Job, Run, Stage, State, codec

FORMAT_VERSION = 1
Cause = Literal[
    "exited", "hung", "stalled", "timeout", "interrupted", "disk_full", "sampler_failed", "not_started"
]


@dataclass(frozen=True, slots=True)
class StageRecord:
    """A stage over all the times it ran. The peaks are unknown if it always fell between two samples."""

    seconds: float
    peak_mib: int | None = None
    device_peaks_mib: tuple[int | None, ...] = ()  # in the order of `RunOutcome.devices`


@dataclass(frozen=True, slots=True)
class RealisedLengths:
    """Token counts as the trainer reported them, over all steps."""

    mean_prompt: float | None = None
    mean_response: float | None = None
    longest_prompt: int | None = None
    longest_response: int | None = None


@dataclass(frozen=True, kw_only=True)
class RunOutcome:
    """All that follows from a run's raw evidence. A failed run's peak is where it died."""

    state: State
    failure_kind: str | None = None
    reason: str | None = None  # a sentence on why the run did not complete
    terminal_stage: str | None = None
    evidence: str | None = None  # the deciding line of the log
    observed_peak_mib: int | None = None
    stages: dict[str, StageRecord] = field(default_factory=dict)
    host_peak_mib: int | None = None  # of the job's processes, on the fullest node
    already_used_mib: int = 0  # by other processes, on the fullest device; part of the peaks
    last_step: int | None = None
    lengths: RealisedLengths | None = None
    exit_code: int | None = None  # negative for a signal
    elapsed_seconds: float | None = None
    devices: tuple[Gpu, ...] = ()
    samples: int = 0
    longest_gap_ms: float | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Environment:
    """The machine and software of a run."""

    hostname: str
    platform: str
    python: str
    cpus: int
    host_memory_mib: int
    drivers: dict[str, str]
    libraries: dict[str, str]
    variables: dict[str, str]  # from an allow-list


@dataclass(frozen=True, kw_only=True)
class Record(RunOutcome):
    """One attempt. `job` is the job as it ran: with the real device, versions, steps and lengths."""

    run_id: str
    request_id: str
    attempt: int
    rehearsal: bool  # run on the CPU, so its figures are host memory and no GPU data
    job: Job | None = None
    planned_job_id: str | None = None  # of the job as it was requested
    command: tuple[str, ...]
    seed: int | None = None
    steps: int | None = None  # None for a plain command
    data: str | None = None
    random_weights: bool = False
    interval_ms: float
    timeout_s: float | None = None
    margin_mib: int
    nodes: int = 1
    started_at: str  # ISO 8601, UTC
    ended_at: str | None = None  # None while it runs, and for good if it was torn
    environment: Environment
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def outcome(self) -> RunOutcome:
        """The part that `rebuild_outcome` gives."""
        return RunOutcome(**{item.name: getattr(self, item.name) for item in fields(RunOutcome)})

    @property
    def unmodelled(self) -> tuple[str, ...]:
        """What no forecast of this run covers. Older runs have it only in their provenance."""
        from vrambench.memory.forecast import unmodelled_of

        read = self.provenance.get("unmodelled")
        own = unmodelled_of(self.job) if self.job else ()
        return tuple(dict.fromkeys((*own, *(map(str, read) if isinstance(read, list) else ()))))

    @property
    def caveats(self) -> list[str]:
        """A sentence on each. An option did not run at all if the job was rebuilt from what was read."""
        from vrambench.frameworks.launching.launcher import launcher_of

        if self.job is None or self.rehearsal or not self.unmodelled:
            return []
        rebuilt = bool(self.provenance.get("rebuilt"))
        with suppress(InputError):  # a plugin's framework, which is not installed here
            rebuilt |= not launcher_of(self.job.framework).runs_own_command
        left_out = set(self.unmodelled) - set(self.job.model.unmodelled) if rebuilt else ()
        return [
            f"{'Left out of this run' if it in left_out else 'Not modelled'}: {it}" for it in self.unmodelled
        ]

    def with_outcome(self, outcome: RunOutcome) -> "Record":
        """A copy with another outcome."""
        return replace(self, **{item.name: getattr(outcome, item.name) for item in fields(RunOutcome)})

    def to_run(self) -> Run | None:
        """The run as the data sets hold it; None for a plain command. A rehearsal's device is a `cpu`."""
        if self.job is None:
            return None
        known = {stage.value: stage for stage in Stage}
        peaks = {name: stage.peak_mib for name, stage in self.stages.items() if stage.peak_mib is not None}
        return Run(
            run_id=self.run_id,
            job=replace(self.job, already_used_mib=self.already_used_mib),
            state=self.state,
            study=str(self.provenance.get("study", "")),
            configuration_id=str(self.provenance.get("configuration_id", "")),
            seed=self.seed,
            observed_peak_mib=self.observed_peak_mib,
            stage_peaks_mib={known[name]: peak for name, peak in peaks.items() if name in known},
            failure_kind=self.failure_kind,
            terminal_stage=known.get(self.terminal_stage or ""),
            elapsed_seconds=self.elapsed_seconds,
            other_peaks_mib={name: peak for name, peak in peaks.items() if name not in known},
        )

    def to_dict(self) -> dict[str, Any]:
        """The record as JSON values. Every key is there, with null for what is unknown."""
        document: dict[str, Any] = dict.fromkeys(item.name for item in fields(self)) | codec.encode(self)
        document["stages"] = {name: {"peak_mib": None} | part for name, part in document["stages"].items()}
        first = {"format_version": FORMAT_VERSION, "run_id": self.run_id}
        return first | document | {"job_id": self.job and self.job.id}

    @classmethod
    def from_dict(cls, document: dict[str, Any], place: str) -> "Record":
        """The record that `to_dict` wrote. `place` names it in messages."""
        typed = {item.name for item in fields(cls)} - {"provenance"}
        record = codec.decode(cls, {key: document[key] for key in typed & document.keys()}, place)
        return replace(record, provenance=document.get("provenance", {}))


@dataclass(frozen=True, slots=True)
class Ending:
    """`hung` means that the job outlived its grace after a fatal message, and `stalled` that it made no
    progress without one. Times are since the epoch."""

    cause: Cause
    start_s: float
    end_s: float
    exit_code: int | None = None
    detail: str | None = None
    log_bytes: int = 0  # as written, so that a log cut short later is noticed
    leftovers: int = 0  # processes that outlived the job and were ended
    survivors: int = 0  # processes that not even SIGKILL ended


def write_ending(folder: Path, ending: Ending) -> None:
    """Store it, whole or not at all."""
    write_json(folder / ENDING, {"format_version": 1, **codec.encode(ending)})


def read_ending(folder: Path) -> Ending | None:
    """None if the run has not ended, was torn, or the file is damaged."""
    with suppress(InputError):
        document = read_json(folder / ENDING)
        if isinstance(document, dict) and document.pop("format_version", None) == 1:
            return codec.decode(Ending, document, ENDING)
    return None
