"""What is read from Unsloth's calls, and what is written back."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.frameworks.readers.inputs import said
from tests.frameworks.unsloth.inputs import CAPS, LLAMA, QWEN, STANDBY, job_of, read, script
from vrambench.advice.plan import plan
from vrambench.errors import InputError, VrambenchError
from vrambench.frameworks.edits import edits_for
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.memory.forecast import forecast, forecast_reading
from vrambench.memory.states import actor_of

SEVEN = "target_modules=['q_proj', 'k_proj', 'v_proj', 'o_proj', 'gate_proj', 'up_proj', 'down_proj']"
SUPERVISED = "SFTTrainer(model=model, args=SFTConfig(per_device_train_batch_size=2)).train()"
JOBS = {
    "served": script(),
    "alone": script(
        "load_in_4bit=False, dtype='float32'", "r=8, target_modules=['q_proj'], lora_dropout=0.1"
    ),
    "full": script("full_finetuning=True", None, model="Qwen/Qwen2.5-0.5B"),
    "vision": script(
        "", "finetune_vision_layers=False", model="unsloth/gemma-3-4b-it", loader="FastVisionModel"
    ),
    "experts": script("offload_embedding=True", SEVEN, model="unsloth/gpt-oss-20b"),
    "fp8": script("load_in_4bit=False, load_in_fp8=True, fast_inference=True", between=SUPERVISED),
    "epochs": script(config=f"{CAPS}, num_iterations=2, beta=0.1, steps_per_generation=4"),
}


def notebook(code, output=""):
    shown = [{"output_type": "stream", "name": "stdout", "text": output}] if output else []
    return json.dumps({"cells": [{"cell_type": "code", "source": code, "outputs": shown}], "nbformat": 4})


def test_its_own_defaults_replace_trls():
    job = job_of(script("", "", ""))
    trainer = job.trainer
    assert (job.framework, job.rollout.engine, job.gpus, job.unmodelled) == ("unsloth", "transformers", 1, ())
    assert (trainer.micro_batch, trainer.batch_size, trainer.optimizer) == (4, 1, "adamw_8bit")
    assert (trainer.lora_rank, trainer.activation_offload, trainer.fused_layers) == (16, True, True)
    assert (trainer.master_dtype, job_of(script(), gpu="L4").trainer.master_dtype) == ("fp16", "bf16")


@pytest.mark.parametrize(
    ("version", "config", "reference"),
    [
        ("2026.4.8", "", True),
        ("2026.10.9", "", False),
        ("2026.10.9", "loss_type='bnpo'", True),
        ("2025.3.19", "beta=0", False),
    ],
)
def test_the_reference_follows_the_default_beta(version, config, reference):
    assert job_of(script(config=config), framework_version=version).trainer.reference is reference


@pytest.mark.parametrize(
    ("version", "accumulation", "micro_batch"), [("2025.9.11", 4, 4), ("2026.4.8", 4, 1), ("2026.4.8", 2, 4)]
)
def test_a_batch_without_whole_groups_becomes_one_group(version, accumulation, micro_batch):
    config = f"per_device_train_batch_size=1, gradient_accumulation_steps={accumulation}, num_generations=4"
    trainer = job_of(script(config=config), framework_version=version).trainer
    assert (trainer.micro_batch, trainer.batch_size) == (micro_batch, micro_batch * accumulation // 4)


@pytest.mark.parametrize(
    ("model", "load", "base"),
    [
        (QWEN, "", "4bit_dynamic"),
        (QWEN, "use_exact_model_name=True", "4bit_nested"),
        ("/models/Qwen2.5-3B-Instruct", "", "4bit_nested"),
        ("unsloth/Qwen2.5-3B-Instruct-bnb-4bit", "", "4bit_nested"),
        ("unsloth/qwen2.5-3b-instruct-unsloth-bnb-4bit", "use_exact_model_name=True", "4bit_dynamic"),
        ("unsloth/Qwen2.5-3B-Instruct-bnb-4bit", "load_in_4bit=False", None),
        ("unsloth/mistral-7b-v0.3", "", "4bit_nested"),
        ("unsloth/Qwen3-32B", "", "4bit_nested"),
        ("unsloth/gpt-oss-20b-BF16", "", None),
        (QWEN, "load_in_4bit=False, load_in_8bit=True", "8bit"),
        (QWEN, "full_finetuning=True", None),
    ],
)
def test_the_checkpoint_that_a_name_leads_to(model, load, base):
    job = job_of(script(load, model=model))
    assert (job.trainer.base_format, job.model.quantization) == (base, None)


@pytest.mark.parametrize(
    ("model", "peft", "version", "trained"),
    [  # as Unsloth's notebooks print them
        ("unsloth/Phi-4", "target_modules=['gate_proj', 'up_proj', 'down_proj']", "2025.2.4", 44_236_800),
        ("unsloth/gpt-oss-20b", f"r=4, {SEVEN}", "2025.11.3", 1_990_656),
        ("unsloth/gemma-3-4b-it", "finetune_vision_layers=False", "2025.9.5", 29_802_496),
        # From 2026.2 each of the 24 by 32 experts has 2,880 + 5,760 and 2,880 + 2,880 for each unit of rank.
        ("unsloth/gpt-oss-20b", f"r=4, {SEVEN}", "2026.10.9", 1_990_656 + 4 * 24 * 32 * 14_400),
    ],
)
def test_the_trained_parameters(model, peft, version, trained):
    job = job_of(script("", peft, model=model), framework_version=version)
    assert (actor_of(job, job.trainer).trainable, job.unmodelled) == (trained, ())


def test_float32_takes_over_where_float16_would_not_do():
    assert job_of(JOBS["full"]).trainer.master_dtype == "fp32"
    assert job_of(JOBS["full"], gpu="L4").trainer.master_dtype == "bf16"
    assert job_of(JOBS["vision"]).trainer.compute_dtype == "fp32"
    assert job_of(JOBS["vision"], gpu="L4").trainer.compute_dtype == "bf16"


def test_standby_is_read_from_the_code_the_environment_or_an_override():
    coded = "import os\nos.environ['UNSLOTH_VLLM_STANDBY'] = '1'\n" + script()
    assert job_of(coded) == job_of(script(), STANDBY) == job_of(script(), env={"UNSLOTH_VLLM_STANDBY": "1"})
    assert job_of(coded).rollout.sleep and not job_of(coded, framework_version="2025.5.9").rollout.sleep
    assert not job_of(JOBS["vision"], STANDBY, "fast_inference=True").rollout.sleep


def test_caps_that_depend_on_the_data_keep_their_sum():
    text = script(config="max_prompt_length=n, max_completion_length=2048 - n", between="n = measure(data)")
    reading = read(text)
    assert (reading.job.lengths.max_prompt, reading.job.lengths.max_response) == (128, 1920)
    assert "depend on the data" in said(reading)
    assert job_of(text, "max_prompt_length=500").lengths.max_response == 1548
    assert job_of(text.replace("length=n", "length=500")).lengths.max_response == 2048


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (
            script(config="max_completion_length=measure()"),
            (),
            r"line 6: .*GRPOConfig.max_completion_length=VALUE",
        ),
        (script(peft="r=choose()"), (), r"line 4: get_peft_model.r depends on `choose\(\)`"),
        (script(peft=None), (), "does not call get_peft_model"),
        (script(), ("gpu_memory_utilisation=0.5",), "Did you mean gpu_memory_utilization"),
        (script(), ("GRPOConfig.load_in_4bit=False",), "Did you mean from_pretrained.load_in_4bit"),
        (script().replace("GRPO", "SFT"), (), "supervised training"),
    ],
)
def test_what_cannot_be_read_is_an_error(text, overrides, message):
    with pytest.raises(InputError, match=message):
        read(text, *overrides)


@pytest.mark.parametrize(
    "override",
    ["use_dora=True", "qat_scheme=int4", "modules_to_save=[lm_head]", "unsloth_num_chunks=1", "use_vllm=True",
     "deepspeed=zero3.json", "unsloth_new_offload=True", "os.environ.UNSLOTH_RETURN_LOGITS=1"],
)  # fmt: skip
def test_what_could_take_more_is_listed(override):
    (listed,) = read(script(""), override).unmodelled
    assert override.partition("=")[0] in listed


@pytest.mark.parametrize(
    ("overrides", "flags", "reason"),
    [
        (("r=128",), {}, "does not fit vLLM's slot of 64"),
        (("load_in_8bit=True",), {}, "in 4 bits and in 8"),
        (("full_finetuning=True",), {"gpu": "H100"}, "no fully trained model"),
        (("bf16=True",), {}, "loaded in fp16"),
        (("float8_kv_cache=True",), {}, "no float8 KV cache"),
        (("load_in_4bit=False", "load_in_fp8=True"), {"gpu": "A100-40GB"}, "no fp8"),
        ((STANDBY,), {"vllm_version": "0.14.1"}, "standby crashes"),
        (("bias=all",), {}, "adapters alone"),
        (("load_in_4bit=False", "gpu_memory_utilization=0.4"), {}, "cuts vLLM's context to 256"),
        ((), {"model": "Qwen/Qwen2.5-VL-3B-Instruct"}, "no adapters on a vision tower"),
        (
            ("finetune_vision_layers=False",),
            {"model": "Qwen/Qwen2-VL-2B-Instruct"},
            "does not take a qwen2_vl",
        ),
    ],
)
def test_what_unsloth_refuses(overrides, flags, reason):
    assert not read(script()).refusals
    (refusal,) = read(script(), *overrides, **flags).refusals
    assert reason in refusal


def test_a_reward_model_keeps_the_dtype_in_which_it_is_loaded():
    named = script().replace("[len]", f"[len, {QWEN!r}]")
    loaded = f"judge = AutoModelForSequenceClassification.from_pretrained({QWEN!r}, dtype='float16')"
    own = script(between=loaded).replace("[len]", "[judge]")
    assert [[each.dtype for each in job_of(text).residents] for text in (named, own)] == [["fp32"], ["fp16"]]


def test_trls_version_alone_dates_unsloth():
    versions = job_of(script(), framework_version=None, vllm_version=None, trl_version="0.15.0").versions
    assert versions.items() == [("trl", "0.15.0"), ("vllm", "0.7.3"), ("unsloth", "2025.3.19")]


def test_a_notebooks_outputs_give_its_versions_unless_its_code_has_moved_on():
    shown = (
        "==((====))==  Unsloth 2025.3.8: Fast Qwen2 patching. Transformers: 4.48.3. vLLM: 0.7.3.\n"
        "   \\\\   /|    Tesla T4. Num GPUs = 1. Max memory: 14.741 GB. Platform: Linux.\n"
        "the rest of the memory reserved for KV Cache is 4.01GiB.\n"
    )
    unnamed = {"gpu": None, "framework_version": None, "vllm_version": None}
    same = read(notebook("!pip install transformers==4.48.3\n" + script(), shown), **unnamed)
    assert (same.job.versions.of("unsloth"), same.job.device.usable_mib) == ("2025.3.8", 15095)
    edited = read(notebook("!pip install transformers==4.56.2\n" + script(), shown), **unnamed)
    assert (edited.job.versions.of("unsloth"), edited.job.device.name) == ("2026.10.9", "T4")
    assert edited.measured.kv_cache_gib is None and "earlier run" in said(edited)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_one_job_however_it_is_saved(tmp_path, encoding):
    pasted = script().split("\n", 2)[2]
    sections = f"model: {{name: {QWEN}, fast_inference: true}}\nlora: {{r: 16}}\n"
    sections += "training: {max_prompt_length: 256, max_completion_length: 768}\n"
    for text in (script(), notebook(script()), pasted, sections):
        (tmp_path / "saved").write_text(text, encoding, newline="\r\n")
        assert job_of(source=tmp_path / "saved") == job_of(script())


def test_a_launcher_starts_a_copy_on_each_gpu(tmp_path):
    (tmp_path / "train.py").write_text(script())
    (tmp_path / "run.sh").write_text("UNSLOTH_VLLM_STANDBY=1 torchrun --nproc_per_node 2 train.py\n")
    assert job_of(source=tmp_path / "run.sh") == job_of(script(), STANDBY, gpus=2)


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("gpu", ["T4", "L4"])
def test_a_saved_forecast_reads_back(name, gpu):
    job = job_of(JOBS[name], STANDBY, gpu=gpu)
    assert job_of(json.dumps(forecast(job).to_dict()), gpu=None) == job


@pytest.mark.parametrize(
    ("changes", "overrides"),
    [
        ({"rollout.utilization": 0.7}, ["from_pretrained.gpu_memory_utilization=0.7"]),
        ({"rollout.sleep": True}, [STANDBY]),
        ({"trainer.lora_rank": 8}, ["get_peft_model.r=8"]),
        ({"trainer.base_format": None}, ["from_pretrained.load_in_4bit=False"]),
        (
            {"trainer.micro_batch": 2},
            ["GRPOConfig.per_device_train_batch_size=2", "GRPOConfig.gradient_accumulation_steps=4"],
        ),
    ],
)
def test_changes_are_written_under_their_calls(changes, overrides):
    reading = read(script(), gpu="L4")
    assert overrides_for(reading, changes) == overrides
    assert job_with(reading, overrides) == reading.job.changed(changes)


def test_edits_name_the_line_of_the_call():
    edits = edits_for(read(script()), ["get_peft_model.r=8", "from_pretrained.max_lora_rank=16", STANDBY])
    assert edits == [
        "the text, line 4: r=8",
        "the text, line 3: add max_lora_rank=16 to from_pretrained",
        'set os.environ["UNSLOTH_VLLM_STANDBY"] = "1" before Unsloth is imported',
    ]


@pytest.mark.parametrize(("version", "overrides"), [("2025.3.19", ()), ("2026.10.9", (STANDBY,))])
def test_a_plan_makes_it_fit(version, overrides):
    text = script("fast_inference=True, load_in_4bit=False, gpu_memory_utilization=0.95", "r=64", model=LLAMA)
    result = plan(read(text, *overrides, framework_version=version))
    assert not result.fits and result.options
    for option in result.options:
        assert forecast_reading(read(text, *overrides, *option.overrides, framework_version=version)).safe


_VALUES = st.sampled_from(
    ["0", "1", "-1", "3", "0.5", "1e9", "True", "None", "'x'", "[]", "{}", "f()", "10**12"]
)
_NAMES = (
    "max_seq_length dtype load_in_4bit fast_inference gpu_memory_utilization max_lora_rank max_num_seqs",
    "r target_modules use_gradient_checkpointing lora_dropout bias finetune_mlp_modules",
    "per_device_train_batch_size num_generations max_completion_length max_prompt_length beta optim",
)


@settings(max_examples=80)
@given(st.tuples(*(st.dictionaries(st.sampled_from(names.split()), _VALUES, max_size=2) for names in _NAMES)))
def test_any_arguments_give_a_forecast_or_a_clear_error(calls):
    calls = ({"fast_inference": "True"} | calls[0], *calls[1:])
    with suppress(VrambenchError):
        text = script(*(", ".join(f"{name}={value}" for name, value in call.items()) for call in calls))
        assert forecast_reading(read(text)).peak_mib > 0
