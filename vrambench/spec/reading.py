"""A job together with where its values came from."""

from dataclasses import dataclass, field

from vrambench.spec.forecast import Logged
from vrambench.spec.job import Job

REFUSED = "refused."  # before a path in `assumed`: the framework would stop at that setting


@dataclass(frozen=True, slots=True)
class Reading:
    """What a reader returns. Fields of the job are named by dotted path, as in `Job.changed`."""

    job: Job
    assumed: dict[str, str] = field(default_factory=dict)  # path: a sentence on what was assumed, and why
    unmodelled: tuple[str, ...] = ()  # options that affect memory and that the job cannot express
    spelling: dict[str, str] = field(default_factory=dict)  # path: the user's own option name
    measured: Logged | None = field(default=None, kw_only=True)  # where the input is a log

    @property
    def refusals(self) -> tuple[str, ...]:
        """Why the framework itself would not run the job, whatever the memory."""
        return tuple(sentence for path, sentence in self.assumed.items() if path.startswith(REFUSED))
