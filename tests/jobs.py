"""Jobs for tests: the study's, and random valid ones."""

from random import Random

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


def jobs():
    """Hypothesis draws a seed and the seed a job, since drawing sixty fields takes longer than a forecast."""
    return st.integers(0, 2**32).map(lambda seed: _random_job(Random(seed)))


def _random_job(random):
    def one_of(*values):
        return random.choice(values)

    def flags(*names):
        return {name: one_of(False, True) for name in names}

    gpus, verl = one_of(1, 2, 4, 8, 16), one_of(True, True, False)
    ways = [ways for ways in (1, 2, 4) if ways <= gpus]
    trainer = Trainer(
        batch_size=one_of(32, 256),
        mini_batch_size=one_of(None, 16),
        micro_batch=one_of(1, 2, 8),
        token_budget=one_of(None, 8192) if verl else None,
        logprob_micro_batch=one_of(None, 4),
        lora_rank=one_of(0, 32),
        strategy=one_of("fsdp", "fsdp2") if verl else one_of("ddp", "zero1", "zero2", "zero3", "fsdp2"),
        sequence_parallel=one_of(*ways),
        master_dtype=one_of("fp32", "bf16"),
        optimizer=one_of("adamw", "adamw_8bit"),
        critic=one_of(None, Critic(**flags("param_offload"))) if verl else None,
        **flags("reference", "lora_merge", "reshard_after_forward", "gradient_checkpointing"),
        **flags("param_offload", "optimizer_offload", "activation_offload"),
        **flags("remove_padding", "fused_head", "entropy_in_update", "chunked_entropy"),
    )
    trainer = one_of(None, *[trainer] * 5)
    rollout = Rollout(
        engine="vllm" if verl else one_of("vllm", "transformers"),
        colocated=one_of(True, True, trainer is None),
        samples=one_of(1, 8),
        utilization=one_of(0.1, 0.3, 0.6, 0.9),
        tensor_parallel=one_of(*ways),
        max_model_len=one_of(None, 4096),
        load_format=one_of("dummy", "safetensors"),
        **flags("enforce_eager", "sleep", "layered_summon"),
    )
    vllm = one_of("0.8.3", "0.18.0", "0.24.0", "0.35.0")

    def tokens(least, most):
        return one_of(least, most, *[random.randint(least, most)] * 6)

    profile = one_of(None, Profile(tokens(10, 1500), tokens(10, 3000)))
    return Job(
        framework="verl" if verl else "trl",
        model=resolve_model(one_of(*_MODELS))[0],
        device=DEVICES[one_of("A100-40GB", "H100-80GB", "MI250X", "RTX 4090")],
        gpus=gpus,
        nodes=max(1, gpus // 8),
        lengths=Lengths(tokens(64, 2048), tokens(64, 4096), profile=profile),
        versions=Versions(verl=one_of("0.4.1", "0.7.1", "0.9.0", "0.9.1"), vllm=vllm)
        if verl
        else Versions(trl=one_of("0.29.0", "1.20.0"), vllm=vllm),
        rollout=rollout,
        trainer=trainer,
        schedule=Schedule(one_of(None, 1, 5), **flags("validation", "checkpoint")),
    )
