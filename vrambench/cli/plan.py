"""`vrambench plan`."""

from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.forecast_options import (
    AllowUnmodelled,
    LengthsOption,
    PriceOption,
    ProfileOption,
    StepsOption,
    VerboseFlag,
    WorstCaseFlag,
    prices_of,
)
from vrambench.cli.job_options import with_job_options
from vrambench.frameworks.inputs import JobRequest

_COMMON_GPUS = ("RTX 4090", "A100-40GB", "L40S", "A100-80GB", "H100-80GB", "H20", "H200", "B200")


@with_job_options
def command(
    request: JobRequest,
    objective: Annotated[
        str,
        typer.Option(
            "--objective",
            metavar="changes|time|cost",
            help="The fewest changes, the fastest step on these GPUs, or the cheapest run on any.",
        ),
    ] = "changes",
    price: PriceOption = None,
    steps: StepsOption = None,
    maximize: Annotated[
        str | None,
        typer.Option(
            "--maximize",
            metavar="KEY",
            help="Find the largest safe value of this option.",
            show_default=False,
        ),
    ] = None,
    lengths: LengthsOption = None,
    worst_case: WorstCaseFlag = False,
    allow_unmodelled: AllowUnmodelled = False,
    profile: ProfileOption = None,
    min_gpus: Annotated[
        bool, typer.Option("--min-gpus", help="Find the fewest GPUs that would do, of this and common types.")
    ] = False,
    compare: Annotated[
        list[str] | None,
        typer.Option(
            "--compare",
            metavar="GPU,GPU",
            help="The GPU types of that table, or of one by cost.",
            show_default=False,
        ),
    ] = None,
    verbose: VerboseFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Say what to change so that a job runs and fits, runs fastest, or costs least."""
    from vrambench.api.question import ask
    from vrambench.catalog.devices import resolve_device

    question = ask(request, lengths, profile)
    named = [name.strip() for names in compare or () for name in names.split(",") if name.strip()]
    devices = [resolve_device(name)[0] for name in named or (_COMMON_GPUS if min_gpus else ())]
    result = question.plan(
        worst_case=worst_case,
        allow_unmodelled=allow_unmodelled,
        min_gpus=min_gpus,
        devices=devices,
        objective=objective,
        prices=prices_of(price),
        steps=steps,
        maximize=maximize,
    )
    if as_json:
        print_json(result.to_dict())
    else:
        from vrambench.report.assumptions import sift
        from vrambench.report.plans import print_plan

        print_plan(result, None if verbose else sift(result.forecast, question.reading, question.constants))
