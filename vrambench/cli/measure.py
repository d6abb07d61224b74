"""`vrambench measure`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from vrambench.catalog.study import DEFAULT_MODEL, DEFAULT_WORKLOAD
from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.job_options import with_job_options
from vrambench.cli.run_options import GRID, RunDevice, Where, option, spread_values
from vrambench.errors import InputError
from vrambench.frameworks.inputs import JobRequest
from vrambench.measure.request import (
    DEFAULT_GRACE_S,
    DEFAULT_INTERVAL_MS,
    DEFAULT_STALL_S,
    DEFAULT_STEPS,
)
from vrambench.spec import State


class _Command(TyperGroup):
    """Reads `--seed 1 2 3` and `-- COMMAND`, which Typer cannot."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            args, ctx.obj = args[: args.index("--")], tuple(args[args.index("--") + 1 :])
        return super().parse_args(ctx, spread_values(args, GRID, {}))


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
        option("Levels of the study, c0 to c5; without a file, c2.", _JOB, "--config", metavar="cN..."),
    ] = None,
    model: Annotated[
        list[str] | None,
        option(f"Hub id or folder; by default {DEFAULT_MODEL}.", _JOB, "--model", metavar="ID|DIR"),
    ] = None,
    workload: Annotated[
        list[str] | None,
        option(
            f"{DEFAULT_WORKLOAD} (the default), math, code_standard, code_heavy_tail or synthetic.",
            _JOB,
            "--workload",
            metavar="NAME...",
        ),
    ] = None,
    gpus: Annotated[
        list[int] | None,
        option("GPUs over all nodes; by default those visible.", _JOB, "--gpus", metavar="N..."),
    ] = None,
    data: Annotated[
        str | None,
        option("Prompts: a Parquet file, a workload, or synthetic.", _JOB, "--data", metavar="FILE|NAME"),
    ] = None,
    random_weights: Annotated[
        bool, option("Download nothing: random weights, synthetic prompts.", _JOB, "--random-weights")
    ] = False,
    seed: Annotated[
        list[int] | None, option("One run for each seed.", _MANY, "--seed", metavar="N...")
    ] = None,
    resume: Annotated[
        bool | None,
        option("Skip runs that have a label; the default for several.", _MANY, "--resume/--rerun"),
    ] = None,
    executor: Annotated[Where, option("Where the runs go.", _MANY)] = Where.LOCAL,
    slurm: Annotated[
        list[str] | None,
        option("An sbatch option, such as partition=gpu.", _MANY, "--slurm", metavar="NAME=VALUE"),
    ] = None,
    output: Annotated[
        Path | None, option("Where runs are stored; by default ./runs.", _RUN, "--output", metavar="DIR")
    ] = None,
    device: Annotated[RunDevice, option("cpu rehearses with a tiny model.", _RUN)] = RunDevice.GPU,
    steps: Annotated[int, option("Training steps.", _RUN, "--steps", metavar="N")] = DEFAULT_STEPS,
    interval: Annotated[
        float, option("Milliseconds between samples.", _RUN, "--interval", metavar="MS")
    ] = DEFAULT_INTERVAL_MS,
    timeout: Annotated[
        float | None, option("Seconds after which a run is ended.", _RUN, "--timeout", metavar="SECONDS")
    ] = None,
    grace: Annotated[
        float, option("Seconds a job may hang after a fatal message.", _RUN, "--grace", metavar="SECONDS")
    ] = DEFAULT_GRACE_S,
    stall: Annotated[
        float,
        option("Seconds a job may be silent and idle; 0 is for ever.", _RUN, "--stall", metavar="SECONDS"),
    ] = DEFAULT_STALL_S,
    dry_run: Annotated[bool, option("Print the command, forecast and problems.", _RUN, "--dry-run")] = False,
    show_log: Annotated[bool, option("Show the job's output as it runs.", _RUN, "--show-log")] = False,
    check: Annotated[bool, option("Exit with 1 unless all is within the margin.", _RUN, "--check")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a job for a few steps, or any command, and record each GPU's memory by stage."""
    from vrambench.measure.campaign import Redo, measure_all
    from vrambench.measure.jobs import RunGrid, requests_of
    from vrambench.measure.slurm import Slurm
    from vrambench.report.run import dry_runs, live_progress, print_run, print_runs

    if slurm and executor is not Where.SLURM:
        raise InputError("--slurm has no effect without --executor slurm.")
    axes = {"configs": config, "models": model, "workloads": workload, "gpus": gpus, "seeds": seed}
    given: dict[str, Any] = {name: tuple(values or ()) for name, values in axes.items()}
    grid = RunGrid(request, context.obj, output=output, here=executor is Where.LOCAL, **given)
    shared = {"device": device.value, "steps": steps, "data": data, "random_weights": random_weights}
    requests = requests_of(
        grid, **shared, interval_ms=interval, timeout_s=timeout, grace_s=grace, stall_s=stall
    )
    sbatch = dict(pair.partition("=")[::2] for pair in slurm or ())
    cluster = Slurm(sbatch) if executor is Where.SLURM else None
    if dry_run:
        _print_all(dry_runs(requests, cluster, quiet=as_json), as_json)
        return
    redo: Redo = "unresolved" if resume or (resume is None and len(requests) > 1) else "always"
    runs, documents = [], []
    with live_progress(show_log=show_log) as observer:
        for result in measure_all(requests, cluster, redo=redo, observer=observer):
            runs.append(stored := result.stored)
            documents.append(stored.record.to_dict() | {"folder": str(stored.folder), "fresh": result.fresh})
            if not result.fresh:
                observer.note(f"Already measured: {stored.folder}. --rerun makes a new attempt.")
            if not as_json and (result.fresh or len(requests) == 1):
                print_run(stored)
    _print_all(documents, as_json)
    if not as_json and len(runs) > 1:
        print_runs(runs)
    if check and any(stored.record.state is not State.WITHIN_MARGIN for stored in runs):
        raise typer.Exit(1)


def _print_all(documents: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(documents[0] if len(documents) == 1 else {"runs": documents})
