"""`vrambench calibrate`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.errors import InputError, VrambenchError
from vrambench.files.atomic import write_json
from vrambench.files.locations import bundled

if TYPE_CHECKING:
    from vrambench.fitting.gather import LeftOut
    from vrambench.spec import Run

_BUNDLED = "The bundled constants"


def _of_logs(metavar: str, help_: str) -> Any:
    return typer.Option(
        metavar=metavar, help=help_, rich_help_panel="What logs do not say", show_default=False
    )


def command(
    runs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[RUNS]...", help="Training logs, run folders, run.json files, run tables or releases."
        ),
    ] = None,
    gpu: Annotated[str | None, _of_logs("NAME", "Such as H100.")] = None,
    gpu_memory: Annotated[str | None, _of_logs("SIZE", "One GPU's memory: 32GB.")] = None,
    gpus: Annotated[int | None, _of_logs("N", "The number of GPUs, over all nodes.")] = None,
    model: Annotated[str | None, _of_logs("ID|DIR", "A Hub id, folder or config.json.")] = None,
    verl_version: Annotated[str | None, _of_logs("X", "Such as 0.6.1.")] = None,
    vllm_version: Annotated[str | None, _of_logs("X", "Such as 0.11.0.")] = None,
    profile: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="The profile; else 'default', which predict and plan use."),
    ] = None,
    forget: Annotated[
        list[str] | None, typer.Option(metavar="RUN_ID", help="Take a run out of the profile.")
    ] = None,
    show: Annotated[bool, typer.Option("--show", help="Show the profile's runs and errors.")] = False,
    list_: Annotated[bool, typer.Option("--list", help="List your profiles.")] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Delete the profile.")] = False,
    shipped: Annotated[
        bool, typer.Option("--shipped", help="Refit them to the bundled release.", rich_help_panel=_BUNDLED)
    ] = False,
    check: Annotated[
        bool,
        typer.Option("--check", help="Write nothing; exit 1 unless they match.", rich_help_panel=_BUNDLED),
    ] = False,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write, or check, this file instead.", rich_help_panel=_BUNDLED),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Fold your own logs and measured runs into a profile, which fits predict and plan to your machines."""
    from vrambench.fitting.profiles import DEFAULT

    modes = {"RUNS or --forget": runs or forget, "--show": show, "--list": list_, "--remove": remove}
    asked = [name for name, given in (modes | {"--shipped": shipped}).items() if given]
    if (check or output) and not shipped:
        raise InputError("--check and --output go with --shipped. Name a profile's file with --profile.")
    if not asked:
        raise InputError("name the runs to calibrate on, such as: vrambench calibrate train.log runs/")
    flags = {"gpu": gpu, "gpu_memory": gpu_memory, "gpus": gpus, "model": model}
    flags |= {"verl_version": verl_version, "vllm_version": vllm_version}
    flags = {name: value for name, value in flags.items() if value is not None}
    if flags and not runs:
        raise _no_log(flags)
    if len(asked) > 1 or (profile is not None and (shipped or list_)):
        raise InputError(f"{asked[0]} does not go with {asked[1] if asked[1:] else '--profile'}; give one.")
    name = DEFAULT if profile is None else profile
    if shipped:
        _shipped(output, check=check, as_json=as_json)
    elif list_:
        _list(as_json=as_json)
    elif remove:
        _remove(name, as_json=as_json)
    else:
        _fold(name, runs or [], forget or [], flags, as_json=as_json)


def _no_log(flags: dict[str, Any]) -> InputError:
    flag = next(iter(flags)).replace("_", "-")
    return InputError(f"--{flag} says what a training log does not, and no log is given. Leave it out.")


def _fold(name: str, places: list[Path], forget: list[str], flags: dict[str, Any], *, as_json: bool) -> None:
    from vrambench.fitting.folding import Folded, fold
    from vrambench.fitting.gather import gather
    from vrambench.fitting.profiles import load_profile
    from vrambench.report.calibration import print_calibration

    changes, files = bool(places or forget), dict[str, dict[str, Any]]()
    found = gather(places, partial(_read_log, flags, files))
    if flags and not files:
        raise _no_log(flags)
    report = (fold(name, *found, forget) if changes else Folded(name, load_profile(name))).to_dict()
    for log in report["logs"]:
        log.update(files.get(log["run_id"], {"file": None, "assumed": []}))
    if as_json:
        print_json(report)
    else:
        print_calibration(report, every_run=not changes)


def _read_log(flags: dict[str, Any], files: dict[str, dict[str, Any]], place: Path) -> "Run | LeftOut | None":
    """A log's run, with the job that `predict` reads. Its file is noted in `files`, and in no profile."""
    from vrambench.api.question import ask
    from vrambench.dataset.times import logged_seconds
    from vrambench.fitting.gather import LeftOut
    from vrambench.fitting.learning import run_of_log, why_silent
    from vrambench.fitting.logged_times import with_times
    from vrambench.fitting.profiles import SHIPPED
    from vrambench.frameworks.request import JobRequest, opened
    from vrambench.memory.validate import validate

    try:
        request = opened(JobRequest(str(place), **flags))
    except InputError:
        return None  # and the readers of runs say what is wrong with it
    if (log := request.run) is None:
        return None
    found: Run | LeftOut
    assumed = []
    try:
        if not logged_seconds(log.timing) and (reason := why_silent(log.logged, log.diagnosis)):
            raise InputError(reason)
        reading = ask(request, profile=SHIPPED).reading
        validate(reading.job)
        if not (request.gpu or request.gpu_memory or log.gpu_basis == "printed"):
            assumed = [note for path, note in reading.assumed.items() if path == "device"]
        found = run_of_log(reading.job, log.logged, log.step_count, log.diagnosis)
        found = with_times(found, log.timing, log.lengths)
    except VrambenchError as error:
        found = LeftOut(str(place), str(error).replace(f"{place} ", "it ").removeprefix(f"{place}: "))
    files[found.run_id] = {"file": str(place), "assumed": assumed}
    return found


def _list(*, as_json: bool) -> None:
    from vrambench.fitting.profiles import load_profile, profile_names, profile_path
    from vrambench.report.calibration import print_profiles

    def described(name: str) -> dict[str, Any]:
        try:
            runs, path, problem = load_profile(name).runs, str(profile_path(name)), None
        except InputError as error:
            runs, path, problem = (), None, str(error)
        gpus = sorted({run.job.device.name for run in runs})
        return {"profile": name, "path": path, "runs": len(runs), "gpus": gpus, "error": problem}

    profiles = [described(name) for name in profile_names()]
    if as_json:
        print_json({"format_version": 1, "profiles": profiles})
    else:
        print_profiles(profiles)


def _remove(name: str, *, as_json: bool) -> None:
    from vrambench.fitting.profiles import remove_profile

    path = remove_profile(name)
    if as_json:
        print_json({"format_version": 1, "profile": name, "removed": str(path)})
    else:
        print(f"Removed {path}.")


def _shipped(output: Path | None, *, check: bool, as_json: bool) -> None:
    from vrambench.fitting.fit import checkout_file, differences, refit
    from vrambench.memory.constants import SHIPPED_FILE

    path = output or (bundled(*SHIPPED_FILE) if check else checkout_file())
    fitted = refit()
    problems = list(differences(path, fitted)) if check else []
    if not check:
        write_json(path, fitted.to_dict())
    runs = sum(stack.runs for stack in fitted.stacks.values())
    if as_json:
        status = {"written": not check, "current": not problems, "stale": problems}
        print_json({"format_version": 1, "path": str(path), "runs": runs, **status})
    elif problems:
        print(*problems, "Refit them with: vrambench calibrate --shipped", sep="\n")
    else:
        print(f"{path} {'matches' if check else 'now holds'} the constants fitted to {runs:,} runs.")
    if problems:
        raise typer.Exit(1)
