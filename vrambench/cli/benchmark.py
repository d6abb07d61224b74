"""`vrambench inputs`, `baseline` and `evaluate`, and the options of all the benchmark's commands."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from vrambench.bench.tasks import FIELD_TRACKS, HARDER_TRACKS, PUBLISHED_TRACKS, is_field_track
from vrambench.cli.common import JsonFlag, print_json
from vrambench.errors import InputError
from vrambench.files.atomic import write_json, write_text

TrackOption = Annotated[
    str,
    typer.Option(
        "--track",
        metavar="NAME",
        help=f"'all' is the 400 published queries: {', '.join(PUBLISHED_TRACKS)}. "
        f"The harder tracks are {', '.join(HARDER_TRACKS)}. 'every' is those nine. "
        f"'field' is the tracks on other people's logs: {', '.join(FIELD_TRACKS)}. "
        "'step_time' asks for the seconds of their steps.",
    ),
]
DataOption = Annotated[
    str | None,
    typer.Option(
        "--data",
        metavar="DIR",
        help="A release or the published RLVRAMBench folder, in place of the bundled one.",
    ),
]
MarginOption = Annotated[
    int | None,
    typer.Option(
        "--margin", metavar="MIB", help="Relabel from the run peaks with this margin below capacity."
    ),
]
_RULE_HELP = (
    "source_label, always_approve, always_reject, donor_copy, component_regression, logistic, lightgbm, "
    "timeline or shipped; roofline, for step_time; or your own, as package.module:Class or an entry point."
)


def output_option(text: str) -> typer.models.OptionInfo:
    """`--output FILE`, with its help."""
    option: typer.models.OptionInfo = typer.Option("--output", "-o", metavar="FILE", help=text)
    return option


def refuse_overwrite(output: Path | None, *inputs: str | None) -> None:
    """Stop before a result takes the place of the file that it was computed from."""
    for name in inputs:
        if output and name and output.is_file() and Path(name).is_file() and output.samefile(name):
            raise InputError(f"{output} is one of the inputs and would be overwritten. Name another output.")


def store_or_check(files: dict[str, str], folder: Path, command: str, *, check: bool, as_json: bool) -> None:
    """Write the reference results that `command` computed, or with `check` exit 1 unless they are current."""
    from vrambench.bench.baselines import stale

    problems = stale(files, folder) if check else []
    for name, text in () if check else files.items():
        write_text(folder / name, text)
    one = folder / next(iter(files)) if len(files) == 1 else None
    if as_json:
        print_json({"folder": str(folder), "files": list(files), "current": not problems, "stale": problems})
    elif problems:
        again = f"Regenerate {'it' if one else 'them'} with: vrambench {command} --output-dir {folder}"
        print(*problems, again, sep="\n")
    elif check:
        print(f"{one} is current." if one else f"The {len(files)} files in {folder} are current.")
    else:
        print(f"Wrote {one}." if one else f"Wrote {len(files)} files to {folder}.")
    if problems:
        raise typer.Exit(1)


def inputs(
    output: Annotated[Path | None, output_option("Where to write them; by default, standard output.")] = None,
    track: TrackOption = "all",
    data: DataOption = None,
    margin: MarginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Export what an estimator may see: each task's measured sources, and its targets without outcomes."""
    from vrambench.bench.benchmark import export_inputs, open_benchmark

    if is_field_track(track):
        from vrambench.bench.field.tasks import field_inputs, open_field

        tasks = field_inputs(open_field(data, track, margin))
    else:
        tasks = export_inputs(open_benchmark(data, track, margin))
    if output is None:
        print_json(tasks)
        return
    write_json(output, tasks)
    queries = sum(len(task["targets"]) for task in tasks)
    if as_json:
        print_json({"output": str(output), "tasks": len(tasks), "queries": queries})
    else:
        print(f"Wrote {len(tasks)} tasks with {queries} queries to {output}.")
        print("Give your estimator one task at a time: the targets of one are the sources of another.")


def baseline(
    rule: Annotated[str, typer.Option("--rule", metavar="NAME", help=_RULE_HELP)] = "source_label",
    output: Annotated[
        Path | None, output_option("A .jsonl, .csv or .json file; by default, standard output.")
    ] = None,
    track: TrackOption = "all",
    data: DataOption = None,
    margin: MarginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the predictions of a reference rule, or of your own estimator."""
    from vrambench.bench.predictions import prediction_row, predictions_text, write_predictions
    from vrambench.bench.running import open_tracks, run_rule

    benchmark = open_tracks(data, track, margin)
    predictions = run_rule(rule, benchmark)
    fallbacks = {prediction.query_id for prediction in predictions if prediction.fallback}
    summary = {
        "rule": rule,
        "track": benchmark.selection,
        "tasks": len(benchmark.tasks),
        "queries": len(predictions),
        "fallback_tasks": sum(any(q.query_id in fallbacks for q in task.queries) for task in benchmark.tasks),
        "fallback_queries": len(fallbacks),
        "saw_targets": any(prediction.saw_targets for prediction in predictions),
    }
    if output is not None:
        write_predictions(output, predictions)
    if as_json:
        where = {"output": str(output)} if output else {"predictions": list(map(prediction_row, predictions))}
        print_json(summary | where)
    elif output is None:
        sys.stdout.write(predictions_text(predictions))
        sys.stderr.writelines(f"{note}\n" for note in _notes(summary))
    else:
        given = {"--track": None if track == "all" else track, "--data": data, "--margin": margin}
        flags = [str(word) for pair in given.items() if pair[1] is not None for word in pair]
        print(f"Wrote {len(predictions)} predictions of {rule} to {output}.", *_notes(summary), sep="\n")
        print("Score them with:", shlex.join(["vrambench", "evaluate", str(output), *flags]))


def _notes(summary: dict[str, Any]) -> list[str]:
    from vrambench.report.scores import SAW_TARGETS

    fallback = (
        f"In {summary['fallback_tasks']} of {summary['tasks']} tasks ({summary['fallback_queries']} queries) "
        "it lacked the sources it needs, and copied the source label, or with no source rejected."
    )
    if is_field_track(summary["track"]):
        fallback = f"It could not be applied to {summary['fallback_queries']} queries, which count as misses."
    return [fallback] * bool(summary["fallback_queries"]) + [SAW_TARGETS] * summary["saw_targets"]


def evaluate(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="JSON Lines or CSV with query_id and predicted_state; - for stdin."
        ),
    ],
    output: Annotated[Path | None, output_option("Write the full score as JSON.")] = None,
    output_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the score, and each query's prediction, truth and settings."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="FILE", help="Other predictions, for a paired comparison.")
    ] = None,
    track: TrackOption = "all",
    data: DataOption = None,
    margin: MarginOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Score predictions against real GPU measurements."""
    from vrambench.api.evaluate import SAVED
    from vrambench.api.evaluate import evaluate as score

    for path in (output, *(output_dir / name for name in SAVED if output_dir)):
        refuse_overwrite(path, file, against)
    report = score(file, track=track, data=data, margin_mib=margin, against=against, output_dir=output_dir)
    if output is not None:
        write_json(output, report)
    if as_json:
        print_json(report)
        return

    from vrambench.report.scores import print_scores

    print_scores(report)
    if written := [str(path) for path in (output, output_dir) if path]:
        print(f"\nWrote {' and '.join(written)}.")
    else:
        print("\n--output FILE saves the full score; --output-dir DIR adds a line for each query.")
