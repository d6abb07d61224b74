"""The trainer's terms against PyTorch's own count, where no GPU run exists. Needs the verl and trl packages.

Run as `python -m benchmarks.trainer_terms [CASE…]`. These are counts of tensors, not GPU measurements.
"""

import sys
from dataclasses import replace
from statistics import fmean
from typing import Any

from benchmarks.tracing import traced_peak_mib
from vrambench.catalog.devices import resolve_device
from vrambench.catalog.models import resolve_model
from vrambench.memory.constants import Stack
from vrambench.memory.states import model_states
from vrambench.memory.step import training_step
from vrambench.memory.terms import CACHE, amounts_mib
from vrambench.spec import Job, Lengths, Rollout, Stage, Trainer, Versions


def case(
    model: str, gpus: int, tokens: int, *, trl: bool = False, temperature: float = 1, **settings: Any
) -> Job:
    """A job whose update has two full micro-batches on each GPU."""
    trainer = Trainer(strategy="ddp" if trl else "fsdp2", **settings)
    return Job(
        framework="trl" if trl else "verl",
        model=resolve_model(model)[0],
        device=resolve_device("H200")[0],
        gpus=gpus,
        lengths=Lengths(tokens // 4, tokens - tokens // 4),
        versions=Versions(trl="1.20.0") if trl else Versions(verl="0.9.1"),
        rollout=Rollout(temperature=temperature),
        trainer=replace(trainer, batch_size=2 * trainer.micro_batch * gpus // trainer.sequence_parallel),
    )


CASES = {
    "3b-lora": case("Qwen/Qwen2.5-3B-Instruct", 4, 4096, lora_rank=32),
    "3b-lora-temperature": case(
        "Qwen/Qwen2.5-3B-Instruct", 4, 2048, temperature=0.7, micro_batch=8, lora_rank=32
    ),
    "3b-lora-no-checkpointing": case(
        "Qwen/Qwen2.5-3B-Instruct", 4, 4096, lora_rank=32, gradient_checkpointing=False
    ),
    "3b-full": case("Qwen/Qwen2.5-3B-Instruct", 4, 4096),
    "3b-full-bf16": case("Qwen/Qwen2.5-3B-Instruct", 8, 8192, master_dtype="bf16"),
    "4b-full-no-checkpointing": case("Qwen/Qwen3-4B", 8, 8192, gradient_checkpointing=False),
    "4b-sequence-parallel": case("Qwen/Qwen3-4B", 8, 41984, sequence_parallel=4),
    "7b-lora-long": case("mistralai/Mistral-7B-Instruct-v0.3", 4, 32768, lora_rank=64),
    "7b-fused-sequence-parallel": case(
        "Qwen/Qwen2.5-7B-Instruct", 8, 65536, sequence_parallel=4, fused_head=True
    ),
    "8b-full-long": case("meta-llama/Llama-3.1-8B", 8, 32768),
    "32b-full": case("Qwen/Qwen2.5-32B-Instruct", 32, 4096),
    "30b-experts": case("Qwen/Qwen3-30B-A3B-Instruct-2507", 16, 16384),
    "30b-experts-lora-fused": case(
        "Qwen/Qwen3-30B-A3B-Instruct-2507",
        8,
        32768,
        lora_rank=32,
        fused_head=True,
        lora_targets=("q_proj", "v_proj"),
    ),
    "trl-1.7b-full": case("Qwen/Qwen3-1.7B", 1, 2048, trl=True, micro_batch=4),
    "trl-3b-lora": case("Qwen/Qwen2.5-3B-Instruct", 1, 2048, trl=True, micro_batch=8, lora_rank=16),
    "trl-7b-lora-bf16": case(
        "Qwen/Qwen2.5-7B-Instruct", 1, 2048, trl=True, micro_batch=8, lora_rank=16, master_dtype="bf16"
    ),
    "trl-0.5b-no-checkpointing": case(
        "Qwen/Qwen2.5-0.5B-Instruct", 1, 1024, trl=True, micro_batch=8, gradient_checkpointing=False
    ),
}


def modelled_peak_mib(job: Job) -> float:
    """The update's tensors as the timeline counts them, with every factor at its prior."""
    assert job.trainer is not None
    step = training_step(job, job.trainer, model_states(job, job.trainer))
    moments = (
        amounts_mib(terms, Stack().factors) for stage, terms in step.moments if stage is Stage.ACTOR_UPDATE
    )
    return max(sum(amounts.values()) - amounts.get(CACHE, 0) for amounts in moments)


def main(names: list[str]) -> None:
    """Print one line for each case."""
    errors = []
    for name in names or CASES:
        traced, modelled = traced_peak_mib(CASES[name]), modelled_peak_mib(CASES[name])
        errors.append(abs(modelled / traced - 1))
        print(
            f"{name:28} traced {traced:8,.0f} MiB  modelled {modelled:8,.0f}  {modelled / traced - 1:+.1%}",
            flush=True,
        )
    print(f"mean {fmean(errors):.1%}, worst {max(errors):.1%}")


if __name__ == "__main__":
    main(sys.argv[1:])
