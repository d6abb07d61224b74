"""`vrambench report`."""

from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vrambench.cli.benchmark import DataOption, output_option, refuse_overwrite
from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.forecast_options import (
    AllowUnmodelled,
    LengthsOption,
    PriceOption,
    ProfileOption,
    StepsOption,
    WorstCaseFlag,
    prices_of,
)
from vrambench.cli.job_options import job_request, with_job_options
from vrambench.errors import InputError, first_few
from vrambench.frameworks.inputs import JobRequest

if TYPE_CHECKING:
    from vrambench.report.html.kinds import Input
    from vrambench.report.html.page import Page

_SUFFIXES = (".html", ".htm", ".svg", ".png")
_SUBJECTS = {
    "job": "a job",
    "saved forecast": "a saved forecast, which is shown as it is",
    "run": "a run",
    "study": "a study",
    "predictions": "the benchmark",
}
_TAKES = {
    "saved forecast": ("--price", "--steps"),
    "run": ("--profile",),
    "study": (),
    "predictions": ("--track", "--data", "--margin"),
}


@with_job_options
def command(
    request: JobRequest,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[INPUT]... [KEY=VALUE]...",
            help="The input of `predict` or its saved JSON, a run's or a study's folder, or predictions. "
            "With nothing, the benchmark.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        Path, output_option("The page. For a forecast, a .svg or .png name gets the stage chart alone.")
    ] = Path("report.html"),
    lengths: LengthsOption = None,
    worst_case: WorstCaseFlag = False,
    allow_unmodelled: AllowUnmodelled = False,
    profile: ProfileOption = None,
    price: PriceOption = None,
    steps: StepsOption = None,
    track: Annotated[
        str | None,
        typer.Option("--track", metavar="NAME", help="One track of the benchmark; else every one."),
    ] = None,
    data: DataOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write one self-contained HTML page for a forecast, a run, a study or the benchmark."""
    from vrambench.report.html.page import write_page
    from vrambench.report.html.text import plain

    _check_output(output, as_json)
    inputs, overrides = _inputs(arguments or [])
    request = replace(request, overrides=overrides)
    kind = inputs[0].kind if inputs else "job" if request.describes_job else "predictions"
    others = {"--lengths": lengths, "--worst-case": worst_case, "--profile": profile, "--track": track}
    _refuse_idle_options(kind, request, others | {"--data": data, "--price": price, "--steps": steps})
    refuse_overwrite(output, lengths, *(each.source for each in inputs))
    prices = prices_of(price)
    if kind == "job":
        page = _job_page(request, inputs, lengths, worst_case, allow_unmodelled, profile, prices, steps)
    elif kind == "predictions":
        page = _benchmark_page(inputs, track or "every", data, request.margin)
    else:
        page = _stored_page(inputs[0], profile, prices, steps)
    write_page(page, output)
    if as_json:
        print_json({"format_version": 1, "kind": page.kind, "output": str(output)})
    elif output.suffix:
        print(plain(f"Wrote the {page.kind} report to {output}."))


def _check_output(output: Path, as_json: bool) -> None:
    """Only by a page's own suffixes, so that a slip cannot replace a record or a script."""
    if output.suffix.lower() in _SUFFIXES:
        return
    if output != Path("/dev/stdout"):
        raise InputError(
            f"--output is {str(output)!r:.80}; it must end in .html, .svg or .png, or be /dev/stdout. "
            "For a PDF, print the page from a browser."
        )
    if as_json:
        raise InputError("--json and --output /dev/stdout cannot share standard output.")


def _inputs(arguments: list[str]) -> tuple[list["Input"], tuple[str, ...]]:
    from vrambench.report.html.kinds import is_folder, recognise

    # A folder such as runs/lr=1e-6 is no override either.
    files = [each for each in arguments if job_request([each]).source is not None or is_folder(each)]
    inputs = [recognise(file) for file in dict.fromkeys(files)]
    if len(inputs) > 1 and (odd := [each.name for each in inputs if each.kind != "predictions"]):
        raise InputError(
            f"a page is for one job, run or study, or for predictions files, and {first_few(odd)} "
            "cannot share one. Make a page for each."
        )
    return inputs, tuple(each for each in arguments if each not in files)


def _refuse_idle_options(kind: str, request: JobRequest, others: dict[str, object]) -> None:
    flags = {f"--{field.name.replace('_', '-')}": getattr(request, field.name) for field in fields(request)}
    flags["KEY=VALUE"] = flags.pop("--overrides")
    given = [flag for flag, value in (flags | others).items() if value]
    taken = set(given) - {"--track", "--data"} if kind == "job" else _TAKES[kind]
    if idle := [flag for flag in given if flag not in taken]:
        hint = " For a forecast, name a launch script, --config or --model." if kind == "predictions" else ""
        raise InputError(f"{first_few(idle)} cannot apply to {_SUBJECTS[kind]}. Leave it out.{hint}")


def _job_page(
    request: JobRequest,
    inputs: list["Input"],
    lengths: str | None,
    worst_case: bool,
    allow_unmodelled: bool,
    profile: str | None,
    prices: dict[str, float],
    steps: int | None,
) -> "Page":
    from vrambench.advice.growth import growth_of
    from vrambench.advice.options import PlanContext
    from vrambench.api.question import ask
    from vrambench.report.html.forecast import forecast_page
    from vrambench.report.words import growth_sentences
    from vrambench.timing.forecast import forecast_reading

    if inputs:
        request = replace(request, source=inputs[0].source, text=inputs[0].text)
    question = ask(request, lengths, profile)
    reading, constants = question.reading, question.constants
    result = forecast_reading(reading, constants, worst_case=worst_case, allow_unmodelled=allow_unmodelled)
    growth = growth_of(reading.job, question.observed, constants) if question.observed else None
    sentences = growth_sentences(growth, result.job)
    return forecast_page(
        result,
        PlanContext(reading, constants, worst_case, allow_unmodelled),
        growth=sentences,
        prices=prices,
        steps=steps,
    )


def _stored_page(given: "Input", profile: str | None, prices: dict[str, float], steps: int | None) -> "Page":
    from vrambench.report.html.forecast import saved_page
    from vrambench.report.html.run import folder_page, record_page

    if given.kind == "study":
        from vrambench.report.html.study import study_page
        from vrambench.study.opening import open_study

        return study_page(open_study(given.source))
    if given.kind == "saved forecast":
        return saved_page(given.document(), given.name, prices, steps)
    if given.text is None:
        return folder_page(Path(given.source), profile)
    return record_page(given.document(), given.name, profile)


def _benchmark_page(inputs: list["Input"], track: str, data: str | None, margin: str | int | None) -> "Page":
    from vrambench.bench import baselines
    from vrambench.bench.benchmark import open_benchmark
    from vrambench.bench.leaderboard import Entrant
    from vrambench.bench.predictions import read_predictions
    from vrambench.bench.replay.curves import budget_rows
    from vrambench.catalog.devices import parse_memory_mib
    from vrambench.report.console import console
    from vrambench.report.html.benchmark import benchmark_page

    margin_mib = parse_memory_mib(margin, gib_below=0) if isinstance(margin, str) else margin
    entrants = [Entrant(read_predictions(each.source), "file") for each in inputs]
    benchmark = open_benchmark(data, track, margin_mib)
    if margin_mib is None and (data is None or baselines.is_bundled(benchmark)):
        return benchmark_page(benchmark, entrants + baselines.stored(), budget_rows())
    with console(stderr=True).status("Fitting the reference rules to each task"):
        return benchmark_page(benchmark, entrants + baselines.computed(benchmark), ())
