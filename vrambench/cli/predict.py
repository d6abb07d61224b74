"""`vrambench predict`."""

from dataclasses import replace
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.forecast_options import (
    AllowUnmodelled,
    LengthsOption,
    ProfileOption,
    VerboseFlag,
    WorstCaseFlag,
)
from vrambench.cli.job_options import with_job_options
from vrambench.errors import InputError
from vrambench.frameworks.inputs import JobRequest
from vrambench.spec import Versions


@with_job_options
def command(
    request: JobRequest,
    lengths: LengthsOption = None,
    worst_case: WorstCaseFlag = False,
    allow_unmodelled: AllowUnmodelled = False,
    profile: ProfileOption = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 unless the job fits safely.")] = False,
    table: Annotated[
        str | None,
        typer.Option("--table", metavar="FILE", help="Forecast each row of a run table.", show_default=False),
    ] = None,
    verbose: VerboseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Forecast whether a job fits in GPU memory, stage by stage."""
    how = {"worst_case": worst_case, "allow_unmodelled": allow_unmodelled}
    if table is None:
        safe = _one(request, lengths, how, profile, as_json, verbose)
    elif lengths or replace(request, verl_version=None, vllm_version=None) != JobRequest():
        raise InputError(
            "--table gives each job whole; it goes only with --verl-version, --vllm-version, "
            "--worst-case, --allow-unmodelled, --profile and --check."
        )
    else:
        safe = _table(
            table,
            Versions(verl=request.verl_version, vllm=request.vllm_version),
            how,
            profile,
            as_json,
        )
    if check and not safe:
        raise typer.Exit(1)


def _one(
    request: JobRequest,
    lengths: str | None,
    how: dict[str, bool],
    profile: str | None,
    as_json: bool,
    verbose: bool,
) -> bool:
    from vrambench.api.question import ask

    question = ask(request, lengths, profile)
    result = question.forecast(**how)
    growth = None
    if question.observed:
        from vrambench.advice.growth import growth_of

        growth = growth_of(question.reading.job, question.observed, question.constants)
    if as_json:
        print_json(result.to_dict() | {"growth": growth and growth.to_dict()})
    else:
        from vrambench.report.assumptions import sift
        from vrambench.report.forecast import print_forecast
        from vrambench.report.words import growth_sentences

        brief = None if verbose else sift(result, question.reading, question.constants)
        print_forecast(result, growth_sentences(growth, result.job), brief)
    return result.safe


def _table(source: str, named: Versions, how: dict[str, bool], profile: str | None, as_json: bool) -> bool:
    from vrambench.dataset.run_table import read_run_table, with_versions
    from vrambench.files.text import display_name
    from vrambench.fitting.profiles import constants_for
    from vrambench.memory.validate import validate
    from vrambench.report.forecast import write_rows
    from vrambench.timing.forecast import forecast_each

    constants, rows = constants_for(profile), with_versions(read_run_table(source), named)
    for run_id, reading in rows:
        try:
            validate(reading.job)
        except InputError as error:
            raise InputError(f"{display_name(source)}, run {run_id}: {error}") from None
    forecasts = zip(
        (run_id for run_id, _ in rows),
        forecast_each((reading for _, reading in rows), constants, **how),
        strict=True,
    )
    return write_rows(forecasts, max(len(run_id) for run_id, _ in rows), as_json=as_json)
