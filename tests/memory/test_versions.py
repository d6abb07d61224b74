"""What differs between library versions, each against a figure worked out by hand from their source."""

import pytest

from tests.jobs import QWEN_7B, level
from vrambench.memory.forecast import forecast
from vrambench.memory.timeline import timeline
from vrambench.memory.tokens import fullest_batch
from vrambench.spec import Critic, Profile, Stage, State, Versions

MIB = 1 << 20
P3, P7 = 3_085_938_688, 7_615_616_512
ONE_COPY = 8 * 3072 * 151936 * 2 / MIB  # the bf16 logits of a micro-batch at the caps
FULL = {"trainer.lora_rank": 0}
TRL = {"framework": "trl", "versions": Versions(trl="1.20.0", vllm="0.35.0"), "trainer.reference": False}


def job(verl="0.9.1", vllm="0.24.0", changes=None, **where):
    own = {"versions": Versions(verl, None, vllm), "lengths.workload": None, "schedule.steps": None}
    return level(changes=own | (changes or {}), **{"gpu": "H200"} | where)


def amounts(job, stage, name):
    """A term in each moment of a stage, before any constant."""
    moments = (moment for moment in timeline(job).moments if moment.stage is stage)
    return [sum(mib for each, mib, _ in moment.terms if each == name) for moment in moments]


def most(job, stage, name):
    return max(amounts(job, stage, name))


@pytest.mark.parametrize(
    ("verl", "flash", "update", "reference"),
    [
        ("0.3.0", True, 4, 1),
        ("0.8.0", True, 4, 1),
        ("0.8.0", False, 4, 1),
        ("0.9.0", True, 2, 2),
        ("0.9.0", False, 4, 2),
        ("0.9.1", True, 1, 1),
        ("0.9.1", False, 3, 1),
    ],
)
def test_copies_of_the_logits(verl, flash, update, reference):
    each = job(verl, changes={"trainer.flash_attention": flash, "trainer.reference_micro_batch": 8})
    assert most(each, Stage.ACTOR_UPDATE, "logits") == pytest.approx(update * ONE_COPY)
    assert most(each, Stage.REFERENCE_LOGPROB, "logits") == pytest.approx(reference * ONE_COPY)


def test_packed_sequences_need_a_mask_without_flash_attention():
    flash, sdpa = (job(changes={"trainer.flash_attention": on}) for on in (True, False))
    layers = [most(each, Stage.ACTOR_UPDATE, "layer_activations") for each in (flash, sdpa)]
    assert layers[1] - layers[0] == pytest.approx(3 * 24576**2 / MIB)


@pytest.mark.parametrize("own", [False, True])
def test_the_critic_has_its_own_offload_policy(own):
    changes = {"trainer.strategy": "fsdp2", "trainer.cpu_offload": True}
    each = job(changes=changes | {"trainer.critic": Critic(cpu_offload=own)})
    assert most(each, Stage.ROLLOUT, "critic_optimizer_state") == (0 if own else 8 * P3 / 2 / MIB)


def test_fsdp2_loads_every_shard_whatever_its_offload_policy():
    each = job(changes=FULL | {"trainer.strategy": "fsdp2", "trainer.cpu_offload": True})
    root = 151936 * 2048 + 2048
    assert most(each, Stage.INITIALIZING, "loading") == pytest.approx((4 * P3 / 2 + 4 * root) / MIB)


@pytest.mark.parametrize(
    ("verl", "rank", "staged"), [("0.9.0", 0, True), ("0.9.1", 0, False), ("0.9.1", 8, True)]
)
def test_fsdp2_shards_return_for_the_sync(verl, rank, staged):
    changes = {"trainer.strategy": "fsdp2", "trainer.param_offload": True, "trainer.lora_rank": rank}
    weights = most(job(verl, changes=changes), Stage.WEIGHT_SYNC, "weights")
    assert weights == pytest.approx(staged * 4 * P3 / 2 / MIB, rel=0.01)


@pytest.mark.parametrize(
    ("verl", "vllm", "beside"),
    [
        ("0.3.0", "0.8.5", True),
        ("0.4.1", "0.8.2", True),
        ("0.4.1", "0.8.3", False),
        ("0.3.0", "0.6.3", False),
    ],
)
def test_the_kv_cache_wakes_beside_the_clones_of_the_shards(verl, vllm, beside):
    each = job(verl, vllm, FULL)
    pairs = zip(
        *(amounts(each, Stage.WEIGHT_SYNC, name) for name in ("kv_cache", "sync_copies")), strict=True
    )
    assert any(cache and clones for cache, clones in pairs) == beside


def held_at_waking(each):
    moments = (moment for moment in timeline(each).moments if moment.stage is Stage.WEIGHT_SYNC)
    return sum(
        mib for moment in moments for name, mib, by in moment.terms if (name, by) == ("trainer_cache", "")
    )


def test_only_verl_0_8_wakes_the_weights_beside_the_trainers_cache():
    assert held_at_waking(job("0.8.0")) > 4 * ONE_COPY
    assert held_at_waking(job("0.7.1")) == held_at_waking(job("0.9.0")) == 0
    assert held_at_waking(job("0.8.0", changes={"trainer.param_offload": True})) == 0


def test_without_expandable_segments_the_cache_outgrows_the_largest_micro_batch():
    nvidia, amd = (job("0.8.0", changes={"trainer.micro_batch": 2}, gpu=gpu) for gpu in ("H200", "MI300X"))
    # 16 micro-batches in each of 100 steps on 2 GPUs: ln 16 + sqrt(2 ln 16 ln 200) records, of one copy.
    assert held_at_waking(amd) - held_at_waking(nvidia) == pytest.approx(8.193 * ONE_COPY, rel=1e-3)


@pytest.mark.parametrize(("gpus", "kept"), [(2, True), (4, False)])
def test_freed_segments_are_not_pinned_where_adam_fits_in_the_gaps(gpus, kept):
    each = job("0.9.0", model=QWEN_7B, gpus=gpus, gpu="MI250X")
    assert (most(each, Stage.WEIGHT_SYNC, "trainer_cache") > 0) == kept


def test_what_gpu_memory_utilization_bounds():
    def room(vllm, changes=None, **where):
        return timeline(job("0.6.0", vllm, FULL | (changes or {}), **where)).cache.room_mib

    device, own, shards = job().device, room("0.9.1"), 4 * P3 / 2 / MIB
    assert room("0.7.3") == room("0.8.5", {"rollout.v1_engine": False}) == pytest.approx(own + 135 - 50)
    assert room("0.8.5") == room("0.9.0") == room("0.7.3", {"rollout.v1_engine": True})
    assert room("0.8.5") == pytest.approx(own - shards - 1000, abs=20)
    assert room("0.8.5", {"trainer.param_offload": True}) == pytest.approx(own - 1000, abs=1)
    free = own + 0.4 * device.usable_mib - shards - 1000
    assert room("0.6.3") == pytest.approx(0.6 * free, abs=100)


@pytest.mark.parametrize(
    ("verl", "changes", "mib"),
    [
        ("0.9.1", {}, 2079),
        ("0.8.0", {}, 2079),
        ("0.9.1", {"trainer.shard_group_size": 2}, 0),
        ("0.7.1", {}, 0),
        ("0.9.1", {"trainer.strategy": "fsdp2"}, 0),
        ("0.5.0", {"trainer.strategy": "fsdp2"}, 2079),
        ("0.9.1", {"trainer.lora_rank": 8}, 0),
    ],
)
def test_the_references_root_stays_gathered(verl, changes, mib):
    each = job(verl, changes=FULL | changes, model=QWEN_7B, gpus=4)
    assert round(most(each, Stage.ACTOR_UPDATE, "reference_root")) == mib
    assert most(each, Stage.INITIALIZING, "reference_root") == 0


@pytest.mark.parametrize(("verl", "tokens"), [("0.9.0", 8192 + 3072), ("0.9.1", 8192)])
def test_a_token_budget_may_be_overfilled_by_one_sequence(verl, tokens):
    assert fullest_batch(job(verl), 32, 1, 8192, 1).tokens == tokens


def test_under_a_token_budget_short_padded_sequences_are_the_worst():
    padded = job("0.7.0", changes={"trainer.remove_padding": False, "trainer.batch_size": 1024})
    assert fullest_batch(padded, 1024, 1, 8192, 1).tokens == 8192 / 64 * 3072
    known = padded.changed({"lengths.profile": Profile(112, 400)})
    assert fullest_batch(known, 1024, 1, 8192, 1).tokens == pytest.approx(16 * 3072, rel=0.07)


def test_only_sorted_micro_batches_hold_the_longest_sequences():
    tokens = [
        fullest_batch(job(verl, changes={"lengths.workload": "gsm8k"}), 32, 8, None, 1).tokens
        for verl in ("0.6.0", "0.6.1", "0.9.1")
    ]
    assert tokens[0] < tokens[1] == tokens[2]


@pytest.mark.parametrize(("stage", "gradients"), [("zero1", 2 * P7), ("zero2", 0), ("zero3", 0)])
def test_deepspeed_steps_offloaded_state_on_the_host(stage, gradients):
    each = job(changes=TRL | FULL | {"trainer.strategy": stage}, model=QWEN_7B)
    offloaded = each.changed({"trainer.optimizer_offload": True})
    assert most(each, Stage.ACTOR_UPDATE, "optimizer_state") == pytest.approx(12 * P7 / 2 / MIB)
    assert most(offloaded, Stage.ACTOR_UPDATE, "optimizer_state") == 0
    assert amounts(offloaded, Stage.ACTOR_UPDATE, "gradients")[3] == pytest.approx(gradients / MIB)
    assert forecast(offloaded).host_mib - forecast(each).host_mib > 16 * P7 / MIB


@pytest.mark.parametrize(("strategy", "weights"), [("fsdp", 4 / 2), ("fsdp2", 4 / 2), ("ddp", 2 + 2)])
def test_accelerate_upcasts_what_fsdp_trains(strategy, weights):
    changes = {"trainer.strategy": strategy, "trainer.master_dtype": "bf16", "trainer.reference": True}
    each = job(changes=TRL | FULL | changes)
    assert most(each, Stage.ROLLOUT, "weights") == pytest.approx(weights * P3 / MIB)
    loaded = 2 if strategy == "ddp" else 2 / 2
    assert most(each, Stage.ROLLOUT, "reference_weights") == pytest.approx(loaded * P3 / MIB)


@pytest.mark.parametrize(("strategy", "temporary"), [("fsdp2", 4 / 2), ("ddp", 4)])
def test_only_unfused_adamw_needs_a_temporary(strategy, temporary):
    fused = job(changes=TRL | FULL | {"trainer.strategy": strategy})
    assert most(fused, Stage.ACTOR_UPDATE, "optimizer_step") == 0
    foreach = fused.changed({"trainer.fused_optimizer": False})
    assert most(foreach, Stage.ACTOR_UPDATE, "optimizer_step") == pytest.approx(temporary * P3 / MIB)


def test_unknown_lengths_that_decide_the_verdict_are_given_a_limit():
    each = level("c3", changes={"lengths.workload": None})
    result = forecast(each)
    assert result.state is State.MEMORY_FAILURE and not result.safe

    def at(response):
        profile = Profile(result.fits_while.mean_prompt_tokens, response, 1024)
        return forecast(each.changed({"lengths.profile": profile})).safe

    limit = result.fits_while.mean_response_tokens
    assert at(limit) and not at(1.3 * limit)
    assert forecast(level("c5", changes={"lengths.workload": None})).fits_while is None
    assert forecast(level("c3")).fits_while is None
