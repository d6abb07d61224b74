"""The largest safe value of one of the user's options, with the others as they are and with changes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from vrambench.advice.choices import Choices, Settable
from vrambench.advice.fastest import SpeedSearch
from vrambench.advice.levers import UTILIZATION, pass_sizes, saving_levers, speed_levers
from vrambench.advice.options import Option, PlanContext, joined, refusal_keys, repaired
from vrambench.advice.search import Overshoot
from vrambench.advice.sizes import SizedChoice
from vrambench.errors import InputError, first_few, suggest
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.fields import explicit, option_fields
from vrambench.frameworks.overrides import inputs_of, reading_with
from vrambench.memory.forecast import at_caps, forecast_once
from vrambench.memory.tokens import longest_sequence
from vrambench.memory.validate import validate
from vrambench.spec import Job, Reading

Number = int | float
_TOP = 1 << 21
_NOTCHES = 32  # in a doubling; they are round numbers, and hold nearly every divisor of a batch
_PATIENCE_TO_FIT, _PATIENCE_FOR_SPEED = 25, 100
_RUNGS = 3
_CONTEXT = "rollout.max_model_len"
_HARMLESS = frozenset(
    {UTILIZATION, _CONTEXT, "rollout.max_batched_tokens", "rollout.bucket_mib"}
)  # beside the levers


@dataclass(frozen=True, slots=True)
class Largest:
    """`value` is None if none is safe, or if nothing that is forecast sets a limit."""

    value: Number | None
    limited_by: str  # why the next value is not safe
    option: Option | None = None

    def to_dict(self) -> dict[str, Any]:
        """The limit as JSON values."""
        return {
            "value": self.value,
            "limited_by": self.limited_by,
            "option": self.option and self.option.to_dict(),
        }


@dataclass(frozen=True, slots=True)
class Maximum:
    """`with_changes` moves only settings that leave the training result alone, and takes the fastest."""

    key: str
    present: Number
    unchanged: Largest
    with_changes: Largest
    on_the_way: tuple[Largest, ...] = ()  # the doublings below `with_changes`, to show what each one costs
    at_caps: bool = False  # the job's real lengths were set aside, since the option moves their caps

    def to_dict(self) -> dict[str, Any]:
        """The maximum as JSON values."""
        limits = {"unchanged": self.unchanged.to_dict(), "with_changes": self.with_changes.to_dict()}
        return {
            "key": self.key,
            "present": self.present,
            **limits,
            "on_the_way": [each.to_dict() for each in self.on_the_way],
        }


class _Attempt(NamedTuple):
    """With neither `context` nor `refused`, it is memory that stands in the way."""

    why: str = ""
    refused: bool = False  # which says nothing of the values beside it
    context: PlanContext | None = None
    point: SizedChoice | None = None


def maximum(context: PlanContext, overshoot: Overshoot, name: str) -> Maximum:
    """`name` is an option of the job's framework, or the end of one. Raises `InputError` if it is neither."""
    key, present, paths = _option_named(context.reading, name)
    job = context.reading.job
    dropped = any(path.startswith("lengths.") for path in paths) and at_caps(job) != job
    if dropped:  # lengths that were seen under one cap say nothing of those under a higher one
        context = replace(context, reading=replace(context.reading, job=at_caps(job)))
    limits = _Limits(context, overshoot, key, present, paths)
    coarse = _coarse(present)
    unchanged = _largest(coarse, present, cache(limits.as_it_is))
    attempt = cache(limits.with_changes)
    most, at, beyond = _largest(coarse, unchanged[0] or present, attempt)
    plain = limits.largest(*unchanged)
    if (most or 0) <= (unchanged[0] or 0):
        return Maximum(
            key, present, plain, replace(plain, limited_by=beyond.why or plain.limited_by), (), dropped
        )
    assert most
    below = [value for value in coarse if max(present, unchanged[0] or 0) <= value <= most / 1.2]
    rungs = (
        limits.fastest(value, attempt(value), _PATIENCE_TO_FIT) for value in below[-_RUNGS:] if beyond.why
    )
    on_the_way = tuple(each for each in rungs if each.option)
    return Maximum(key, present, plain, limits.largest(most, at, beyond), on_the_way, dropped)


def _option_named(reading: Reading, name: str) -> tuple[str, Number, frozenset[str]]:
    """The option's whole name, its value, and the job's fields that it sets."""
    framework = framework_named(reading.job.framework)
    job, config = framework.read(inputs_of(reading))
    written = framework.options_for(job, config)
    values = {key: value for part in written.values() for key, value in part.items()}
    fields = option_fields(explicit(job))
    values |= {key: fields.get(path) for path, key in reading.spelling.items() if key not in values}
    values |= {
        key: config.options.peek(key, _number, None) for key in config.options.given if key not in values
    }
    wanted = name.strip().partition("=")[0].lstrip("+-")
    plain = {key: key.lstrip("-").replace("-", "_") for key in values}
    found = [key for key in values if plain[key] == wanted.replace("-", "_")]
    found = found or [key for key in values if plain[key].endswith("." + wanted.replace("-", "_"))]
    found = found or [key for key in [reading.spelling.get(wanted)] if key in values]
    if len(given := [key for key in found if key in config.options.given]) == 1:
        found = given
    if not found:
        numbers = [key for key, value in values.items() if _number(value)]
        example = reading.spelling.get("lengths.max_response") or next(iter(numbers), "")
        near = suggest(wanted, numbers) or f" Name one such as {example}."
        raise InputError(
            f"--maximize: no option {name!r:.80} of {framework.title} bears on this job's memory.{near}"
        )
    if len(found) > 1:
        raise InputError(f"--maximize: {name!r:.80} could be {first_few(found)}. Give the whole name.")
    key = found[0]
    value = values[key] if values[key] is not None else config.options.peek(key, _number, None)
    if value is not None and _number(value) is None:
        raise InputError(f"--maximize takes an option that is a number, and {key} is {value!r:.40}.")
    present: Number = max(0, value or 0)
    if any(path in ("gpus", "nodes") and reading.spelling.get(path) == key for path in written):
        raise InputError(f"--maximize: {key} counts GPUs. For those, use --min-gpus or --objective cost.")
    for other in (
        (present / 2, present * 2) if isinstance(present, float) else (2 * present or 8, present // 2)
    ):
        if (changed := _with_value(reading, key, other)) and not isinstance(changed, str):
            before, after = option_fields(reading.job), option_fields(changed[1].job)
            if moved := frozenset(path for path in after if before.get(path) != after[path]):
                named = frozenset(path for path in moved if reading.spelling.get(path) == key)
                return key, present, named or moved - set(framework.derived) or moved
    raise InputError(
        f"--maximize: {key} changes nothing that is forecast for this job, so it has no limit here."
    )


def _number(value: Any) -> Number | None:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _with_value(reading: Reading, key: str, value: Number) -> tuple[str, Reading] | str:
    """The override and what the input then says; or why it cannot be read."""
    framework = framework_named(reading.job.framework)
    override = framework.format_override(key, value, framework.read(inputs_of(reading))[1])
    if override is None:
        return f"This release has no {key}."
    try:
        return override, reading_with(reading, [override])
    except InputError as error:
        return _sentence(error)


def _longer_context(reading: Reading, tokens: int) -> tuple[str, Reading] | None:
    """By its option, and not by its field, so that a length which it held back may follow."""
    read = _with_value(reading, key, tokens) if (key := reading.spelling.get(_CONTEXT)) else ""
    return None if isinstance(read, str) or read[1].job.at(_CONTEXT) != tokens else read


def _sentence(error: InputError) -> str:
    return str(error)[:1].upper() + str(error)[1:]


class _Limits:
    """What stands in the way of each value."""

    def __init__(
        self, context: PlanContext, overshoot: Overshoot, key: str, present: Number, paths: frozenset[str]
    ) -> None:
        self._context, self._overshoot, self._key, self._paths = context, overshoot, key, paths
        job, savers = context.job, saving_levers(context.job)
        steps = (
            step
            for lever in (*speed_levers(job, savers), *savers)
            if not lever.changes_training
            for step in lever.steps
        )
        harmless = {path for step in steps for path in step} | {each.path for each in pass_sizes(job)}
        self._changes_training = not paths <= harmless | _HARMLESS
        self._as_given = [path for path in paths if job.at(path) == present]
        self._lengthens = any(path.startswith("lengths.") for path in paths)
        self._settable = Settable()
        self._like: Job | None = None

    def as_it_is(self, value: Number) -> _Attempt:
        """The value alone."""
        found = self._at(value, repair=False)
        if found.context is None or self._overshoot.safe(job := found.context.job):
            return found
        result = forecast_once(
            job, self._context.constants, self._overshoot.unmodelled, allow_unmodelled=True
        )
        why = next(iter(result.unsafe_because), "It would need as much as the run that died.")
        return _Attempt(f"At the next value: {why}")

    def with_changes(self, value: Number) -> _Attempt:
        """The value, with whatever it takes that leaves the training alone."""
        found = self._at(value, repair=True)
        if found.context is None:
            return found
        point = self._search(found.context, _PATIENCE_TO_FIT).first_safe(self._like)
        if point is None:
            return _Attempt(
                "No settings that leave the training result alone make the next value fit safely."
            )
        self._like = point.trial.job
        return found._replace(point=point)

    def largest(self, value: Number | None, at: _Attempt, beyond: _Attempt) -> Largest:
        """The option for the largest value."""
        if value is None or at.context is None:
            return Largest(None, beyond.why)
        if not beyond.why:
            return Largest(None, f"Nothing that is forecast limits it: it is safe even at {value:,}.")
        if at.point is None:
            return Largest(value, beyond.why, at.context.option({}, []))
        return replace(self.fastest(value, at, _PATIENCE_FOR_SPEED), limited_by=beyond.why)

    def fastest(self, value: Number, at: _Attempt, patience: int) -> Largest:
        """A value that fits with changes, at its fastest."""
        search = at.context and at.point and self._search(at.context, patience)
        best = search and at.point and search.fastest(at.point.trial.job)
        option = search.best_option(best) if search and best else None
        return Largest(value if option else None, "", option)

    def _search(self, context: PlanContext, patience: int) -> SpeedSearch:
        return SpeedSearch(Choices(context, {}, self._paths, self._settable), self._overshoot, patience)

    def _at(self, value: Number, *, repair: bool) -> _Attempt:
        """The plan's context with the value in it, unless a library would stop or cut the sequences short."""
        before = self._context
        if isinstance(read := _with_value(before.reading, self._key, value), str):
            return _Attempt(read, refused=True)
        overrides, reading = [read[0]], read[1]
        try:
            validate(reading.job)
        except InputError as error:
            return _Attempt(_sentence(error), refused=True)
        job, costs = reading.job, list[str]()
        withheld = max([0, *(value - job.at(path) for path in self._as_given)])
        longest, positions = longest_sequence(job.lengths) + withheld, job.model.max_positions
        if self._lengthens and longest > positions:
            return _Attempt(f"{job.model.name} has {positions:,} positions, for the prompt and the response.")
        if self._lengthens and longest > (context := job.rollout.max_model_len or positions):
            if not (repair and (more := _longer_context(reading, int(longest)))):
                return _Attempt(f"The engine cuts sequences off at its context of {context:,} tokens.")
            overrides, reading = [*overrides, more[0]], more[1]
            costs.append("the engine's context holds the longest sequence")
        for taken in (reading.job.at(path) for path in self._as_given if reading.job.at(path) < value):
            return _Attempt(f"The next value would not take effect: other options hold it to {taken:,}.")
        if repair and self._refusals(reading):
            mended, how = repaired(reading)
            if not how.changes_training and not any(
                override.partition("=")[0].lstrip("+") == read[0].partition("=")[0].lstrip("+")
                for override in how.overrides
            ):
                overrides, reading, costs = [*overrides, *how.overrides], mended, [*costs, *how.costs]
        if refusals := self._refusals(reading):
            return _Attempt(f"At the next value {refusals[0]}", refused=True)
        if added := set(reading.unmodelled) - set(before.reading.unmodelled):
            return _Attempt(f"At the next value this is not modelled: {min(added)}", refused=True)
        old = option_fields(before.reading.job)
        moved = (item for item in option_fields(reading.job).items() if old.get(item[0]) != item[1])
        start = replace(
            before.repair,
            overrides=joined((*before.repair.overrides, *overrides)),
            changes=(*before.repair.changes, *moved),
            costs=(*before.repair.costs, *costs),
            changes_training=before.repair.changes_training or self._changes_training,
        )
        return _Attempt(context=replace(before, reading=reading, repair=start))

    def _refusals(self, reading: Reading) -> list[str]:
        new = [each for each in reading.refusals if each not in self._context.reading.refusals]
        return new if new or refusal_keys(reading.job) <= self._overshoot.refused else list(reading.refusals)


def _coarse(present: Number) -> list[Number]:
    """Doublings of the job's own value, which divide what it divides; or twentieths of a share."""
    if isinstance(present, float):
        return sorted({present, *(step / 20 for step in range(1, 21))})
    halves = [present >> shift for shift in range(present.bit_length()) if present % (1 << shift) == 0]
    doubles = ((present or 1) << shift for shift in range(_TOP.bit_length()))
    lower = (1 << shift for shift in range(min(halves, default=0).bit_length()))
    return sorted({*lower, *halves, *(value for value in doubles if value <= max(_TOP, present))})


def _between(low: Number, high: Number) -> list[Number]:
    if isinstance(low, float) or isinstance(high, float):
        return [step / 100 for step in range(1, 101) if low < step / 100 < high]
    notch = max(1, (1 << low.bit_length() - 1) // _NOTCHES)
    return list(range((low // notch + 1) * notch, high, notch))


def _largest(
    coarse: list[Number], start: Number, attempt: Callable[[Number], _Attempt]
) -> tuple[Number | None, _Attempt, _Attempt]:
    """The largest safe value, its attempt, and that of the next. Memory is taken to grow with the value."""

    def first_safe(values: Iterable[Number]) -> Number | None:
        return next((value for value in values if attempt(value).context), None)

    # Too low a share is unsafe too, and too short a context is refused, so such a start looks both ways.
    above = [value for value in coarse if value > start]
    low = first_safe(value for value in [start, *reversed(coarse)] if 0 < value <= start)
    accepted = (value for value in above if not attempt(value).refused)
    low = low or first_safe(islice(accepted, None if isinstance(start, float) else 3))
    if low is None:
        # The least values may be refused for a reason of their own, which says nothing of the others.
        least = next((value for value in coarse if value < start and not attempt(value).refused), start)
        return (
            None,
            _Attempt(),
            _Attempt(attempt(least or coarse[0]).why.replace("the next value", "any value")),
        )
    high: Number | None = None
    for value in (value for value in coarse if value > low):
        if not attempt(value).context:
            high = value
            break
        low = value
    if high is None:
        return low, attempt(low), _Attempt("A share is at most 1." if isinstance(low, float) else "")
    left = _between(low, high)
    while left:
        middle = left[len(left) // 2]
        if attempt(middle).context:
            low, left = middle, [value for value in left if value > middle]
        elif attempt(middle).refused:
            left.remove(middle)
        else:
            high, left = middle, [value for value in left if value < middle]
    # Where the next values only fail to divide something, the memory of a larger one sets the limit.
    following = next(iter(_between(low, high)), high)
    return low, attempt(low), attempt(following if attempt(high).refused else high)
