"""TRL's GRPO: its options to a job, and a job to its options."""

from vrambench.frameworks.trl.writer import launch_config, launch_shape

__all__ = ["launch_config", "launch_shape"]
