"""The exported variables that bear on memory, and that no forecast models."""

import re
from collections.abc import Iterator

from vrambench.config.options import Options
from vrambench.spec import Job

_ALLOCATOR = re.compile(r"PYTORCH_(?:CUDA_|HIP_)?ALLOC_CONF")
# These only give cached memory back sooner, or concern the host's pinned memory.
_FRUGAL = re.compile(
    r"expandable_segments:\w+|garbage_collection_threshold:[\d.]+|backend:native|pinned_\w+:\w+",
    re.IGNORECASE,
)
# A pattern of the values that take more, and what they take.
_COSTLY = {
    "CUDA_MODULE_LOADING": ("EAGER", "the CUDA context is counted with its kernels loaded lazily."),
    "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": (".+", "the job is taken to have the whole card."),
    "NCCL_MIN_NCHANNELS": (".+", "NCCL's buffers are counted for the channels that it chooses itself."),
    "VLLM_ATTENTION_BACKEND": ("FLASHINFER.*", "FlashInfer's workspace is not counted."),
    "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS": ("0", "vLLM then keeps no room for its graphs."),
}
_NCCL_BUFFER_BYTES = 4 << 20
_RAY_THRESHOLD = 0.95


def name_variables(job: Job, options: Options) -> None:
    """Add the variables to the record of what is assumed and what is left out."""
    for name, value in options.environment.items():
        for could_take_more, what in _effects(job, name, value.strip()) if value.strip() else ():
            sentence = f"{name}={value:.80}: {what}"
            if could_take_more:
                options.unmodelled.append(sentence)
            else:
                options.assumed[f"variable.{name}"] = sentence


def _effects(job: Job, name: str, value: str) -> Iterator[tuple[bool, str]]:
    if _ALLOCATOR.fullmatch(name):
        frugal = all(_FRUGAL.fullmatch(part) for part in value.replace(" ", "").split(",") if part)
        yield not frugal, "the allocator is modelled at its defaults."
    elif name == "PYTORCH_NO_CUDA_MEMORY_CACHING":
        yield False, "the allocator's cache is counted all the same."
    elif name == "NCCL_BUFFSIZE" and value.isdecimal() and float(value) > _NCCL_BUFFER_BYTES:
        yield True, "NCCL's buffers are counted at their default 4 MiB."
    elif (
        name == "RAY_memory_usage_threshold"
        and re.fullmatch(r"0?\.\d+", value)
        and float(value) < _RAY_THRESHOLD
    ):
        yield job.host_memory_mib is not None, "Ray stops workers before the host is full."
    elif name.startswith("VLLM_") and not (job.rollout.engine == "vllm" and job.rollout.colocated):
        return
    elif name in _COSTLY and re.fullmatch(_COSTLY[name][0], value, re.IGNORECASE):
        yield True, _COSTLY[name][1]
