"""Jobs for tests: the study's, and random valid ones."""

from hypothesis import strategies as st

from vrambench.catalog.devices import DEVICES
from vrambench.catalog.models import resolve_model
from vrambench.catalog.study import study_job
from vrambench.catalog.workloads import WORKLOADS
from vrambench.spec import Critic, Job, Lengths, Profile, Rollout, Schedule, Trainer, Versions

QWEN_3B, QWEN_7B = "Qwen/Qwen2.5-3B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
PHI, MISTRAL = "microsoft/Phi-4-mini-instruct", "mistralai/Mistral-7B-Instruct-v0.3"
_MODELS = [QWEN_3B, QWEN_7B, PHI, MISTRAL, "Qwen/Qwen3-4B", "Qwen/Qwen3-30B-A3B-Instruct-2507"]


def level(name="c2", model=QWEN_3B, gpus=2, gpu="A100-40GB", workload="gsm8k", changes=None):
    job = study_job(name, resolve_model(model)[0], DEVICES[gpu], gpus, WORKLOADS[workload])
    return job.changed(changes or {})


def _one_of(*values):
    return st.sampled_from(values)


@st.composite
def jobs(draw):
    flag, gpus, verl = st.booleans(), draw(_one_of(1, 2, 4, 8, 16)), draw(_one_of(True, True, False))
    ways = _one_of(*(ways for ways in (1, 2, 4) if ways <= gpus))
    trainers = st.builds(
        Trainer,
        batch_size=_one_of(32, 256),
        mini_batch_size=_one_of(None, 16),
        micro_batch=_one_of(1, 2, 8),
        token_budget=_one_of(None, 8192) if verl else st.none(),
        logprob_micro_batch=_one_of(None, 4),
        reference=flag,
        lora_rank=_one_of(0, 32),
        lora_merge=flag,
        strategy=_one_of("fsdp", "fsdp2") if verl else _one_of("ddp", "zero1", "zero2", "zero3", "fsdp2"),
        reshard_after_forward=flag,
        sequence_parallel=ways,
        master_dtype=_one_of("fp32", "bf16"),
        optimizer=_one_of("adamw", "adamw_8bit"),
        param_offload=flag,
        optimizer_offload=flag,
        activation_offload=flag,
        gradient_checkpointing=flag,
        remove_padding=flag,
        fused_head=flag,
        entropy_in_update=flag,
        chunked_entropy=flag,
        critic=st.none() | st.builds(Critic, param_offload=flag) if verl else st.none(),
    )
    trainer = draw(st.none() | trainers | trainers | trainers)
    rollout = st.builds(
        Rollout,
        engine=st.just("vllm") if verl else _one_of("vllm", "transformers"),
        colocated=_one_of(True, True, trainer is None),
        samples=_one_of(1, 8),
        utilization=_one_of(0.1, 0.3, 0.6, 0.9),
        tensor_parallel=ways,
        max_model_len=_one_of(None, 4096),
        enforce_eager=flag,
        sleep=flag,
        load_format=_one_of("dummy", "safetensors"),
        layered_summon=flag,
    )
    vllm = draw(_one_of("0.8.3", "0.18.0", "0.24.0", "0.35.0"))
    profile = st.builds(Profile, st.integers(10, 1500), st.integers(10, 3000))
    return Job(
        framework="verl" if verl else "trl",
        model=resolve_model(draw(st.sampled_from(_MODELS)))[0],
        device=DEVICES[draw(_one_of("A100-40GB", "H100-80GB", "MI250X", "RTX 4090"))],
        gpus=gpus,
        nodes=max(1, gpus // 8),
        lengths=Lengths(
            draw(st.integers(64, 2048)), draw(st.integers(64, 4096)), profile=draw(st.none() | profile)
        ),
        versions=Versions(verl=draw(_one_of("0.4.1", "0.7.1", "0.9.0", "0.9.1")), vllm=vllm)
        if verl
        else Versions(trl=draw(_one_of("0.29.0", "1.20.0")), vllm=vllm),
        rollout=draw(rollout),
        trainer=trainer,
        schedule=Schedule(draw(_one_of(None, 1, 5)), draw(flag), draw(flag)),
    )
