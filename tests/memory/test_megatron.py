"""Megatron's terms, by hand, for models small enough to count."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.memory.toy import moments, toy
from vrambench.memory.roles import Batch, Role
from vrambench.memory.terms import MIB
from vrambench.memory.trainers import TRAINERS
from vrambench.memory.trainers.megatron import backward_moments, master_mib, placeholder_mib
from vrambench.memory.trainers.pipeline import in_flight, layer_shares, stage_shares
from vrambench.spec import ModelShape, Stage, Trainer, Versions
from vrambench.spec.parallel import Megatron

BACKEND = TRAINERS["megatron"]
DENSE = ModelShape("dense", "llama", 64, 256, 8, 4, 2, 16, 1024, False, 512)
EXPERTS = replace(DENSE, experts=8, experts_per_token=2, expert_intermediate_size=32)
ATTENTION, MLP, NORMS, EMBEDDING = 64 * (64 + 32 + 32 + 64), 3 * 64 * 256, 2 * 64, 1024 * 64
# Two norms' inputs and outputs; queries, keys, values and the output; gate, up and their product.
SAVED = 2 * (4 * 64 + (64 + 32 + 32 + 64) + 3 * 256)


def role_of(shape=DENSE, gpus=8, stage=0, recomputed=False, **dims):
    role = Role(shape, gpus, 2, 2, gradient_checkpointing=recomputed)
    return role._replace(megatron=Megatron(**dims), pipeline_stage=stage)


def state_bytes(role):
    size = BACKEND.footprint(role)
    return (size.weights_mib + size.gradients_mib + size.optimizer_mib + master_mib(role)) * MIB


def bytes_of(terms, *names):
    return sum(mib for name, mib, _ in terms if name in names) * MIB


@pytest.mark.parametrize(
    ("dims", "each"),
    [
        ({}, 6 + 12 / 2),
        ({"distributed_optimizer": False}, 18),
        ({"precision_aware": True}, 6 + 10 / 2),
        ({"precision_aware": True, "gradient_dtype": "bf16", "first_moment_dtype": "bf16"}, 4 + 8 / 2),
        ({"precision_aware": True, "cpu_optimizer_share": 0.75}, 6 + 3 / 2),
        ({"sharded": True}, 18 / 2),
    ],
)
def test_bytes_for_each_parameter(dims, each):
    parameters = 4 * ((ATTENTION + MLP) / 2 + NORMS) + EMBEDDING / 2
    assert state_bytes(role_of(stage=1, tensor=2, pipeline=2, **dims)) == pytest.approx(parameters * each)


@pytest.mark.parametrize(("expert_tensor", "pieces", "replicas"), [(None, 2, 1), (1, 1, 2)])
def test_experts_have_their_own_replicas(expert_tensor, pieces, replicas):
    dense = 8 * (ATTENTION / 2 + NORMS + 8 * 64) + EMBEDDING + 64
    experts = 8 * 2 * 3 * 64 * 32 / pieces
    role = role_of(EXPERTS, tensor=2, expert=4, expert_tensor=expert_tensor)
    assert state_bytes(role) == pytest.approx(dense * (6 + 12 / 4) + experts * (6 + 12 / replicas))


@pytest.mark.parametrize(("version", "left"), [("0.8.0", True), ("0.9.0", False)])
def test_fp8_copies_outlast_the_offload_before_0_9(version, left):
    def asleep_and_updating(fp8):
        settings = {"strategy": "megatron", "megatron": Megatron(fp8=fp8), "param_offload": True}
        settings |= {"reference": True, "reference_param_offload": True}
        job = toy({"versions": Versions(verl=version, vllm="0.24.0")}, **settings)
        last = (moments(job, stage)[-1] for stage in (Stage.ROLLOUT, Stage.ACTOR_UPDATE))
        return [terms.get("weights", 0) + terms.get("reference_root", 0) for terms in last]

    added = [fp8 - plain for fp8, plain in zip(*map(asleep_and_updating, (True, False)), strict=True)]
    copy = 120 * 33 / 32  # the actor has two, and the reference one
    assert added == pytest.approx([3 * copy, 3 * copy] if left else [0, 2 * copy])


def test_a_tied_head_is_a_second_copy_on_the_last_stage():
    tied = replace(DENSE, tied_embeddings=True)
    assert sum(stage.dense for stage in stage_shares(tied, Megatron())) == tied.parameters
    assert sum(stage.dense for stage in stage_shares(tied, Megatron(pipeline=2))) == DENSE.parameters


def test_a_draft_layer_brings_its_projection_and_the_embedding():
    plain, drafting = (stage_shares(DENSE, Megatron(pipeline=2, draft_layers=count))[1] for count in (0, 1))
    assert drafting.dense - plain.dense == ATTENTION + MLP + NORMS + 2 * 64 * 64 + EMBEDDING
    assert drafting.layers == 4


def test_adapters_alone_are_trained():
    role = role_of(gpus=1)._replace(lora_rank=4)
    adapters = 4 * 8 * ((64 + 64) + 2 * (64 + 32) + (64 + 64) + (64 + 512) + (256 + 64))
    assert state_bytes(role) == pytest.approx(2 * DENSE.parameters + 18 * adapters)
    assert placeholder_mib(role) == 0


@pytest.mark.parametrize(
    ("dims", "layers", "shares"),
    [
        ({"pipeline": 4, "first_layers": 1, "last_layers": 3}, 12, [1, 4, 4, 3]),
        ({"pipeline": 3, "last_layers": 2}, 12, [5, 5, 2]),
        ({"pipeline": 2, "virtual": 2, "counts_embedding": True, "counts_loss": True}, 10, [2, 3, 3, 2]),
        ({"pipeline": 2, "virtual": 2, "first_layers": 2}, 8, [1, 3, 1, 3]),
    ],
)
def test_layers_are_shared_out(dims, layers, shares):
    assert Megatron(**dims).shares(layers) == shares


@pytest.mark.parametrize(
    ("sizes", "stage", "micro_batches", "most"),
    [
        ([1], 0, 9, 4),
        ([1], 3, 9, 1),
        ([1], 0, 2, 2),
        ([1, 1], 0, 8, 11),
        ([1, 1], 3, 8, 5),
        ([1, 1], 0, 3, 8),
    ],
)
def test_passes_in_flight(sizes, stage, micro_batches, most):
    assert in_flight(sizes, stage, 4, micro_batches) == most


@pytest.mark.parametrize(
    ("settings", "each"),
    [
        ({}, 8 * SAVED),
        ({"tensor": 2}, 8 * SAVED / 2),
        ({"tensor": 2, "split_sequence": False}, 8 * (SAVED / 2 + 4 * 64)),
        ({"pipeline": 4}, 4 * 2 * SAVED),
        ({"recomputed": True}, 8 * 128),
        ({"recomputed": True, "recompute_layers": 4}, 2 * 128),
        ({"recomputed": True, "recompute_layers": 3, "recompute_block": True}, 3 * 128 + 5 * SAVED),
        ({"recompute_modules": ("mlp",)}, 8 * (SAVED - 6 * 256)),
        ({"recompute_modules": ("core_attn",)}, 8 * SAVED),
    ],
)
def test_saved_activations(settings, each):
    terms = backward_moments(role_of(**settings), Batch(100, 50, 16), 0)[0]
    assert bytes_of(terms, "saved_activations") == pytest.approx(100 * each)


def test_routed_tokens_are_saved_where_their_experts_are():
    share = layer_shares(EXPERTS, Megatron(tensor=2, expert=4, expert_tensor=1))[1]
    assert share.routed == 2 / 2 * 2 * (64 + 3 * 32)


@pytest.mark.parametrize(("entropy", "forward", "update"), [(False, 6, 8), (True, 12, 12)])
def test_logits_lie_on_the_last_stage(entropy, forward, update):
    trainer, batch = Trainer(entropy_in_update=entropy), Batch(100, 50, 1)
    first, last = (role_of(stage=stage, tensor=2, pipeline=2) for stage in (0, 1))
    assert bytes_of(BACKEND.forward(toy(), trainer, first, batch, entropy=entropy), "logits") == 0
    assert (
        bytes_of(BACKEND.forward(toy(), trainer, last, batch, entropy=entropy), "logits")
        == 100 * 512 * forward
    )
    assert bytes_of(BACKEND.update(toy(), trainer, last, batch, warm=True)[0], "logits") == 100 * 512 * update


@given(st.sampled_from([1, 2, 4, 8]), st.sampled_from([1, 2, 4, 8]), st.integers(0, 3))
def test_the_stages_hold_the_whole_model(pipeline, expert, leading):
    shape = replace(EXPERTS, dense_layers=leading)
    stages = stage_shares(shape, Megatron(pipeline=pipeline, expert=expert))
    assert sum(stage.dense + expert * stage.experts for stage in stages) == pytest.approx(shape.parameters)
    assert sum(stage.layers for stage in stages) == shape.layers
