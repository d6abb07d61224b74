"""What a user asks about, and the same once the file, model, GPU and versions are looked up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any

from vrambench.catalog.workloads import Workload
from vrambench.config.settings import Setting, Source
from vrambench.spec import Device, Job, ModelShape, Reading, Versions

if TYPE_CHECKING:
    from vrambench.logs.run import RunLog


@dataclass(frozen=True)
class JobRequest:
    """A file, flags and overrides that describe one job. Flags and overrides win over the file.

    A memory size is text as on the command line (`"80GB"`), or a number of MiB.
    """

    source: str | PathLike[str] | None = None  # "-" is standard input; with `text`, only a name for messages
    text: str | None = None
    overrides: tuple[str, ...] = ()
    gpu: str | None = None
    gpu_memory: str | int | None = None
    gpus: int | None = None  # over all nodes
    model: str | None = None
    config: str | None = None
    workload: str | None = None
    verl_version: str | None = None
    vllm_version: str | None = None
    trl_version: str | None = None
    host_memory: str | int | None = None  # per node
    already_used: str | int | None = None
    margin: str | int | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    framework: str | None = None
    generation_only: bool = False
    framework_version: str | None = None  # of whichever framework the job is
    runs_here: bool = False  # so installed versions win over those of its log or repository
    run: "RunLog | None" = None  # a log that has been read; it gives the settings too, unless `text` does
    sglang_version: str | None = None
    script_flags: Sequence[str] = ()  # those after a Python script's name

    @property
    def versions(self) -> Versions:
        """Those that are named by library."""
        own = self.verl_version or None, self.trl_version or None, self.vllm_version or None
        return Versions(*own, others=(("sglang", self.sglang_version),) if self.sglang_version else None)

    @property
    def describes_job(self) -> bool:
        """Whether there is anything to read: a file, a level of the study, a model or overrides."""
        return bool(self.source or self.text is not None or self.config or self.model or self.overrides)


@dataclass(frozen=True, slots=True)
class Inputs:
    """All that a framework's reader needs. Reading it again, with more overrides, is quick."""

    source: Source
    model: ModelShape
    device: Device
    versions: Versions
    overrides: tuple[Setting, ...] = ()
    gpus: int | None = None
    local_gpus: int = 0  # where the job is for this machine's cards
    workload: Workload | None = None
    study: bool = False
    generation_only: bool = False
    named_model: str | None = None  # by --model, as it was typed
    run: "RunLog | None" = None

    @property
    def settings(self) -> Source:
        """The source with the overrides on top."""
        return self.source.extended(self.overrides)

    def job(self, gpus: int, nodes: int, **parts: Any) -> Job:
        """The job of this model, GPU and versions, with the parts that a reader made."""
        framework = self.source.framework or ""
        return Job(framework, self.model, self.device, gpus, versions=self.versions, nodes=nodes, **parts)


@dataclass(frozen=True, slots=True)
class SourcedReading(Reading):
    """A reading that keeps its inputs, so that changes can be written in the user's own terms."""

    inputs: Inputs | None = field(default=None, compare=False, repr=False)

    @property
    def run(self) -> "RunLog | None":
        """All that the log shows, where the input is one."""
        return self.inputs.run if self.inputs else None
