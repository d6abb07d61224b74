"""Unsloth's terms, worked out by hand, and its start-ups and tracebacks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.frameworks.unsloth.inputs import CAPS, LLAMA, STANDBY, job_of, script
from vrambench.dataset.field import load_field
from vrambench.dataset.field_jobs import job_of as job_of_record
from vrambench.logs.run import scan_log
from vrambench.memory.engines.unsloth import sizing, standby_utilization
from vrambench.memory.forecast import forecast
from vrambench.memory.terms import MIB
from vrambench.memory.timeline import timeline
from vrambench.spec import Stage, State

V, H, I, L = 128_256, 3072, 8192, 28  # noqa: E741
PARAMETERS, ADAPTERS = 3_212_749_824, 16 * 1_519_616
HALF = "fast_inference=True, load_in_4bit=False, gpu_memory_utilization=0.6"
GROUP = f"{CAPS}, per_device_train_batch_size=4, gradient_accumulation_steps=1, num_generations=4, beta=0.1"


def llama(*overrides, load=HALF, between="", **flags):
    return job_of(script(load, config=GROUP, model=LLAMA, between=between), *overrides, **flags)


def most(job, stage, name):
    moments = (each for each in timeline(job).moments if each.stage is stage)
    return max(sum(mib for term, mib, _ in each.terms if term == name) for each in moments) * MIB


def test_the_weights_are_held_once():
    job = llama()
    assert most(job, Stage.ROLLOUT, "weights") == pytest.approx(2 * PARAMETERS + 4 * ADAPTERS)
    assert most(job, Stage.ROLLOUT, "engine_weights") == pytest.approx(2 * 4 * ADAPTERS)  # a slot of rank 64


def test_standby_frees_the_cache_and_nothing_else():
    awake, asleep = llama(), llama(STANDBY)
    assert most(awake, Stage.ACTOR_UPDATE, "kv_cache") == most(awake, Stage.ROLLOUT, "kv_cache") > 0
    assert most(asleep, Stage.ACTOR_UPDATE, "kv_cache") == 0
    for name in ("weights", "engine_weights", "cuda_graphs"):
        assert most(asleep, Stage.ACTOR_UPDATE, name) == most(asleep, Stage.ROLLOUT, name)


@pytest.mark.parametrize(
    ("version", "vllm", "gpu", "asked", "share"),
    [
        ("2025.8.10", "0.9.2", "T4", 0.6, 0.6),
        ("2025.9.11", "0.9.2", "T4", 0.6, 0.9),
        ("2025.11.3", "0.11.2", "L4", 0.6, 0.875),
        ("2025.12.10", "0.11.2", "T4", 0.9, 0.9),
        ("2026.1.4", "0.11.2", "T4", 0.9, 0.85 * 0.95),
        ("2026.10.9", "0.15.1", "T4", 0.9, 0.8 * 0.95),
        ("2026.10.9", "0.9.2", "H100", 0.5, 0.875),
    ],
)
def test_standby_chooses_its_own_share(version, vllm, gpu, asked, share):
    flags = {"framework_version": version, "vllm_version": vllm, "gpu": gpu}
    job = llama(STANDBY, f"gpu_memory_utilization={asked}", **flags)
    assert standby_utilization(job) == pytest.approx(share)
    assert standby_utilization(job.changed({"rollout.keeps_utilization": True})) == asked


def test_the_share_is_of_what_is_free_and_a_context_without_room_is_cut():
    job = llama("max_seq_length=32768", framework_version="2025.6.12", already_used=1000)
    free = job.device.usable_mib * (1 - 0.011) - 1000
    estimate = 2 * (L * H * (2 * H + 2 * 1024 + 3 * I) + V * H + H) + 2 * 4 * ADAPTERS
    held = 0.95 * (0.6 * free * MIB - estimate) / (2 * 2 * 1024 * L)
    assert sizing(job)[:3] == (pytest.approx(0.6 * free / job.device.usable_mib), held // 256 * 256, 128)


@pytest.mark.parametrize(
    ("version", "logits"),
    [
        ("2025.2.4", 4 * 768 * V * 16 + 2 * V * H),  # TRL's own
        ("2025.6.12", 768 * V * 10),
        ("2026.4.8", (2 * 4 * 768 + 8 * 768 / 4) * V),
        ("2026.10.9", 512 * V * 8),
    ],
)
def test_the_head_by_release(version, logits):
    assert most(llama(framework_version=version), Stage.ACTOR_UPDATE, "logits") == pytest.approx(logits)


def test_checkpoints_go_to_the_host_and_the_fused_mlp_saves_two_projections():
    tokens = 4 * 1024
    assert most(llama(), Stage.ACTOR_UPDATE, "saved_activations") == 2 * tokens * 2 * H
    kept = llama("use_gradient_checkpointing=True")
    assert most(kept, Stage.ACTOR_UPDATE, "saved_activations") == L * tokens * 2 * H
    assert most(llama(), Stage.ACTOR_UPDATE, "layer_activations") == tokens * 2 * (11 * H + 3 * I)


def test_the_reference_takes_the_whole_batch_at_once_until_it_is_split_by_what_is_free():
    def rows(version):
        job = llama("gradient_accumulation_steps=16", load="load_in_4bit=False", framework_version=version)
        taken = sum(most(job, Stage.REFERENCE_LOGPROB, name) for name in ("logits", "layer_activations"))
        return taken / (1024 * 2 * (4 * H + 3 * I))

    # 80% of 8.5 GiB holds 23 rows by Unsloth's estimate, so it makes 64 // 23 parts.
    assert [rows(version) for version in ("2025.6.12", "2025.11.6", "2026.4.8")] == pytest.approx([4, 64, 32])


def test_gpt_oss_has_quantised_experts_and_may_leave_its_embedding_on_the_host():
    def weights(load):
        job = job_of(script(load, "r=1, target_modules=['q_proj']", model="unsloth/gpt-oss-20b"))
        return most(job, Stage.ROLLOUT, "weights")

    assert 11.5 < weights("") / 2**30 < 12
    assert weights("") - weights("offload_embedding=True") == pytest.approx(2 * 201_088 * 2880)


def test_a_supervised_stage_runs_beside_the_whole_cache():
    job = llama(STANDBY, between="SFTTrainer(model=model, args=SFTConfig(per_device_train_batch_size=32))")
    assert job.trainer.supervised_tokens == 32 * 2048 and not job.unmodelled
    assert (forecast(job).state, forecast(job).limiting_stage) == (State.MEMORY_FAILURE, Stage.INITIALIZING)


@settings(max_examples=12)
@given(
    st.sampled_from(["2025.3.19", "2025.11.6", "2026.4.8", "2026.10.9"]), st.integers(64, 1500), st.booleans()
)
def test_longer_responses_never_need_less_in_the_update(version, tokens, served):
    job = llama(f"fast_inference={served}", framework_version=version, gpu="H100")
    short, long = (forecast(job.changed({"lengths.max_response": n})) for n in (tokens, 2 * tokens))
    assert short.stages[Stage.ACTOR_UPDATE].peak_mib <= long.stages[Stage.ACTOR_UPDATE].peak_mib


def test_the_published_start_ups():
    records = [each for each in load_field() if each.framework == "unsloth" and each.task == "rl"]
    assert len(records) >= 11
    for record in records:
        job = job_of_record(record)
        result, printed = forecast(job), record.settings["vllm.gpu_memory_utilization"]
        assert sizing(job).utilization == pytest.approx(printed, abs=0.005)
        assert result.logged.kv_cache_gib == pytest.approx(record.measured["kv_cache_gib"], abs=1)
        assert result.state is not State.MEMORY_FAILURE


BANNER = (
    "==((====))==  Unsloth 2026.4.8: Fast Qwen3 patching. Transformers: 4.56.2. vLLM: 0.11.2.\n"
    "   \\\\   /|    Tesla T4. Num GPUs = 1. Max memory: 14.563 GB. Platform: Linux.\n"
    "Unsloth: Standby mode is enabled. However your setting of `gpu_memory_utilization` will OOM.\n"
)
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def log(error, *frames):
    lines = (f'  File "/site-packages/{file}.py", line 9, in {name}\n    x()\n' for file, name in frames)
    return scan_log(
        [f"{BANNER}Traceback (most recent call last):\n{''.join(lines)}{error}\n".encode()], "log"
    )


def test_the_banner():
    run = scan_log([BANNER.encode()], "log")
    assert (run.versions["unsloth"], run.versions["vllm"]) == ("2026.4.8", "0.11.2")
    assert (run.gpu, run.gpu_total_gib, run.diagnosis.outcome) == ("Tesla T4", 14.563, "undetermined")


@pytest.mark.parametrize(
    ("error", "frame", "verdict", "advice"),
    [
        (OOM, ("unsloth_zoo/rl_replacements", "grpo_accumulated_loss"), ("memory_failure", "actor_update"),
         "per_device_train_batch_size in GRPOConfig"),
        (OOM, ("unsloth/models/llama", "unsloth_fast_generate"), ("memory_failure", "rollout"), "Lower"),
        ("RuntimeError: CUDA Error: out of memory at /csrc/cumem_allocator.cpp:62",
         ("unsloth_zoo/vllm_utils", "wake_up"), ("memory_failure", "weight_sync"), "UTIL_OVERRIDE=1"),
        ("MemoryError: Unsloth: Your GPU ran out of memory loading vLLM with standby mode enabled.",
         ("unsloth_zoo/vllm_utils", "load_vllm"), ("memory_failure", "initializing"), "UTIL_OVERRIDE=1"),
        ("RuntimeError: Unsloth: vLLM 0.10.x crashes with std::bad_alloc when standby mode is enabled",
         ("unsloth_zoo/vllm_utils", "patch_vllm"), ("other_failure", None), "another vLLM"),
        ("ValueError: LoRA rank 128 is greater than max_lora_rank 64.",
         ("unsloth_zoo/vllm_utils", "load_lora"), ("other_failure", "weight_sync"), "Raise max_lora_rank"),
    ],
)  # fmt: skip
def test_its_tracebacks(error, frame, verdict, advice):
    diagnosis = log(error, frame).diagnosis
    assert (diagnosis.outcome, diagnosis.stage) == verdict
    assert advice in diagnosis.advice[0]
