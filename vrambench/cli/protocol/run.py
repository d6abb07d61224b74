"""`vrambench protocol run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import StudyArgument, next_step, pairs, say
from vrambench.cli.run_options import RunDevice, Where
from vrambench.errors import InputError

if TYPE_CHECKING:
    from vrambench.study.running import Orders

_SLURM_AT_ONCE = 8


def command(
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
    from vrambench.report.progress import live_progress
    from vrambench.report.study import print_status
    from vrambench.study.layout import own_study
    from vrambench.study.opening import read_study
    from vrambench.study.running import Orders, run_study
    from vrambench.study.status import status_of
    from vrambench.study.verifying import check_study

    on_slurm = executor is Where.SLURM
    if (slurm or at_once) and not on_slurm:
        raise InputError("--slurm and --at-once have no effect without --executor slurm.")
    orders = Orders(
        "cpu" if device is RunDevice.CPU else "gpu",
        Slurm(dict(pairs("--slurm", slurm, bare=True))) if on_slurm else None,
        at_once or (_SLURM_AT_ONCE if on_slurm else 1),
        limit,
        tuple(only or ()),
    )
    folder = own_study(folder)
    if dry_run:
        _preview(folder, orders, as_json=as_json)
        return
    with live_progress(show_log=show_log) as observer:
        campaign = run_study(folder, orders, observer)
    status = status_of(read_study(check_study(folder).without_results()))
    if campaign.stopped and campaign.stopped not in status["notes"]:
        status["notes"].append(campaign.stopped)
    if as_json:
        print_json(status | {"new_attempts": len(campaign.attempts), "stopped": campaign.stopped})
    else:
        print_status(status)
        next_step("collect" if status["progress"]["done"] == len(status["slots"]) else "run", folder)
    if campaign.stopped:
        raise typer.Exit(1)


def _preview(folder: Path, orders: "Orders", *, as_json: bool) -> None:
    from vrambench.measure.preview import preview
    from vrambench.report.run import print_preview
    from vrambench.study.running import next_requests

    requests = next_requests(folder, orders)
    previews = [
        preview(each, orders.slurm.sbatch_options(each) if orders.slurm else None) for each in requests
    ]
    if as_json:
        print_json({"runs": [planned.to_dict() for planned in previews]})
        return
    for planned in previews:
        print_preview(planned)
    if not previews:
        say("No slot is due.")
