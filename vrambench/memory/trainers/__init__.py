"""Trainer backends. A module here registers its own in `TRAINERS`, under the names of `Trainer.strategy`."""

from vrambench.memory.trainers.base import TRAINERS, Footprint, TrainerBackend

__all__ = ["TRAINERS", "Footprint", "TrainerBackend"]
