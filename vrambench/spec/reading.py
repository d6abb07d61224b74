"""A job together with where its values came from."""

from dataclasses import dataclass, field

from vrambench.spec.job import Job


@dataclass(frozen=True, slots=True)
class Reading:
    """What a reader returns. Fields of the job are named by dotted path, as in `Job.changed`."""

    job: Job
    assumed: dict[str, str] = field(default_factory=dict)  # path: a sentence on what was assumed, and why
    unmodelled: tuple[str, ...] = ()  # options that affect memory and that the job cannot express
    spelling: dict[str, str] = field(default_factory=dict)  # path: the user's own option name
