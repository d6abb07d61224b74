"""The nouns that every other package speaks of."""

from vrambench.spec.device import Device
from vrambench.spec.forecast import Check, Evidence, Forecast, Logged, PublicRun, StageForecast
from vrambench.spec.job import Critic, Job, Lengths, Profile, Rollout, Schedule, Trainer, Versions
from vrambench.spec.labels import DEFAULT_MARGIN_MIB, PREDICTABLE, Stage, State, state_of_peak
from vrambench.spec.model import ModelShape
from vrambench.spec.reading import Reading
from vrambench.spec.run import Run

__all__ = [
    "DEFAULT_MARGIN_MIB",
    "PREDICTABLE",
    "Check",
    "Critic",
    "Device",
    "Evidence",
    "Forecast",
    "Job",
    "Lengths",
    "Logged",
    "ModelShape",
    "Profile",
    "PublicRun",
    "Reading",
    "Rollout",
    "Run",
    "Schedule",
    "Stage",
    "StageForecast",
    "State",
    "Trainer",
    "Versions",
    "state_of_peak",
]
