"""`vrambench replay`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vrambench.cli.benchmark import DataOption, output_option, store_or_check
from vrambench.cli.common import JsonFlag, print_json
from vrambench.errors import InputError, suggest
from vrambench.files.atomic import json_text, write_text
from vrambench.files.locations import bundled

if TYPE_CHECKING:
    from vrambench.bench.replay.cases import ReplayCase
    from vrambench.bench.suite import Suite
    from vrambench.dataset.model import Dataset

_PUBLISHED, _ALL = "published", "all"


def command(
    panels: Annotated[
        list[str] | None,
        typer.Option(
            "--panel",
            metavar="NAME",
            help="published, six_level, 7b or mi250x; 'all' is the last three.",
        ),
    ] = None,
    rules: Annotated[
        list[str] | None,
        typer.Option("--rule", metavar="NAME", help="Only these rules; your own as package.module:Class."),
    ] = None,
    budgets: Annotated[
        list[int] | None,
        typer.Option("--budget", metavar="N", min=0, help="Only these numbers of trial runs."),
    ] = None,
    output: Annotated[
        Path | None, output_option("Write the full report as JSON, or its summary to a .csv file.")
    ] = None,
    output_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Recompute the stored results of the larger panels, into DIR."),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Recompute; exit 1 unless the bundled results, or DIR's, agree.")
    ] = False,
    data: DataOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay recorded runs: what does a rule approve after paying for a few trial runs?"""
    from vrambench.bench.benchmark import open_suite
    from vrambench.bench.replay.curves import FILE, brief
    from vrambench.bench.replay.scores import replay
    from vrambench.files.tables import csv_text
    from vrambench.report.replay import print_panels, print_replay

    if check or output_dir:
        if rules or budgets or output or panels not in (None, [], [_ALL]):
            raise InputError(
                "--check and --output-dir are for every built-in rule on --panel all, and no less."
            )
        stored = {FILE: json_text(brief(_on_panels([_ALL], [], [], data)))}
        store_or_check(stored, output_dir or bundled("baselines"), "replay", check=check, as_json=as_json)
        return
    chosen = bool(panels or rules or budgets)
    if chosen:
        report = _on_panels(panels or [_PUBLISHED], rules or [], budgets or [], data)
    else:
        report = replay(*_published(*open_suite(data), data))
    if output is not None:
        rows = report["summary"]
        write_text(output, csv_text(rows[0], rows) if output.suffix.lower() == ".csv" else json_text(report))
    (print_json if as_json else print_panels if chosen else print_replay)(report)


def _published(
    dataset: "Dataset", suite: "Suite", data: str | None
) -> tuple[tuple["ReplayCase", ...], tuple[int, ...]]:
    from vrambench.bench.replay.cases import gather_cases

    if suite.design is None or not suite.design.cases or not suite.design.budgets:
        raise InputError(
            f"{data} has no decision design (panels/decision_design.json). "
            "Leave out --data to use the bundled one."
        )
    return gather_cases(suite.design, dataset), suite.design.budgets


def _on_panels(names: list[str], rules: list[str], budgets: list[int], data: str | None) -> dict[str, Any]:
    from vrambench.bench.benchmark import open_suite
    from vrambench.bench.replay.curves import BUILT_IN, load_rules, replay_panels
    from vrambench.bench.replay.panels import PANELS, panel_cases
    from vrambench.report.console import console

    names, known = [name.strip().lower().replace("-", "_") for name in names], [_PUBLISHED, *PANELS, _ALL]
    for name in sorted(set(names) - set(known)):
        raise InputError(f"unknown panel {name!r}.{suggest(name, known)} Use one of {', '.join(known)}.")
    loaded, (dataset, suite) = load_rules(rules or BUILT_IN), open_suite(data)
    panels = {
        name: _published(dataset, suite, data)[0] if name == _PUBLISHED else panel_cases(name, dataset)
        for asked in names
        for name in (PANELS if asked == _ALL else [asked])
    }
    for name in (name for name, cases in panels.items() if not cases):
        raise InputError(
            f"{data} lacks the runs of the panel {name}. Leave out --data to use the bundled ones."
        )
    with console(stderr=True).status("Replaying"):
        return replay_panels(panels, dataset, loaded, budgets)
