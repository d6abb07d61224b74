"""How the terms of a forecast are named and grouped for people."""

from typing import NamedTuple

from vrambench.memory.engines import ENGINES
from vrambench.spec import Forecast, Job, Stage


class TermGroup(NamedTuple):
    """Terms that share a colour in a bar. `engine_` stands for the name of the job's engine."""

    title: str
    letter: str
    colour: str
    terms: str


class NamedTerm(NamedTuple):
    group: TermGroup
    name: str
    mib: float
    key: str = ""  # its name, with `engine_` in the place of the engine's own


_OVERHEAD = TermGroup("overhead", "o", "#8a8a8a", "")
GROUPS = (
    _OVERHEAD,
    TermGroup(
        "trainer weights", "W", "#0072b2", "weights reference_weights reference_root gathered_weights loading"
    ),
    TermGroup("reward model", "R", "#7a5c3e", "reward_weights reward_root reward_loading"),
    TermGroup("optimizer", "P", "#cc79a7", "optimizer_state optimizer_step master_weights"),
    TermGroup("gradients", "G", "#8f6fd0", "gradients unsharded_gradients"),
    TermGroup("engine weights", "E", "#009e73", "engine_weights discarded_head"),
    TermGroup("KV cache", "K", "#56b4e9", "kv_cache engine_reservation"),
    TermGroup(
        "activations",
        "A",
        "#e69f00",
        "saved_activations routed_activations layer_activations prefill_activations replayed_routes "
        "vision_activations",
    ),
    TermGroup("logits", "L", "#d55e00", "logits sampler"),
    TermGroup("weight sync", "S", "#b8a500", "sync_bucket sync_copies sync_gather"),
    TermGroup("cached", "c", "#b5b5b5", "allocator_cache allocator_holes trainer_cache"),
)
_GROUP_OF = {name: group for group in GROUPS for name in group.terms.split()}
_SPOKEN = {
    "allocator_cache": "freed, still in PyTorch's cache",
    "allocator_holes": "fragmentation",
    "contexts": "GPU contexts and communicators",
    "cuda_graphs": "CUDA graphs",
    "discarded_head": "output head that {} builds, then ties",
    "driver": "reserved by the driver",
    "engine_reservation": "{}'s gpu_memory_utilization, which must be free",
    "engine_weights": "{}'s weights",
    "engine_workspace": "{}'s workspaces",
    "kernels": "trainer kernels and workspaces",
    "kv_cache": "KV cache",
    "loading": "the unit being wrapped",
    "logged_excess": "beyond the forecast, as your logs showed",
    "reference_root": "the reference's embedding and head, left gathered",
    "reward_kv_cache": "the reward model's KV cache",
    "reward_weights": "the reward model's weights",
    "sampler": "{}'s sampler",
    "sync_copies": "copies for the weight sync",
    "sync_gather": "gathered weights in full precision",
    "trainer_cache": "freed by the trainer, not yet returned",
    "weights": "trainer's weights",
}
_SMALLEST_MIB = 0.5


def named_terms(forecast: Forecast, stage: Stage) -> list[NamedTerm]:
    """A stage's terms in plain words, largest first."""
    terms = [_named(name, mib, forecast.job) for name, mib in forecast.stages[stage].terms.items()]
    return sorted((term for term in terms if term.mib >= _SMALLEST_MIB), key=lambda term: -term.mib)


def _named(name: str, mib: float, job: Job) -> NamedTerm:
    """A plugin's own term goes by its name, in the group of the known term that the name ends in."""
    title, own = ENGINES[job.rollout.engine].title, name.removeprefix(f"{job.rollout.engine}_")
    key, words = name, name.replace("_", " ")
    if own != name:
        key, words = f"engine_{own}", f"{title}'s {own.replace('_', ' ')}"
    parts = key.split("_")
    endings = ("_".join(parts[start:]) for start in range(len(parts)))
    group = next((_GROUP_OF[ending] for ending in endings if ending in _GROUP_OF), _OVERHEAD)
    return NamedTerm(group, _SPOKEN[key].format(title) if key in _SPOKEN else words, mib, key)


def stacked(forecast: Forecast, stage: Stage) -> dict[TermGroup, float]:
    """The MiB of each group that a stage has, in the order in which they are stacked."""
    terms = [_named(name, mib, forecast.job) for name, mib in forecast.stages[stage].terms.items()]
    sizes = {group: sum(term.mib for term in terms if term.group is group) for group in GROUPS}
    return {group: mib for group, mib in sizes.items() if mib > 0}


def groups_in(forecast: Forecast) -> list[TermGroup]:
    """The groups that any stage has."""
    used = {group for stage in forecast.stages for group in stacked(forecast, stage)}
    return [group for group in GROUPS if group in used]
