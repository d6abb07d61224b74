"""What is held together, and when. toy.py has the job's sizes."""

import pytest

from tests.memory.toy import APART, TRL, moments, toy
from vrambench.memory.timeline import timeline
from vrambench.spec import Critic, Stage

SHARD = 248
# The update's fullest moment on the default stream: checkpoints, the head's input, and the logits.
FREED = 32 + 20 + 256
AWAKE, ASLEEP = {"engine_weights", "kv_cache"}, set()


def stages(job):
    return list(dict.fromkeys(moment.stage.value for moment in timeline(job).moments))


def held(job, stage, name):
    return [moment.get(name, 0) for moment in moments(job, stage)]


def test_the_order_of_the_stages():
    job = toy({"schedule.validation": True, "schedule.checkpoint": True}, reference=True, critic=Critic())
    assert stages(job) == [
        *("initializing", "rollout", "old_logprob", "reference_logprob", "critic_values", "critic_update"),
        *("actor_update", "checkpoint", "weight_sync", "validation"),
    ]


@pytest.mark.parametrize(("steps", "state"), [(1, [0]), (2, [0, 2 * SHARD]), (None, [0, 2 * SHARD])])
def test_only_a_second_step_generates_beside_the_optimizer(steps, state):
    job = toy({"schedule.steps": steps})
    assert held(job, Stage.ROLLOUT, "optimizer_state") == state
    assert held(job, Stage.OLD_LOGPROB, "optimizer_state") == [state[-1]] * len(state)


def test_the_engine_wakes_its_weights_for_the_sync_and_its_cache_after():
    def engine(job, stage):
        return [moment.keys() & AWAKE for moment in moments(job, stage)]

    assert engine(toy(), Stage.ACTOR_UPDATE) == [ASLEEP] * 5
    assert engine(toy(), Stage.WEIGHT_SYNC) == [{"engine_weights"}, AWAKE]
    assert engine(toy({"rollout.sleep": False}), Stage.WEIGHT_SYNC) == [AWAKE, AWAKE]


@pytest.mark.parametrize(
    ("verl", "at_start", "generating"), [("0.2.0", SHARD, SHARD), ("0.3.0", SHARD, 0), ("0.4.0", 0, 0)]
)
def test_old_verl_offloads_late(verl, at_start, generating):
    job = toy({"versions.verl": verl}, param_offload=True)
    loading, asked, started = held(job, Stage.INITIALIZING, "weights")[:3]
    assert (loading, asked, started) == (SHARD, at_start, at_start)
    assert held(job, Stage.ROLLOUT, "weights") == [generating] * 2
    assert held(job, Stage.ACTOR_UPDATE, "weights") == [SHARD] * 5


def test_the_update_inherits_the_cache_of_the_fullest_pass():
    # The embedding's backward pass, with its gradients and the root, against the old log-probabilities.
    embedding, old = (SHARD + 2 * 256 + 60) + 256, 2 * 4 * 256 + (256 + 60)
    assert held(toy(APART), Stage.ACTOR_UPDATE, "allocator_cache")[-1] == embedding
    assert held(toy(APART, logprob_micro_batch=8), Stage.ACTOR_UPDATE, "allocator_cache")[-1] == old


def test_freed_segments_less_the_optimizers_state_may_stay_for_the_sync():
    assert held(toy(), Stage.WEIGHT_SYNC, "trainer_cache") == [2 * 256] * 2  # the old log-probabilities'
    assert held(toy(logprob_micro_batch=1), Stage.WEIGHT_SYNC, "trainer_cache") == [FREED] * 2
    assert held(toy({"schedule.steps": 1}), Stage.WEIGHT_SYNC, "trainer_cache") == [SHARD] * 2  # Adam's step


def test_in_verl_0_8_the_trainers_cache_grows_no_further_than_the_gpu():
    job = toy({"versions.verl": "0.8.0", "rollout.enforce_eager": True}, micro_batch=64, batch_size=256)
    floor, asleep = 500 + 1500, 500 + 500  # the priors of the contexts and of the engine's workspace
    assert held(job, Stage.WEIGHT_SYNC, "trainer_cache")[0] == 20500 - floor - asleep - 3 * SHARD


def test_in_the_first_step_the_critic_steps_before_the_actor_has_state():
    job = toy(APART, {"schedule.steps": 1}, critic=Critic())
    assert held(job, Stage.CRITIC_UPDATE, "optimizer_state") == [0, 0, 0, 2 * 184]
    assert held(job, Stage.ACTOR_UPDATE, "critic_optimizer_state") == [2 * 184] * 5


@pytest.mark.parametrize(
    ("trainer", "copies"),
    [
        ({}, (2, 1)),
        ({"logprob_micro_batch": 4}, (4, 2)),
        ({"logprob_token_budget": 1024, "reference_micro_batch": 8}, (1, 4)),
        ({"token_budget": 4096, "reference_token_budget": 6144}, (4, 3)),
    ],
)
def test_each_forward_pass_takes_its_size_from_the_one_before(trainer, copies):
    job = toy(APART, reference=True, **trainer)
    found = [held(job, stage, "logits")[0] for stage in (Stage.OLD_LOGPROB, Stage.REFERENCE_LOGPROB)]
    assert found == [256 * number for number in copies]


def test_a_plain_loop_offloads_before_its_engine_starts():
    job = toy(TRL, param_offload=True)
    assert held(job, Stage.INITIALIZING, "weights")[:3] == [SHARD, 0, 0]
    assert held(job, Stage.ROLLOUT, "weights") == [0, 0]


@pytest.mark.parametrize(("strategy", "staged"), [("fsdp", SHARD), ("fsdp2", 0)])
def test_fsdp1s_offloaded_shards_always_return_for_the_sync(strategy, staged):
    assert held(toy(strategy=strategy, param_offload=True), Stage.WEIGHT_SYNC, "weights")[0] == staged


def test_later_syncs_send_the_adapters_without_their_base():
    assert held(toy(lora_rank=64), Stage.WEIGHT_SYNC, "sync_copies") == [11 * (4 + 2), 0]


def test_vllm_0_7_wakes_only_whole():
    job = toy({"versions.verl": "0.4.1", "versions.vllm": "0.7.0"})
    assert all(held(job, Stage.WEIGHT_SYNC, "kv_cache"))
