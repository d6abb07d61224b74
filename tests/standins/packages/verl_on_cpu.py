"""Lets the real verl trainer run on the CPU: a platform without a GPU, and a rollout that makes up tokens.

verl imports it through `VERL_USE_EXTERNAL_MODULES`. It says nothing about memory.
"""

import contextlib
import sys
import types

import ray
import torch
from token_server import Server
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class NoDevice:
    """`torch.cpu`, with zeros for the questions that only a GPU can answer."""

    def current_device(self):
        return "cpu"

    def mem_get_info(self, *_):
        return 0, 0

    def get_device_name(self, *_):
        return "CPU"

    def get_rng_state(self):
        return torch.get_rng_state()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cpu, name, lambda *_, **__: 0)


class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = NoDevice()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def device_count(self):
        return 1

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, _):
        return contextlib.nullcontext()

    def _nothing(self, *_):
        return None

    set_device = synchronize = set_allocator_settings = empty_cache = manual_seed = _nothing


set_platform(Cpu())
_init_process_group = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend=None, **rest: _init_process_group("gloo", **rest)

from verl.workers.rollout import base, replica  # noqa: E402  (they ask for the platform as they load)


class Adapter(base.BaseRollout):
    async def resume(self, tags):
        pass

    async def release(self):
        pass

    async def update_weights(self, weights, **_):
        print(f"stand-in rollout received {sum(1 for _ in weights)} tensors")


class Replica(replica.RolloutReplica):
    async def launch_servers(self):
        # Responses run to the cap only if the job asks for that, as with vLLM.
        length = self.config.response_length if self.config.ignore_eos else 3
        self.servers = [ray.remote(num_cpus=0)(Server).remote(length)]
        self._server_handle, self._server_address = self.servers[0], "127.0.0.1:1"


base._ROLLOUT_REGISTRY["vllm", "async"] = f"{__name__}.Adapter"
replica.RolloutReplicaRegistry.register("vllm", lambda: Replica)
# Validation asks this module, which needs the real vLLM, whether the LoRA rank is one that it serves.
_utils = types.ModuleType("verl.workers.rollout.vllm_rollout.utils")
_utils.get_vllm_max_lora_rank = lambda rank: rank
sys.modules[_utils.__name__] = _utils
