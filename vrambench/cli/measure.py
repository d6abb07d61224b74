"""`vrambench measure`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from vrambench.catalog.study import DEFAULT_MODEL, DEFAULT_WORKLOAD
from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.job_options import with_job_options
from vrambench.cli.run_options import GRID, RunDevice, Where, spread_values
from vrambench.errors import InputError
from vrambench.frameworks.inputs import JobRequest
from vrambench.measure.request import (
    DEFAULT_GRACE_S,
    DEFAULT_INTERVAL_MS,
    DEFAULT_STALL_S,
    DEFAULT_STEPS,
    Request,
)
from vrambench.spec import State

if TYPE_CHECKING:
    from vrambench.measure.campaign import Redo


class _Command(TyperGroup):
    """Reads `--seed 1 2 3` and `-- COMMAND`, which Typer cannot."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.obj = args[: args.index("--")], tuple(args[args.index("--") + 1 :])
        return super().parse_args(ctx, spread_values(args, GRID, {}))


def _option(text: str, panel: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


_JOB, _RUN, _MANY = "The job", "The measurement", "Many runs"
app = typer.Typer(
    cls=_Command,
    invoke_without_command=True,
    subcommand_metavar="[-- COMMAND...]",
    context_settings={"allow_interspersed_args": True},
)


@app.callback()
@with_job_options
def command(
    context: typer.Context,
    request: JobRequest,
    config: Annotated[
        list[str] | None,
        _option("Levels of the study, c0 to c5; without a file, c2.", _JOB, "--config", metavar="cN..."),
    ] = None,
    model: Annotated[
        list[str] | None,
        _option(f"Hub id or folder; by default {DEFAULT_MODEL}.", _JOB, "--model", metavar="ID|DIR"),
    ] = None,
    workload: Annotated[
        list[str] | None,
        _option(
            f"{DEFAULT_WORKLOAD} (the default), math, code_standard, code_heavy_tail or synthetic.",
            _JOB,
            "--workload",
            metavar="NAME...",
        ),
    ] = None,
    gpus: Annotated[
        list[int] | None,
        _option("GPUs over all nodes; by default those visible.", _JOB, "--gpus", metavar="N..."),
    ] = None,
    data: Annotated[
        str | None,
        _option("Prompts: a Parquet file, a workload, or synthetic.", _JOB, "--data", metavar="FILE|NAME"),
    ] = None,
    random_weights: Annotated[
        bool, _option("Download nothing: random weights, synthetic prompts.", _JOB, "--random-weights")
    ] = False,
    seed: Annotated[
        list[int] | None, _option("One run for each seed.", _MANY, "--seed", metavar="N...")
    ] = None,
    resume: Annotated[
        bool | None,
        _option("Skip runs that have a label; the default for several.", _MANY, "--resume/--rerun"),
    ] = None,
    executor: Annotated[Where, _option("Where the runs go.", _MANY)] = Where.LOCAL,
    slurm: Annotated[
        list[str] | None,
        _option("An sbatch option, such as partition=gpu.", _MANY, "--slurm", metavar="NAME=VALUE"),
    ] = None,
    output: Annotated[
        Path | None, _option("Where runs are stored; by default ./runs.", _RUN, "--output", metavar="DIR")
    ] = None,
    device: Annotated[RunDevice, _option("cpu rehearses with a tiny model.", _RUN)] = RunDevice.GPU,
    steps: Annotated[int, _option("Training steps.", _RUN, "--steps", metavar="N")] = DEFAULT_STEPS,
    interval: Annotated[
        float, _option("Milliseconds between samples.", _RUN, "--interval", metavar="MS")
    ] = DEFAULT_INTERVAL_MS,
    timeout: Annotated[
        float | None, _option("Seconds after which a run is ended.", _RUN, "--timeout", metavar="SECONDS")
    ] = None,
    grace: Annotated[
        float, _option("Seconds a job may hang after a fatal message.", _RUN, "--grace", metavar="SECONDS")
    ] = DEFAULT_GRACE_S,
    stall: Annotated[
        float,
        _option("Seconds a job may be silent and idle; 0 is for ever.", _RUN, "--stall", metavar="SECONDS"),
    ] = DEFAULT_STALL_S,
    dry_run: Annotated[bool, _option("Print the command, forecast and problems.", _RUN, "--dry-run")] = False,
    show_log: Annotated[bool, _option("Show the job's output as it runs.", _RUN, "--show-log")] = False,
    check: Annotated[bool, _option("Exit with 1 unless all is within the margin.", _RUN, "--check")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a job for a few steps, or any command, and record each GPU's memory by stage."""
    from vrambench.measure.jobs import RunGrid, requests_of

    if slurm and executor is not Where.SLURM:
        raise InputError("--slurm has no effect without --executor slurm.")
    axes = {"configs": config, "models": model, "workloads": workload, "gpus": gpus, "seeds": seed}
    given: dict[str, Any] = {name: tuple(values or ()) for name, values in axes.items()}
    grid = RunGrid(request, context.obj, output=output, here=executor is Where.LOCAL, **given)
    shared = {"device": device.value, "steps": steps, "data": data, "random_weights": random_weights}
    requests = requests_of(
        grid, **shared, interval_ms=interval, timeout_s=timeout, grace_s=grace, stall_s=stall
    )
    options = dict(pair.partition("=")[::2] for pair in slurm or ()) if executor is Where.SLURM else None
    if dry_run:
        _preview(requests, options, as_json=as_json)
        return
    redo: Redo = "unresolved" if resume or (resume is None and len(requests) > 1) else "always"
    if not _run(requests, options, redo, show_log=show_log, as_json=as_json) and check:
        raise typer.Exit(1)


def _preview(requests: list[Request], slurm: dict[str, str] | None, *, as_json: bool) -> None:
    from vrambench.measure.preflight import preview
    from vrambench.measure.slurm import Slurm
    from vrambench.report.run import print_preview

    previews = [preview(one, None if slurm is None else Slurm(slurm).sbatch_options(one)) for one in requests]
    if as_json:
        _print_all([planned.to_dict() for planned in previews])
        return
    for planned in previews:
        print_preview(planned)


def _run(
    requests: list[Request], slurm: dict[str, str] | None, redo: "Redo", *, show_log: bool, as_json: bool
) -> bool:
    """Whether every run is within the margin."""
    from vrambench.measure.campaign import Local, measure_all
    from vrambench.measure.slurm import Slurm
    from vrambench.report.run import live_progress, print_run, print_runs

    results = []
    with live_progress(show_log=show_log) as observer:
        for result in measure_all(
            requests, Local() if slurm is None else Slurm(slurm), redo=redo, observer=observer
        ):
            results.append(result)
            if not result.fresh:
                observer.note(f"Already measured: {result.stored.folder}. --rerun makes a new attempt.")
            if not as_json and (result.fresh or len(requests) == 1):
                print_run(result.stored)
    if as_json:
        _print_all(
            [
                one.stored.record.to_dict() | {"folder": str(one.stored.folder), "fresh": one.fresh}
                for one in results
            ]
        )
    elif len(results) > 1:
        print_runs([result.stored for result in results])
    return all(result.stored.record.state is State.WITHIN_MARGIN for result in results)


def _print_all(documents: list[dict[str, Any]]) -> None:
    print_json(documents[0] if len(documents) == 1 else {"runs": documents})
