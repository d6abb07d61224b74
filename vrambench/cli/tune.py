"""`vrambench tune`."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.forecast_options import LengthsOption, ProfileOption, WorstCaseFlag
from vrambench.cli.job_options import with_job_options
from vrambench.cli.run_options import RunDevice, option
from vrambench.errors import InputError, MissingRequirementError
from vrambench.frameworks.inputs import JobRequest
from vrambench.measure.request import DEFAULT_STEPS

Number = TypeVar("Number", int, float)

_SEARCH, _TRIALS = "The search", "The trials"
_MOST_TOKENS = 10**9


@with_job_options
def command(
    request: JobRequest,
    lengths: LengthsOption = None,
    worst_case: WorstCaseFlag = False,
    profile: ProfileOption = None,
    budget: Annotated[int, option("The most trials, with those made earlier.", _SEARCH, min=0)] = 3,
    batches: Annotated[
        str | None, option("Only these micro-batches, or token budgets.", _SEARCH, metavar="N,N")
    ] = None,
    reservations: Annotated[
        str | None, option("Only these values of gpu_memory_utilization.", _SEARCH, metavar="X,X")
    ] = None,
    confirm: Annotated[bool, option("Let no forecast alone say that it fits.", _SEARCH, "--confirm")] = False,
    dry_run: Annotated[bool, option("Only say what would run next.", _SEARCH, "--dry-run")] = False,
    save: Annotated[bool, option("Fold the trials into the profile.", _SEARCH, "--save")] = False,
    check: Annotated[
        bool, option("Exit with 1 unless a setting is sure to fit.", _SEARCH, "--check")
    ] = False,
    output: Annotated[Path, option("Where runs are stored, and found again.", _TRIALS)] = Path("runs"),
    device: Annotated[
        RunDevice, option("cpu rehearses the next trial, and learns nothing.", _TRIALS)
    ] = RunDevice.GPU,
    steps: Annotated[int, option("Training steps of a trial.", _TRIALS)] = DEFAULT_STEPS,
    timeout: Annotated[float | None, option("Seconds after which a trial is ended.", _TRIALS)] = None,
    data: Annotated[str | None, option("Prompts: a Parquet file, a workload, or synthetic.", _TRIALS)] = None,
    random_weights: Annotated[
        bool, option("Download nothing: random weights, synthetic prompts.", _TRIALS, "--random-weights")
    ] = False,
    show_log: Annotated[bool, option("Show the job's output as it runs.", _TRIALS, "--show-log")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Find the largest micro-batch and gpu_memory_utilization that fit, in few trial runs."""
    from vrambench.api.question import ask
    from vrambench.fitting.folding import fold
    from vrambench.fitting.gather import gather
    from vrambench.fitting.profiles import DEFAULT, LocalProfile, chosen_name, load_profile, profile_path
    from vrambench.measure.jobs import read_for_measuring
    from vrambench.memory.constants import shipped
    from vrambench.report.run import live_progress
    from vrambench.report.tuning import print_tuning
    from vrambench.report.words import describe_job
    from vrambench.tuning.session import Stop, TuneOptions, open_search, rehearse, tune
    from vrambench.tuning.summary import summary_of

    if not request.describes_job:
        raise InputError("name the job to tune, such as: vrambench tune train.sh --budget 3")
    target = profile or DEFAULT
    name = None if save and not profile_path(target).exists() else chosen_name(profile)
    local = load_profile(name) if name else LocalProfile(shipped(), ())
    options = TuneOptions(
        output=output,
        batches=_numbers("--batches", batches, int, _MOST_TOKENS),
        utilizations=_numbers("--reservations", reservations, float, 1),
        worst_case=worst_case,
        confirm=confirm,
        variables=request.env,
        settings={"steps": steps, "timeout_s": timeout, "data": data, "random_weights": random_weights}
        | {"any_gpu": not (request.gpu or request.gpu_memory)},
    )
    reading, label = read_for_measuring(replace(request, env={**os.environ, **request.env}), local=True)
    reading = ask(reading, lengths, name or "shipped").reading
    search, missing = open_search(reading, label, local, options)
    tuned, rehearsal = tune(search, budget, dry_run=True), None
    if tuned.next_trial and tuned.stop is Stop.DRY_RUN and not dry_run:
        if missing and device is RunDevice.GPU:
            raise MissingRequirementError("\n".join(missing))
        with live_progress(show_log=show_log) as observer:
            if device is RunDevice.CPU:
                rehearsal = rehearse(search, tuned.next_trial, observer)
            else:
                tuned = tune(search, budget, observer)
    if to_save := save and not dry_run and gather(stored.folder for stored in tuned.trials)[0]:
        fold(target, to_save)
    report = summary_of(tuned) | {
        "rehearsal": rehearsal and {"folder": str(rehearsal.folder), "reason": rehearsal.record.reason},
        "description": describe_job(search.candidates[0].job),
        "profile": name,
        "saved_to": target if to_save else None,
        "missing": missing,
        "unmodelled": list(reading.unmodelled),
        "assumptions": list(dict.fromkeys(reading.assumed.values())),
    }
    (print_json if as_json else print_tuning)(report)
    if check and report["best"] is None:
        raise typer.Exit(1)


def _numbers(flag: str, text: str | None, kind: Callable[[str], Number], most: float) -> list[Number]:
    if text is None:
        return []
    try:
        numbers = [kind(word) for word in text.replace(",", " ").split()]
    except ValueError:
        numbers = []
    if not numbers or not all(0 < number <= most for number in numbers):
        example = "2,4,8" if kind is int else "0.4,0.5,0.6"
        raise InputError(
            f"{flag} is {text!r:.60}; give numbers above 0 and up to {most:,}, such as {example}."
        )
    return numbers
