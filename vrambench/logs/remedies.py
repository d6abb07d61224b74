"""What to change after each kind of failure, in the framework's own option names."""

import re

from vrambench.logs.diagnosis import OtherProcesses, Outcome, Owner
from vrambench.logs.refused import Logging, known_frameworks, refusal_fix
from vrambench.spec import Stage

# `{names}` are those of `Framework.option_names`. A sentence is given only where it has them all.
_OF_AN_ENGINE = {"utilization", "max_model_len", "tensor_parallel", "sequences", "sleep", "offload"}

_LOWER = "Lower {utilization}, so that {engine} leaves more to the trainer."
_OFFLOAD = "Turn on {offload}, which moves the trainer's state to the host while {engine} runs."
_FUSED = "Set {fused_head}, which avoids the whole logits."
_SLEEP = "Make sure of {sleep}, so that {engine} gives its memory back during training."
_RAISE = "Raise {utilization}: {engine}'s share must hold its weights and the KV cache of one whole sequence."
_SPLIT = "Raise {tensor_parallel} to spread {engine}'s weights over more GPUs."
_CAP = "Set {max_model_len} to the prompt cap plus the response cap; unset, it is the model's position limit."
_OTHERS = "Check with nvidia-smi, rocm-smi or npu-smi that no other process holds memory on these GPUs."
_DMESG = (
    "Look for a host kill in `dmesg -T` or `sacct -j JOB -o State,MaxRSS`, and read the worker's own log."
)

_BY_STAGE: dict[Stage | None, tuple[str, ...]] = {
    Stage.INITIALIZING: (_LOWER, _OFFLOAD, _SPLIT, _OTHERS),
    Stage.ROLLOUT: (
        _LOWER,
        "Lower {sequences}.",
        _OFFLOAD,
        "Lower {generated}: transformers holds the cache of the whole batch at once.",
    ),
    Stage.OLD_LOGPROB: ("Lower {logprob_batch}.", _FUSED, _SLEEP),
    Stage.REFERENCE_LOGPROB: ("Lower {reference_batch}.", _FUSED, _SLEEP),
    Stage.CRITIC_VALUES: ("Lower {critic_batch}.", _SLEEP),
    Stage.CRITIC_UPDATE: ("Lower {critic_batch}.", _SLEEP),
    Stage.ACTOR_UPDATE: ("Lower {micro_batch}.", _FUSED, _SLEEP),
    Stage.WEIGHT_SYNC: (
        "Lower {utilization}: {engine} takes its whole share back beside the trainer, whose optimizer state "
        "first appears after an update.",
        "With sharded weights, raise {sync_groups}, so that fewer layers are gathered at once.",
        _OFFLOAD,
    ),
    Stage.VALIDATION: ("Lower {validation_batch}.", _LOWER),
    Stage.CHECKPOINT: ("Leave hf_model out of {saved}: it gathers the whole model.", _LOWER),
    None: ("The log does not show the stage. If it was training, lower {micro_batch}.", _LOWER),
}
_OF_A_RESIDENT = ("Lower {utilization}.", "Lower {batched_tokens}.", "Lower {micro_batch}.", _OFFLOAD)
_HOST = (
    "Ask for more host memory per node (with Slurm, --mem), or spread the job over more nodes.",
    "If the GPUs have room, turn off {offload}: they move the trainer's state to the host.",
    "Lower {loaders}.",
)
_BY_KIND = {
    "vllm_free_memory": (
        "Lower {utilization} to less than the free share in the message.",
        _OFFLOAD,
        _OTHERS,
    ),
    "vllm_no_cache_blocks": (_RAISE, _SPLIT, "Lower {sequences}."),
    "vllm_kv_too_small": (_CAP, _RAISE, _SPLIT),
    "vllm_sync_headroom": ("Lower {utilization}, which leaves room beside the KV cache.", _SLEEP, _OFFLOAD),
    "unsloth_standby_start": (
        "Standby chose vLLM's share of the card itself, and the model did not load within it. Set "
        "UNSLOTH_VLLM_STANDBY_UTIL_OVERRIDE=1 so that gpu_memory_utilization counts, or load it in 4 bits.",
        _OTHERS,
    ),
    "sglang_no_kv_cache": (
        "Raise {utilization}, SGLang's mem_fraction_static: it must hold the weights and a KV cache.",
        _OFFLOAD,
        _SPLIT,
        _OTHERS,
    ),
    "kv_cache_full": (
        "{engine}'s KV cache was full, not the card. Raise {utilization}.",
        "Lower {sequences}.",
        _SPLIT,
    ),
    "transformers_no_room": (
        "transformers found too little free memory for the model or its cache. Use a smaller model, "
        "shorter sequences or a larger GPU.",
        _OTHERS,
    ),
    "sglang_unbalanced": (
        "SGLang found much less free memory on one of its GPUs than on another.",
        _OTHERS,
        _OFFLOAD,
    ),
    "sleep_assertion": (
        "Another process took GPU memory while vLLM went to sleep; the job itself did not run out.",
        _OTHERS,
    ),
    "vllm_memory_profiling": (
        "Another process freed GPU memory while vLLM measured its own. Start again on GPUs that are idle.",
    ),
    "cuda_fault": ("A kernel or the card is at fault. CUDA_LAUNCH_BLOCKING=1 shows the call.",),
    "cuda_error": ("The message does not name memory. CUDA_LAUNCH_BLOCKING=1 shows the failing call.",),
    "shared_memory": ("Enlarge /dev/shm (with Docker, --shm-size or --ipc=host).", "Lower {loaders}."),
    "kernel_resources": ("A Triton kernel needs more on-chip memory than this GPU has; use another kernel.",),
    "disk_full": ("Free disk space where checkpoints, Ray's temporary folder and /dev/shm lie.",),
    "port_in_use": ("Give each job on the node its own ports, and end what is left of earlier runs.",),
    "time_limit": ("Ask for more time, or resume from the last checkpoint.",),
    "interrupted": ("The run was stopped from outside. Resume it from the last checkpoint.",),
    "nccl_timeout": (
        "One rank stopped answering. Its own log says why; this one shows no lack of memory.",
        "Run again with NCCL_DEBUG=INFO.",
    ),
    "nccl_other": ("The collective reports no failed allocation. NCCL_DEBUG=INFO shows the cause.",),
    "segfault": ("Native code crashed. Check that torch, vLLM and flash-attn were built for each other.",),
    "exception": ("This is an error in the code, data or settings; memory settings will not change it.",),
    "worker_died": ("A process died and the log does not say why.", _DMESG),
    "peer_lost": ("Another process of the job went away, and this log does not say why.", _DMESG),
    "killed": ("A process was killed, often but not always for host memory.", _DMESG),
    "unfinished": (
        "The log shows neither a failure nor the end of training. Give standard error too.",
        _DMESG,
    ),
}

_WHOSE = {
    Owner.JOB: "That fits this job's own engine or trainer, which share the card.",
    Owner.OUTSIDE: "That is another process, not this job's engine or trainer.",
    Owner.UNKNOWN: "The log does not show whether that is this job's engine or trainer, or another process.",
}
_FREE_THE_CARD = {
    Owner.OUTSIDE: "Another process holds {held} of the card. Find it with nvidia-smi, rocm-smi or npu-smi "
    "(it may be left from an earlier run, a notebook or a vLLM server) and end it, or choose other GPUs.",
    Owner.UNKNOWN: "See with nvidia-smi, rocm-smi or npu-smi whether another process holds {held} of the "
    "card while the job is not running. If so, end it or choose other GPUs.",
}


def remedies(
    outcome: Outcome,
    kind: str,
    stage: Stage | None,
    *,
    framework: Logging | None = None,
    engine: str = "vLLM",
    others: OtherProcesses | None = None,
    resident: str | None = None,
) -> tuple[str, ...]:
    """Sentences on what to change, the likeliest first. A `resident`'s options are named `resident: name`."""
    if kind not in _BY_KIND and (fix := refusal_fix(kind, framework)):
        return (fix,)
    by_outcome = {Outcome.MEMORY_FAILURE: _BY_STAGE[stage], Outcome.HOST_OOM: _HOST}
    names = {"engine": engine, **(framework or known_frameworks()[0]).option_names}
    if own := {
        key.partition(": ")[2]: name for key, name in names.items() if key.startswith(f"{resident}: ")
    }:
        names, by_outcome = {**own, "engine": engine}, {Outcome.MEMORY_FAILURE: _OF_A_RESIDENT}
    idle = _OF_AN_ENGINE if engine == "transformers" and stage is Stage.ROLLOUT else {"generated"}
    sentences = list(_BY_KIND.get(kind) or by_outcome.get(outcome, ()))
    if others:
        names["held"] = _held(others)
        sentences = [sentence for sentence in sentences if sentence != _OTHERS]
        if others.owner is Owner.UNKNOWN and kind == "vllm_free_memory":  # It is mostly the trainer.
            sentences.insert(1, _FREE_THE_CARD[others.owner])
        elif others.owner is not Owner.JOB:
            sentences.insert(0, _FREE_THE_CARD[others.owner])
    usable = (
        sentence for sentence in sentences if set(re.findall(r"\{(\w+)\}", sentence)) <= names.keys() - idle
    )
    return tuple(sentence.format_map(names) for sentence in usable)


def sharing_note(others: OtherProcesses) -> str:
    """What the message shows of the rest of the card."""
    return f"Apart from the failing process, {_held(others)} of the card was in use. {_WHOSE[others.owner]}"


def _held(others: OtherProcesses) -> str:
    pids = f" (pid {', '.join(map(str, others.pids))})" if others.pids else ""
    return f"{others.held_mib / 1024:.1f} GiB{pids}"
