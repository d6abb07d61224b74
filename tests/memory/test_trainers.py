"""Each trainer backend against figures worked out by hand. toy.py has the job's sizes."""

import pytest

from tests.memory.toy import APART, KI, MI, TRL, moments, toy
from vrambench.memory.trainers.allocator import CachingAllocator
from vrambench.memory.trainers.wrapping import fragmentation_mib
from vrambench.spec import Critic, Stage, Versions

SHARD = 248 * 4 / 4  # fp32, over four GPUs
ADAPTER_SHARD = 11 * 4 / 4
ROOT, LAYER = 128 * 2, 15 * 2  # gathered in bf16
# KiB for each token, twice. Saved: two norms in fp32 and bf16, their outputs, attention, four MLP tensors.
LAYER_SAVED = 2 * (2 * (4 + 2) + 2 * 2 + (1 + 0.5 + 0.5 + 1) * 2 + 4 * 4 * 2)
LAYER_BACKWARD = 2 * (2 * 4 * 2 + 2 * 2)
CHECKPOINTS = 2 * 8 * 2
BUCKET = 5e8 * 2 / MI  # DeepSpeed's
TIED = {"model.tied_embeddings": True}


def update(*changes, **trainer):
    """At the head, in the last layer, at the embedding, and in the optimizer's step."""
    return moments(toy(APART, *changes, **trainer), Stage.ACTOR_UPDATE)[:4]


def term(name, found):
    return [moment.get(name, 0) for moment in found]


def test_fsdp2_update():
    states = {"weights": SHARD, "optimizer_state": 2 * SHARD}
    reducing = 15 * 4  # the layer before, in fp32
    head, layer, embedding, step = update()
    assert head == states | {
        "gathered_weights": ROOT + LAYER,
        "gradients": SHARD + 64 * 2,
        "saved_activations": CHECKPOINTS,
        "layer_activations": 2 * (4 + 2 + 2 + 2),
        "logits": 256,
        "allocator_cache": LAYER_SAVED + LAYER_BACKWARD,
    }
    assert layer == states | {
        "gathered_weights": ROOT + 2 * LAYER,
        "gradients": SHARD + 64 * 2 + reducing + LAYER / 3,
        "saved_activations": CHECKPOINTS,
        "layer_activations": LAYER_SAVED + LAYER_BACKWARD,
    }
    assert embedding == states | {"gathered_weights": ROOT, "gradients": SHARD + 2 * ROOT + reducing}
    assert step == states | {"gradients": SHARD, "optimizer_step": SHARD, "allocator_cache": ROOT + 2 * LAYER}


def test_fsdp1_prefetches_two_layers_and_keeps_the_roots_cast_shard():
    root = ROOT + ROOT / 4
    assert term("gathered_weights", update(strategy="fsdp")) == [root + 2 * LAYER, root + 2 * LAYER, root, 0]
    assert update({"gpus": 1}, strategy="fsdp")[2]["gathered_weights"] == ROOT
    assert update({"gpus": 2}, strategy="fsdp")[2]["gathered_weights"] == ROOT + ROOT / 2


def test_without_resharding_every_layer_is_gathered_until_its_backward_pass():
    whole = ROOT + 8 * LAYER
    assert term("gathered_weights", update(reshard_after_forward=False)) == [whole, whole, ROOT, 0]


def test_a_tied_embedding_has_three_gradients():
    assert update(TIED)[2]["gradients"] == 184 * 4 / 4 + 3 * 64 * 2 + 15 * 4
    whole = 184 * 4
    assert term("gradients", update(TRL, TIED, strategy="ddp")) == [
        whole + 64 * 4,
        whole + 64 * 4 + 15 * 4 / 3,
        whole + 3 * 64 * 4,
        whole,
    ]


def test_lora_trains_the_adapters_alone():
    head, layer, _, step = update(lora_rank=64)
    assert head["weights"] == SHARD + ADAPTER_SHARD
    assert head["gradients"] == layer["gradients"] == step["optimizer_step"] == ADAPTER_SHARD
    assert head["optimizer_state"] == 2 * ADAPTER_SHARD
    assert head["gathered_weights"] == ROOT + LAYER + 11 / 8 * 2
    # The frozen norms save their input alone, and each of seven adapters saves 64 values.
    assert layer["layer_activations"] == LAYER_SAVED - 2 * 2 * 2 + 2 * 7 * 64 * 2 / KI + LAYER_BACKWARD


def test_the_first_update_has_no_optimizer_state_until_it_steps():
    once = {"schedule.steps": 1}
    assert term("optimizer_state", update(once)) == [0, 0, 0, 2 * SHARD]
    assert term("optimizer_state", update(once, mini_batch_size=8)) == [2 * SHARD] * 4


def test_gradients_are_held_at_the_head_only_if_they_accumulate():
    assert update(micro_batch=8)[0]["gradients"] == 64 * 2
    assert update(micro_batch=4)[0]["gradients"] == SHARD + 64 * 2


@pytest.mark.parametrize(("gpus", "micro_batch", "mib"), [(2, 8, 248 * 4), (1, 8, 0), (2, 16, 0)])
def test_deferred_gradients_are_whole_and_in_fp32(gpus, micro_batch, mib):
    found = update({"versions.verl": "0.9.0", "gpus": gpus}, micro_batch=micro_batch)
    assert term("unsharded_gradients", found) == [mib, mib, mib, 0]


@pytest.mark.parametrize(
    ("checkpointing", "offload", "saved"),
    [(True, False, 8 * 4), (True, True, 2 * 4), (False, False, 8 * 108), (False, True, 2 * 108)],
)
def test_activation_offload_leaves_two_layers_on_the_gpu(checkpointing, offload, saved):
    head, layer, _, _ = update(gradient_checkpointing=checkpointing, activation_offload=offload)
    assert head["saved_activations"] == layer["saved_activations"] == saved
    assert layer["layer_activations"] == LAYER_BACKWARD + (LAYER_SAVED if checkpointing else 0)


def test_experts_and_query_key_norms_save_more():
    experts = {"model.experts": 8, "model.experts_per_token": 2, "model.expert_intermediate_size": 2 * KI}
    plain = LAYER_SAVED + LAYER_BACKWARD
    # The two experts are as wide as the dense MLP; each has three bf16 copies of the token.
    assert update(experts)[1]["layer_activations"] == plain + 2 * 2 * 3 * 2
    assert update({"model.qk_norm": True})[1]["layer_activations"] == plain + 2 * (1 + 0.5) * (4 + 2)
    forward = moments(toy(APART, experts, {"model.vocab_size": 2 * KI}), Stage.OLD_LOGPROB)[0]
    assert forward["logits"] + forward["layer_activations"] == 2 * (3 * 4 * 2 + 4 * 2 + 2 * 3 * 2)


@pytest.mark.parametrize(("rank", "mlp_tensors"), [(0, 3), (64, 5)])
def test_a_forward_pass_holds_a_layer_or_the_logits(rank, mlp_tensors):
    small = {"model.vocab_size": 2 * KI}
    logits, layer = 2 * 2 * 2 * 2, 2 * (mlp_tensors * 4 * 2 + 4 * 2)
    found = moments(toy(APART, small, lora_rank=rank), Stage.OLD_LOGPROB)[0]
    assert (found["logits"], found["layer_activations"]) == (logits, layer - logits)


@pytest.mark.parametrize(("strategy", "beside"), [("fsdp2", ROOT - 128), ("fsdp", ROOT / 4)])
def test_fsdp2_gathers_its_root_through_a_buffer(strategy, beside):
    job = toy(APART, strategy=strategy, reference=True, reference_micro_batch=1)
    (found,) = moments(job, Stage.REFERENCE_LOGPROB)
    actors_root = ROOT if strategy == "fsdp" else 0
    assert (found["logits"], found["gathered_weights"]) == (128, ROOT + 2 * LAYER + beside + actors_root)


@pytest.mark.parametrize(
    ("strategy", "policy", "mib"),
    [("fsdp", False, 2 * 128 * 4), ("fsdp2", False, 128 * 4), ("fsdp2", True, 128 * 4 + SHARD)],
)
def test_loading_holds_the_largest_unit(strategy, policy, mib):
    assert term("loading", moments(toy(APART, strategy=strategy, cpu_offload=policy), "initializing")) == [
        mib
    ]


def test_a_critic_has_no_output_head():
    job, shard = toy(APART, critic=Critic(micro_batch=2, forward_micro_batch=4)), (248 - 64) * 4 / 4
    actor = {"weights": SHARD, "optimizer_state": 2 * SHARD}
    critic = {"critic_weights": shard, "critic_optimizer_state": 2 * shard}
    assert moments(job, Stage.CRITIC_VALUES) == [
        actor
        | critic
        | {"gathered_weights": 64 * 2 + 2 * LAYER, "layer_activations": 4 * (3 * 4 * 2 + 4 * 2)}
    ]
    head = moments(job, Stage.CRITIC_UPDATE)[0]
    assert (head["gradients"], head["optimizer_state"]) == (shard, 2 * SHARD + 2 * shard)
    assert "logits" not in head
    assert moments(job, Stage.ACTOR_UPDATE)[0].items() >= critic.items()


def test_ddp_holds_everything_and_casts_its_weights():
    found = update(TRL, strategy="ddp")
    assert term("weights", found) == [248 * 4 + 248 * 4] * 4  # with the buckets
    assert term("optimizer_state", found) == [248 * 8] * 4
    assert term("gradients", found) == [248 * 4 + extra for extra in (64 * 4, 15 * 4 / 3, 64 * 4, 0)]
    assert term("gathered_weights", found) == [120 * 2, 15 * 2, 0, 0]
    # The residual stream is in fp32, and five projections each save a cast of it.
    assert found[1]["saved_activations"] == 2 * 8 * 4
    assert found[1]["layer_activations"] == 2 * (2 * 8 + 5 * 2 + 3 * 2 + 4 * 4 * 2) + 2 * (2 * 4 * 2 + 2 * 4)
    assert update(TRL, {"gpus": 1}, strategy="ddp")[0]["weights"] == 248 * 4
    assert update(TRL, {"gpus": 2}, strategy="ddp")[0]["weights"] == 248 * 8
    saved = update(TRL, strategy="ddp", gradient_checkpointing=False)
    assert term("gathered_weights", saved) == [120 * 2, 120 * 2, 0, 0]


def test_ddp_keeps_adapters_in_fp32_beside_a_half_precision_base():
    _, layer, _, _ = update(TRL, strategy="ddp", master_dtype="bf16", lora_rank=64)
    assert (layer["weights"], layer["optimizer_state"]) == (248 * 2 + 11 * 4 + 11 * 4, 11 * 8)
    saved, backward = 2 * 4 + 5 * 2 + 3 * 2 + 4 * 4 * 2 + 7 * 64 * 2 / KI, 3 * 4 * 2 + 12
    assert layer["layer_activations"] == 2 * (saved + backward)
    assert update(TRL, strategy="ddp", lora_rank=64)[0]["gathered_weights"] == 11 * 2


def test_accelerate_upcasts_the_adapters_and_not_their_base():
    assert update(TRL, master_dtype="bf16", lora_rank=64)[0]["weights"] == (248 * 2 + 11 * 4) / 4


@pytest.mark.parametrize(
    ("strategy", "weights", "gradients", "gathered"),
    [
        ("zero1", 248 * 2, 248 * 2, 0),
        ("zero2", 248 * 2, 248 * 2 / 4, 0),
        ("zero3", 248 * 2 / 4, 248 * 2 / 4, ROOT + LAYER),
    ],
)
def test_each_zero_stage_shards_one_thing_more(strategy, weights, gradients, gathered):
    head, _, _, step = update(TRL, strategy=strategy)
    assert (step["weights"], step["gradients"]) == (weights, gradients)
    assert (step["optimizer_state"], step["optimizer_step"]) == (248 * (4 + 4 + 4) / 4, 248 * 4 / 4)
    assert head["gradients"] == pytest.approx(gradients + BUCKET + 64 * 2)
    assert head.get("gathered_weights", 0) == gathered


@pytest.mark.parametrize(("strategy", "master", "temporary"), [("fsdp2", 0, 0), ("zero2", 4, 248)])
def test_8_bit_adam(strategy, master, temporary):
    step = update(strategy=strategy, optimizer="adamw_8bit")[3]
    assert step["optimizer_state"] == 248 * (master + 2 + 2 * 4 / 256) / 4
    assert step.get("optimizer_step", 0) == temporary


@pytest.mark.parametrize(
    ("strategy", "rank", "mib"),
    [
        ("fsdp2", 0, 64 * 4),
        ("zero3", 0, 64 * 4),
        ("zero3", 64, (248 + 11) * 2),
        ("zero2", 64, 15 * 4),
        ("ddp", 64, 15 * 4),
        ("ddp", 0, 0),
    ],
)
def test_trl_exports_tensor_by_tensor(strategy, rank, mib):
    assert term(
        "sync_gather", moments(toy(TRL, APART, strategy=strategy, lora_rank=rank), "weight_sync")
    ) == [mib]


ADAPTERS = 11 * (4 + 2)  # whole in fp32, and the engine's bf16 copy
LAYERED = {"rollout.layered_summon": True}
OLD = {"versions": Versions(verl="0.8.0", vllm="0.24.0")}


# Each moment as (bucket, gathered, copies).
@pytest.mark.parametrize(
    ("strategy", "changes", "expected"),
    [
        ("fsdp2", {}, [(512, 0, 2 * 64 * 4)]),
        ("fsdp2", {"trainer.lora_rank": 64}, [(512, 0, ADAPTERS)]),
        ("fsdp2", {"versions.verl": "0.7.0"}, [(0, 0, 2 * 64 * 4)]),
        ("fsdp", {}, [(0, 128 * 4, SHARD), (512, 64 * 4, SHARD), (0, 0, 0)]),
        (
            "fsdp",
            {"trainer.lora_rank": 64, "trainer.lora_merge": True},
            [(0, 128 * 4, 259), (512, 64 * 4, 259), (0, 259 * 4, 0)],
        ),
        ("fsdp", {"trainer.lora_rank": 64}, [(0, 259 * 4, ADAPTERS), (512, 0, 0)]),
        ("fsdp", {"trainer.lora_rank": 64, "gpus": 2}, [(0, 259 * 4, ADAPTERS), (512, 0, 0)]),
        ("fsdp", {"trainer.lora_rank": 64, "gpus": 1}, [(0, 259 * 4, ADAPTERS), (512, 0, 0)]),
        ("fsdp", {"trainer.lora_rank": 64} | LAYERED, [(0, 0, 120), (0, 128 * 4, 0), (512, 0, ADAPTERS)]),
        ("fsdp", {"trainer.lora_rank": 64} | LAYERED | OLD, [(0, 15 * 4, ADAPTERS), (512, 0, ADAPTERS)]),
    ],
)
def test_verl_exports_a_state_dict(strategy, changes, expected):
    found = moments(toy(APART, changes, strategy=strategy, param_offload=True), Stage.WEIGHT_SYNC)
    names = ("sync_bucket", "sync_gather", "sync_copies")
    assert [tuple(moment.get(name, 0) for name in names) for moment in found] == expected


@pytest.mark.parametrize(("load_format", "base"), [("dummy", 2 * 64 * 4), ("safetensors", 0)])
def test_the_first_sync_sends_the_base_to_an_engine_that_loaded_none(load_format, base):
    job = toy({"rollout.load_format": load_format}, lora_rank=64)
    assert moments(job, Stage.INITIALIZING)[-1]["sync_copies"] == ADAPTERS + base


def test_a_checkpoint_gathers_the_root_of_a_sharded_model():
    saving = {"schedule.checkpoint": True}
    assert moments(toy(APART, saving), Stage.CHECKPOINT)[1]["sync_gather"] == 128 * 4
    assert "sync_gather" not in moments(toy(TRL, APART, saving, strategy="ddp"), Stage.CHECKPOINT)[1]


@pytest.mark.parametrize(("group", "gaps"), [(4, 66 - 64), (12, (20 - 5) + (60 - 256 / 12))])
def test_fsdp1s_shards_pin_the_segments_in_which_they_land(group, gaps):
    # One layer of 60 MiB, whose attention leaves 8 free in a shared segment of 20, and a tied root of just
    # over 256. A quarter of either fits in no free block, and gets a rounded segment of its own. A twelfth
    # of the layer lands in the shared segment, and a twelfth of the root in the layer's flattening buffer.
    shape = toy(TIED, {"model.layers": 1}).model
    assert fragmentation_mib(shape, group, 4) == pytest.approx(gaps, abs=0.01)


def test_the_allocators_segments():
    allocator = CachingAllocator()
    assert allocator.allocate(MI) is None
    first, second = allocator.allocate(9 * MI), allocator.allocate(9 * MI)
    assert (allocator.reserved_bytes, allocator.allocated_bytes) == (20 * MI, 18 * MI)
    # Rounded up to 2 MiB, and a rest of 1 MiB is not split off.
    large = allocator.allocate(11 * MI)
    assert (allocator.reserved_bytes, allocator.allocated_bytes) == ((20 + 12) * MI, (18 + 12) * MI)
    allocator.release([first, large])
    allocator.empty_cache()
    assert allocator.reserved_bytes == 20 * MI
    allocator.release([second])
    allocator.allocate(20 * MI)
    assert allocator.reserved_bytes == allocator.allocated_bytes == 20 * MI
    allocator.allocate(10 * MI)
    assert allocator.reserved_bytes == 30 * MI


def test_experts_are_wrapped_as_two_tensors():
    # Four experts hold just over 128 MiB for gate and up, and 64 for down, in segments of 130 and 66. The
    # layer's shard of 51 gets a segment of its own, and the root's of 64 lands in the freed one of 66.
    experts = {"model.experts": 4, "model.experts_per_token": 1, "model.expert_intermediate_size": 4 * KI}
    shape = toy(TIED, experts, {"model.layers": 1}).model
    assert fragmentation_mib(shape, 4, 4) == pytest.approx(66 - 64, abs=0.1)
