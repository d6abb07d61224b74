"""A job that vrambench already holds, as its framework's settings, so that overrides apply to it."""

from vrambench.config.settings import Source, flatten, setting_from
from vrambench.frameworks.trl import launch_config, launch_shape
from vrambench.frameworks.verl import entry_point, launch_arguments
from vrambench.spec import Job


def source_of(job: Job, place: str) -> Source:
    """The settings that launch the job. `place` names them in messages."""
    if job.framework == "trl":
        return Source("trl", tuple(flatten(launch_config(job) | launch_shape(job), place)), stored=job)
    settings = filter(None, (setting_from(argument, place) for argument in launch_arguments(job)))
    return Source("verl", tuple(settings), entry_point(job), stored=job)
