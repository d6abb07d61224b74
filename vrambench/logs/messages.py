"""The messages with which runs die, and how much each says about the cause."""

from dataclasses import dataclass
from enum import IntEnum

from vrambench.logs.diagnosis import Outcome
from vrambench.spec import Stage


class Weight(IntEnum):
    """The first message of the lowest weight decides, since one failure sets off many."""

    CAUSE = 0
    CAUSE_BY_NAME = 1  # an exception's class without its message, or a refusal, which a server may survive
    ERROR = 2
    SYMPTOM = 3
    DEATH = 4  # a process is gone, and nothing says why
    AFTERMATH = 5  # what the other processes say once one is gone
    HARMLESS = 6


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
    r"""allocation failed with oom
    mapping failed with oom
    initialize nnpack
    memory \(may not be an issue
    try to free cached blocks and reallocate""",
)
EXCEPTION = _other("exception", Weight.ERROR, "")
SIDE_EXCEPTION = _other("exception", Weight.AFTERMATH, "")

# Within one line, the first entry that matches wins.
MESSAGES = (
    RECOVERED,
    # Continuous batching raises Python's MemoryError for the GPU.
    _gpu("transformers_no_room", r"memory footprint \S+ is more than available memory", Stage.ROLLOUT),
    _gpu("transformers_no_room", "make sure you have enough gpu ram to fit", Stage.INITIALIZING),
    _gpu("unsloth_standby_start", "ran out of memory loading vllm with standby", Stage.INITIALIZING),
    _gpu("cuda_oom", "no or negligible gpu memory available", Stage.ACTOR_UPDATE),
    _host(
        "ray_host_oom",
        r"""killed due to the node running low on memory
        killed due to memory pressure
        ray\.exceptions\.outofmemoryerror
        rayoutofmemoryerror
        exceeds the memory usage threshold
        node_out_of_memory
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
        crashed after using all available ram
        job killed: v?mem""",
    ),
    _host(
        "host_alloc",
        r"""defaultcpuallocator: (?:can't allocate|not enough) memory
        cannot allocate memory(?! in static tls)
        std::bad_alloc(?!: (?:cuda|out_of)| when standby)
        ^memoryerror(?::|$)
        arraymemoryerror
        arrowmemoryerror
        failed to cuda host alloc
        not enough host memory (?!for request)
        host out of memory
        aclrtmallochost.{0,200}207001
        out_of_host_memory""",
    ),
    Message(
        "host_alloc", Outcome.HOST_OOM, Weight.CAUSE, "nccl warn failed to malloc", fatal_as_warning=True
    ),
    _gpu(
        "vllm_free_memory",
        """less than desired gpu memory
        less than the engine's budget""",
        Stage.INITIALIZING,
    ),
    _gpu(
        "vllm_no_cache_blocks",
        """no available memory for the cache blocks
        exceed the desired gpu memory utilization""",
        Stage.INITIALIZING,
    ),
    _gpu("vllm_sync_headroom", "updating weights layer by layer needs about", Stage.WEIGHT_SYNC),
    _gpu(
        "sglang_no_kv_cache",
        r"""not enough memory\. please try to increase
        leave no gpu memory for the kv cache
        leaves no room for the full kv pool
        not enough gpu memory for hybrid""",
        Stage.INITIALIZING,
    ),
    _gpu(
        "kv_cache_full",
        r"""out of memory\. try to lower your batch size
        alloc_req_slots runs out of memory
        out of memory! no free blocks""",
        Stage.ROLLOUT,
    ),
    _gpu(
        "vllm_kv_too_small",
        """to serve at least one request with the model
        larger than the maximum number of tokens that can be stored in
        larger than the available kv cache memory
        cannot auto-fit max_model_len
        exceeds available mamba cache""",
        Stage.INITIALIZING,
    ),
    _gpu(
        "cumem_oom",
        r"""out of memory at \S*cumem_allocator
        aclrt(?:mallocphysical|reservememaddress) failed with acl error code: 207001""",
        Stage.WEIGHT_SYNC,
    ),
    # torch_memory_saver, with which SGLang sleeps. 2 is out of memory in CUDA's and HIP's lists.
    _gpu(
        "memory_saver_oom",
        r"""torch_memory_saver\.cpp\] \w+ (?:has )?error:? (?:result=|return_code=)?2\b""",
        Stage.WEIGHT_SYNC,
    ),
    _gpu(
        "nccl_alloc",
        r"""cuda failure \d* 'out of memory
        hip failure:? \d* 'out of memory
        failed to cuda [cm]alloc
        nccl (?:warn|error).{0,200}out of memory
        hccl function error.{0,400}error code is 24\b
        hccl_e_oom""",
    ),
    _gpu("cublas_alloc", "blas_status_alloc_failed \n cublas error: the resource allocation failed"),
    _gpu(
        "torch_oom",
        r"""out of memory (?:occurred when|while) warming up
        failed to load model - not enough gpu memory
        executor creation failed due to insufficient gpu memory
        may be caused by insufficient memory to allocate""",
        Stage.INITIALIZING,
    ),
    _gpu(
        "torch_oom",
        r"""cuda out of memory
        hip out of memory
        npu out of memory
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
        cuda (?:runtime|driver) error in .{0,400}out of memory
        musa error: out of memory
        cnrterrornomem
        out_of_device_memory""",
    ),
    # CANN's codes for a failed allocation and an exhausted device.
    _gpu(
        "npu_oom",
        r"""error code(?: is|:)? 2070(?:01|18)\b
        el0004\b""",
    ),
    Message(
        "torch_oom",
        Outcome.MEMORY_FAILURE,
        Weight.CAUSE_BY_NAME,
        r"""raytaskerror\(outofmemoryerror\)
        ^outofmemoryerror traceback""",
    ),
    _other("sglang_unbalanced", Weight.CAUSE, "error: the memory capacity is unbalanced", Stage.INITIALIZING),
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
    _other(
        "nccl_other",
        Weight.ERROR,
        "(?:cuda|hip) failure:? [0-9]* ' \n duplicate gpu detected \n hccl function error",
    ),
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
        kernel crashed while executing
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
        exit ?code\W{1,4}-11\b
        signal 11 \(sigsegv\)""",
    ),
    Message(
        "peer_lost",
        Outcome.UNDETERMINED,
        Weight.AFTERMATH,
        r"""connection (?:closed|reset) by (?:remote )?peer
        communicator was aborted
        signalexception: process \d+ got signal""",
    ),
    _other(
        "cuda_error",
        Weight.ERROR,
        r"""cuda error:
        hip error:
        npu function error:
        torch_memory_saver\.cpp\] \w+ error
        blas_status_
        cudnn_status_""",
    ),
    _other("exception", Weight.SYMPTOM, r"raytaskerror\("),
)

# A line is looked at only if it holds one of these; the messages above do, as their libraries print them.
TRIGGERS = (
    rb"error(?:(?<=\werror)|(?![a-z ,.])| (?:in|while|executing|code| ?result=|[\d\[(]))",
    rb"exception[:\n\x1b\[]",
    rb"memory(?:(?<=\nmemory)|(?<=of.memory)|(?<=(?:able|ared|cate|ache|ough| gpu|host|vice) memory)"
    rb"|\s(?:usage|pressure|access|cgroup|limit|profiling))",
    rb"fail(?:ure|ed(?:(?<=[_a-z]failed)|(?<=ion failed)| with| to (?:cuda|load|m?alloc)))",
    rb"kill(?<!skill)",
    rb"died",
    rb"time(?:out| limit)",
    rb"cancelled",
    rb"interrupt",
    rb"seg(?:mentation|v)",
    rb"bad_alloc",
    rb"out_of_me",
    rb"exit(?: ?code|ed)",
    rb"watchdog",
    rb"memlimit",
    rb"no space left",
    rb"to serve at",
)
# Each trigger costs a pass over the whole log, so these are looked for only where it ends.
LAST_WORDS = (b"crashed",)
