"""What a log says about how its run ended."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from vrambench.spec import Stage


class Outcome(StrEnum):
    """`MEMORY_FAILURE` is GPU memory, and needs an explicit message."""

    RAN = "ran"
    MEMORY_FAILURE = "memory_failure"
    HOST_OOM = "host_oom"
    OTHER_FAILURE = "other_failure"
    UNDETERMINED = "undetermined"


class Owner(StrEnum):
    """Whose the other processes on a card are."""

    JOB = "job"
    OUTSIDE = "outside"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class OtherProcesses:
    """What the failing process found taken on its card. `pids` are those that the message names."""

    held_mib: int
    pids: tuple[int, ...]
    owner: Owner

    def to_dict(self) -> dict[str, Any]:
        """As JSON values."""
        return {"held_mib": self.held_mib, "pids": list(self.pids), "owner": self.owner.value}


@dataclass(frozen=True, slots=True)
class Diagnosis:
    """`None` is what the log does not say."""

    outcome: Outcome
    kind: str
    stage: Stage | None = None
    evidence: str = ""  # the deciding line, without colours and prefixes
    advice: tuple[str, ...] = ()
    line: int | None = None  # of the evidence
    last_step: int | None = None
    notes: tuple[str, ...] = ()
    gpu_total_mib: int | None = None  # torch's total, where the message states it
    launch: str | None = None  # the job's overrides, command or configuration, as the log printed them
    other_processes: OtherProcesses | None = None

    def to_dict(self) -> dict[str, Any]:
        """The diagnosis as JSON values."""
        return {
            "format_version": 1,
            "outcome": self.outcome.value,
            "kind": self.kind,
            "stage": self.stage and self.stage.value,
            "evidence": self.evidence,
            "line": self.line,
            "last_step": self.last_step,
            "other_processes": self.other_processes and self.other_processes.to_dict(),
            "advice": list(self.advice),
            "notes": list(self.notes),
        }
