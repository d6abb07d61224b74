"""A process for each model. The toy's ZeRO-3 shard is 124 MiB of weights, and a headless critic's 92."""

from dataclasses import replace

import pytest

from tests.memory.toy import APART, MODEL, by_name, moments, toy
from vrambench.memory.engines.sglang import default_share
from vrambench.memory.forecast import forecast
from vrambench.memory.host import host_mib
from vrambench.memory.processes import other_pools
from vrambench.memory.roles import Role
from vrambench.memory.timeline import timeline
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import Critic, Device, Stage, State, Versions
from vrambench.spec.job import Resident, RolePool
from vrambench.spec.parallel import Megatron

BUCKET = round(1e9 / 2**20, 6)
CRITIC = Critic(like_actor=True)
REWARD = {"residents": (Resident("reward", MODEL, placement="sharded"),)}
EXPERTS = {"model": replace(MODEL, experts=8, experts_per_token=2, expert_intermediate_size=1024)}


def openrlhf(*changes, version="0.11.2", **trainer):
    versions = Versions(vllm="0.29.0", others=(("openrlhf", version),))
    own = {"framework": "openrlhf", "versions": versions, "rollout.bucket_mib": 1}
    return toy(own, *changes, **{"strategy": "zero3", "master_dtype": "bf16"} | trainer)


def slime(*changes, version="0.3.1", **trainer):
    versions = Versions(others=(("sglang", "0.5.15"), ("slime", version)))
    own = {"framework": "slime", "versions": versions, "rollout.engine": "sglang", "rollout.bucket_mib": 64}
    usual = {"strategy": "megatron", "megatron": Megatron(tensor=2), "sleeps": True}
    return toy(own, *changes, **usual | trainer)


def states(moment):
    names = ("weights", "gradients", "optimizer_state")
    return {name: mib for name, mib in moment.items() if name.endswith(names) and "engine" not in name}


@pytest.mark.parametrize(
    ("settings", "held"),
    [
        ({}, {"weights": 124, "gradients": 124 + BUCKET, "optimizer_state": 744}),
        ({"sleeps": True}, {"weights": 124}),
        ({"optimizer_offload": True}, {"weights": 124, "gradients": BUCKET}),
        ({"optimizer_offload": True, "sleeps": True}, {"weights": 124, "gradients": BUCKET}),
        ({"strategy": "zero2"}, {"weights": 496, "optimizer_state": 744}),
        ({"strategy": "zero1", "shard_group_size": 1}, {"weights": 496, "optimizer_state": 2976}),
    ],
)
def test_what_deepspeed_leaves_beside_a_rollout(settings, held):
    assert states(moments(openrlhf(**settings), Stage.ROLLOUT)[-1]) == pytest.approx(held)


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({}, 124),
        ({"lora_rank": 64}, 124),
        ({"reference_param_offload": True}, None),
        ({"reference_param_offload": True, "strategy": "zero2"}, 496),
    ],
)
def test_the_reference_is_a_model_of_its_own_and_only_stage_3_offloads_it(settings, reference):
    update = moments(openrlhf(APART, reference=True, **settings), Stage.ACTOR_UPDATE)[0]
    assert update.get("reference_weights") == reference


def test_each_process_has_a_context():
    job = openrlhf(REWARD, reference=True, critic=CRITIC)
    assert moments(job, Stage.WEIGHT_SYNC, without=())[0]["contexts"] == pytest.approx(5 * 2 / 3)


@pytest.mark.parametrize(
    ("version", "changes", "forward", "update"),
    [
        ("0.11.2", {}, 6, 10),
        ("0.11.2", {"rollout.temperature": 0.7}, 6, 12),
        ("0.11.2", {"trainer.entropy_in_update": True}, 6, 12),
        ("0.8.0", {"trainer.entropy_in_update": True}, 6, 24),
        ("0.6.4", {}, 6, 12),
        ("0.6.4", {"trainer.remove_padding": False}, 8, 16),
    ],
)
def test_openrlhfs_logits_are_whole_and_in_fp32(version, changes, forward, update):
    job = openrlhf(changes, version=version)
    assert moments(job, Stage.OLD_LOGPROB)[0]["logits"] == 128 * forward
    assert moments(job, Stage.ACTOR_UPDATE)[0]["logits"] == 128 * update


def test_the_engine_starts_on_an_empty_gpu_and_wakes_its_cache_last_from_0_9_2():
    assert set(moments(openrlhf(), Stage.INITIALIZING)[0]) == {"engine_reservation"}
    (new,), (old,) = (moments(openrlhf(version=each), Stage.WEIGHT_SYNC) for each in ("0.9.2", "0.9.1"))
    assert (new["sync_gather"], new["engine_weights"], "kv_cache" in new) == (2 * 128, 496, False)
    assert old["kv_cache"] > 0


@pytest.mark.parametrize(
    ("version", "sleeps", "together"), [("0.9.1", 0, 1), ("0.9.1", 1, 0), ("0.9.0", 0, 0)]
)
def test_the_actor_and_the_critic_update_at_once_unless_they_sleep(version, sleeps, together):
    job = openrlhf(version=version, critic=CRITIC, sleeps=bool(sleeps))
    saved = max(each.get("saved_activations", 0) for each in moments(job, Stage.ACTOR_UPDATE))
    assert saved == 32 * (1 + together)


def test_the_critic_has_the_actors_settings():
    job = openrlhf(critic=CRITIC, micro_batch=4, optimizer_offload=True)
    update = moments(job, Stage.CRITIC_UPDATE)[0]
    assert (update["saved_activations"], update["critic_weights"]) == (64, 92)
    assert "optimizer_state" not in update


def test_each_pool_shards_its_own_models_and_has_a_verdict():
    apart = (RolePool(("critic", "reward"), 2), RolePool(("reference",), 1))
    job = openrlhf(APART, REWARD, {"rollout.pool_gpus": 2}, reference=True, critic=CRITIC, apart=apart)
    pools = other_pools(job)
    assert states(moments(job, Stage.WEIGHT_SYNC)[0]).keys() == {"weights", "gradients", "optimizer_state"}
    values = moments(pools["critic and reward"], Stage.CRITIC_VALUES)[0]
    assert (values["critic_weights"], values["reward_weights"], "weights" in values) == (184, 184, False)
    assert moments(pools["reference"], Stage.REFERENCE_LOGPROB)[0]["reference_weights"] == 496
    large = {"trainer.critic.model": replace(MODEL, layers=400)}
    result = forecast(job.changed(large))
    assert [pool.name for pool in result.pools if pool.state is State.MEMORY_FAILURE] == ["critic and reward"]
    assert result.state is State.MEMORY_FAILURE
    assert not result.safe


def test_zero_3_steps_one_sub_group_at_a_time():
    role = Role(replace(MODEL, layers=800), 2, 2, 2)
    assert TRAINERS["zero3"].footprint(role).step_scratch_mib == 6e9 / 2**20
    assert TRAINERS["zero2"].footprint(role).step_scratch_mib == (800 * 15 + 128) * 4 / 2


def test_slimes_trainer_is_wholly_away_for_the_rollout_and_wholly_back_for_each_pass():
    job = slime(reference=True, reference_param_offload=True)
    assert not states(moments(job, Stage.ROLLOUT)[0])
    for stage in (Stage.OLD_LOGPROB, Stage.REFERENCE_LOGPROB):
        scoring = moments(job, stage)[0]
        held = [round(scoring[name]) for name in ("weights", "master_weights", "optimizer_state")]
        assert held == [248, 248, 496]
        assert scoring["gradients"] >= 496
        assert "reference_weights" not in scoring
    assert round(moments(slime(sleeps=False), Stage.ROLLOUT)[0]["optimizer_state"]) == 496


@pytest.mark.parametrize(
    ("version", "changes", "forward", "update"),
    [
        ("0.3.1", {}, 8, 8),
        ("0.3.1", {"rollout.temperature": 0.7}, 12, 12),
        ("0.3.1", {"trainer.entropy_in_update": True}, 8, 12),
        ("0.3.1", {"trainer.replays_top_p": True}, 10, 14),
        ("0.3.0", {}, 8, 16),
        ("0.2.0", {}, 12, 20),
    ],
)
def test_slimes_logits_are_cut_by_tensor_parallelism(version, changes, forward, update):
    job = slime(changes, version=version)
    assert moments(job, Stage.OLD_LOGPROB)[0]["logits"] == 64 * forward
    assert moments(job, Stage.ACTOR_UPDATE)[0]["logits"] == 64 * update


@pytest.mark.parametrize(("bucket", "copied"), [(64, 128), (2048, 2048)])
def test_slime_syncs_from_its_backup_a_bucket_or_a_weight_at_a_time(bucket, copied):
    (sync,) = moments(slime({"rollout.bucket_mib": bucket}), Stage.WEIGHT_SYNC)
    assert (sync["sync_gather"], "weights" in sync, "kv_cache" in sync) == (3 * copied, False, False)


def test_the_memory_saver_kept_a_margin_until_0_3_1():
    margins = [moments(slime(version=each), Stage.ACTOR_UPDATE)[0] for each in ("0.3.0", "0.3.1")]
    assert [each.get("memory_saver_margin") for each in margins] == [1024, None]


def test_each_backup_is_a_pinned_copy_of_a_gpus_weights():
    more = slime(reference=True, weight_backups=2)
    assert host_mib(more) - host_mib(slime()) == pytest.approx(4 * 3 * 248 * 1.4, abs=0.1)


def test_rounded_experts_are_copied_for_the_layers_whose_activations_are_kept():
    dims = Megatron(expert=4, rounds_experts=True)  # a GPU has two experts of 3 Mi
    for recomputed, layers in ((True, 1), (False, 8)):
        job = slime(EXPERTS, megatron=dims, gradient_checkpointing=recomputed)
        assert moments(job, Stage.ACTOR_UPDATE)[0]["rounded_weights"] == 12 * layers


@pytest.mark.parametrize(
    ("changes", "more"), [({"rollout.dispatch_tokens": 128}, 2 * 9), ({"rollout.deterministic": True}, 1536)]
)
def test_sglangs_further_buffers_stay_while_it_sleeps(changes, more):
    plain, changed = (by_name(timeline(slime(EXPERTS, each)).engine.asleep) for each in ({}, changes))
    assert changed["engine_workspace"] - plain["engine_workspace"] == more


def test_sglangs_own_share_leaves_a_reserve():
    job = slime({"rollout.prefill_graphs": False, "device": Device("toy", 24000, 23500)})
    assert default_share(job) == round(1 - (512 + 1.5 * 2048 + 2 * 24 + 128) / 24000, 3)
