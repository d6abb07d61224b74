"""How `measure` starts a framework. One without a `launcher` attribute is read-only."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple, Protocol

from vrambench.config.settings import Setting, Source
from vrambench.errors import InputError
from vrambench.frameworks.inputs import JobRequest
from vrambench.memory.behaviour import FRAMEWORKS
from vrambench.spec import Device, Job, Reading

STUDY_FRAMEWORK = "verl"
# In the order in which problems are listed. All are known to every framework, so one skip list serves all.
_CHECKS = "packages versions driver compiler flash_attn cpus host_memory disk model data settings"
CHECKS = tuple(_CHECKS.split())
AS_A_COMMAND = "vrambench measure --output DIR -- COMMAND"


@dataclass(frozen=True, slots=True)
class Problem:
    """What a check finds. One that does not stop the launch is a warning."""

    what: str
    fix: str = ""
    stops: bool = True
    check: str = ""

    def __str__(self) -> str:
        return f"{self.what} {self.fix}".strip()


@dataclass(frozen=True, slots=True)
class LaunchContext:
    """A job, and what one attempt at it is given. In a dry run the id, scratch and port are placeholders."""

    job: Job  # as it will run; `job.schedule.steps` is when to stop
    command: tuple[str, ...]  # the user's own, if the launcher runs that
    unknown: tuple[str, ...]  # sentences on its values that only running the script would tell
    seed: int | None
    model: Path | None  # with random weights; None leaves the job's own
    prompts: Path | None  # a Parquet file; None leaves the job's own
    marking: dict[str, str]  # the variables that a process needs to mark stages; those started here have them
    work: Path  # removed afterwards, for checkpoints
    scratch: Path  # removed afterwards, and short enough for sockets
    port: int
    cpus: int  # on each node
    here: bool  # else it is for a node that cannot be seen from here
    drivers: dict[str, str] | None  # None without the GPUs
    variables: dict[str, str]  # the environment so far


@dataclass(frozen=True, slots=True)
class Launch:
    """A command, and what the checks need to know of it."""

    command: tuple[str, ...]
    variables: dict[str, str | None] = field(default_factory=dict)  # None unsets one
    model: str | None = None  # the Hub id or folder that it loads, where that is known
    on_gpus: bool = True
    shares_memory: bool = True  # among its processes, and compiles kernels
    saves_only_adapters: bool = False


class ClusterNode(NamedTuple):
    """One node of a Slurm allocation. Only the head has a `scratch` folder."""

    address: str  # the head's, as `host:port`
    token: Path  # a secret that all the nodes share
    gpus: int
    cpus: int
    scratch: Path | None = None


class Cluster(Protocol):
    """What a job on several nodes runs on."""

    def start(self, node: ClusterNode) -> Launch:
        """The command that starts a node's daemons and returns."""

    def client_variables(self, node: ClusterNode) -> dict[str, str]:
        """Those by which a job finds the cluster."""

    def on_each_node(self, nodes: int, command: Sequence[str]) -> list[str]:
        """A command that runs the sampler's on each GPU node, and speaks as one sampler does. It passes the
        line of JSON on with `node` and `root_pid`, the parent of the job's processes there."""


class FrameworkLauncher:
    """Only `launch` must be written. Its command marks stages and steps with `frameworks.marks`."""

    cluster: Cluster | None = None
    runs_own_command = False  # else the job is rebuilt from what was read, so what is unmodelled is left out
    data_options: tuple[str, ...] = ()  # those that prepared prompts replace, the training set's first
    replaced_options: tuple[str, ...] = ()  # a measurement sets these itself, or they only label it

    def launch(self, context: LaunchContext) -> Launch:
        """The exact command. Nothing is written, so this also serves a dry run."""
        raise NotImplementedError

    def checks(self, context: LaunchContext, launch: Launch) -> Mapping[str, Iterable[Problem]]:
        """By the name of a check. A generator is not run if the user skips that check."""
        return {}

    def command_line(self, job: Job, source: Source, settings: Sequence[Setting]) -> Sequence[str]:
        """The user's entry point, a module or a script, and then these settings as its arguments."""
        return (source.entry,)

    def cpus(self, job: Job, command: Sequence[str]) -> int:
        """The fewest with which a node can start."""
        return 1

    def needs_checkpoint(self, job: Job) -> bool:
        """Whether random weights must be on disk before a run on GPUs, and not only their configuration."""
        return True

    def prompt_columns(self, index: int) -> dict[str, object]:
        """What a row of prepared prompts has besides `prompt`, a list of chat messages."""
        return {}

    def read_level(self, asked: JobRequest) -> Reading:
        """A level of the study, `asked.config`, on this framework and the installed libraries."""
        raise InputError(f"the study's levels are not defined for {asked.framework}. Name the job's file.")

    def rehearsal(self, job: Job, host: Device, *, keep_model: bool) -> Job:
        """The small job that stands in for this one on the CPU."""
        raise InputError(f"{job.framework} has no rehearsal on the CPU. Leave out --device cpu.")


def launcher_of(framework: str) -> FrameworkLauncher:
    """A framework's `launcher` is one, or names one as `module:name`, so that it is imported only now."""
    known = FRAMEWORKS[framework]
    given = getattr(known, "launcher", None)
    if given is None:
        raise InputError(
            f"{known.title} jobs can be forecast, but vrambench cannot launch them. "
            f"Measure your own command instead, which works for any framework: {AS_A_COMMAND}"
        )
    launcher: FrameworkLauncher = resolve_name(given) if isinstance(given, str) else given
    return launcher
