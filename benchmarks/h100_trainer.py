"""Write the design of `protocols/h100-trainer`, and print its settings with their estimated times.

Run as `python -m benchmarks.h100_trainer`; after a change, seal again.
"""

from vrambench.catalog.devices import resolve_device
from vrambench.catalog.models import resolve_model
from vrambench.files.atomic import write_json
from vrambench.files.locations import bundled
from vrambench.spec import Job, Lengths, Rollout, Schedule, Trainer, Versions
from vrambench.study.design import SETUP_FAILURES, Measuring, NamedJob, Protocol, Replacing, Stopping
from vrambench.study.offline.slices import estimate_run_s

_SMALL, _MEDIUM, _LARGE, _7B = (f"Qwen/Qwen2.5-{size}B" for size in ("0.5", "1.5", "3", "7"))
_QWEN3, _LLAMA = "Qwen/Qwen3-1.7B", "meta-llama/Llama-3.2-3B"
_RESPONSE_TOKENS, _SEQUENCES, _LORA_RANK, _STEPS = 16, 2, 16, 2

# Model; LoRA, or the dtype of a full fine-tuning; Ki tokens a sequence; gradient checkpointing.
# They run in this order, and the first eight already span every axis and both sides of capacity.
SETTINGS = (
    (_7B, "lora", 4, False),
    (_7B, "bf16", 4, False),
    (_MEDIUM, "fp32", 8, False),
    (_SMALL, "lora", 32, True),
    (_7B, "bf16", 8, True),
    (_SMALL, "bf16", 32, False),
    (_LARGE, "fp32", 2, True),
    (_MEDIUM, "lora", 16, False),
    (_7B, "bf16", 2, False),
    (_LARGE, "lora", 8, False),
    (_LLAMA, "bf16", 8, False),
    (_7B, "lora", 16, True),
    (_QWEN3, "fp32", 8, False),
    (_SMALL, "lora", 16, False),
    (_MEDIUM, "bf16", 32, True),
    (_LARGE, "fp32", 4, False),
    (_LLAMA, "lora", 8, False),
    (_QWEN3, "lora", 8, True),
    (_7B, "lora", 8, False),
    (_SMALL, "fp32", 2, False),
    (_LLAMA, "lora", 4, True),
    (_QWEN3, "bf16", 16, True),
    (_LARGE, "fp32", 32, True),
    (_7B, "bf16", 32, True),
)


def _named(model: str, trained: str, ki_tokens: int, checkpointing: bool) -> NamedJob:
    job = Job(
        framework="trl",
        model=resolve_model(model)[0],
        device=resolve_device("H100")[0],
        gpus=1,
        lengths=Lengths(
            ki_tokens * 1024 - _RESPONSE_TOKENS, _RESPONSE_TOKENS, forced_response=_RESPONSE_TOKENS
        ),
        versions=Versions(trl="1.20.0"),
        rollout=Rollout(
            "transformers", samples=_SEQUENCES, max_num_seqs=_SEQUENCES, sleep=False, load_format="auto"
        ),
        trainer=Trainer(
            micro_batch=_SEQUENCES,
            lora_rank=_LORA_RANK * (trained == "lora"),
            strategy="ddp",
            master_dtype="fp32" if trained == "fp32" else "bf16",
            gradient_checkpointing=checkpointing,
            remove_padding=False,
        ),
        schedule=Schedule(_STEPS),
    )
    short = model.partition("/")[2].lower().replace(".", "_")
    return NamedJob(f"{short}-{trained}-{ki_tokens}k" + "-ckpt" * checkpointing, job)


def design() -> Protocol:
    """A run that fails for no reason of memory is made once more, since the machine may be to blame."""
    return Protocol(
        name="h100-trainer",
        description="How much memory does TRL's GRPO update take on one H100? Random weights, and no vLLM.",
        seeds=(151, 152, 153),
        predictors=("shipped", "always_approve"),
        measuring=Measuring(_STEPS, data="synthetic", random_weights=True),
        stopping=Stopping(timeout_s=180, grace_s=15, max_gpu_hours=25 / 60, max_unresolved_in_a_row=3),
        replacing=Replacing(1, 24, (*SETUP_FAILURES, "cuda_error", "exception", "exit_status", "timeout")),
        jobs=tuple(_named(*setting) for setting in SETTINGS),
    )


def main() -> None:
    protocol = design()
    write_json(bundled("protocols", protocol.name, "protocol.json"), protocol.to_dict())
    seconds = {named.name: estimate_run_s(named.job) for named in protocol.jobs}
    for name, own_s in seconds.items():
        print(f"{name:32} {own_s:4.0f} s")
    print(f"One seed: {sum(seconds.values()) / 60:.1f} minutes, if no run ends early. This is an estimate.")


if __name__ == "__main__":
    main()
