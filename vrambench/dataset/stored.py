"""A folder of vrambench's own Parquet tables, read back."""

import json
from collections import defaultdict
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from vrambench.dataset.manifest import Manifest
from vrambench.dataset.model import Configuration, Dataset
from vrambench.errors import InputError
from vrambench.files.schema import check, read_json
from vrambench.files.tables import parquet_rows
from vrambench.spec import Job, Run, Stage, State

INDEX = "tables.json"
FORMAT_VERSION = 1
_STAGES = {stage.value: stage for stage in Stage}


def read_stored(folder: Path, only: Collection[str] | None = None) -> Dataset:
    """The data set in a folder, or `only` the configurations with these ids."""
    index = read_json(folder / INDEX)
    if not isinstance(index, dict) or index.get("format_version") != FORMAT_VERSION:
        check(index, "tables", str(folder / INDEX))
    manifest = Manifest.of(folder / INDEX, index)
    tables = [
        parquet_rows(manifest.read(name), str(folder / name))
        for name in ("configurations.parquet", "runs.parquet", "stage_peaks.parquet")
    ]
    try:
        return _dataset(tables[0], tables[1], tables[2], only)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"the tables in {folder} are not vrambench's ({error!r}). Build them again."
        ) from None


def _dataset(
    configurations: list[dict[str, Any]],
    runs: list[dict[str, Any]],
    stage_peaks: list[dict[str, Any]],
    only: Collection[str] | None,
) -> Dataset:
    peaks: dict[str, dict[str, float]] = defaultdict(dict)
    for row in stage_peaks:
        peaks[row["run_id"]][row["stage"]] = row["peak_mib"]
    runs_of = defaultdict(list)
    for row in runs:
        runs_of[row["configuration_id"]].append(row)
    job_of = cache(lambda text: Job.from_dict(json.loads(text)))
    chosen = (row for row in configurations if only is None or row["configuration_id"] in only)
    return Dataset(
        tuple(
            _configuration(row, job_of(row["job"]), runs_of[row["configuration_id"]], peaks) for row in chosen
        )
    )


def _configuration(
    row: dict[str, Any], job: Job, runs: list[dict[str, Any]], peaks: dict[str, dict[str, float]]
) -> Configuration:
    plain = ("study", "panel", "condition", "level", "case_id", "peak_mib", "eligible_runs")
    return Configuration(
        id=row["configuration_id"],
        job=job,
        state=State(row["state"]),
        runs=tuple(_run(run, job, row["condition"], peaks[run["run_id"]]) for run in runs),
        recorded_attempts=row["recorded_attempts"],
        **{name: row[name] for name in plain},
        **{name: json.loads(row[name]) for name in ("assumed", "settings", "published")},
    )


def _run(row: dict[str, Any], job: Job, condition: str, peaks: dict[str, float]) -> Run:
    plain = ("run_id", "configuration_id", "study", "panel", "seed", "failure_kind")
    return Run(
        job=job,
        state=State(row["state"]),
        observed_peak_mib=row["observed_peak_mib"],
        elapsed_seconds=row["elapsed_seconds"],
        stage_peaks_mib={stage: peaks[name] for name, stage in _STAGES.items() if name in peaks},
        terminal_stage=row["terminal_stage"] and Stage(row["terminal_stage"]),
        condition=condition,
        other_peaks_mib={name: peak for name, peak in peaks.items() if name not in _STAGES},
        details=json.loads(row["details"]),
        **{name: row[name] for name in plain},
    )
