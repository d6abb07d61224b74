"""Windows, recurrent layers and experts against figures worked out by hand. toy.py has the job's sizes.

A token takes 2 KiB in a layer's cache, so a page of 16 tokens is 1/32 MiB.
"""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.memory.toy import KI, MI, TRL, by_name, moments, toy
from tests.needs import need_modules
from vrambench.catalog import registry
from vrambench.catalog.model_config import shape_from_config
from vrambench.errors import InputError
from vrambench.memory.checks import cache_room_check
from vrambench.memory.constants import shipped
from vrambench.memory.engines import ENGINES
from vrambench.memory.engines.paging import pages_of
from vrambench.memory.host import host_mib
from vrambench.memory.layers import scan_bytes
from vrambench.memory.routing import engine_share, excess_load, vllm_buffers_mib
from vrambench.memory.terms import Moment
from vrambench.memory.uncertainty import uncertainty_of
from vrambench.memory.usage import Usage
from vrambench.spec import Stage
from vrambench.spec.parallel import Megatron

CONTEXT = 4 * KI
WINDOWS = {"model.sliding_layers": 6, "model.sliding_window": 513, "rollout.max_batched_tokens": 512}
# A state is 1 Ki * 256 in fp32, and three inputs of 1.5 Ki in bf16: 1,033 KiB, or 516.5 tokens' worth.
MAMBA = {"model.mamba_layers": 6, "model.mamba_size": KI, "model.mamba_heads": 16, "model.mamba_groups": 1}
MAMBA |= {"model.state_size": 256, "model.conv_kernel": 4, "model.scan_chunk": 128, "model.fp32_state": True}
# A layer's experts have 16 * 3 = 48 Mi.
EXPERTS = {"model.experts": 16, "model.experts_per_token": 2, "model.expert_intermediate_size": KI}
NEMOTRON = registry.entries()["nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"]


def vllm(version):
    return {"versions.vllm": version}


def engine(*changes):
    job = toy(*changes)
    return ENGINES[job.rollout.engine].memory(job, [])


@pytest.mark.parametrize(
    ("changes", "pages"),
    [
        (vllm("0.8.5"), 8 * 256),
        (vllm("0.24.0"), 2 * 256 + 6 * 65),
        (vllm("0.26.0"), 2 * 256 + 6 * 97),  # two batches in flight
        ({"model.sliding_layers": 5}, 3 * 256 + 6 * 65),  # two groups of three, one layer of them padding
        ({"model.sliding_layers": 5} | vllm("0.13.0"), 3 * 256 + 5 * 65),
    ],
)
def test_a_window_needs_its_own_tokens_and_a_batch(changes, pages):
    assert engine(WINDOWS, changes).cache.needed_mib == pages / 32


def test_the_logged_tokens_follow_the_version():
    pages = pages_of(toy(WINDOWS), CONTEXT)  # 1 GiB is 16 Ki blocks of two pages
    assert pages.logged_tokens(KI, CONTEXT, (0, 20)) == 16 * KI // 4 * 16
    assert pages.logged_tokens(KI, CONTEXT, (0, 20, 1)) == 16 * KI * CONTEXT // (256 + 3 * 65)


@pytest.mark.parametrize(
    ("changes", "tokens", "blocks"),
    [
        ({"rollout.prefix_caching": False}, 528, 8 + 3),
        (vllm("0.11.0"), 528, 8 + 3),
        (vllm("0.24.0"), 640, 4 * 7),  # a state at every block, of whole chunks
        (vllm("0.28.0"), 528, 8 + 3 * 2),
        (vllm("0.28.0") | {"rollout.kv_cache_dtype": "fp8"}, 1040, 4 + 3 * 2),
    ],
)
def test_a_page_grows_to_hold_a_recurrent_state(changes, tokens, blocks):
    pages = pages_of(toy(MAMBA, changes), CONTEXT)
    assert (pages.block_tokens, pages.sequence_blocks) == (tokens, blocks)


def test_full_graphs_need_a_state_for_each_sequence():
    many = {"rollout.max_num_seqs": 4 * KI}
    cache = engine(MAMBA, many).cache
    assert cache.needed_mib == 4 * KI * 2 * 640 * 2 / KI
    check = cache_room_check(toy(MAMBA, many), cache)
    assert not check.passed
    assert "max_num_seqs=4,096" in check.message
    assert engine(MAMBA, many, {"rollout.enforce_eager": True}).cache.needed_mib == 28 * 2 * 640 * 2 / KI


def test_generate_keeps_windows_and_states():
    def cache_mib(changes):
        return by_name(engine(TRL, {"rollout.engine": "transformers"}, changes).generating)["kv_cache"]

    whole = cache_mib({})
    assert cache_mib(WINDOWS | {"model.sliding_window": 512}) == whole * (2 + 6 / 2) / 8
    assert cache_mib(MAMBA) == pytest.approx(whole / 4 + 8 * 6, rel=0.02)  # 8 sequences, about 1 MiB a state


@given(st.sampled_from(sorted(registry.entries())), st.sampled_from(["0.8.5", "0.12.0", "0.24.0", "0.35.0"]))
def test_a_longer_context_never_needs_less(name, version):
    job = toy({"model": registry.bundled_shape(name)}, vllm(version))
    assert 0 < pages_of(job, 1000).sequence_mib <= pages_of(job, 50000).sequence_mib


@pytest.mark.parametrize(
    ("name", "sliding"),
    [("google/gemma-2-9b", 21), ("google/gemma-3-27b-it", 52), ("mistralai/Mistral-7B-v0.1", 32)],
)
def test_which_layers_slide(name, sliding):
    assert registry.bundled_shape(name).sliding_layers == sliding


@pytest.mark.parametrize(
    ("changes", "sliding"),
    [({}, 0), ({"use_sliding_window": True}, 7), ({"use_sliding_window": True, "model_type": "novel"}, 0)],
)
def test_qwens_window_counts_only_when_used(changes, sliding):
    config = registry.entries()["Qwen/Qwen2.5-7B"] | {"sliding_window": 4096, "max_window_layers": 21}
    assert shape_from_config(config | changes, "m", "f").sliding_layers == sliding


@pytest.mark.parametrize("pattern", ["", "MX*", None])
def test_a_hybrid_must_name_its_layers(pattern):
    with pytest.raises(InputError, match="which layers"):
        shape_from_config(NEMOTRON | {"hybrid_override_pattern": pattern}, "m", "f")


def test_nemotron_has_experts_in_some_layers_alone():
    model = shape_from_config(NEMOTRON, "m", "f")
    assert (model.expert_layers, model.mamba_layers, model.caches()[0].layers) == (23, 23, 6)
    assert model.expert_parameters == 23 * 128 * 2 * 2688 * 1856


@pytest.mark.parametrize(
    ("changes", "held"),
    [
        ({}, 8 * 48 + 8 * 3 + 128),
        ({"rollout.tensor_parallel": 2, "rollout.data_parallel": 2}, 8 * 12 + (8 * 3 + 128) / 2),
        ({"rollout.data_parallel": 3, "rollout.expert_parallel": True}, 8 * 18 + 8 * 3 + 128),  # six experts
        ({"rollout.pipeline_parallel": 3}, 3 * 51 + 64),
    ],
)
def test_an_engines_gpu_holds_its_experts_and_a_copy_of_the_rest(changes, held):
    job = toy(EXPERTS, changes)
    assert engine_share(job) * job.model.parameters / MI == pytest.approx(held, abs=0.13)  # the routers


@pytest.mark.parametrize(
    ("changes", "mib"),
    [
        ({}, 8 * 2 * 3 * 2),
        (vllm("0.11.0"), 0),
        ({"rollout.data_parallel": 4}, 32 * 2 * 2 * 2),
        ({"rollout.data_parallel": 4, "rollout.expert_parallel": True}, 32 * 2 * 3 * 2),
        ({"rollout.data_parallel": 4} | vllm("0.15.0"), 16 * 2 * 2 * 2),
        ({"rollout.routing_replay": True}, 8 * 2 * 3 * 2 + 0.5),
    ],
)
def test_the_experts_buffers_have_a_row_for_every_route(changes, mib):
    assert vllm_buffers_mib(toy(EXPERTS, changes)) == mib


def test_those_buffers_stay_while_it_sleeps():
    assert by_name(engine(EXPERTS).asleep)["engine_workspace"] == 2 + 96


def test_replayed_routes_are_on_the_gpu_and_the_host():
    plain, replaying = toy(EXPERTS, lora_rank=8), toy(EXPERTS, {"rollout.routing_replay": True}, lora_rank=8)
    assert moments(replaying, Stage.ACTOR_UPDATE)[0]["replayed_routes"] == 2 * KI * 16 * 10 / MI
    assert host_mib(replaying) - host_mib(plain) == pytest.approx(32 * KI * 16 * 2 / MI)


def test_routing_is_less_even_with_fewer_experts_on_a_gpu():
    assert excess_load(128, 8, 1) == 0
    assert excess_load(128, 8, 8) == pytest.approx(math.sqrt(2 * math.log(8) * 7 / 8 / 16))
    assert excess_load(128, 8, 64) > excess_load(128, 8, 8)
    assert excess_load(8, 8, 8) == 0  # every expert gets every token


DELTA = {"layer_types": ["linear_attention"], "linear_num_key_heads": 2, "linear_key_head_dim": 128}
DELTA |= {"linear_num_value_heads": 4, "linear_value_head_dim": 128}
SCAN = {"hybrid_override_pattern": "M", "mamba_num_heads": 4, "mamba_head_dim": 64, "n_groups": 1}
SCAN |= {"ssm_state_size": 128, "chunk_size": 64}


@pytest.mark.parametrize(("model_type", "sizes"), [("qwen3_5_text", DELTA), ("nemotron_h", SCAN)])
def test_the_scan_saves_no_more_than_is_counted(model_type, sizes):
    need_modules("torch", "transformers")
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = sizes | {"hidden_size": 32, "intermediate_size": 8, "vocab_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, pad_token_id=0, **sizes)
    layer = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train().base_model.layers[0]
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        mixer = getattr(layer, "linear_attn", None) or layer.mixer
        mixer(torch.ones(1, 256, 32, dtype=torch.bfloat16, requires_grad=True))
    measured = sum(tensor.untyped_storage().nbytes() for tensor in saved.values()) / 256
    counted = scan_bytes(shape_from_config(sizes | {"model_type": model_type}, "m", "f"))
    assert 0.5 * counted < measured < 1.1 * counted  # later releases of transformers save less


def test_uneven_routing_raises_the_top_of_the_interval_alone():
    usage = Usage(Moment(Stage.ACTOR_UPDATE, [("routed_activations", 1000.0, "")]), 15000, 15000, True)

    def interval(ways):
        job = toy(EXPERTS, strategy="megatron", megatron=Megatron(expert=ways))
        return uncertainty_of(job, [usage], 15000, None, shipped().stack(job), [])

    even, uneven = interval(1), interval(4)
    assert uneven.low_mib == even.low_mib
    assert uneven.high_mib - even.high_mib == pytest.approx(1000 * excess_load(16, 2, 4))
    assert uneven.failure_probability > even.failure_probability
