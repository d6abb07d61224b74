"""What a measurement knows of the libraries under any job, a plain command included.

Only the variables listed here may be stored. Any other might hold a secret, whatever its name.
"""

import re
import signal

# Whole names, never prefixes: VLLM_API_KEY stands among vLLM's settings.
_OF_A_JOB = """
    ACCELERATE_MIXED_PRECISION ACCELERATE_USE_DEEPSPEED ACCELERATE_USE_FSDP FSDP_VERSION
    CUBLAS_WORKSPACE_CONFIG CUDA_DEVICE_MAX_CONNECTIONS CUDA_DEVICE_ORDER CUDA_LAUNCH_BLOCKING
    CUDA_MODULE_LOADING FLASH_ATTENTION_DETERMINISTIC GPU_MAX_HW_QUEUES HSA_ENABLE_SDMA HSA_NO_SCRATCH_RECLAIM
    NCCL_ALGO NCCL_BUFFSIZE NCCL_CUMEM_ENABLE NCCL_CUMEM_HOST_ENABLE NCCL_IB_DISABLE NCCL_MAX_NCHANNELS
    NCCL_MIN_NCHANNELS NCCL_NVLS_ENABLE NCCL_P2P_DISABLE NCCL_P2P_LEVEL NCCL_PROTO NCCL_SHM_DISABLE
    OMP_NUM_THREADS PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_HIP_ALLOC_CONF
    PYTORCH_NO_CUDA_MEMORY_CACHING PYTORCH_NPU_ALLOC_CONF RAY_memory_monitor_refresh_ms
    RAY_memory_usage_threshold TORCHDYNAMO_DISABLE TORCH_COMPILE_DISABLE TORCH_NCCL_AVOID_RECORD_STREAMS
    SGLANG_FLASHINFER_WORKSPACE_SIZE SGLANG_MEMORY_SAVER_CUDA_GRAPH SGLANG_VLM_CACHE_SIZE_MB
    VERL_AUTO_PADDING VERL_DISABLE_FLASH_ATTN_CE VERL_FULL_DETERMINISM VERL_VLLM_FP8_QUANT_ENABLED
    VLLM_ALL2ALL_BACKEND VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_ALLOW_RUNTIME_LORA_UPDATING
    VLLM_ALLREDUCE_USE_SYMM_MEM VLLM_ATTENTION_BACKEND VLLM_BATCH_INVARIANT VLLM_ENABLE_CUDAGRAPH_GC
    VLLM_ENABLE_V1_MULTIPROCESSING VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE VLLM_FLASH_ATTN_VERSION
    VLLM_FUSED_MOE_CHUNK_SIZE VLLM_KV_CACHE_LAYOUT VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
    VLLM_ROCM_SLEEP_MEM_CHUNK_SIZE VLLM_ROCM_USE_AITER VLLM_USE_DEEP_GEMM VLLM_USE_FLASHINFER_SAMPLER
    VLLM_USE_NCCL_SYMM_MEM VLLM_USE_TRITON_FLASH_ATTN VLLM_USE_V1 VLLM_USE_V2_MODEL_RUNNER
    VLLM_WORKER_MULTIPROC_METHOD
"""
_OF_THE_MACHINE = """
    CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES ROCR_VISIBLE_DEVICES SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID
    SLURM_JOB_ID SLURM_JOB_NUM_NODES SLURM_JOB_PARTITION SLURM_MEM_PER_NODE
"""
# A design holds only the first: which GPUs a run gets is for the machine that runs it to say.
JOB_VARIABLES = frozenset(_OF_A_JOB.split())
STORED_VARIABLES = JOB_VARIABLES | frozenset(_OF_THE_MACHINE.split())
MODULE_VARIABLE = "VERL_USE_EXTERNAL_MODULES"  # names modules that tracebacks show, so it is no secret
QUIET: dict[str, str | None] = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PORT": None,  # with one fixed port, a job's own servers collide
}
_LIBRARIES = """
    accelerate amdsmi deepspeed flash-attn flashinfer-python liger-kernel nvidia-ml-py nvidia-nccl-cu12
    nvidia-nccl-cu13 peft ray sglang torch transformers triton trl verl vllm
"""
RECORDED_LIBRARIES = tuple(_LIBRARIES.split())
# Ray repeats these for as long as it waits for resources or watches a full disk.
CHATTER = re.compile(rb"\((?:autoscaler|raylet|gcs_server|pid=gcs_server)\b")
HOST_KILLS_AT = 0.95  # of the node's memory: RAY_memory_usage_threshold
READY = "ready"  # what a sampler prints after its first sample
# A scheduler signals every process of a job at once. The last is submitit's; Windows has only the first two.
STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR2") if hasattr(signal, name)
]
