"""Job → seconds by stage."""

from vrambench.timing.step import cache_mib_of, step_time

__all__ = ["cache_mib_of", "step_time"]
