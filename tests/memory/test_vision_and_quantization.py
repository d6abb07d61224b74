"""Vision towers and quantised weights, against figures worked out by hand or printed in public logs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.frameworks.readers.inputs import ACTOR, FIXED, MODEL, QWEN, ROLLOUT, job_of, read, said
from vrambench.catalog.models import resolve_model
from vrambench.catalog.quantization import quantization_from
from vrambench.errors import InputError
from vrambench.frameworks.overrides import overrides_for
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.memory.forecast import unmodelled_of
from vrambench.memory.roles import Batch
from vrambench.memory.states import actor_of, model_states
from vrambench.memory.timeline import timeline
from vrambench.memory.vision import profile_encoding, tower_pass
from vrambench.memory.weights import engine_weights_mib, quantizing
from vrambench.spec import Job

MIB = 1 << 20
VL = (*FIXED, f"{MODEL}path=Qwen/Qwen2.5-VL-7B-Instruct", f"{ROLLOUT}tensor_model_parallel_size=1")
VLLM = f"+{ROLLOUT}engine_kwargs.vllm."
LORA = ("model_name_or_path=Qwen/Qwen2.5-7B", "num_generations=8", "dtype=bfloat16", "use_peft=true")
PATCH = 1176 * 6 + 2 * (3 * 3420 + 4 * 1280)  # its pixels twice, the MLP's three and the stream's four


def size_of(job):
    states = model_states(job, job.trainer)
    return states.backend.footprint(states.actor.role)


def names(job):
    return {name for moment in timeline(job).moments for name, _, _ in moment.terms}


@pytest.mark.parametrize(
    ("name", "total"),
    [("Qwen/Qwen2.5-VL-7B-Instruct", 8292166656), ("Qwen/Qwen3-VL-8B-Instruct", 8767123696)],
)
def test_a_bundled_vision_model_is_whole(name, total):
    model = resolve_model(name)[0]
    assert (model.parameters, model.unmodelled) == (total, ())


@pytest.mark.parametrize(
    ("overrides", "context", "tokens"),
    [
        ((), 4096, 16384),
        ((), 128000, 7 * 16384),
        ((VLLM + "limit_mm_per_prompt.video=0",), 128000, 16384),
        ((VLLM + "limit_mm_per_prompt={video:0}", f"+{ROLLOUT}limit_images=2"), 128000, 7 * 16384),
        ((VLLM + "limit_mm_per_prompt.video=0", VLLM + "mm_processor_kwargs.max_pixels=784000"), 4096, 8000),
        ((VLLM + "limit_mm_per_prompt={image:0,video:0}",), 128000, 0),
        ((VLLM + "language_model_only=True",), 128000, 0),
    ],
)
def test_vllm_profiles_its_largest_input(overrides, context, tokens):
    reading = read(None, *VL, *overrides)
    assert not reading.unmodelled
    assert profile_encoding(reading.job, context).peak == pytest.approx(tokens * 4 * PATCH / MIB)


@pytest.mark.parametrize("override", ["limit_mm_per_prompt.image=-1", "limit_mm_per_prompt=many"])
def test_a_limit_that_is_none_is_refused(override):
    with pytest.raises(InputError, match="limit_mm_per_prompt"):
        read(None, *VL, VLLM + override)


def test_text_keeps_the_towers_weights_and_profile_but_not_its_activations():
    images = job_of(None, *VL)
    text = images.changed({"lengths.workload": "gsm8k"})
    assert "vision_activations" in names(images) - names(text)
    assert (size_of(text), timeline(text).cache) == (size_of(images), timeline(images).cache)
    alone = images.changed({"rollout.image_limit": 0, "rollout.video_limit": 0})
    saved = engine_weights_mib(images) - engine_weights_mib(alone)
    assert saved == pytest.approx(2 * images.model.tower.parameters / MIB)


def test_a_checkpointed_tower_saves_each_layers_input():
    job = job_of(None, *VL)
    found = tower_pass(job, job.trainer, actor_of(job, job.trainer), Batch(3000, 2000, 4))
    assert found.saved == pytest.approx(4000 * 1280 * (32 * 2 + 10) / MIB)
    assert found.inputs == pytest.approx((4000 * 1176 * 6 + 1000 * 3584 * 2) / MIB)


@pytest.mark.parametrize(("version", "frozen"), [("0.7.1", True), ("0.9.1", False)])
def test_only_the_older_workers_freeze_the_tower(version, frozen):
    plain = job_of(None, *VL, verl_version=version)
    job = job_of(None, *VL, f"{ACTOR}freeze_vision_tower=True", verl_version=version)
    saved = size_of(plain).optimizer_mib - size_of(job).optimizer_mib
    assert saved == pytest.approx(frozen * 8 * job.model.tower.parameters / job.gpus / MIB)


@pytest.mark.parametrize(
    ("name", "ways", "printed_gib"),
    [
        ("RedHatAI/Qwen2.5-7B-Instruct-fp8-dynamic", 1, 8.14),
        ("Qwen2-VL-7B-Instruct-AWQ", 1, 6.47),
        ("RedHatAI/Meta-Llama-3.1-8B-Instruct-quantized.w4a16", 1, 5.38),
        ("openai/gpt-oss-20b", 1, 13.64),
        ("openai/gpt-oss-20b", 2, 7.01),
    ],
)
def test_loaded_sizes_are_those_that_vllm_printed(name, ways, printed_gib, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    changes = {"model": resolve_model(name)[0], "trainer": None, "rollout.tensor_parallel": ways}
    job = job_of(None, *FIXED).changed(changes)
    assert engine_weights_mib(job) / 1024 == pytest.approx(printed_gib, rel=0.02)


def test_an_fp8_rollout_halves_the_layers_and_quantises_at_each_sync():
    plain, job = job_of(None, *FIXED), job_of(None, *FIXED, f"{ROLLOUT}quantization=fp8")
    model, ways = job.model, job.rollout.tensor_parallel
    saved = engine_weights_mib(plain) - engine_weights_mib(job)
    assert saved == pytest.approx(model.all_layer_parameters / ways / MIB, rel=0.002)
    assert quantizing(job)[0][1] == 7 * model.hidden_size * model.intermediate_size / MIB
    assert (unmodelled_of(job), size_of(job)) == ((), size_of(plain))


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ("load_in_4bit=true", 4.5),
        ("load_in_4bit=true use_bnb_nested_quant=true", 4.127),
        ("load_in_8bit=true", 8),
    ],
)
def test_qlora_shrinks_the_layers_alone(options, bits):
    plain, job = job_of(None, *LORA), job_of(None, *LORA, *options.split())
    matrices = 28 * 3584 * (2 * 3584 + 2 * 512 + 3 * 18944)
    saved = size_of(plain).weights_mib - size_of(job).weights_mib
    assert saved == pytest.approx(matrices * (2 - bits / 8) / MIB, rel=1e-4)
    assert not unmodelled_of(job)


@pytest.mark.parametrize("override", ["accelerate_config=fsdp2", "use_peft=false"])
def test_a_sharded_or_trained_base_is_not_modelled(override):
    (sentence,) = unmodelled_of(job_of(None, *LORA, "load_in_4bit=true", override))
    assert "quantised base" in sentence


def test_qlora_is_read_from_python():
    reading = read(
        "bnb = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)\n"
        f"model = AutoModelForCausalLM.from_pretrained('{QWEN}', dtype=torch.bfloat16, "
        "quantization_config=bnb)\n"
        "model = prepare_model_for_kbit_training(model)\n"
        "GRPOTrainer(model=model, args=GRPOConfig(num_generations=4), peft_config=LoraConfig(r=8))\n"
    )
    trainer = reading.job.trainer
    assert (trainer.base_format, trainer.master_dtype, reading.unmodelled) == ("4bit_nested", "fp32", ())


def test_paged_adam_keeps_fp32_state_for_bf16_weights():
    reading = read(None, *LORA[:-1], "optim=paged_adamw_32bit")
    assert size_of(reading.job).optimizer_mib == pytest.approx(8 * reading.job.model.parameters / MIB)
    assert "until the driver needs the room" in said(reading)


@pytest.mark.parametrize(
    "overrides",
    [
        (*VL, f"{ROLLOUT}quantization=fp8", f"+{ROLLOUT}limit_images=3"),
        (*VL, VLLM + "limit_mm_per_prompt={video:0}", VLLM + "mm_processor_kwargs.max_pixels=784000"),
        (*LORA, "load_in_4bit=true", "use_bnb_nested_quant=true", "optim=paged_adamw_8bit"),
    ],
)
def test_a_saved_job_comes_back(overrides):
    job = job_of(None, *overrides)
    assert Job.from_dict(job.to_dict()) == job
    assert read_job(JobRequest("job.json", json.dumps(job.to_dict()))).job == job


@pytest.mark.parametrize("base", [VL, (*VL, f"+{ROLLOUT}limit_images=3")])
def test_refusing_videos_is_written_as_overrides(base):
    reading = read(None, *base)
    changed = reading.job.changed({"rollout.video_limit": 0})
    assert job_of(None, *base, *overrides_for(reading, {"rollout.video_limit": 0})) == changed


@pytest.mark.parametrize(
    ("skipped", "kept"),
    [
        (["lm_head", "model.layers.3.mlp.gate"], ()),
        (["model.layers.*.self_attn"], ("attention",)),
        (["re:.*shared_experts.*", r"re:.*mlp\.(up|down)_proj"], ("mlp", "shared_experts")),
        (["model.language_model.layers.11.mlp.down_proj"], ("mlp",)),
    ],
)
def test_skipped_modules_stay_unquantised(skipped, kept):
    assert quantization_from({"quant_method": "fp8", "ignored_layers": skipped}).kept == (*kept, "tower")


ANY = st.recursive(
    st.none() | st.integers() | st.text("re:.*[(a0", max_size=5) | st.just(["Linear"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["weights", "targets", "num_bits", "group_size"]), inner)
    ),
    max_leaves=6,
)


@given(
    st.sampled_from(["awq", "gptq", "compressed-tensors", "bitsandbytes", "fp8", "other"]),
    st.dictionaries(st.sampled_from(["bits", "group_size", "config_groups", "ignore"]), ANY),
)
def test_any_quantization_config_is_read_or_unknown(method, values):
    found = quantization_from({"quant_method": method, **values})
    assert found is None or 1 <= found.bits <= 32


# For each patch: two norms; the attention and the MLP, which tensor parallelism cuts; the merger.
WHOLE_BLOCK, CUT_BLOCK = 16 * 1280 + 8 * 1280 + 8 * 3420, 16 * 1280 + (8 * 1280 + 8 * 3420) / 2


@pytest.mark.parametrize(
    ("version", "recomputed", "layers", "backward"),
    [
        ("0.9.1", True, 32 * WHOLE_BLOCK, 4 * 3420),
        ("0.8.0", False, 32 * CUT_BLOCK, 2 * 3420),
        ("0.8.0", True, 32 * 2 * 1280, CUT_BLOCK + 2 * 3420),
    ],
)
def test_only_a_tower_of_megatrons_layers_is_cut_and_recomputed(version, recomputed, layers, backward):
    settings = (f"{ACTOR}strategy=megatron", f"{ACTOR}megatron.tensor_model_parallel_size=2")
    job = job_of(None, *VL, *settings, verl_version=version)
    states = model_states(job, job.trainer)
    role = states.actor.role._replace(gradient_checkpointing=recomputed)
    terms = states.backend.update(job, job.trainer, role, Batch(3000, 2000, 4), warm=True)[0]
    expected = 4000 * (layers + 10 * 1280 + backward + 4 * 1280 + 1176 * 6) + 1000 * 3584 * 2
    assert sum(mib for name, mib, _ in terms if name == "vision_activations") == pytest.approx(expected / MIB)


@pytest.mark.parametrize(
    ("name", "repeated"),
    [
        ("Qwen/Qwen3-8B", 0),
        ("Qwen/Qwen3-30B-A3B", 48 * 2048 * (128 * 7 / 8 + 2 * 128 / 2)),  # routers; four key-value heads
        ("deepseek-ai/DeepSeek-V2-Lite", 2048 * (26 * 64 + 27 * (512 + 64)) * 7 / 8),
    ],
)
def test_an_engine_repeats_routers_latents_and_scarce_heads(name, repeated):
    job = job_of(None, *FIXED, f"{MODEL}path={name}").changed({"gpus": 8, "rollout.tensor_parallel": 8})
    assert engine_weights_mib(job) == pytest.approx(2 * (job.model.parameters / 8 + repeated) / MIB)
