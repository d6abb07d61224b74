"""`vrambench evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from vrambench.cli.bench_options import DataOption, MarginOption, TrackOption, output_option, refuse_overwrite
from vrambench.cli.common import JsonFlag, print_json
from vrambench.files.atomic import write_json


def command(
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
    from vrambench.api.evaluate import SAVED, evaluate

    for path in (output, *(output_dir / name for name in SAVED if output_dir)):
        refuse_overwrite(path, file, against)
    report = evaluate(file, track=track, data=data, margin_mib=margin, against=against, output_dir=output_dir)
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
