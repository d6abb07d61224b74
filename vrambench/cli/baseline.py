"""`vrambench baseline`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from vrambench.cli.bench_options import DataOption, MarginOption, TrackOption, output_option
from vrambench.cli.common import JsonFlag, print_json

_RULE_HELP = (
    "source_label, always_approve, always_reject, donor_copy, component_regression, logistic, lightgbm, "
    "timeline or shipped; or your own, as package.module:Class or an entry point."
)


def command(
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
    from vrambench.bench.benchmark import open_benchmark
    from vrambench.bench.predictions import prediction_row, predictions_text, write_predictions
    from vrambench.bench.running import run_rule

    benchmark = open_benchmark(data, track, margin)
    predictions = run_rule(rule, benchmark)
    fallbacks = {prediction.query_id for prediction in predictions if prediction.fallback}
    summary = {
        "rule": rule,
        "track": benchmark.selection,
        "tasks": len(benchmark.tasks),
        "queries": len(predictions),
        "fallback_tasks": len({task.task_id for task, q in benchmark.questions() if q.query_id in fallbacks}),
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
    return [fallback] * bool(summary["fallback_queries"]) + [SAW_TARGETS] * summary["saw_targets"]
