"""Each term by hand: a toy model on a card of round rates, with every other cost switched off."""

import math

import pytest

from vrambench.memory.states import actor_of
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import Device, Job, Lengths, ModelShape, Profile, Rollout, Trainer, Versions
from vrambench.spec.device import Speed
from vrambench.spec.parallel import Megatron
from vrambench.timing.constants import TimeConstants
from vrambench.timing.hardware import Hardware, hardware_of
from vrambench.timing.lengths import step_lengths
from vrambench.timing.passes import Pass, network_of, pass_s
from vrambench.timing.rollout import batched_generation, padded_generation
from vrambench.timing.sync import sleep_s, sync_s
from vrambench.timing.work import work_of

INF = math.inf
TOY = ModelShape("toy", "llama", 1024, 4096, 8, 16, 4, 64, 32000, False, 8192)
LAYER = 2 * 1024 * 1024 + 2 * 1024 * 256 + 3 * 1024 * 4096 + 2 * 1024
HEAD = 32000 * 1024
PARAMETERS = 8 * LAYER + 2 * HEAD + 1024
TOKEN_CACHE = 2 * 8 * 256 * 2
FREE = TimeConstants._make([0] * len(TimeConstants._fields))._replace(sync_gb_s=INF, host_copy_gb_s=INF)
INSTANT = Hardware(INF, INF, INF, INF, INF, INF, 8, 0)


def toy(**changes):
    """64 sequences of 100 and exactly 900 tokens, on 4 GPUs."""
    lengths = Lengths(100, 900, profile=Profile(100, 900, 100))
    trainer = Trainer(batch_size=64, micro_batch=4, strategy="fsdp2")
    job = Job("verl", TOY, Device("toy", 81920, 81000), 4, lengths, Versions("0.9.1"), Rollout(), trainer)
    return job.changed({path.replace("__", "."): value for path, value in changes.items()})


def generate(job, cache_mib=INF, known=FREE, **rates):
    lengths = step_lengths(job.lengths, 64)
    return batched_generation(job, 64, job.gpus, lengths, cache_mib, INSTANT._replace(**rates), known)


def actor(job):
    return network_of(TRAINERS[job.trainer.strategy], actor_of(job, job.trainer))


def run(job, updates=0, known=FREE, **rates):
    trainer = job.trainer
    how = Pass(
        trainer.micro_batch, trainer.token_budget, trainer.sequence_parallel, trainer.remove_padding, updates
    )
    return pass_s(
        job, trainer, actor(job), how, step_lengths(job.lengths, 64), INSTANT._replace(**rates), known
    )


def test_a_token_meets_only_the_experts_that_it_is_routed_to():
    shape = ModelShape(
        "moe",
        "qwen3_moe",
        1024,
        4096,
        8,
        16,
        4,
        64,
        32000,
        False,
        8192,
        experts=16,
        experts_per_token=2,
        expert_intermediate_size=512,
    )
    attention, router, norms = 2 * 1024 * 1024 + 2 * 1024 * 256, 16 * 1024, 2 * 1024
    assert work_of(shape).layer_flops == 2 * 8 * (attention + router + norms + 2 * 3 * 1024 * 512)
    assert work_of(TOY).attention_flops(500) == 4 * 8 * 1024 * 500


def test_decoding_reads_the_weights_once_and_every_sequences_cache():
    weights, each = 2 * (8 * LAYER + HEAD), TOKEN_CACHE * (100 + 450) + 24 * 32000
    prefill = 16 * 100 / 8192 * weights
    assert generate(toy(), memory=1e12).seconds == pytest.approx(
        (900 * (weights + 16 * each) + prefill) / 1e12
    )


def test_a_cache_for_a_quarter_of_the_sequences_takes_four_waves():
    job, known = toy(rollout__enforce_eager=True), FREE._replace(eager_layer_s=1e-3)
    starved = generate(job, 4 * 1000 * TOKEN_CACHE / 2**20, known)
    recomputed = 16 * (100 + 3 / 4 * 550) / 8192
    assert (starved.concurrent, starved.wanted) == (4, 16)
    assert starved.seconds == pytest.approx((4 * 900 + recomputed) * 8e-3)
    assert generate(job.changed({"rollout.max_num_seqs": 8}), INF, known).seconds == pytest.approx(
        1800 * 8e-3, 1e-3
    )


def test_more_gpus_do_not_shorten_the_longest_response():
    job = toy(rollout__enforce_eager=True, lengths__profile=Profile(100, 200, longest_response=850))
    for gpus in (4, 64):
        found = generate(job.changed({"gpus": gpus}), INF, FREE._replace(eager_layer_s=1e-3))
        assert found.seconds == pytest.approx(850 * 8e-3, 1e-3)


def test_transformers_pads_every_sequence_to_the_longest():
    job = toy(lengths__profile=Profile(100, 200, 100, longest_response=800))
    found = padded_generation(
        job, None, 64, step_lengths(job.lengths, 64), INSTANT._replace(memory=1e12), FREE
    )
    each = 3 * TOKEN_CACHE * (100 + 400) + 24 * 32000
    assert found.seconds == pytest.approx(800 * (2 * (8 * LAYER + HEAD) + 16 * each) / 1e12)


@pytest.mark.parametrize(
    ("changes", "updates", "layers", "attention", "head"),
    [
        ({}, 0, 1, 1, 1),
        ({}, 1, 4, 4.5, 3),
        ({"trainer__gradient_checkpointing": False}, 1, 3, 3.5, 3),
        ({"trainer__fused_head": True}, 1, 4, 4.5, 4),
        ({"trainer__epochs": 3}, 3, 12, 13.5, 9),
    ],
)
def test_the_flops_of_a_pass(changes, updates, layers, attention, head):
    token = layers * 2 * 8 * LAYER * (1 + 128 / 4000) + attention * 4 * 8 * 1024 * 500 + head * 2 * HEAD
    assert run(toy(**changes), updates, flops=1e14) == pytest.approx(16_000 * token / 1e14, 1e-3)


def test_each_micro_batch_is_launched_and_gathers_the_weights():
    assert run(toy(trainer__micro_batch=1), known=FREE._replace(layer_launch_s=1e-3)) == pytest.approx(
        16 * 8e-3
    )
    gather, scatter = (size * PARAMETERS * 3 / 4 / 1e10 for size in (2, 4))
    assert run(toy(), link=1e10) == pytest.approx(4 * gather)
    assert run(toy(), 1, link=1e10) == pytest.approx(4 * (2 * gather + scatter))
    assert run(toy(trainer__reshard_after_forward=False), 1, link=1e10) == pytest.approx(
        4 * (gather + scatter)
    )
    assert run(toy(trainer__strategy="ddp"), 1, link=1e10) == pytest.approx(1.5 * scatter)


def test_offloaded_states_go_there_and_back():
    shard = 4 * PARAMETERS / 4
    assert run(toy(trainer__param_offload=True), host=1e9) == pytest.approx(2 * shard / 1e9)
    assert run(toy(trainer__optimizer_offload=True), host=1e9) == 0
    assert run(toy(trainer__optimizer_offload=True), 1, host=1e9) == pytest.approx(2 * 2 * shard / 1e9)
    assert run(toy(trainer__cpu_offload=True), stream=1e9) == pytest.approx(4 * shard / 1e9)


@pytest.mark.parametrize(("virtual", "bubble"), [(1, 3), (2, 1.5)])
def test_a_pipeline_has_a_bubble(virtual, bubble):
    job = toy(trainer__strategy="megatron", trainer__megatron=Megatron(pipeline=4, virtual=virtual))
    assert run(job, known=FREE._replace(layer_launch_s=1e-3)) == pytest.approx((16 + bubble) * 2e-3)


def test_tensor_parallelism_gathers_and_scatters_twice_in_each_layer():
    job = toy(trainer__strategy="megatron", trainer__megatron=Megatron(tensor=4))
    assert run(job, link=1e10) == pytest.approx(64_000 * 8 * 4 * 2 * 1024 * 3 / 4 / 1e10)


def test_collectives_across_nodes():
    gpu = INSTANT._replace(link=400, network=10)
    assert gpu.ring_s(800, 8) == 700 / 400
    assert gpu.ring_s(1600, 16) == 1500 / 80  # through all eight network cards
    assert gpu.ring_s(200, 2, stride=8) == 100 / 10
    assert gpu.exchange_s(1600, 16) == 700 / 400 + 800 / 10


def test_a_card_without_a_link_uses_pcie_and_shares_the_network():
    gpu = hardware_of(toy(), Speed(100, 1000, 0, 32), TimeConstants(link_share=1))
    assert (gpu.link, gpu.network) == (16e9, 100e9 / 8 / 4)


def test_only_a_light_sleep_copies_the_weights():
    gpu = INSTANT._replace(host=1e9)
    assert sleep_s(toy(), gpu, FREE) == (0, 0)
    for job in (toy(rollout__sleep_level=1), toy(trainer__lora_rank=8)):
        assert sum(sleep_s(job, gpu, FREE)) == pytest.approx(2 * 2 * PARAMETERS / 1e9)


def test_a_layered_summon_that_falls_back_copies_the_whole_model():
    job = toy(trainer__strategy="fsdp", trainer__lora_rank=8, rollout__layered_summon=True)
    seconds = sync_s(job, TRAINERS["fsdp"], actor(job), INSTANT, FREE._replace(host_copy_gb_s=1))
    assert seconds == pytest.approx(4 * (PARAMETERS + TOY.lora_parameters(8)) / 1e9 + 0.02)


def test_the_offload_policy_adds_gradients_and_steps_on_the_host():
    adding, stepping = 3 * 3 * 4, 80  # bytes for a parameter: three later micro-batches, and Adam
    assert run(toy(trainer__cpu_offload=True), 1) == pytest.approx(
        (adding + stepping) * PARAMETERS / 4 / 12e9
    )
