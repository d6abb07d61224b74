"""Which assumptions could change a verdict, found by forecasting the job with other values in their place."""

from collections.abc import Iterator
from contextlib import suppress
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

    def differs(other: Forecast) -> bool:
        return (other.state, other.safe) != (own.state, own.safe)

    def said(sentence: str, path: str | None) -> str | None:
        if path is None:  # the forecast's own sentences, which are about lengths
            matters = forecast.other_verdict or forecast.fits_while or differs(judged(at_caps(job)))
            return sentence if matters else None
        if path.startswith(_SAVINGS):
            return None if own.safe else sentence
        tried = False
        for words, value in _other_values(job, path):
            with suppress(InputError):
                if differs(other := judged(job.changed({path: value}))):
                    return f"{sentence} {words}: {headline(other)[0].lower()} ({gib(other.peak_mib)} GiB)."
                tried = True
        return None if tried else sentence

    own, paths = judged(job), {sentence: path for path, sentence in reading.assumed.items()}
    versions = [each for each in forecast.assumptions if paths.get(each, "").startswith("versions.")]
    others = [each for each in forecast.assumptions if each not in (*versions, *forecast.refusals)]
    deciding = [line for each in others if (line := said(each, paths.get(each)))]
    return Assumptions(versions, deciding, len(others) - len(deciding))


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
