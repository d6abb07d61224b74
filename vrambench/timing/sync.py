"""Between generating and training: the engine sleeps, wakes and is sent the new weights."""

import math

from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.terms import ELEMENT_BYTES, MIB
from vrambench.memory.trainers import TrainerBackend
from vrambench.spec import Job
from vrambench.timing.constants import TimeConstants
from vrambench.timing.hardware import LARGEST_NODE, Hardware
from vrambench.timing.passes import Network
from vrambench.timing.rollout import serves_adapters

_WAKING_SHARE = 0.25  # of the round trip: going to sleep must also allocate the host's pinned memory
_BUCKET_S = 0.02  # a bucket's round trip between two processes


def sleep_s(job: Job, gpu: Hardware, known: TimeConstants) -> tuple[float, float]:
    """Going to sleep, and waking. At level 1 the weights go to the host and come back."""
    rollout = job.rollout
    if not (rollout.sleep and rollout.colocated):
        return 0.0, 0.0
    behaviour = behaviour_of(job)
    deep = behaviour.deep_sleep and not serves_adapters(job) and job.trainer is not None
    ways = rollout.tensor_parallel * rollout.pipeline_parallel
    copies = (rollout.sleep_level or (2 if deep else 1)) == 1 and not behaviour.shares_engine_weights
    trip_s = copies * 2 * job.model.parameters * ELEMENT_BYTES[rollout.dtype] / ways / gpu.host
    return known.sleep_s + (1 - _WAKING_SHARE) * trip_s, known.sleep_s + _WAKING_SHARE * trip_s


def sync_s(job: Job, backend: TrainerBackend, actor: Network, gpu: Hardware, known: TimeConstants) -> float:
    """Every rank gathers each tensor whole, and its engine keeps a slice. More GPUs do not shorten that."""
    role, rollout = actor.role, job.rollout
    if serves_adapters(job):
        size, tensors = role.adapters * role.master_bytes, 2 * actor.adapted
        seconds = 0.0
        if backend.copies_adapted_model(job):
            seconds = role.parameters * role.master_bytes / (known.host_copy_gb_s * 1e9)
        elif actor.gathered:  # the adapters lie among the base's shards
            calls = role.shape.layers if rollout.layered_summon else 1
            seconds = gpu.ring_s(role.parameters * role.master_bytes, role.group) + calls * _BUCKET_S
    else:
        size = role.parameters * role.compute_bytes
        tensors = actor.work.tensors + 2 * actor.adapted  # adapters are merged, and taken out again
        spread = role.group if actor.gathered else job.gpus if actor.weights < 0.9 * size else 1
        seconds = gpu.ring_s(size, spread)
    seconds += tensors * known.sync_tensor_s + size / (known.sync_gb_s * 1e9)
    if behaviour_of(job).sync_bucket:
        seconds += min(tensors, math.ceil(size / MIB / max(1, rollout.bucket_mib))) * _BUCKET_S
    seconds += (rollout.sync_groups - 1) * _BUCKET_S
    if rollout.pool_gpus or not rollout.colocated:  # one rank broadcasts them
        near = job.gpus + (rollout.pool_gpus or 1) <= LARGEST_NODE and job.nodes == 1
        seconds += size / (gpu.link if near else gpu.network)
    moved = actor.weights * rollout.offloads_model + actor.optimizer * rollout.offloads_optimizer
    seconds += 2 * moved / gpu.host
    if role.cpu_offload:
        seconds += actor.weights / gpu.stream
    elif role.param_offload:
        seconds += (1 + backend.stages_for_sync(job, role)) * actor.weights / gpu.host
    return seconds
