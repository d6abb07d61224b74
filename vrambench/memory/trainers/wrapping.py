"""The fragmentation that wrapping a model in FSDP1 leaves.

Each unit is moved to the GPU, broadcast from rank 0, flattened and cut to its shard. The shard lands in a
freed broadcast or flattening buffer, and pins that whole segment. Replaying those allocations
(`torch/distributed/fsdp/_init_utils.py`, `_flat_param.py`) gives the size of the gaps.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache

from vrambench.memory.terms import MIB
from vrambench.memory.trainers.allocator import Block, CachingAllocator
from vrambench.spec import ModelShape

_BUCKET_BYTES = 250 << 20  # PARAM_BROADCAST_BUCKET_SIZE
_BUCKETS_IN_FLIGHT = 2  # broadcast_coalesced, in torch/csrc/distributed/c10d/comm.cpp
_MODULE_ORDER = ("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "gate_proj", "up_proj", "gate_up_proj")


@lru_cache(maxsize=512)
def fragmentation_mib(shape: ModelShape, group: int, element_bytes: int) -> float:
    """Reserved memory that no tensor uses and that `empty_cache` cannot return."""
    allocator = CachingAllocator()
    layer = [elements * element_bytes for elements in _layer_tensors(shape)]
    embedding, norm = shape.embedding_parameters * element_bytes, shape.hidden_size * element_bytes
    root = [embedding, norm] if shape.tied_embeddings else [embedding, norm, embedding]
    root += [shape.layer_embedding_parameters * element_bytes] * bool(shape.layer_embedding_parameters)
    for tensors in [*[layer] * min(shape.layers, 256), root]:
        # verl builds an untied model on the meta device, and empties the cache as it fills each module.
        if not shape.tied_embeddings:
            allocator.empty_cache()
        _wrap(allocator, tensors, group)
    allocator.empty_cache()
    return (allocator.reserved_bytes - allocator.allocated_bytes) / MIB


def _layer_tensors(shape: ModelShape) -> list[int]:
    places = {name: place for place, name in enumerate(_MODULE_ORDER)}
    linears = sorted(shape.linears, key=lambda linear: places.get(linear.name, len(places)))
    tensors = [linear.inputs * linear.outputs for linear in linears]
    rest = shape.layer_parameters - sum(tensors)
    # Experts are two fused tensors, for the gate with the up projection and for the down projection.
    return [*tensors, 2 * rest // 3, rest // 3] if shape.experts else tensors


def _wrap(allocator: CachingAllocator, tensors: Sequence[int], group: int) -> None:
    originals = [allocator.allocate(size) for size in tensors]
    in_flight: deque[Block | None] = deque()
    for bucket in _buckets(tensors):
        if len(in_flight) == _BUCKETS_IN_FLIGHT:
            allocator.release([in_flight.popleft()])
        in_flight.append(allocator.allocate(sum(bucket)) if len(bucket) > 1 else None)
    allocator.release(in_flight)
    flat = allocator.allocate(sum(tensors))
    allocator.allocate(sum(tensors) // group)
    allocator.release([flat, *originals])


def _buckets(tensors: Sequence[int]) -> list[list[int]]:
    buckets: list[list[int]] = [[]]
    for size in tensors:
        if sum(buckets[-1]) >= _BUCKET_BYTES:
            buckets.append([])
        buckets[-1].append(size)
    return buckets
