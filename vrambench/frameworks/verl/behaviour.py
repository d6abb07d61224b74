"""What each release of verl does with memory.

From `workers/engine/fsdp/transformer_impl.py`, `utils/fsdp_utils.py` and the workers before them.
"""

from vrambench.catalog.versions import release_of
from vrambench.memory.behaviour import Behaviour
from vrambench.memory.heads import WholeLogits
from vrambench.spec import Stage

VERL_TIMERS = {
    "gen": Stage.ROLLOUT,
    "old_log_prob": Stage.OLD_LOGPROB,
    "ref": Stage.REFERENCE_LOGPROB,
    "values": Stage.CRITIC_VALUES,
    "update_critic": Stage.CRITIC_UPDATE,
    "update_actor": Stage.ACTOR_UPDATE,
    "save_checkpoint": Stage.CHECKPOINT,
    "update_weights": Stage.WEIGHT_SYNC,
    "testing": Stage.VALIDATION,
}

# The build that RLVRAMBench measured calls itself 0.10.0.dev0, but was taken between 0.9.0 and 0.9.1 and
# allocates as 0.9.0 does. That is also the cautious reading for any other build of that name.
_SNAPSHOTS = {"0.10.0.dev0": "0.9.0"}


def verl_behaviour(version: str | None) -> Behaviour:
    """What a version of verl does."""
    release = release_of(_SNAPSHOTS.get(version or "", version))
    return Behaviour(
        head=WholeLogits(
            "in_place" if release < (0, 9) else "always" if release < (0, 9, 1) else "unless_one"
        ),
        engine_in_own_process=release >= (0, 7, 1),
        host_mib_per_gpu=8000,
        host_mib_per_node=8000,
        pads_to_caps=release < (0, 8),
        # `ray_trainer.py` sorts. The V1 trainer does not, but takes responses in the order in which they
        # finished (`v1/replay_buffer.py`), which is nearly that.
        sorts_by_length=release >= (0, 6, 1),
        keeps_token_budget=release >= (0, 9, 1),
        balances_work=release >= (0, 6, 1),
        loads_untied_once=True,
        reference_on_host="always" if release >= (0, 2) else "by_option",
        reshards_root="with_several_gpus" if (0, 2) <= release < (0, 8) else "with_shard_group",
        torch_reshards_root=release >= (0, 6),
        defers_gradient_sync=(0, 9) <= release < (0, 9, 1),
        expandable_segments=release >= (0, 6),
        offloads_at_start=release >= (0, 4),
        offloads_for_rollout=release >= (0, 3),
        serves_adapters=True,
        deep_sleep=release >= (0, 6),
        passes_max_num_seqs=release >= (0, 6),
        extends_cache=True,
        bundles_engine=True,
        syncs_fp8_checkpoint=release >= (0, 9),
        empties_cache_before_waking=release[:2] != (0, 8),
        wakes_weights_first=release >= (0, 4),
        exports_state_dict=True,
        stages_shards_for_sync=release < (0, 9, 1),
        sync_bucket=release >= (0, 7, 1),
        releases_cache_for_sync=release >= (0, 9, 1),
        layered_summon_falls_back=release >= (0, 9),
        overlaps_rollout=True,
        frees_fp8_copies=release >= (0, 9),
        with_engine={
            # From `sharding_manager/fsdp_sglang.py` and `rollout/sglang_rollout/`.
            "sglang": {
                "engine_in_own_process": True,
                "serves_adapters": release >= (0, 8),
                "deep_sleep": release < (0, 9),  # then `enable_weights_cpu_backup`
                "wakes_weights_first": release >= (0, 6),
                "sync_bucket": release >= (0, 5),
                "lists_bucket": True,
            }
        },
    )
