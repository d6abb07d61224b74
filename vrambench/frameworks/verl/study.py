"""A job of the RLVRAMBench study as verl's settings, so that overrides apply to it as to a script."""

from vrambench.frameworks.settings import Setting, Source, setting_from
from vrambench.frameworks.verl.defaults import ACTOR, MODEL, ROLLOUT
from vrambench.frameworks.verl.writer import launch_arguments
from vrambench.spec import Job

_PLACE = "the study's settings"
# The study's launcher worked these out from other settings, so they follow an override of those.
_DERIVED = (ROLLOUT + "max_model_len", ACTOR + "ppo_mini_batch_size", MODEL + "path")


def study_source(job: Job) -> Source:
    """The settings that the study launched the job with."""
    written = filter(None, (setting_from(argument, _PLACE) for argument in launch_arguments(job)))
    following = Setting(ACTOR + "ppo_mini_batch_size", "${data.train_batch_size}", _PLACE)
    kept = (
        setting for setting in written if setting.key not in _DERIVED and "use_dynamic_bsz" not in setting.key
    )
    return Source("verl", (*kept, following))
