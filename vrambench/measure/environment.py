"""The machine and software of a run."""

import platform
from collections.abc import Mapping

import psutil

from vrambench._version import __version__
from vrambench.catalog.versions import installed_version
from vrambench.measure.gpus.base import MIB
from vrambench.measure.record import Environment

_LIBRARIES = (
    "accelerate amdsmi deepspeed flash-attn flashinfer-python liger-kernel nvidia-ml-py nvidia-nccl-cu12 "
    "nvidia-nccl-cu13 peft ray torch transformers triton trl verl vllm"
)
# Whole names, never prefixes: VLLM_API_KEY stands among vLLM's settings.
_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG CUDA_DEVICE_MAX_CONNECTIONS CUDA_DEVICE_ORDER CUDA_LAUNCH_BLOCKING "
    "CUDA_MODULE_LOADING CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES HSA_NO_SCRATCH_RECLAIM NCCL_BUFFSIZE "
    "NCCL_CUMEM_ENABLE NCCL_IB_DISABLE NCCL_MAX_NCHANNELS NCCL_NVLS_ENABLE NCCL_P2P_DISABLE OMP_NUM_THREADS "
    "PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_HIP_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING "
    "ROCR_VISIBLE_DEVICES SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID SLURM_JOB_ID SLURM_JOB_NUM_NODES "
    "SLURM_JOB_PARTITION SLURM_MEM_PER_NODE TORCHDYNAMO_DISABLE TORCH_NCCL_AVOID_RECORD_STREAMS "
    "VLLM_ATTENTION_BACKEND VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS VLLM_USE_V1 VLLM_USE_V2_MODEL_RUNNER"
)


def describe_environment(variables: Mapping[str, str], drivers: dict[str, str]) -> Environment:
    """This machine, with those of the job's variables that bear on memory."""
    libraries = {name: version for name in _LIBRARIES.split() if (version := installed_version(name))}
    return Environment(
        hostname=platform.node(),
        platform=f"{platform.system()} {platform.release()} {platform.machine()}",
        python=platform.python_version(),
        cpus=psutil.cpu_count() or 1,
        host_memory_mib=psutil.virtual_memory().total // MIB,
        drivers=drivers,
        libraries={"vrambench": __version__, **libraries},
        variables={name: variables[name] for name in _VARIABLES.split() if name in variables},
    )
