"""The figures that no source gives, their round priors, and the sets of them that were fitted to runs."""

import json
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from vrambench.catalog.versions import TITLES, release_of
from vrambench.files.locations import bundled
from vrambench.memory.terms import EXACT, Terms
from vrambench.spec import Device, Job, Logged, PublicRun, Stage, Versions, codec

SHIPPED_FILE = ("baselines", "constants.json")


class Prior(NamedTuple):
    """A constant's value before any run, and how far from that it may plausibly be."""

    value: float
    spread: float
    meaning: str


PRIORS = {
    "contexts": Prior(1500, 300, "MiB: the contexts and communicators of the trainer and of vLLM"),
    "engine_workspace": Prior(500, 400, "MiB: what vLLM allocates outside its budget"),
    "engine_residue": Prior(500, 400, "MiB: what vLLM pays from its budget, and keeps while asleep"),
    "trainer_kernels": Prior(0, 400, "MiB: kernels and workspaces that the trainer's first step loads"),
    "tensor_parallel_buffers": Prior(500, 500, "MiB: vLLM's own communicators"),
    "graph_overhead": Prior(0.5, 0.2, "MiB for each layer of each captured graph"),
    "graph_buffers": Prior(0.2, 0.2, "the same, for each 4,096 of hidden size"),
    "profiled_activations": Prior(1, 0.4, "factor: the activations that vLLM takes from its budget"),
    "discarded_head": Prior(1, 0.2, "factor: the output head that vLLM builds before tying it"),
    "sampler_warm_up": Prior(3.7, 0.3, "copies of the fp32 logits of max_num_seqs sequences"),
    "warm_up_cache": Prior(0.5, 1.5, "further copies of them that the warm-up leaves in the cache"),
    "prefill_activations": Prior(1.5, 0.5, "factor: activations of a prefill"),
    "sampler_cache": Prior(10, 8, "copies of the running sequences' logits left in the cache, at 256"),
    "holes": Prior(1, 0.05, "factor: the fragmentation that FSDP1's wrapping leaves"),
    "gathered_weights": Prior(1, 0.3, "factor: gathered units"),
    "forward_activations": Prior(1, 0.2, "factor: a pass without gradients"),
    "update_cache": Prior(0, 0.3, "share of a layer's blocks that stay cached beside the logits"),
    "update_layers": Prior(1, 0.2, "factor: a layer's backward pass"),
    "unsharded_gradients": Prior(1, 0.2, "factor: gradients whose synchronisation is deferred"),
    "sync_clones": Prior(1, 0.05, "factor: clones of the shards in the weight sync"),
    "sync_gather": Prior(1, 0.1, "factor: the root unit gathered in the weight sync"),
    "sync_bucket": Prior(1, 0.1, "factor: the transfer bucket"),
    "cache_inherited": Prior(1, 0.2, "factor: the fullest pass so far, as the update finds it in the cache"),
    "reload_cache": Prior(0, 0.3, "share of offloaded shards still cached when they return"),
    "shards_kept": Prior(0, 0.5, "share of offloaded shards still held when vLLM wakes"),
    "cache_kept": Prior(0, 0.5, "share of the trainer's freed memory still held when vLLM wakes"),
}


@dataclass(frozen=True, slots=True)
class Software:
    """A framework and a rollout engine, each with its major and minor version where that is known."""

    framework: str
    engine: str
    framework_release: tuple[int, ...] = ()
    engine_release: tuple[int, ...] = ()

    def __str__(self) -> str:
        parts = {self.framework: self.framework_release, self.engine: self.engine_release}
        titles = " and ".join(library_title(name, release) for name, release in parts.items())
        return titles if any(parts.values()) else f"{titles} of unknown versions"

    def distance(self, other: "Software | None") -> tuple[bool, bool, int]:
        """Whether the frameworks differ, whether the engines do, and by how many minor releases."""
        other = other or self
        pairs = (self.framework_release, other.framework_release), (self.engine_release, other.engine_release)
        steps = sum(abs(a - b) * size for pair in pairs for a, b, size in zip(*pair, (100, 1), strict=False))
        return self.framework != other.framework, self.engine != other.engine, steps


def library_title(name: str, release: tuple[int, ...]) -> str:
    """Such as `vLLM 0.24`."""
    return f"{TITLES.get(name, name)} {'.'.join(map(str, release[:2]))}".rstrip()


def software_of(job: Job) -> Software:
    """The libraries that a job runs on. One that is installed and unused does not count."""
    return _software(job.framework, job.rollout.engine, job.versions)


@lru_cache(maxsize=256)
def _software(framework: str, engine: str, versions: Versions) -> Software:
    found = versions.of(framework), versions.of(engine)
    return Software(framework, engine, *((*release_of(each), 0)[:2] if each else () for each in found))


@dataclass(frozen=True)
class Coverage:
    """What was measured on one kind of GPU. It says how sure a forecast is, and never changes its peak."""

    vendor: str
    versions: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()
    largest: dict[str, float] = field(default_factory=dict)
    setups: tuple[str, ...] = ()  # model size, GPU count and adaptation


@dataclass(frozen=True)
class Stack:
    """The constants of some software on a vendor's GPUs, or on one GPU. One not listed has its prior."""

    values: dict[str, float] = field(default_factory=dict)
    interval_scale: float = 2.0  # held-out errors, in units of the spread that `memory.uncertainty` assigns
    runs: int = 0
    software: Software | None = None  # None: any
    hardware: str | None = None  # a vendor or a GPU's name; None: its key in `Constants.stacks`
    # Of a local profile's stack: what it measured, and the most that it lowered a measured job's forecast.
    coverage: Coverage | None = None
    lowered_mib: float | None = None

    @cached_property
    def factors(self) -> dict[str, float]:
        """What each term is multiplied by."""
        return {EXACT: 1.0} | {name: prior.value for name, prior in PRIORS.items()} | self.values


@dataclass(frozen=True)
class Crash:
    """The stage that a logged crash is blamed on, and what that was forecast to need."""

    stage: Stage
    need_mib: float
    general: bool  # whether it was near enough to its forecast to say something of smaller jobs


@dataclass(frozen=True)
class Lesson:
    """How one of the user's training logs differed from its forecast. `memory.lessons` applies it."""

    job: Job  # with the lengths and the number of steps that the log shows
    logged: Logged
    general: bool  # whether its figures say something of other jobs
    excess: float | None = None  # of the counter, as a share of the tensors forecast beside the engine's pool
    spread: float = 1.0  # the forecast's standard deviation, likewise
    cache_excess_mib: float | None = None
    crash: Crash | None = None


@dataclass(frozen=True)
class FieldFit:
    """What public logs add to the measured runs. Without any, the cache is taken to grow by half."""

    coverage: dict[str, Coverage] = field(default_factory=dict)  # by GPU name
    error_share: float = 0.05  # a standard deviation, for a job that only logs reach
    # Shares of what the allocator could hold in its cache, without and with expandable segments.
    cache_growth: float = 0.5
    expandable_cache_growth: float = 0.5
    runs: tuple[PublicRun, ...] = ()


@dataclass(frozen=True)
class TimeFit:
    """The constants of `timing`, fitted to some runs' stage times. One not listed has its prior."""

    values: dict[str, float] = field(default_factory=dict, hash=False)
    spread: float = 0.5  # of the logarithm of a step's time, on runs that were left out
    runs: int = 0
    traits: tuple[str, ...] = ()  # what those runs used


@dataclass(frozen=True)
class Constants:
    """Everything that a forecast takes from measurements."""

    name: str = "priors"
    stacks: dict[str, Stack] = field(default_factory=dict)
    coverage: dict[str, Coverage] = field(default_factory=dict)  # by GPU name
    logs: FieldFit = FieldFit()
    lessons: tuple[Lesson, ...] | None = None  # of a local profile
    time: dict[str, TimeFit] | None = None  # under "any", and by GPU name

    def stack(self, job: Job) -> Stack:
        """The nearest constants: of the job's GPU, else its vendor's, else NVIDIA's, else the priors.

        A GPU's own serve no other framework or engine. Other versions inherit their values, but neither
        their evidence nor a narrower interval, and not if the vendor's were measured for just that case.
        """
        software, device = software_of(job), job.device
        general = self._nearest(device.vendor, software) or self._nearest("nvidia", software) or _UNFITTED
        local = self._nearest(device.name, software)
        if local is None or any(software.distance(local.software)[:2]):
            return general
        if local.software is None or local.software == software:
            return local
        # Runs of unknown versions may have been of the job's own.
        if local.software.framework_release and general.software == software and device.name in self.coverage:
            return general
        return replace(local, interval_scale=max(local.interval_scale, general.interval_scale), coverage=None)

    def _nearest(self, hardware: str, software: Software) -> Stack | None:
        found = [stack for key, stack in self.stacks.items() if (stack.hardware or key) == hardware]
        if len(found) > 1:
            found.sort(key=lambda s: (software.distance(s.software), s.software != software, -s.runs))
        return found[0] if found else None

    def to_dict(self) -> dict[str, Any]:
        """The constants as JSON values."""
        return {"format_version": 1, **codec.encode(self)}

    @classmethod
    def from_dict(cls, document: dict[str, Any], place: str) -> "Constants":
        """The constants that `to_dict` wrote. `place` names them in messages."""
        own = ("name", "stacks", "coverage", "logs", "lessons", "time")
        return codec.decode(cls, {key: document[key] for key in own if key in document}, place)


_UNFITTED = Stack()


def bare_context_mib(device: Device) -> float:
    """One CUDA context with no communicator. Public start-ups show 100 to 230 MiB on a T4 or L4, else 450."""
    return min(0.011 * device.usable_mib, 500)


def prior_mib(terms: Terms) -> float:
    """The sum of some terms before any fit, for what must be sized while the timeline is built."""
    return sum([mib * _UNFITTED.factors[constant] for _, mib, constant in terms])


@cache
def shipped() -> Constants:
    """The constants fitted to the bundled release."""
    return Constants.from_dict(json.loads(bundled(*SHIPPED_FILE).read_text(encoding="utf-8")), "constants")
