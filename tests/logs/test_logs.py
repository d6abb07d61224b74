import bz2
import csv
import gzip
import io
import json
import lzma
import textwrap
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.errors import InputError
from vrambench.frameworks.base import framework_named
from vrambench.logs import LogScanner, Outcome, diagnose_file
from vrambench.logs.messages import MESSAGES
from vrambench.logs.remedies import remedies
from vrambench.spec import Stage

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 39.52 GiB"  # noqa: E501
DIED = "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task."
TIMEOUT = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)"
HYDRA = "Error executing job with overrides: ['data.train_batch_size=8', \"trainer.logger=['console']\"]"
SAVER = "[torch_memory_saver.cpp] CUresult error  result=2 file=a.cpp func=cu_mem_create line=9"
DONE = "'Final validation metrics: None'"
RAY_STARTED = "2026-01-05 10:00:00,001\tINFO worker.py:2012 -- Started a local Ray instance."


def step(number):
    return f"(TaskRunner pid=7) step:{number} - timing_s/update_actor:3.1 - perf/max_memory_allocated_gb:9.5"


def traceback(*functions, error=OOM, prefix=""):
    lines = ["Traceback (most recent call last):"]
    for function in functions:
        lines += [f'  File "/code/module.py", line 10, in {function}', "    return work(data)"]
    return "\n".join(prefix + line for line in [*lines, error])


def scan(*parts):
    scanner = LogScanner()
    scanner.feed("\n".join(parts) + "\n")
    return scanner


def verdict(*parts):
    diagnosis = scan(*parts).diagnosis()
    return diagnosis.outcome, diagnosis.kind, diagnosis.stage


def references(shared):
    folder = shared / "inputs" / "logs"
    for row in csv.DictReader((folder / "expected.csv").read_text().splitlines()):
        yield folder / row["file"], (row["outcome"], row["failure_kind"], row["stage"] or None)


def test_the_reference_logs(shared):
    for path, expected in references(shared):
        found = diagnose_file(path)
        assert (found.outcome, found.kind, found.stage) == expected, path.name
        assert found.evidence[:40] in path.read_text()
        assert bool(found.advice) == (found.outcome != "ran")


@pytest.mark.parametrize(
    "prefix",
    [
        "\x1b[36m(WorkerDict pid=5, ip=10.1.1.1)\x1b[0m ",
        "[36m(main_task pid=5)[0m ",
        " 3: ",
        "node07: [rank3]: ",
        "2026-01-05T10:00:00.123456Z ",
        "[pod/trainer-0/main] ",
    ],
)
def test_the_reference_logs_behind_any_prefix(shared, prefix):
    for path, expected in references(shared):
        assert verdict(*(prefix + line for line in path.read_text().splitlines())) == expected, path.name


@pytest.mark.parametrize("width", [80, 100, 133])
def test_the_reference_logs_wrapped_by_a_terminal(shared, width):
    for path, expected in references(shared):
        lines = path.read_text().splitlines()
        cut = [line[at : at + width] for line in lines for at in range(0, len(line), width)]
        assert verdict(*cut)[:2] == expected[:2], path.name
        assert verdict(*(textwrap.fill(line, width) for line in lines))[:2] == expected[:2], path.name


LINES = {
    "memory_failure": {
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 20.00 MiB.": "torch_oom",
        "RuntimeError: CUDA out of memory occurred when warming up sampler with 256": "torch_oom",
        "torch.cuda.OutOfMemoryError: Allocation on device": "torch_oom",
        "ray.exceptions.RayTaskError(OutOfMemoryError): ray::Worker.run()": "torch_oom",
        "torch.AcceleratorError: CUDA error: out of memory": "cuda_oom",
        "RuntimeError: HIP error: out of memory": "cuda_oom",
        "RuntimeError: Triton Error [CUDA]: out of memory": "cuda_oom",
        ":0:rocdevice.cpp: Aborting with error : HSA_STATUS_ERROR_OUT_OF_RESOURCES": "cuda_oom",
        "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED": "cuda_oom",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`": "cublas_alloc",
        "RuntimeError: CUDA error: HIPBLAS_STATUS_ALLOC_FAILED": "cublas_alloc",
        "gpu1:77:77 [0] include/alloc.h:228 NCCL WARN Cuda failure 'out of memory'": "nccl_alloc",
        "Failed to CUDA calloc async 608 bytes": "nccl_alloc",
        "ValueError: To serve at least one request with the models's max seq len (9)": "vllm_kv_too_small",
        "ValueError: Free memory on device is less than desired GPU memory utilization": "vllm_free_memory",
        "ValueError: Free memory on device cuda:0 (9.0/79.2 GiB) on startup is less than the engine's "
        "budget after excluding external process's weights (0.9, 60.1 GiB).": "vllm_free_memory",
        "ValueError: Externally held weights on device cuda:0 (60/79 GiB) exceed the desired GPU memory "
        "utilization (0.5, 39.6 GiB).": "vllm_no_cache_blocks",
        "RuntimeError: Updating weights layer by layer needs about 3.1 GiB of free": "vllm_sync_headroom",
        "RuntimeError: Out of memory while warming up the pooler (task=embed)": "torch_oom",
        "ValueError: Out of memory! No free blocks are available.": "kv_cache_full",
        "RuntimeError: Not enough memory. Please try to increase --mem-fraction": "sglang_no_kv_cache",
        "ValueError: Loaded weights leave no GPU memory for the KV cache under": "sglang_no_kv_cache",
        "RuntimeError: Prefill out of memory. Try to lower your batch size.": "kv_cache_full",
        "RuntimeError: alloc_req_slots runs out of memory. Please set": "kv_cache_full",
        "Exception: Capture cuda graph failed: CUDA error: out of memory": "cuda_oom",
        "[torch_memory_saver.cpp] CUresult error  result=2 file=a.cpp func=f line=1": "memory_saver_oom",
        "[torch_memory_saver.cpp] hipError_t error  result=2 file=a.cpp": "memory_saver_oom",
        "[torch_memory_saver.cpp] cudaError error: 2 (out of memory)  file=a.h": "memory_saver_oom",
        "RuntimeError: Executor creation failed due to insufficient GPU memory.": "torch_oom",
        "[TensorRT-LLM][ERROR] CUDA runtime error in ::cudaMalloc(ptr, n): out of memory": "cuda_oom",
        "MemoryError: Memory footprint 901 is more than available memory 77": "transformers_no_room",
        "ValueError: Some modules are dispatched on the CPU or the disk. Make sure you have enough GPU RAM "
        "to fit the quantized model.": "transformers_no_room",
        "RuntimeError: NPU out of memory. NPUWorkspaceAllocator tried to allocate 2.00 GiB": "torch_oom",
        "RuntimeError: MLU out of memory. Tried to allocate 2.00 GiB. MLU 0 has": "torch_oom",
        "RuntimeError: XPU out of memory. Tried to allocate 2.00 GiB.": "torch_oom",
        "RuntimeError: Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)": "cuda_oom",
        "RuntimeError: a.cpp:1 NPU function error: call aclnnMatmul failed, error code is 207001": "npu_oom",
        "EL0004: [PID: 12] Failed to allocate memory.": "npu_oom",
        "  what():  aclrtMallocPhysical failed with acl error code: 207001(OOM: Out of": "cumem_oom",
        "RuntimeError: a.cpp:1 HCCL function error: hcclAllReduce(a, b), error code is 24": "nccl_alloc",
        "RuntimeError: Triton Error [HIP]:  Code: 2, Messsage: out of memory": "cuda_oom",
        "RuntimeError: /te/gemm.cu:9 in function cublas_gemm: CUDA Error: out of memory": "cuda_oom",
        "RuntimeError: gemm.cu:9 in function f: cuBLAS Error: the resource allocation failed": "cublas_alloc",
    },
    "host_oom": {
        "ValueError: Not enough host memory available. Requesting 90.00 GB": "host_alloc",
        "RuntimeError: Malloc pin memory failed, host out of memory, Rried to": "host_alloc",
        "gpu1:77:77 [0] include/alloc.h:178 NCCL WARN Failed to malloc 4096 bytes": "host_alloc",
        "Your session crashed after using all available RAM.": "kernel_oom_kill",
        "(raylet) node_manager.cc:31: 2 Workers killed due to memory pressure (OOM), 0": "ray_host_oom",
        "1 worker(s) were killed due to the node running low on memory.": "ray_host_oom",
        "slurmstepd-n1: error: Detected 2 oom-kill event(s) in step 1.0 cgroup.": "slurm_oom_kill",
        "srun: error: n1: task 0: Out Of Memory": "slurm_oom_kill",
        "[91.2] Out of memory: Killed process 41 (ray::Worker)": "kernel_oom_kill",
        "    Reason:       OOMKilled": "kernel_oom_kill",
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried": "host_alloc",
        "OSError: [Errno 12] Cannot allocate memory": "host_alloc",
        "MemoryError": "host_alloc",
        "  what():  std::bad_alloc": "host_alloc",
    },
    "other_failure": {
        "AssertionError: Error in memory profiling. Initial free memory 9 GiB": "vllm_memory_profiling",
        "AssertionError: Expandable segments are not compatible with memory pool.": "expandable_segments",
        "RuntimeError: CUDA error: an illegal memory access was encountered": "cuda_fault",
        "RuntimeError: CUDA error: invalid device ordinal": "cuda_error",
        "triton.runtime.errors.OutOfResources: out of resource: shared memory": "kernel_resources",
        "RuntimeError: DataLoader worker (pid 4) is killed by signal: Bus error.": "shared_memory",
        "ImportError: libgomp.so.1: cannot allocate memory in static TLS block": "exception",
        "OSError: [Errno 28] No space left on device": "disk_full",
        "DistNetworkError: code: -98, name: EADDRINUSE": "port_in_use",
        "slurmstepd: error: *** JOB 5 ON n1 CANCELLED AT 2026-01-05 DUE TO TIME LIMIT ***": "time_limit",
        "KeyboardInterrupt": "interrupted",
        "RuntimeError: The memory capacity is unbalanced. Some GPUs may be": "sglang_unbalanced",
        "[torch_memory_saver.cpp] CUresult error  result=201 file=a.cpp": "cuda_error",
        "RuntimeError: a.cpp:1 NPU function error: aclnnAdd, error code is 507015": "cuda_error",
        "RuntimeError: a.cpp:1 HCCL function error: hcclAllReduce(a), error code is 2": "nccl_other",
        "\x1b[31mException\x1b[39m: no data": "exception",
        "Fatal Python error: Segmentation fault": "segfault",
        "KeyError: 'reward_model'": "exception",
        "ConnectionRefusedError: [Errno 111] Connection refused": "exception",
    },
    "undetermined": {
        DIED: "worker_died",
        "RuntimeError: Engine core initialization failed. See root cause above.": "worker_died",
        "train.sh: line 30:  4711 Killed                  python3 train.py": "killed",
        "Killed": "killed",
        "api.py:874] failed (exitcode: -9) local_rank: 0": "killed",
        "RuntimeError: [gloo/pair.cc:534] Connection closed by peer [10.0.0.2]:4": "peer_lost",
        "INFO Free memory on device (78/79 GiB) on startup. Desired GPU memory utilization": "unfinished",
        "WARNING 01-05 10:00:00 CUDA graphs may cause CUDA out of memory errors": "unfinished",
        "Hint: to avoid CUDA out of memory, lower the batch size": "unfinished",
        "[W105] expandable_segments: memory mapping failed with OOM on device 0": "unfinished",
        "    except torch.cuda.OutOfMemoryError:": "unfinished",
        "+ echo 'retry after CUDA out of memory'": "unfinished",
        "(Runner pid=3) [response] You got RuntimeError: CUDA out of memory, so": "unfinished",
        '"OOMKilled": false,': "unfinished",
        "[torch_memory_saver.cpp] cuMemCreate CUDA_ERROR_OUT_OF_MEMORY (may not be an issue": "unfinished",
        "[TP0] Decode out of memory happened. #retracted_reqs: 3": "unfinished",
        "WARNING 01-05 10:00:00 Updating weights layer by layer needs about 3.1 GiB": "unfinished",
        "[TP1] The memory capacity is unbalanced. Some GPUs may be occupied": "unfinished",
        '--> 12     raise RuntimeError("CUDA out of memory")': "unfinished",
        '     13 print("CUDA out of memory")': "unfinished",
    },
}


@pytest.mark.parametrize(
    ("line", "outcome", "kind"),
    [(line, outcome, kind) for outcome, lines in LINES.items() for line, kind in lines.items()],
)
def test_each_message(line, outcome, kind):
    assert verdict(step(1), line)[:2] == (outcome, kind)


@pytest.mark.parametrize(
    ("functions", "stage"),
    [
        (["init_model", "forward"], "initializing"),
        (["on_init_end", "update_weights", "wake_up"], "initializing"),
        (["determine_available_memory", "execute_model"], "initializing"),
        (["run_busy_loop", "execute_model"], "rollout"),
        (["_compute_old_log_prob", "infer_batch", "forward_backward_batch"], "old_logprob"),
        (["_compute_ref_log_prob", "compute_log_prob"], "reference_logprob"),
        (["_compute_values", "infer_batch"], "critic_values"),
        (["_update_critic", "train_mini_batch", "backward"], "critic_update"),
        (["train_mini_batch", "optimizer_step"], "actor_update"),
        (["on_step_end", "update_weights"], "weight_sync"),
        (["generate_sequences", "wake_up"], "weight_sync"),
        (["generate_sequences", "init_cache_engine"], "weight_sync"),
        (["event_loop_overlap", "resume_memory_occupation", "resume"], "weight_sync"),
        (["event_loop_normal", "update_weights_from_tensor"], "weight_sync"),
        (["worker_main", "wakeup"], "weight_sync"),
        (["training_step", "_generate", "reload_weights"], "weight_sync"),
        (["event_loop_overlap", "run_batch"], "rollout"),
        (["release_memory_occupation"], "rollout"),
        (["run_scheduler_process", "init_memory_pool"], "initializing"),
        (["_validate", "generate_sequences"], "validation"),
        (["_save_checkpoint", "state_dict"], "checkpoint"),
        (["training_step", "_generate_and_score_completions", "_generate"], "rollout"),
        (["training_step", "_generate_and_score_completions", "sync_weights"], "weight_sync"),
        (["training_step", "_generate_and_score_completions", "_get_per_token_logps"], "old_logprob"),
        (["training_step", "backward"], "actor_update"),
        (["main"], None),
    ],
)
def test_the_stage_comes_from_the_traceback(functions, stage):
    settings = "(TaskRunner pid=7)  'update_weights_bucket_megabytes': 2048,"
    assert verdict(step(1), settings, traceback(*functions))[2] == stage


def test_interleaved_tracebacks_are_told_apart():
    mine = traceback("update_actor", "forward", prefix="(Worker pid=1) ").splitlines()
    other = traceback("wake_up", "recv", error=DIED, prefix="(Server pid=2) ").splitlines()
    assert verdict(*(line for pair in zip(other, mine, strict=True) for line in pair))[2] == "actor_update"


def test_the_drivers_traceback_refines_the_workers():
    worker = traceback("execute_model", prefix="(Engine pid=2) ")
    assert verdict(step(4), worker, traceback("fit", "_validate", error=DIED))[2] == "validation"


BAR = "Training Progress:   0%|          | 0/9 [00:00<?, ?it/s]"
RESUMED_BAR = "Training Progress:  44%|####      | 4/9 [00:00<?, ?it/s]"
MOVED_BAR = "Training Progress:  11%|#         | 1/9 [00:30<04:00, 30.0s/it]"
VALIDATED = "(TaskRunner pid=7) 'Initial validation metrics: {}'"
AFTER_UPDATE = traceback("fit", "update_weights", "wake_up")
IN_GENERATION = traceback("fit", "generate_sequences", "wake_up")
IN_TRL = traceback("training_step", "_generate", "sync_weights")
TIMED_OUT = "(Worker pid=3) WARNING:Async request to resume_memory_occupation timed out (attempt 1)"


@pytest.mark.parametrize(
    ("parts", "stage"),
    [
        ([RAY_STARTED, AFTER_UPDATE], "initializing"),
        (["Training from scratch", AFTER_UPDATE], "initializing"),
        ([RAY_STARTED, BAR, AFTER_UPDATE], "weight_sync"),
        ([RAY_STARTED, VALIDATED, AFTER_UPDATE], "weight_sync"),
        ([RAY_STARTED, traceback("on_step_end", "update_weights")], "weight_sync"),
        ([AFTER_UPDATE], "weight_sync"),
        ([RAY_STARTED, BAR, IN_GENERATION], "initializing"),
        ([RAY_STARTED, RESUMED_BAR, IN_GENERATION], "initializing"),
        ([RAY_STARTED, VALIDATED, BAR, IN_GENERATION], "weight_sync"),
        ([RAY_STARTED, BAR, MOVED_BAR, IN_GENERATION], "weight_sync"),
        ([BAR, IN_GENERATION], "weight_sync"),
        ([IN_GENERATION.replace("return work(data)", "val_metrics = self._validate()", 1)], "initializing"),
        (["Total training steps: 9", "  0%|  | 0/4 [00:00<?, ?it/s]", IN_GENERATION], "initializing"),
        (["  0%|  | 0/4 [00:00<?, ?it/s]", IN_TRL], "initializing"),
        (["  0%|  | 0/4 [00:00<?, ?it/s]\r 25%|# | 1/4 [00:09<00:27]", IN_TRL], "weight_sync"),
        (["Loading checkpoint shards", " [  2/500 : < :, Epoch 0.00/1]", IN_TRL], "weight_sync"),
        ([SAVER, TIMED_OUT], "weight_sync"),
        ([RAY_STARTED, SAVER, TIMED_OUT], "initializing"),
        (["RuntimeError: CUDA error: out of memory", TIMED_OUT], "weight_sync"),
        ([step(3), SAVER, traceback("_validate", "generate_sequences", error=DIED)], "weight_sync"),
    ],
)
def test_the_first_weight_sync_is_initializing_where_the_log_shows_it(parts, stage):
    assert verdict(*parts)[2] == stage


def test_the_advice_is_for_the_engine_that_failed():
    assert "SGLang takes" in scan(SAVER).diagnosis().advice[0]
    generating = traceback("training_step", "generate").replace(
        "code/module", "trl/transformers/generation/x"
    )
    (advice,) = scan(generating).diagnosis().advice
    assert "max_completion_length" in advice


@pytest.mark.parametrize(
    ("parts", "kind"),
    [
        ([OOM, TIMEOUT, DIED, "RuntimeError: CUDA error: an illegal memory access"], "torch_oom"),
        ([DIED, TIMEOUT, OOM], "torch_oom"),
        ([OOM, "slurmstepd: error: JOB 5 ON n1 CANCELLED AT 10:00 DUE TO TIME LIMIT"], "torch_oom"),
        (["RuntimeError: device-side assert triggered", "CUBLAS_STATUS_ALLOC_FAILED"], "cuda_fault"),
        ([TIMEOUT, "RuntimeError: the process group is gone"], "nccl_timeout"),
        ([DIED, "BrokenPipeError: [Errno 32] Broken pipe"], "worker_died"),
        ([DIED, "KeyError: 'x'"], "exception"),
        ([traceback("compute_score", error="TimeoutError: slow"), DIED], "worker_died"),
        ([f"WARNING {OOM}; retrying", DIED], "worker_died"),
        ([step(1), OOM, step(2)], "torch_oom"),
        ([step(1), OOM, step(2), step(3)], "unfinished"),
        ([step(1), OOM, step(2), "KeyError: 'x'"], "exception"),
        ([step(1), OOM, step(2), DONE], "none"),
        ([HYDRA, OOM, step(1), step(2), step(3)], "torch_oom"),
        ([step(1), DONE, DIED], "none"),
        ([DONE, "Exception ignored in atexit", traceback("close", error="OSError: shut")], "none"),
        ([DONE, traceback("save_model")], "torch_oom"),
        (["Total training steps: 2", step(1), step(2)], "none"),
        ([step(5), HYDRA, OOM, RAY_STARTED, step(1), DONE], "none"),
        (["{'train_runtime': '3.1', 'train_loss': '0.1'}"], "none"),
        (["Metrics will not be exported. Agent status: RpcError: out of retries"], "unfinished"),
        (["worker ended with exit code 1", "worker ended with exit code 137"], "killed"),
        (["100%|##| 70/70 [00:01]", "  0%|  | 0/9 [00:00]", "{'loss': 1}", "Killed"], "killed"),
        ([" 50%|# | 1/2 [00:01]", "{'loss': 1}", "100%|##| 2/2 [00:02]"], "none"),
        ([SAVER.replace("=2", "=1"), SAVER], "memory_saver_oom"),
        ([], "unfinished"),
    ],
)
def test_which_message_decides(parts, kind):
    assert verdict(*parts)[1] == kind


def test_a_survived_allocation_failure_is_noted():
    diagnosis = scan(step(1), traceback("update_actor"), step(2), step(3), DONE).diagnosis()
    assert diagnosis.outcome == "ran"
    assert "Line 5" in diagnosis.notes[0]


def test_fatal_and_last_step_follow_the_log():
    scanner = scan(step(1), traceback("reward", error="ValueError: odd"), "Address already in use")
    assert (scanner.fatal, scanner.last_step) == (False, 1)
    scanner.feed(OOM[:15])
    assert not scanner.fatal
    scanner.feed(OOM[15:])
    assert scanner.fatal
    scanner.feed(f"\n{step(2)}\n{step(3)}\n")
    assert (scanner.fatal, scanner.last_step) == (False, 3)


def test_only_the_training_bar_counts_steps():
    bars = [
        "Map: 100%|##| 900/900 [00:01]",
        "  0%|  | 0/50 [00:00]\r  6%|  | 3/50 [00:09]",
        "100%|##| 8/8 [00:01]",
    ]
    diagnosis = scan(*bars, "{'loss': 0.1}", traceback("compute_loss")).diagnosis()
    assert diagnosis.last_step == 3
    assert "per_device_train_batch_size" in diagnosis.advice[0]


def test_a_boxed_traceback():
    box = ["│ /code/trl/trainer/grpo_trainer.py:88 in compute_loss │", "│ ❱ 88 │   logits = model(ids) │"]
    assert verdict(*box, "OutOfMemoryError: CUDA out of", "memory. Tried")[1:] == (
        "torch_oom",
        "actor_update",
    )


def test_the_settings_are_kept():
    command = "+ python3 -m verl.trainer.main_ppo data.train_batch_size=4"
    dump = ["(Runner pid=1) {'actor_rollout_ref': {'a': '}',", "other output", "(Runner pid=1)  'b': 1}}"]
    assert scan(command, HYDRA, OOM).diagnosis().launch == HYDRA.removeprefix("Error executing job with ")
    assert scan(*dump, command, OOM).diagnosis().launch == command.removeprefix("+ ")
    assert scan(*dump, OOM).diagnosis().launch == "{'actor_rollout_ref': {'a': '}',\n'b': 1}}"
    assert scan(OOM).diagnosis().gpu_total_mib == 40468


@pytest.mark.parametrize("trl", [False, True])
def test_every_failure_has_advice(trl):
    for message in MESSAGES[1:]:
        for stage in (None, *Stage):
            advice = " ".join(
                remedies(
                    message.outcome, message.kind, stage, framework=framework_named("trl" if trl else "verl")
                )
            )
            assert advice, (message.kind, stage)
            assert ("actor_rollout_ref" if trl else "vllm_gpu") not in advice


PARTS = [
    OOM,
    DIED,
    TIMEOUT,
    HYDRA,
    DONE,
    RAY_STARTED,
    BAR,
    VALIDATED,
    IN_GENERATION,
    traceback("update_actor"),
    "KeyError: 'x'",
]
FILLER = "(Worker pid=3) nothing to see here\n" * 300


@given(
    st.lists(st.sampled_from([*PARTS, FILLER, FILLER]) | st.integers(1, 9).map(step), max_size=14),
    st.integers(50, 9000),
)
def test_where_the_log_is_cut_does_not_matter(parts, size):
    text, scanner = "\n".join(parts) + "\n", LogScanner()
    for at in range(0, len(text), size):
        scanner.feed(text[at : at + size])
    assert scanner.diagnosis() == scan(*parts).diagnosis()


@given(st.text() | st.binary())
def test_noise_is_never_a_memory_failure_and_never_hides_one(noise):
    scanner = LogScanner()
    scanner.feed(noise)
    assert scanner.diagnosis().outcome not in (Outcome.MEMORY_FAILURE, Outcome.HOST_OOM)
    scanner.feed(f"\n{OOM}\n")
    assert json.loads(json.dumps(scanner.diagnosis().to_dict()))["kind"] == "torch_oom"


@pytest.mark.parametrize("piece", ["x" * 100_000, "an error-free line\n" * 5000], ids=["one line", "many"])
def test_memory_does_not_grow_with_the_log(piece):
    scanner = scan("warm up: KeyError: 1")
    scanner.diagnosis()
    tracemalloc.start()
    for _ in range(40):
        scanner.feed(piece)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    scanner.feed(f" {OOM} {piece}")
    diagnosis = scanner.diagnosis()
    assert held < 1_000_000
    assert diagnosis.kind == "torch_oom"
    assert "CUDA out of memory" in diagnosis.evidence
    assert len(diagnosis.evidence) <= 1000


TEXT = f"{step(3)}\n{traceback('update_actor')}\n"
SAVED = {
    "gzip": gzip.compress(TEXT.encode()),
    "gzip cut short": gzip.compress(TEXT.encode())[:-8],
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "utf-16": TEXT.encode("utf-16"),
    "windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "leading zeros": b"\0" * 5000 + TEXT.encode(),
    "latin-1": b"caf\xe9 " + TEXT.encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_however_saved(form, tmp_path, monkeypatch):
    (tmp_path / "log").write_bytes(SAVED[form])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(SAVED[form])))
    assert diagnose_file(tmp_path / "log") == diagnose_file("-") == scan(TEXT).diagnosis()


def test_what_is_no_log_is_refused(tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(256)) * 20)
    (tmp_path / "damaged").write_bytes(SAVED["gzip"][:12] + b"\xff" * 50)
    for name, reason in {
        "binary": "not a text",
        "damaged": "cannot be read",
        "no": "no such",
        "": "folder",
    }.items():
        with pytest.raises(InputError, match=reason):
            diagnose_file(tmp_path / name)
