"""The messages with which runs die, and how much each says about the cause."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from vrambench.frameworks.logs.diagnosis import Outcome
from vrambench.frameworks.logs.lines import Line
from vrambench.spec import Stage


class Weight(IntEnum):
    """The first message of the lowest weight decides, since one failure sets off many."""

    CAUSE = 0
    CAUSE_BY_NAME = 1  # an exception's class, without its message
    ERROR = 2
    SYMPTOM = 3
    DEATH = 4  # a process is gone, and nothing says why
    HARMLESS = 5


@dataclass(frozen=True, slots=True)
class Message:
    """`phrases` are regular expressions over lower-case text, one a line. `stage` is the usual one."""

    kind: str
    outcome: Outcome
    weight: Weight
    phrases: str
    stage: Stage | None = None
    fatal_as_warning: bool = False  # whether the library logs it as a warning even when the run dies of it


def _gpu(kind: str, phrases: str, stage: Stage | None = None) -> Message:
    return Message(kind, Outcome.MEMORY_FAILURE, Weight.CAUSE, phrases, stage, kind == "nccl_alloc")


def _host(kind: str, phrases: str) -> Message:
    return Message(kind, Outcome.HOST_OOM, Weight.CAUSE, phrases, None, kind != "host_alloc")


def _other(kind: str, weight: Weight, phrases: str, stage: Stage | None = None) -> Message:
    return Message(kind, Outcome.OTHER_FAILURE, weight, phrases, stage)


def _death(kind: str, phrases: str) -> Message:
    return Message(kind, Outcome.UNDETERMINED, Weight.DEATH, phrases, None, True)


# The allocator logs these, frees its cache and tries again.
RECOVERED = Message(
    "none",
    Outcome.RAN,
    Weight.HARMLESS,
    "allocation failed with oom \n mapping failed with oom \n initialize nnpack",
)
EXCEPTION = _other("exception", Weight.ERROR, "")

# Within one line, the first entry that matches wins.
MESSAGES = (
    RECOVERED,
    _host(
        "ray_host_oom",
        r"""killed due to the node running low on memory
        killed due to memory pressure
        ray\.exceptions\.outofmemoryerror
        rayoutofmemoryerror
        exceeds the memory usage threshold
        objectstorefullerror""",
    ),
    _host(
        "slurm_oom_kill",
        r"""detected [1-9]\d* oom[_-]kill event
        have been oom killed
        killed by the cgroup out-of-memory handler
        exceeded (?:job|step) memory limit
        job \d+ exceeded memory limit
        srun: error: .{0,80}: out of memory
        out_of_me(?:mory|\+)\s+(?:0:125|\(exit)
        state[:=] out_of_memory""",
    ),
    _host(
        "kernel_oom_kill",
        r"""out of memory: kill(?:ed)? process
        memory cgroup out of memory
        invoked oom-killer
        oom-kill:constraint
        oomkilled(?!"?: false)
        term_memlimit
        job killed: v?mem""",
    ),
    _host(
        "host_alloc",
        r"""defaultcpuallocator: (?:can't allocate|not enough) memory
        cannot allocate memory(?! in static tls)
        std::bad_alloc(?!: (?:cuda|out_of))
        ^memoryerror(?::|$)
        arraymemoryerror
        arrowmemoryerror
        failed to cuda host alloc""",
    ),
    _gpu("vllm_free_memory", "less than desired gpu memory", Stage.INITIALIZING),
    _gpu("vllm_no_cache_blocks", "no available memory for the cache blocks", Stage.INITIALIZING),
    _gpu(
        "vllm_kv_too_small",
        """to serve at least one request with the model
        larger than the maximum number of tokens that can be stored in
        larger than the available kv cache memory
        cannot auto-fit max_model_len
        exceeds available mamba cache""",
        Stage.INITIALIZING,
    ),
    _gpu("cumem_oom", r"out of memory at \S*cumem_allocator", Stage.WEIGHT_SYNC),
    _gpu(
        "nccl_alloc",
        r"""cuda failure \d* 'out of memory
        hip failure:? \d* 'out of memory
        failed to cuda [cm]alloc
        nccl (?:warn|error).{0,200}out of memory""",
    ),
    _gpu("cublas_alloc", r"blas_status_alloc_failed"),
    _gpu(
        "torch_oom",
        r"""out of memory (?:occurred when|while) warming up
        failed to load model - not enough gpu memory""",
        Stage.INITIALIZING,
    ),
    _gpu(
        "torch_oom",
        r"""cuda out of memory
        hip out of memory
        out of memory\. tried to allocate
        outofmemoryerror(?::|$)""",
    ),
    _gpu(
        "cuda_oom",
        r"""cuda (?:runtime |driver )?error\W{0,3}(?:\d+\W{1,4})?out of memory
        hip (?:runtime )?error\W{0,3}(?:\d+\W{1,4})?out of memory
        error \[(?:cuda|hip)\]: (?:code: 2, messs?age: )?out of memory
        curesult error.{0,20}out of memory
        error 2: out of memory
        cuda_error_out_of_memory
        cudaerrormemoryallocation
        hiperroroutofmemory
        hsa_status_error_out_of_resources
        _status_(?:alloc|internal_error_device_allocation)_failed
        miopenstatusallocfailed
        not enough memory\. please try to increase""",
    ),
    Message("torch_oom", Outcome.MEMORY_FAILURE, Weight.CAUSE_BY_NAME, r"raytaskerror\(outofmemoryerror\)"),
    _other("sleep_assertion", Weight.CAUSE, "memory usage increased after sleeping", Stage.ROLLOUT),
    _other("vllm_memory_profiling", Weight.CAUSE, "error in memory profiling", Stage.INITIALIZING),
    _other("expandable_segments", Weight.CAUSE, "expandable segments are not compatible", Stage.INITIALIZING),
    _other(
        "cuda_fault",
        Weight.CAUSE,
        r"""illegal memory access
        device-side assert triggered
        memory access fault by gpu
        uncorrectable (?:ecc|nvlink) error""",
    ),
    _other(
        "shared_memory",
        Weight.ERROR,
        r"""out of shared memory
        insufficient shared memory
        error while (?:creating|attaching to) shared memory
        killed by signal: bus error""",
    ),
    _other("kernel_resources", Weight.ERROR, "out of resource: shared memory"),
    _other("disk_full", Weight.ERROR, "no space left on device \n disk quota exceeded \n outofdiskerror"),
    _other("port_in_use", Weight.ERROR, "address already in use \n eaddrinuse"),
    _other("time_limit", Weight.ERROR, "due to time limit"),
    _other("interrupted", Weight.ERROR, "^keyboardinterrupt \n due to (?:preemption|node failure)"),
    _other("nccl_other", Weight.ERROR, "(?:cuda|hip) failure:? [0-9]* ' \n duplicate gpu detected"),
    _other(
        "nccl_timeout",
        Weight.SYMPTOM,
        r"""collective operation timeout
        milliseconds before timing out
        watchdog got stuck""",
    ),
    _death(
        "worker_died",
        r"""a worker died or was killed
        actor died unexpectedly
        worker died unexpectedly
        actor is dead because
        actor(?:died|unavailable)error
        (?:workercrashed|ownerdied|nodedied|rayactor|enginedead|childfailed|ncclremote)error
        engine core initialization failed
        engine core proc \S+ died
        worker proc \S+ died
        enginecore encountered an issue
        workerproc initialization failed
        remote process exited
        connection (?:closed|reset) by (?:remote )?peer
        dataloader worker \(pid.{0,30} exited unexpectedly""",
    ),
    _death(
        "killed",
        r"""^killed(?:$|\s\s)
        line \d+:\s+\d+ killed
        task \d+: killed
        killed by signal: killed
        signal 9 \(sigkill\)
        signals\.sigkill
        exit ?code\W{1,4}(?:-9|137)\b
        job \d+ on \S+ cancelled at""",
    ),
    _other(
        "nccl_other",
        Weight.SYMPTOM,
        "nccl error \n nccl(?:unhandledcuda|system|internal)error \n ncclinvalid",
    ),
    _other(
        "segfault",
        Weight.SYMPTOM,
        r"""segmentation fault
        sigsegv received
        signal 11 \(sigsegv\)""",
    ),
    _other("cuda_error", Weight.ERROR, "cuda error: \n hip error: \n blas_status_ \n cudnn_status_"),
    _other("exception", Weight.SYMPTOM, r"raytaskerror\("),
)

# A line is looked at only if it holds one of these; every message above does, on its line or the next.
TRIGGERS = (
    rb"error",
    rb"exception",
    rb"memory(?![_/])",
    rb"fail",
    rb"kill",
    rb"died",
    rb"time(?:out| limit)",
    rb"cancelled",
    rb"interrupt",
    rb"segmentation",
    rb"sigsegv",
    rb"bad_alloc",
    rb"out_of_me",
    rb"exit",
    rb"watchdog",
)

_EXCEPTION = re.compile(r"(?:^|(?<=[\s\]:]))[\w.]{0,80}[A-Za-z](?:Error|Exception)(?:: |$)|^Exception: ")
_QUOTED = re.compile(
    r"""(?:❱? ?\d+ [│ ]+)?(?:(?:raise|assert|except|if|elif|echo|export) |f"|\#|\++ )"""
    r"""|\[(?:prompt|response|ground_truth)\]"""
)
_WARNING = re.compile(r"\b(?:WARNING|WARN|INFO|DEBUG)\b|\[W\d* |[a-z]Warning: |^[Ww]arning\b")
_HANDLED = re.compile(
    r"\b(?:retrying|will retry|skipping|falling back|recovered|reducing (?:the )?(?:micro.?)?batch"
    r"|(?:to avoid|to prevent|may cause|might cause|if you (?:see|hit|get|encounter|run into))\b.{0,30}memory)"
)


@cache
def _patterns() -> list[tuple[re.Pattern[str], Message]]:
    """A space also matches nothing, because wrapped lines are joined without one."""
    return [
        (re.compile(phrase.strip().replace(" ?", r"\s?").replace(" ", r"\s*")), message)
        for message in MESSAGES
        for phrase in message.phrases.splitlines()
    ]


def recognise(before: Line, line: Line, after: str) -> tuple[Message, str] | None:
    """The message on a line, which may be wrapped onto its neighbours, and the text that holds it."""
    if _QUOTED.match(line.text):
        return None
    found = _known(before.text, line.text, after)
    if found is None and _EXCEPTION.search(line.text):
        found = EXCEPTION, line.text
    if found is None or found[0].fatal_as_warning or not _only_a_warning(line):
        return found
    return (RECOVERED, found[1]) if found[0].outcome is Outcome.MEMORY_FAILURE else None


def _known(before: str, text: str, after: str) -> tuple[Message, str] | None:
    head, own = before.lower(), text.lower()
    joined, start, end = head + own + after.lower(), len(head), len(head) + len(own)
    for pattern, message in _patterns():
        if found := pattern.search(own):
            return message, text[max(0, found.start() - 300) : found.end() + 600]
        found = pattern.search(joined)
        # A wildcard would join unrelated lines.
        if found and found.start() < end and found.end() > start and ".{" not in pattern.pattern:
            parts = (before if found.start() < start else "", text, after if found.end() > end else "")
            return message, " ".join(filter(None, parts))
    return None


def _only_a_warning(line: Line) -> bool:
    return bool(_WARNING.search(line.prefix + line.text[:200]) or _HANDLED.search(line.text.lower()))
