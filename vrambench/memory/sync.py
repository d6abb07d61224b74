"""What sending the trainer's weights to vLLM takes, beside the shards and the engine's own weights."""

from vrambench.catalog.behaviour import verl_behaviour
from vrambench.memory.networks import Network, footprint
from vrambench.memory.terms import CACHE, EXACT, MIB, Terms
from vrambench.spec import Job, Trainer


def sync_moments(job: Job, trainer: Trainer, actor: Network, *, first: bool) -> list[Terms]:
    """The fullest moments of one transfer."""
    if job.framework == "trl":
        return [_trl_terms(actor)]
    verl, rollout = verl_behaviour(job.versions.verl), job.rollout
    shape, size, master = actor.shape, footprint(actor), actor.master_bytes
    bucket: Terms = [("sync_bucket", rollout.bucket_mib, "sync_bucket")] if verl.sync_bucket else []
    largest = shape.largest_tensor_parameters * master / MIB
    adapters_only = bool(actor.lora_rank) and not trainer.lora_merge
    sends_base = not adapters_only or (first and rollout.load_format.startswith("dummy"))
    # Adapters are gathered whole on every rank, and vLLM takes a half-precision copy of them.
    adapters: Terms = [("sync_copies", size.trainable * (master + 2) / MIB, EXACT)] if adapters_only else []

    if actor.strategy == "fsdp2":
        # One tensor at a time is gathered and laid out again.
        return [[*bucket, *adapters, ("sync_copies", 2 * largest if sends_base else 0, EXACT)]]

    root = size.root_parameters * master / MIB
    if first and not trainer.param_offload:
        # The first use of a unit allocates its half-precision buffer too, only to free it.
        gather: Terms = [("sync_gather", root, "sync_gather"), (CACHE, size.root_mib, "sync_gather")]
    else:
        gather = [("sync_gather", root, "sync_gather")]
    holes = 0 if trainer.param_offload else size.holes_mib

    if not adapters_only:
        # The sharded state dict is a clone of the shards.
        clones: Terms = [("sync_copies", max(0.0, size.weights_mib - holes), "sync_clones")]
        merging = [("sync_gather", size.parameters * master / MIB, EXACT)] if actor.lora_rank else []
        return [[*clones, *gather], [*clones, *bucket, ("sync_gather", largest, EXACT)], merging]
    if not rollout.layered_summon or (first and sends_base):
        whole = size.parameters * master / MIB if actor.group > 1 else 0
        return [
            [("sync_gather", whole, EXACT), *adapters],
            [*bucket, ("sync_copies", largest * sends_base, EXACT)],
        ]
    if verl.layered_summon_falls_back:
        layers = (shape.parameters - size.root_parameters) * master / actor.group / MIB
        return [[("sync_copies", max(0.0, layers - holes), "sync_clones")], gather, [*bucket, *adapters]]
    return [[("sync_gather", shape.layer_parameters * master / MIB, EXACT), *adapters], [*bucket, *adapters]]


def _trl_terms(actor: Network) -> Terms:
    """TRL loads vLLM's weights one tensor at a time. An adapter is merged first, which gathers everything."""
    shape = actor.shape
    if actor.sharded and actor.lora_rank and actor.strategy == "zero3":
        return [("sync_gather", footprint(actor).parameters * actor.compute_bytes / MIB, EXACT)]
    tensor = (
        shape.largest_tensor_parameters if actor.sharded else shape.layer_parameters * bool(actor.lora_rank)
    )
    return [("sync_gather", tensor * actor.master_bytes / MIB, EXACT)]
