"""Which assumptions could change a verdict, found by forecasting the job with other values in their place."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

from vrambench.advice.levers import saving_levers
from vrambench.errors import InputError
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import at_caps, forecast_once
from vrambench.memory.validate import validate
from vrambench.report.words import headline
from vrambench.spec import Forecast, Job, Reading
from vrambench.spec.forecast import gib

_SAVINGS = ("option.", "variable.")  # keys of `Reading.assumed`: the job takes no more than is forecast


class Assumptions(NamedTuple):
    """What is said without `--verbose`."""

    versions: list[str]
    deciding: list[str]
    hidden: int


def sift(forecast: Forecast, reading: Reading, constants: Constants) -> Assumptions:
    """An assumption is hidden only if it is shown not to matter, so one that cannot be tried stays."""
    job = at_caps(forecast.job) if forecast.lengths == "caps" else forecast.job

    def judged(trial: Job) -> Forecast:
        validate(trial)
        return forecast_once(trial, constants, forecast.unmodelled, allow_unmodelled=True)

    own, paths = judged(job), {sentence: path for path, sentence in reading.assumed.items()}
    versions, deciding, hidden = [], [], 0
    for sentence in (each for each in forecast.assumptions if each not in forecast.refusals):
        path = paths.get(sentence, "lengths.profile")  # the forecast's own sentences are about lengths
        if path.startswith("versions."):
            versions.append(sentence)
            continue
        consequence = ""
        if path.startswith("lengths.profile"):
            matters = bool(forecast.other_verdict or forecast.fits_while)
        elif path.startswith(_SAVINGS):
            matters = not own.safe
        else:
            tried = []
            for words, value in _other_values(job, path):
                try:
                    tried.append((words, judged(job.changed({path: value}))))
                except InputError:
                    continue
            others = [pair for pair in tried if (pair[1].state, pair[1].safe) != (own.state, own.safe)]
            matters = bool(others) or not tried
            for words, other in others[:1]:
                consequence = f" {words}: {headline(other)[0].lower()} ({gib(other.peak_mib)} GiB)."
        if matters:
            deciding.append(sentence + consequence)
        hidden += not matters
    return Assumptions(versions, deciding, hidden)


def _other_values(job: Job, path: str) -> Iterator[tuple[str, Any]]:
    """A switch the other way, a count doubled and halved, a share moved by 30%, or a field's other choices.

    What is unset or named freely gets the value that `plan` would try first.
    """
    parent, _, name = path.rpartition(".")
    part, value = job.at(parent) if parent else job, job.at(path)
    kind = getattr(type(part), "__annotations__", {}).get(name)
    if kind in (bool, bool | None):
        yield from (("The other way", other) for other in (True, False) if other is not value)
        return
    if get_origin(kind) is Literal:
        values = [other for other in get_args(kind) if other != value]
    elif isinstance(value, int) and value:
        values = [2 * value, value // 2]
    elif isinstance(value, float):
        values = [round(1.3 * value, 2), round(0.7 * value, 2)]
    else:
        values = [lever.steps[0][path] for lever in saving_levers(job) if path in lever.steps[0]][:1]
    yield from ((f"With {other}", other) for other in values if other)
