"""A job of the RLVRAMBench study as verl's settings, so that overrides apply to it as to a script."""

from dataclasses import replace

from vrambench.config.settings import Setting, Source
from vrambench.frameworks.stored import source_of
from vrambench.frameworks.verl.defaults import ACTOR, MODEL, ROLLOUT
from vrambench.spec import Job

_PLACE = "the study's settings"
# The study's launcher worked these out from other settings, so they follow an override of those.
_DERIVED = (ROLLOUT + "max_model_len", ACTOR + "ppo_mini_batch_size", MODEL + "path")


def study_source(job: Job) -> Source:
    """The settings that the study launched the job with."""
    source = source_of(job, _PLACE)
    kept = (s for s in source.settings if s.key not in _DERIVED and "use_dynamic_bsz" not in s.key)
    following = Setting(ACTOR + "ppo_mini_batch_size", "${data.train_batch_size}", _PLACE)
    return replace(source, settings=(*kept, following), stored=None)
