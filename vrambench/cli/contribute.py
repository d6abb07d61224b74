"""`vrambench contribute`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.errors import InputError


def command(
    log: Annotated[str, typer.Argument(metavar="LOG", help="The run's output; - for standard input.")],
    out: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Add the record to this file.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(help="The card, where the log does not show it.")] = None,
    model: Annotated[str | None, typer.Option(help="The model's public name.")] = None,
    source: Annotated[str, typer.Option(help="One name for all runs of your cluster.")] = "anonymous",
    url: Annotated[str | None, typer.Option(help="Where the run is published, as your credit.")] = None,
    flag: Annotated[list[str] | None, typer.Option(help="Such as fork, if you changed the code.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Turn your log into a field record, without paths, names or credentials. Nothing is sent."""
    from vrambench.dataset.contribute import record_of
    from vrambench.dataset.field import load_field, records_text
    from vrambench.dataset.field_jobs import why_no_job
    from vrambench.files.atomic import write_text
    from vrambench.frameworks.runs import read_run

    record = record_of(read_run(log), gpu=gpu, model=model, source=source, url=url, flags=flag or ())
    if out:
        held = load_field(out) if out.exists() and out.stat().st_size else ()
        if any(each.id == record.id for each in held):
            raise InputError(f"{out} already holds this run, as {record.id}.")
        write_text(out, records_text([*held, record]))
    if as_json:
        print_json(record.to_dict())
    elif not out:
        sys.stdout.write(records_text([record]))
    if not record.card_known or record.gpu_basis == "inferred":
        print("The log does not name its card; say which it was with --gpu.", file=sys.stderr)
    elif why := why_no_job(record):
        print(f"It cannot be forecast yet, which makes it no less welcome: {why}", file=sys.stderr)
    print(
        f"Nothing was sent. Read {out or 'the record'}, then offer it as releases/field/NAME.jsonl in a "
        "pull request.",
        file=sys.stderr,
    )
