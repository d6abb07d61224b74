"""`protocol.json`: what a study will run, who predicts it, and when it stops."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vrambench.errors import InputError
from vrambench.files.schema import parse_json
from vrambench.files.text import decode, read_bytes
from vrambench.measure.prompts import HUB_SOURCES
from vrambench.measure.request import DEFAULT_GRACE_S, DEFAULT_INTERVAL_MS, DEFAULT_STEPS, SYNTHETIC
from vrambench.spec import DEFAULT_MARGIN_MIB, Job, Versions
from vrambench.study.hashing import canonical, document_of, file_digest, from_document

# Failures that say nothing about the job, so that running it again cannot choose between outcomes.
SETUP_FAILURES = (
    "broken_evidence",
    "gpu_lost",
    "not_started",
    "other_process",
    "port_in_use",
    "sampler_failed",
)


@dataclass(frozen=True, slots=True)
class DesignGrid:
    """Every combination, under the RLVRAMBench launcher's settings. Several GPU counts are paired."""

    models: tuple[str, ...]
    workloads: tuple[str, ...]
    levels: tuple[str, ...]
    gpus: tuple[int, ...]
    gpu: str
    versions: Versions


@dataclass(frozen=True, slots=True)
class NamedJob:
    """A job written out in full. Jobs of one name are the arms of a pair."""

    name: str
    job: Job
    arm: str | None = None
    command: tuple[str, ...] = ()  # what follows `python` in the user's own launch, which the job describes
    variables: dict[str, str] | None = None  # what that launch exports, of those that bear on memory
    data: str | None = None  # its prompts, where the design names none for all
    inherits: tuple[str, ...] | None = None  # its other variables, which come from the shell that runs it


@dataclass(frozen=True, slots=True)
class Measuring:
    """As in `measure.request.Request`."""

    steps: int = DEFAULT_STEPS
    interval_ms: float = DEFAULT_INTERVAL_MS
    data: str | None = None
    random_weights: bool = False


@dataclass(frozen=True, slots=True)
class Stopping:
    """When a run, or the whole study, is stopped. An unset limit is no limit."""

    timeout_s: float | None = None
    grace_s: float = DEFAULT_GRACE_S
    max_gpu_hours: float | None = None
    max_unresolved_in_a_row: int | None = None


@dataclass(frozen=True, slots=True)
class Replacing:
    """When an unresolved attempt is followed by another. One with a label never is."""

    per_slot: int = 1
    in_all: int = 8
    reasons: tuple[str, ...] = SETUP_FAILURES  # failure kinds
    resume_interrupted: bool = True  # an attempt cut short from outside runs again, and is not counted


@dataclass(frozen=True, slots=True)
class ImportedStudy:
    """A study that others designed and ran. Its runs are those of a release."""

    study: str  # its name in the release
    credit: str


@dataclass(frozen=True, slots=True)
class Protocol:
    """A design. Its `name` begins every slot id."""

    name: str
    seeds: tuple[int, ...]
    description: str = ""
    imported: ImportedStudy | None = None
    screen_seeds: tuple[int, ...] = ()  # run too, but kept out of the labels
    margin_mib: int = DEFAULT_MARGIN_MIB
    predictors: tuple[str, ...] = ()
    measuring: Measuring = Measuring()
    stopping: Stopping = Stopping()
    replacing: Replacing = Replacing()
    grid: DesignGrid | None = None
    jobs: tuple[NamedJob, ...] = ()
    arm_order: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by pair id; else they take turns

    def to_dict(self) -> dict[str, Any]:
        """The design as JSON values, checked against its schema."""
        document = {key: value for key, value in document_of(self).items() if value not in ([], {}, "")}
        if self.imported:  # what its runs do not show is unknown, and not at our defaults
            del document["stopping"]
            document["measuring"] = {"steps": self.measuring.steps}
            if self.replacing == Replacing():
                del document["replacing"]
        _checked(document, "the design")
        return document


def read_protocol(path: Path) -> Protocol:
    """A `protocol.json`, however it was saved."""
    return parse_protocol(read_bytes(path, stored=True), str(path))[0]


def parse_protocol(data: bytes, name: str) -> tuple[Protocol, Any]:
    """The design in a file's bytes, and its JSON value. `name` is for messages."""
    document = parse_json(decode(data, name), name)
    return _checked(document, name), document


def prompts_digest(protocol: Protocol) -> str | None:
    """The hash of the user's own prompts, if the design names a file of them."""
    data = protocol.measuring.data
    if data is None or data == SYNTHETIC or data in HUB_SOURCES:
        return None
    if sha256 := file_digest(Path(data)):
        return sha256
    raise InputError(f"the design's prompts, {data}, are neither a file, a workload nor {SYNTHETIC}.")


def _checked(document: Any, name: str) -> Protocol:
    protocol = from_document(Protocol, document, "protocol", name)
    try:
        canonical(document)
    except InputError as error:
        raise InputError(f"{name} could not be sealed: {error}") from None
    return protocol
