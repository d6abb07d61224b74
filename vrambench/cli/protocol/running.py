"""`protocol run`, `bundle`, `status` and `collect`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import StudyArgument, next_step, pairs
from vrambench.cli.run_options import RunDevice, Where
from vrambench.errors import InputError
from vrambench.report.console import say

_SLURM_AT_ONCE = 8


def run(
    folder: StudyArgument,
    device: Annotated[
        RunDevice, typer.Option(help="cpu rehearses with TRL and a tiny model.")
    ] = RunDevice.GPU,
    executor: Annotated[Where, typer.Option(help="Where the runs go.")] = Where.LOCAL,
    slurm: Annotated[list[str] | None, typer.Option(help="An sbatch option, such as partition=gpu.")] = None,
    at_once: Annotated[
        int | None, typer.Option(min=1, help=f"Slurm jobs to submit together; else {_SLURM_AT_ONCE}.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Make at most so many attempts now.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(help="Run the slots whose id holds this, such as c2.")
    ] = None,
    show_log: Annotated[bool, typer.Option("--show-log", help="Show the jobs' output as they run.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the next command, or --limit of them.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a sealed study's slots, going on from where it stopped. Exits with 1 if a stopping rule ends it."""
    from vrambench.measure.slurm import Slurm
    from vrambench.report.run import dry_runs, live_progress
    from vrambench.report.study import print_status
    from vrambench.study.layout import own_study
    from vrambench.study.opening import current_study
    from vrambench.study.running import StudyRunOptions, next_requests, run_study
    from vrambench.study.status import status_of

    on_slurm = executor is Where.SLURM
    if (slurm or at_once) and not on_slurm:
        raise InputError("--slurm and --at-once have no effect without --executor slurm.")
    options = StudyRunOptions(
        "cpu" if device is RunDevice.CPU else "gpu",
        Slurm(dict(pairs("--slurm", slurm, bare=True))) if on_slurm else None,
        at_once or (_SLURM_AT_ONCE if on_slurm else 1),
        limit,
        tuple(only or ()),
    )
    folder = own_study(folder)
    if dry_run:
        previews = dry_runs(next_requests(folder, options), options.slurm, quiet=as_json)
        if as_json:
            print_json({"runs": previews})
        elif not previews:
            say("No slot is due.")
        return
    with live_progress(show_log=show_log) as observer:
        campaign = run_study(folder, options, observer)
    status = status_of(current_study(folder))
    if campaign.stopped and campaign.stopped not in status["notes"]:
        status["notes"].append(campaign.stopped)
    if as_json:
        print_json(status | {"new_attempts": len(campaign.attempts), "stopped": campaign.stopped})
    else:
        print_status(status)
        next_step("collect" if status["progress"]["done"] == len(status["slots"]) else "run", folder)
    if campaign.stopped:
        raise typer.Exit(1)


def bundle(
    folder: StudyArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Else the study's name, with .pyz.")
    ] = None,
    python: Annotated[str, typer.Option(metavar="X.Y", help="The offline machine's Python.")] = "3.12",
    as_json: JsonFlag = False,
) -> None:
    """Pack a sealed TRL study into one file that runs it, in slices, on a machine without a network."""
    from vrambench.study.layout import locate
    from vrambench.study.offline.bundle import build_bundle

    found = locate(folder)
    output = output or Path(f"{found.resolve().name}.pyz")
    built = build_bundle(found, output, python)
    if as_json:
        print_json(built)
        return
    say(f"Bundle: {output} ({built['size_mib']} MiB)")
    say(f"Seal:   {built['seal_sha256']}")
    say(f"Next, on the offline machine: python3 {shlex.quote(output.name)} --output results")


def status(
    folder: StudyArgument,
    slots: Annotated[bool, typer.Option("--slots", help="A line for each slot.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show what has run, what is left, and what that will take."""
    from vrambench.report.study import print_status
    from vrambench.study.layout import locate
    from vrambench.study.opening import current_study
    from vrambench.study.status import status_of

    status = status_of(current_study(locate(folder)))
    if as_json:
        print_json(status)
    else:
        print_status(status, by_slot=slots)


def collect(folder: StudyArgument, as_json: JsonFlag = False) -> None:
    """Judge every run again from its raw evidence, score the sealed predictions, and write results.json."""
    from vrambench.report.study import print_results
    from vrambench.study.collecting import collect_study, results_of
    from vrambench.study.design import read_protocol
    from vrambench.study.layout import PROTOCOL, RESULTS, SEAL, locate, own_study
    from vrambench.study.opening import open_study

    found = locate(folder)
    imported = not (found / SEAL).exists() and read_protocol(found / PROTOCOL).imported
    results = results_of(open_study(found)) if imported else collect_study(own_study(folder))
    if as_json:
        print_json(results)
        return
    print_results(results)
    if not imported:
        say(f"Results: {found / RESULTS}")
