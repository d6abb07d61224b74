"""TRL's GRPO configuration, read into a job and written back."""

from vrambench.catalog.versions import release_of
from vrambench.frameworks.trl.writer import launch_config, launch_shape
from vrambench.memory.behaviour import FRAMEWORKS, UNMEASURED, Behaviour
from vrambench.memory.heads import ResponseLogits
from vrambench.spec import Versions

__all__ = ["launch_config", "launch_shape"]


class Trl:
    title = "TRL"
    launcher = "vrambench.frameworks.trl.launcher:LAUNCHER"
    extrapolation_error = UNMEASURED

    def behaviour(self, versions: Versions) -> Behaviour:
        """From `trainer/grpo_trainer.py`, `kernels/chunked_logprob.py` and Accelerate's `fsdp_utils.py`."""
        return Behaviour(
            head=ResponseLogits(tiled=release_of(versions.trl) >= (1, 15)),
            always_pads=True,
            upcasts_trained=True,
            fused_optimizer=True,
            reference_on_host="with_actor",
        )


FRAMEWORKS.register("trl", Trl())
