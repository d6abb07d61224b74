"""Options and variables that no field of a job holds: what each does to memory, and which are misspelt."""

import re
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher, get_close_matches
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from vrambench.catalog.versions import release_of
from vrambench.config.options import Options
from vrambench.config.values import canonical, is_set, number
from vrambench.memory.behaviour import behaviour_of
from vrambench.spec import Job

Test = Callable[[Any], bool]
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
    "SGLANG_FLASHINFER_WORKSPACE_SIZE": (".+", "FlashInfer's workspace is counted at its default size."),
    "SGLANG_VLM_CACHE_SIZE_MB": (".+", "SGLang's cache of image embeddings is counted at its default size."),
    "VLLM_ATTENTION_BACKEND": ("FLASHINFER.*", "FlashInfer's workspace is not counted."),
    "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS": ("0", "vLLM then keeps no room for its graphs."),
}
_NCCL_BUFFER_BYTES = 4 << 20
_RAY_THRESHOLD = 0.95
_ALIKE = 0.86
_SAME_SECTION = 0.88
_DISTINCTIVE_LENGTH = 9  # shorter names, such as `path` or `dtype`, recur in unrelated sections


class Effect(NamedTuple):
    """`takes` is what the option may take beyond the forecast, at the values for which `when` holds."""

    takes: Literal["gpu", "host", "less", "nothing"]
    what: str
    when: Test = is_set


UNKNOWN = "not an option that is known here, so it is ignored."
SAVING = Effect("less", "what this saves is not counted.")
MULTI_TURN = Effect(
    "gpu", "this agent loop's code is not read; all its turns are taken to fit within the caps."
)
REWARD_MODEL = Effect("gpu", "a reward model's memory is not counted.")
PREFETCH = Effect("nothing", "two layers are counted as gathered at a time, with or without it.")
EAGER = Effect(
    "gpu", "the attention matrices of eager attention are not counted.", lambda name: name == "eager"
)


def above(limit: float) -> Test:
    """DeepSpeed's `auto` is the trainer's own choice."""
    return lambda value: value not in (None, "auto") and number(value) > limit


def is_off(value: Any) -> bool:
    return value is not None and not is_set(value)


def record(job: Job, options: Options, key: str, effect: Effect) -> None:
    """A value that cannot be known is taken to matter. The host is checked only if its size is given."""
    if not options.peek(key, effect.when, options.has(key)):
        return
    if effect.takes == "gpu" or (effect.takes == "host" and job.host_memory_mib is not None):
        options.leave_out(key, effect.what)
    elif effect.takes == "less":
        options.note_saving(key, effect.what)
    else:
        options.assume(key, effect.what)


def note_variables(job: Job, options: Options) -> None:
    """Record the exported variables that bear on memory."""
    for name, value in options.environment.items():
        takes, what = _of_variable(job, name, value.strip()) if value.strip() else ("", "")
        if _ALLOCATOR.fullmatch(name):
            value = ",".join(sorted(value.replace(" ", "").split(",")))
        sentence = f"{canonical(name, value)}: {what}"
        if takes == "gpu":
            options.unmodelled.append(sentence)
        elif takes:
            options.assumed[f"variable.{name}"] = sentence
            options.savings += [sentence] if takes == "less" else []


def _of_variable(job: Job, name: str, value: str) -> tuple[str, str]:
    if _ALLOCATOR.fullmatch(name):
        parts = [part for part in value.replace(" ", "").split(",") if part]
        # Turning expandable segments on parses the settings anew, which puts this one back to its default.
        reset = "max_split_size_mb:" if behaviour_of(job).expandable_segments else ()
        frugal = all(_FRUGAL.fullmatch(part) or part.startswith(reset) for part in parts)
        saves = re.search("segments: ?true|garbage", value, re.IGNORECASE)
        return (
            "gpu" if not frugal else "less" if saves else "nothing",
            "the allocator is modelled at its defaults.",
        )
    if name == "PYTORCH_NO_CUDA_MEMORY_CACHING":
        return "less", "the allocator's cache is counted all the same."
    if name == "NCCL_BUFFSIZE" and value.isdecimal() and float(value) > _NCCL_BUFFER_BYTES:
        return "gpu", "NCCL's buffers are counted at their default 4 MiB."
    if (
        name == "RAY_memory_usage_threshold"
        and re.fullmatch(r"0?\.\d+", value)
        and float(value) < _RAY_THRESHOLD
    ):
        return (
            "nothing" if job.host_memory_mib is None else "gpu",
            "Ray stops workers before the host is full.",
        )
    if name == "VLLM_ATTENTION_BACKEND" and release_of(job.versions.vllm) >= (0, 15):  # which dropped it
        return "", ""
    read_by = ("CUDA", "NCCL", job.rollout.engine.upper() if job.rollout.colocated else "")
    if (
        name in _COSTLY
        and name.partition("_")[0] in read_by
        and re.fullmatch(_COSTLY[name][0], value, re.IGNORECASE)
    ):
        return "gpu", _COSTLY[name][1]
    return "", ""


def near_miss(key: str, known: Iterable[str]) -> str | None:
    """The known dotted name that `key` misspells or puts in the wrong section, if there is one."""
    return _near_miss(key, tuple(known))


@lru_cache(maxsize=256)  # a search reads one script many times
def _near_miss(key: str, known: tuple[str, ...]) -> str | None:
    section, _, name = key[:200].rpartition(".")
    by_name: dict[str, list[str]] = {}
    for candidate in known:
        by_name.setdefault(candidate.rpartition(".")[2], []).append(candidate)
    names = [name] if name in by_name else get_close_matches(name.lower(), by_name, n=4, cutoff=_ALIKE)
    candidates = [
        candidate
        for near in names
        for candidate in by_name[near]
        if len(near) >= _DISTINCTIVE_LENGTH
        or _likeness(section, candidate.rpartition(".")[0]) >= _SAME_SECTION
    ]
    if not section and name in by_name:
        return next(iter(candidates), None)
    return max(candidates, key=lambda candidate: _likeness(key[:200], candidate), default=None)


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, first, second).ratio()
