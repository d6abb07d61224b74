"""What to run and how to watch it."""

import json
from dataclasses import dataclass, field, fields, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

from vrambench.errors import InputError
from vrambench.spec import DEFAULT_MARGIN_MIB, Job, codec

SYNTHETIC = "synthetic"
DEFAULT_STEPS = 2  # the wake-up after the first update is where many jobs die
DEFAULT_INTERVAL_MS = 10.0
DEFAULT_GRACE_S = 60.0
DEFAULT_STALL_S = 600.0


@dataclass(frozen=True, slots=True)
class Request:
    """One run of a job, or of a plain command. Each attempt gets a folder `output/attempt-N`.

    With both a job and a command, the command is the user's own launch (`python -m ENTRY OVERRIDES`),
    and the job describes it. On the CPU a job is a rehearsal: see `FrameworkLauncher.rehearsal`.
    """

    output: Path
    job: Job | None = None
    command: tuple[str, ...] = ()
    seed: int | None = None
    device: Literal["gpu", "cpu"] = "gpu"
    steps: int = DEFAULT_STEPS  # takes the place of the job's own schedule
    interval_ms: float = DEFAULT_INTERVAL_MS
    timeout_s: float | None = None
    grace_s: float = DEFAULT_GRACE_S  # how long a job may hang after a fatal message
    data: str | None = None  # `SYNTHETIC`, a workload's name or a Parquet file; None: see `launch.data_of`
    random_weights: bool = False
    keep_model: bool = False  # on the CPU, rehearse with the job's model and not the tiny one
    any_gpu: bool = False  # run on the GPU that is there, even if the job is for one of another size
    gpus: int | None = None  # for a plain command; None: all that are visible
    margin_mib: int = DEFAULT_MARGIN_MIB  # for a plain command; a job has its own
    variables: dict[str, str] = field(default_factory=dict)  # added to the job's environment
    unknown: tuple[str, ...] = ()  # sentences on values of the user's script that only running it would tell
    # Stored as it is. `study` and `configuration_id` also go into the `Run`.
    provenance: dict[str, Any] = field(default_factory=dict)
    stall_s: float = DEFAULT_STALL_S  # see `stall.StallWatch`; 0: never stop it for that
    refusals: tuple[str, ...] | None = None  # of the job's reading; None: it was not read for this run

    def __post_init__(self) -> None:
        object.__setattr__(self, "output", Path(self.output))
        if self.job is None and not self.command:
            raise InputError("nothing to measure: give a job or a command.")
        _within("--steps", self.steps, 1, 10**9)
        _within("--interval", self.interval_ms, 1, 60_000)
        _within("--timeout", self.timeout_s, 0.001, 10**9)
        _within("--grace", self.grace_s, 0, 10**9)
        _within("--stall", self.stall_s, 0, 10**9)
        _within("--seed", self.seed, 0, 2**32 - 1)
        _within("--gpus", self.gpus, 1, 10**6)
        _within("--margin", self.margin_mib, 0, 10**9)

    @property
    def id(self) -> str:
        """Equal for requests that ask for the same run, wherever it is stored and however it is watched."""
        asked: list[object] = [self.job and self.job.id, self.job and self.job.model.name]
        asked += [self.command, self.seed]
        asked += [self.device, self.steps, self.data, self.random_weights, self.keep_model, self.gpus]
        asked += [self.margin_mib, sorted(self.variables.items())]
        return "request1-" + sha256(json.dumps(asked).encode()).hexdigest()[:16]

    def to_json(self) -> str:
        """The request as it travels to another process."""
        return json.dumps(codec.encode(replace(self, output=self.output.resolve())), default=str)

    @classmethod
    def from_json(cls, text: str) -> "Request":
        """The request that `to_json` wrote."""
        values = {item.name: None for item in fields(cls) if item.default is None} | json.loads(text)
        job = values["job"] and Job.from_dict(values["job"])
        lists = {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        return cls(**values | {"job": job} | lists)


def _within(flag: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise InputError(f"{flag} is {value}; it must be from {low:,} to {high:,}.")
