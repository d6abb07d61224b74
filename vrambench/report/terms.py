"""How the terms of a forecast are named and grouped for people."""

from typing import NamedTuple


class Group(NamedTuple):
    """Terms that share a colour in a bar."""

    title: str
    letter: str
    colour: str
    terms: tuple[str, ...]


_OVERHEAD = Group("overhead", "o", "#8a8a8a", ())
GROUPS = (
    _OVERHEAD,
    Group(
        "trainer weights",
        "W",
        "#0072b2",
        ("weights", "reference_weights", "reference_root", "gathered_weights", "loading"),
    ),
    Group("optimizer", "P", "#cc79a7", ("optimizer_state", "optimizer_step")),
    Group("gradients", "G", "#8f6fd0", ("gradients", "unsharded_gradients")),
    Group("vLLM weights", "V", "#009e73", ("vllm_weights", "discarded_head")),
    Group("KV cache", "K", "#56b4e9", ("kv_cache", "vllm_reservation")),
    Group("activations", "A", "#e69f00", ("saved_activations", "layer_activations", "prefill_activations")),
    Group("logits", "L", "#d55e00", ("logits", "sampler")),
    Group("weight sync", "S", "#b8a500", ("sync_bucket", "sync_copies", "sync_gather")),
    Group("cached", "c", "#b5b5b5", ("allocator_cache", "allocator_holes", "trainer_cache")),
)
_GROUP_OF = {name: group for group in GROUPS for name in group.terms}
_SPOKEN = {
    "allocator_cache": "freed, still in PyTorch's cache",
    "allocator_holes": "stranded by FSDP's wrapping",
    "contexts": "GPU contexts and communicators",
    "cuda_graphs": "CUDA graphs",
    "discarded_head": "output head that vLLM builds, then ties",
    "driver": "reserved by the driver",
    "kernels": "trainer kernels and workspaces",
    "kv_cache": "KV cache",
    "loading": "the unit being wrapped",
    "reference_root": "the reference's embedding and head, left gathered",
    "sampler": "vLLM's sampler",
    "sync_copies": "copies for the weight sync",
    "sync_gather": "gathered weights in full precision",
    "trainer_cache": "freed by the trainer, not yet returned",
    "vllm_reservation": "vLLM's budget, which must be free",
    "vllm_weights": "vLLM's weights",
    "vllm_workspace": "vLLM's workspaces",
    "weights": "trainer's weights",
}


def group_of(term: str) -> Group:
    """The group that a term is drawn in."""
    return _GROUP_OF.get(term.removeprefix("critic_"), _OVERHEAD)


def spoken(term: str) -> str:
    """A term's name in plain words."""
    return _SPOKEN.get(term, term.replace("_", " "))
