"""How vLLM lays full attention, sliding windows and recurrent state out in one pool of equal pages.

From `v1/core/kv_cache_utils.py`, `v1/kv_cache_interface.py` and `model_executor/models/config.py`.
"""

import math
from typing import Literal, NamedTuple

from vrambench.catalog.versions import Release, release_of
from vrambench.memory.terms import ELEMENT_BYTES, MIB
from vrambench.spec import Job
from vrambench.spec.layers import LayerCache

_BLOCK_TOKENS = 16
_Checkpoints = Literal["none", "align", "all"]  # vLLM's `mamba_cache_mode`


class Pages(NamedTuple):
    """Layers form groups of one kind and size. A block is one page in each layer of a group."""

    block_bytes: float
    block_tokens: int
    groups: int
    sequence_blocks: int  # for one sequence of the greatest length, over all groups
    sequence_mib: float  # the same, as the start-up check counts it
    states_mib: float = 0  # what `max_num_seqs` recurrent states need, where start-up insists on them

    def logged_tokens(self, room_mib: float, context: int, release: Release) -> int:
        """The log's "GPU KV cache size". From 0.20.1 it is the concurrency times the context."""
        blocks = max(0, int(room_mib * MIB / self.block_bytes))
        if (
            release >= (0, 20, 1)
            and self.groups * math.ceil(context / self.block_tokens) != self.sequence_blocks
        ):
            return blocks * context // self.sequence_blocks
        return blocks // self.groups * self.block_tokens


def pages_of(job: Job, context: int) -> Pages:
    """The pool of the fullest GPU."""
    rollout, shape, release = job.rollout, job.model, release_of(job.versions.vllm)
    element, stages = ELEMENT_BYTES[rollout.dtype], rollout.pipeline_parallel
    kinds = [
        kind._replace(layers=math.ceil(kind.layers / stages))
        for kind in shape.caches(rollout.tensor_parallel)
    ]
    if release < (0, 9, 1):  # no hybrid manager: a window's layers keep every token
        kinds = [kind._replace(window=0) for kind in kinds]
    token_bytes = max((kind.token_elements for kind in kinds), default=0)
    token_bytes *= 1 if rollout.kv_cache_dtype == "fp8" else element
    state_element = 4 if shape.fp32_state else element
    state_bytes = max(
        (kind.conv_elements * element + kind.state_elements * state_element for kind in kinds), default=0
    )
    # Attention's blocks grow until a page holds one recurrent state.
    mode = _checkpoints(job, release)
    unit = math.lcm(_BLOCK_TOKENS, shape.scan_chunk) if mode == "all" else _BLOCK_TOKENS
    tokens = unit * max(1, math.ceil(state_bytes / (unit * token_bytes))) if token_bytes else context
    page_bytes = max(1, tokens * token_bytes, state_bytes)

    size = _group_size([kind.layers for kind in kinds] or [1], release)
    # From 0.26 the check allows for the two batches that asynchronous scheduling has in flight.
    in_flight = rollout.max_batched_tokens * (2 if release >= (0, 26) else 1)
    # Narrower layers have longer blocks, so that all pages are equal (`unify_kv_cache_spec_page_size`).
    widest = max((kind.token_elements for kind in kinds), default=0)
    longer = [widest // kind.token_elements if kind.token_elements else 1 for kind in kinds]
    pages = [
        _sequence_pages(kind, context, tokens * times, in_flight, mode)
        for kind, times in zip(kinds, longer, strict=True)
    ]
    groups = [math.ceil(kind.layers / size) for kind in kinds]
    blocks = sum(number * each for number, each in zip(groups, pages, strict=True))
    # Until 0.14 the check overlooks the layers that pad a group.
    unpadded = sum(kind.layers * each for kind, each in zip(kinds, pages, strict=True))
    checked = blocks * size if release >= (0, 14) else unpadded
    states = 0.0
    if state_bytes and release >= (0, 19) and not rollout.enforce_eager:
        states = rollout.max_num_seqs * size * page_bytes  # full graphs need a block for each sequence
    elif release < (0, 10, 2):  # the V0 engine allocates every sequence's state apart from its pages
        states = rollout.max_num_seqs * shape.recurrent_layers * state_bytes / stages
    return Pages(
        size * page_bytes, tokens, sum(groups) or 1, blocks or 1, checked * page_bytes / MIB, states / MIB
    )


def _checkpoints(job: Job, release: Release) -> _Checkpoints:
    """Which past states prefix caching keeps: Mamba-2's at every block, or a sequence's last."""
    if not (job.rollout.prefix_caching and job.model.recurrent_layers):
        return "none"
    if job.model.mamba_layers and (0, 11, 1) <= release < (0, 28):
        return "all"
    return "align" if release >= (0, 15) else "none"


def _group_size(layers: list[int], release: Release) -> int:
    """The rarest kind's layers, or the commonest's where that pads less."""
    near = 1.5 if release >= (0, 18) else 1.25 if release >= (0, 12) else 1
    return max(layers) if max(layers) < near * min(layers) else min(layers)


def _sequence_pages(kind: LayerCache, context: int, tokens: int, in_flight: int, mode: _Checkpoints) -> int:
    if kind.window:  # it need not begin at the start of a block
        return math.ceil(min(kind.window - 1 + in_flight, context) / tokens) + 1
    if kind.token_elements or mode == "all":
        return math.ceil(context / tokens)
    return 2 if mode == "align" else 1
