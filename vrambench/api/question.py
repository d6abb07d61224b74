"""`vrambench.predict` and `vrambench.plan`, and the question that they share with the command line."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypedDict, Unpack

from vrambench.catalog.devices import resolve_device
from vrambench.config.hydra_syntax import format_value
from vrambench.errors import InputError, VrambenchError
from vrambench.fitting.profiles import constants_for
from vrambench.frameworks.refusals import refusals_of
from vrambench.frameworks.request import JobRequest, opened, read_job
from vrambench.frameworks.shown import cards_of_speed, device_of, inferred_note, model_of
from vrambench.memory.constants import Constants
from vrambench.spec import Device, Forecast, Job, Reading, Stage, State
from vrambench.timing.forecast import forecast_reading

if TYPE_CHECKING:
    from vrambench.advice.plan import Plan
    from vrambench.frameworks.lengths import ObservedLengths
    from vrambench.logs.run import RunLog

Place = str | os.PathLike[str]
Overrides = Iterable[str] | Mapping[str, object]
# By the name in `Logged`. The reserved peak is left out, since the allocator's cache may grow at no risk.
_COMPARED = {
    "max_memory_allocated_gib": ("max_memory_allocated", "GiB"),
    "kv_cache_gib": ("the KV cache", "GiB"),
    "kv_cache_tokens": ("the KV cache", "tokens"),
}
_WIDE = 0.2  # of the measured figure
_RENTED_GPUS = ("A100-80GB", "H100-80GB", "H200", "B200")  # what a plan by cost looks at unasked


class JobOptions(TypedDict, total=False):
    """The command line's flags, under the same names. A size is MiB, or text such as "80GB"."""

    text: str  # in place of a file
    gpu: str
    gpu_memory: str | int
    gpus: int
    model: str
    config: str
    workload: str
    framework: str
    framework_version: str
    verl_version: str
    trl_version: str
    vllm_version: str
    sglang_version: str
    host_memory: str | int
    already_used: str | int
    margin: str | int
    env: Mapping[str, str]
    generation_only: bool
    script_flags: Sequence[str]  # those after a Python script's name


@dataclass(frozen=True, slots=True)
class Question:
    """A job with its real lengths, if any were given, and the constants to forecast it with."""

    reading: Reading
    constants: Constants
    observed: "ObservedLengths | None" = None
    run: "RunLog | None" = None  # where the input is a log
    as_logged: bool = False  # whether the job is that log's, with no setting changed

    def forecast(self, *, worst_case: bool = False, allow_unmodelled: bool = False) -> Forecast:
        """The forecast, beside what the log measured."""
        how = {"worst_case": worst_case, "allow_unmodelled": allow_unmodelled}
        return self._beside_log(forecast_reading(self.reading, self.constants, **how))

    def plan(
        self,
        *,
        worst_case: bool = False,
        allow_unmodelled: bool = False,
        min_gpus: bool = False,
        devices: Sequence[Device] = (),
        failed_stage: Stage | None = None,
        objective: str = "changes",
        prices: Mapping[str, float] | None = None,
        steps: int | None = None,
        maximize: str | None = None,
    ) -> "Plan":
        """The plan. A job whose log shows it running out of memory is cut, whatever its forecast."""
        from vrambench.advice.plan import plan  # which a forecast need not wait for

        if failed_stage is None and self._ending == "memory_failure" and self.run:
            failed_stage = self.run.diagnosis.stage or self.forecast(worst_case=worst_case).limiting_stage
        if objective == "cost" and not devices and len(prices or ()) < 2:
            devices = [resolve_device(name)[0] for name in _RENTED_GPUS]
        result = plan(
            self.reading,
            self.constants,
            worst_case=worst_case,
            allow_unmodelled=allow_unmodelled,
            min_gpus=min_gpus,
            devices=devices,
            failed_stage=failed_stage,
            objective=objective,
            prices=prices,
            steps=steps,
            maximize=maximize,
        )
        return replace(result, forecast=self._beside_log(result.forecast))

    @property
    def _ending(self) -> str | None:
        return self.run.diagnosis.outcome.value if self.run and self.as_logged else None

    def _beside_log(self, result: Forecast) -> Forecast:
        if self.run is None:
            return result
        result = replace(result, measured=self.run.logged)
        if not self.as_logged:
            return result
        found, stage = list(_disagreements(result)), self.run.diagnosis.stage
        lacked = {"memory_failure": "GPU", "host_oom": "host"}.get(self._ending or "")
        if lacked:
            died = f"The log's run ran out of {lacked} memory{f' in {stage.value}' if stage else ''}."
            result = replace(result, safe=False, unsafe_because=(*result.unsafe_because, died))
            foreseen = result.state is State.MEMORY_FAILURE if lacked == "GPU" else not result.host_fits
            found += [] if foreseen else [died]
        elif result.state is State.MEMORY_FAILURE and result.lengths != "caps" and self.run.step_count:
            found.append(f"The log's run did {self.run.step_count:,} step(s) without running out of memory.")
        return replace(result, disagreements=tuple(found))


def _disagreements(result: Forecast) -> Iterator[str]:
    """At the caps, a forecast of the trainer's peak is only an upper bound."""
    said = set()
    for name, (title, unit) in _COMPARED.items():
        expected, measured = getattr(result.logged, name), getattr(result.measured, name)
        if expected is None or not measured or title in said:
            continue
        said.add(title)
        bounds = result.lengths == "caps" and name == "max_memory_allocated_gib" and expected > measured
        if abs(expected - measured) > _WIDE * measured and not bounds:
            digits = int(unit == "GiB")
            there, here = (f"{figure:,.{digits}f}" for figure in (measured, expected))
            yield f"The log has {there} {unit} for {title}, and the forecast {here}."


def subject_of(job: Job | Place | None, overrides: Overrides, options: JobOptions) -> JobRequest | Reading:
    """What Python's arguments describe."""
    if isinstance(overrides, Mapping):
        listed = tuple(f"{key}={format_value(value)}" for key, value in overrides.items())
    else:
        listed = (overrides,) if isinstance(overrides, str) else tuple(overrides)
    if not isinstance(job, Job):
        return JobRequest(source=None if job is None else os.fspath(job), overrides=listed, **options)
    if listed or options:
        raise InputError("a Job is complete as it is; change it with Job.changed, not with options.")
    return Reading(job, refusals_of(job))


def ask(
    subject: JobRequest | Reading, lengths: Place | None = None, profile: str | Constants | None = None
) -> Question:
    """Read the job, its lengths and the profile. A log gives its own lengths, unless others are named."""
    constants = profile if isinstance(profile, Constants) else constants_for(profile)
    if isinstance(subject, Reading):
        return _with_lengths(Question(subject, constants), lengths)
    request = opened(subject)
    if request.run is None:
        return _with_lengths(Question(read_job(request), constants), lengths)
    run, logged = request.run, _of_log(request, constants, lengths)
    alike = cards_of_speed(run) if request.gpu is None and request.gpu_memory is None else ()
    if len(alike) < 2 or not (peak := run.logged.max_memory_allocated_gib):
        return logged
    # Cards of one speed differ in size, which shows if the peak holds the engine's share or exceeds a card.
    plain = replace(request, overrides=(), gpus=None, model=None, workload=None)
    small, large = (_of_log(replace(plain, gpu=card), constants, None).forecast() for card in alike)
    on_small, on_large = (each.logged.max_memory_allocated_gib or 0 for each in (small, large))
    if on_large - on_small > 1:
        is_large = peak > (on_small + on_large) / 2
    else:
        is_large = 1024 * (run.logged.max_memory_reserved_gib or peak) > small.job.device.capacity_mib
    if not is_large:
        return logged
    logged = _of_log(replace(request, gpu=alike[1]), constants, lengths)
    assumed = logged.reading.assumed | {"device": inferred_note(alike[1], alike)}
    return replace(logged, reading=replace(logged.reading, assumed=assumed))


def _of_log(request: JobRequest, constants: Constants, lengths: Place | None) -> Question:
    from vrambench.advice.growth import with_lengths
    from vrambench.frameworks.lengths.history import from_steps

    run, reading = request.run, read_job(request)
    assert run
    job, own = reading.job, reading.job
    if run.framework and (request.overrides or request.gpus):
        with suppress(VrambenchError):
            own = read_job(replace(request, overrides=(), gpus=None)).job
    other_card = (request.gpu or request.gpu_memory) and (run.gpu_basis == "printed" or run.gpu_total_gib)
    if other_card and not run.other_vendor:
        with suppress(VrambenchError):
            other_card = abs(device_of(run)[0].capacity_mib / job.device.capacity_mib - 1) > 0.03
    printed = model_of(run) if request.model else None
    other_model = printed and abs(printed[0].parameters / job.model.parameters - 1) > 0.1
    question = Question(
        reading, constants, run=run, as_logged=own == job and not other_card and not other_model
    )
    if lengths is not None or request.workload or not run.steps:
        return _with_lengths(question, lengths)
    if job.lengths.max_prompt > own.lengths.max_prompt or job.lengths.max_response > own.lengths.max_response:
        note = {"lengths.profile": "The log's lengths are not used, since it ran under lower caps."}
        return replace(question, reading=replace(reading, assumed=reading.assumed | note))
    observed = from_steps(run.steps)
    return replace(question, reading=with_lengths(reading, observed, constants), observed=observed)


def _with_lengths(question: Question, lengths: Place | None) -> Question:
    if lengths is None:
        return question

    from vrambench.advice.growth import with_lengths
    from vrambench.frameworks.lengths import read_lengths

    observed = read_lengths(lengths, model=question.reading.job.model.name)
    return replace(
        question, reading=with_lengths(question.reading, observed, question.constants), observed=observed
    )


def predict(
    job: Job | Place | None = None,
    overrides: Overrides = (),
    *,
    lengths: Place | None = None,
    worst_case: bool = False,
    profile: str | None = None,
    allow_unmodelled: bool = False,
    **options: Unpack[JobOptions],
) -> Forecast:
    """Forecast a job's memory, as `vrambench predict` does; `.to_dict()` gives that command's JSON.

    `job` is a `Job`, a log, or a script or configuration, which is read and never run. Without it, `config`
    or `model` describes the job. `overrides` are `key=value` strings or a mapping. `lengths` is a trainer
    state, log or Parquet file with the real lengths, and `worst_case` uses the caps all the same. `profile`
    names a calibration. With `allow_unmodelled`, parts that are not counted do not make a job unsafe.
    The other keywords are the command's flags: `gpu="H100"`, `gpus=8` and so on.
    Raises `InputError` on bad input or an impossible job.
    """
    question = ask(subject_of(job, overrides, options), lengths, profile)
    return question.forecast(worst_case=worst_case, allow_unmodelled=allow_unmodelled)


def plan(
    job: Job | Place | None = None,
    overrides: Overrides = (),
    *,
    lengths: Place | None = None,
    worst_case: bool = False,
    allow_unmodelled: bool = False,
    profile: str | None = None,
    min_gpus: bool = False,
    compare: Iterable[str] = (),
    objective: str = "changes",
    prices: Mapping[str, float] | None = None,
    steps: int | None = None,
    maximize: str | None = None,
    **options: Unpack[JobOptions],
) -> "Plan":
    """Say what to change, as `vrambench plan` does; `.to_dict()` gives that command's JSON.

    The job is given as to `predict`. The `objective` is the fewest "changes", the least "time" on these GPUs,
    or the least "cost" over cards and counts; for that, `prices` has the dollars of a GPU-hour by card, and
    `steps` the run's length. `maximize` names an option whose largest safe value is wanted. `min_gpus` also
    finds the fewest GPUs that would do, and `compare` does so for each of the GPU types that it names.
    While some of the job's memory is not modelled, the options are `withheld` unless `allow_unmodelled`.
    Raises `InputError` on bad input or an impossible job.
    """
    question = ask(subject_of(job, overrides, options), lengths, profile)
    devices = [resolve_device(name)[0] for name in ([compare] if isinstance(compare, str) else compare)]
    return question.plan(
        worst_case=worst_case,
        allow_unmodelled=allow_unmodelled,
        min_gpus=min_gpus,
        devices=devices,
        objective=objective,
        prices=prices,
        steps=steps,
        maximize=maximize,
    )
