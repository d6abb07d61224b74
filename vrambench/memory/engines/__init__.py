"""Rollout engines. A module here registers its own in `ENGINES`, under its name in `Rollout.engine`."""

from vrambench.memory.engines.base import ENGINES, CacheRoom, EngineMemory, RolloutEngine, serving_engine

__all__ = ["ENGINES", "CacheRoom", "EngineMemory", "RolloutEngine", "serving_engine"]
