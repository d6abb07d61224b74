"""`vrambench calibrate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.errors import InputError
from vrambench.files.atomic import write_json
from vrambench.files.locations import bundled

_BUNDLED = "The bundled constants"


def command(
    runs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUNS]...", help="Run folders, run.json files, run tables or releases."),
    ] = None,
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
    """Fold your own measured runs into a profile, which makes predict and plan right for your machines."""
    from vrambench.fitting.profiles import DEFAULT

    modes = {"RUNS or --forget": runs or forget, "--show": show, "--list": list_, "--remove": remove}
    asked = [name for name, given in (modes | {"--shipped": shipped}).items() if given]
    if (check or output) and not shipped:
        raise InputError("--check and --output go with --shipped. Name a profile's file with --profile.")
    if not asked:
        raise InputError("name the runs to calibrate on, such as: vrambench calibrate runs/")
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
        _fold(name, runs or [], forget or [], as_json=as_json)


def _fold(name: str, places: list[Path], forget: list[str], *, as_json: bool) -> None:
    from vrambench.fitting.folding import Folded, fold
    from vrambench.fitting.gather import gather
    from vrambench.fitting.profiles import load_profile
    from vrambench.report.calibration import print_calibration

    changes = bool(places or forget)
    folded = fold(name, *gather(places), forget) if changes else Folded(name, load_profile(name))
    if as_json:
        print_json(folded.to_dict())
    else:
        print_calibration(folded.to_dict(), every_run=not changes)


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
