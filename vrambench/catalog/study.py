"""The RLVRAMBench study's launcher: its six levels, its two stacks, and the settings it never varied."""

from dataclasses import dataclass

from vrambench.catalog.workloads import Workload
from vrambench.errors import InputError
from vrambench.spec import Device, Job, Lengths, ModelShape, Rollout, Schedule, Trainer, Versions

DEFAULT_MODEL = "Qwen/Qwen2.5-3B-Instruct"
DEFAULT_WORKLOAD = "gsm8k"
DEFAULT_GPU = "A100-40GB"
DEFAULT_GPUS = 2
A100_STACK = Versions(verl="0.10.0.dev0", vllm="0.18.0")
MI250X_STACK = Versions(verl="0.9.0", vllm="0.25.1")


@dataclass(frozen=True, slots=True)
class Level:
    """One step on the study's ladder from frugal to greedy."""

    micro_batch: int
    utilization: float
    param_offload: bool


LEVELS = {
    "c0": Level(1, 0.30, True),
    "c1": Level(4, 0.45, True),
    "c2": Level(8, 0.60, False),
    "c3": Level(16, 0.70, False),
    "c4": Level(16, 0.80, False),
    "c5": Level(32, 0.85, False),
}


def study_job(level: str, model: ModelShape, device: Device, gpus: int, workload: Workload) -> Job:
    """The one-step LoRA GRPO job that the study launched at a level, on its A100 stack."""
    settings = LEVELS.get(level.strip().lower())
    if settings is None:
        raise InputError(f"unknown level {level!r}; the levels are {', '.join(LEVELS)}.")
    return Job(
        framework="verl",
        model=model,
        device=device,
        gpus=gpus,
        lengths=Lengths(workload.max_prompt, workload.max_response, workload.name),
        versions=A100_STACK,
        rollout=Rollout(
            samples=2,
            utilization=settings.utilization,
            max_model_len=workload.max_prompt + workload.max_response,
            max_num_seqs=workload.max_num_seqs,
            load_format="safetensors",
            layered_summon=True,
        ),
        trainer=Trainer(
            batch_size=workload.batch_size,
            mini_batch_size=workload.batch_size,
            micro_batch=settings.micro_batch,
            logprob_micro_batch=workload.logprob_micro_batch,
            reference=True,
            reference_micro_batch=workload.logprob_micro_batch,
            reference_param_offload=True,
            lora_rank=64,
            param_offload=settings.param_offload,
        ),
        schedule=Schedule(steps=1),
    )
