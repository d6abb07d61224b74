"""Runs to a run table, or to a folder of typed Parquet tables, whose bytes do not depend on their order."""

import json
import re
from collections.abc import Iterable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vrambench.dataset.job_columns import PATHS, PREFIX, cells_of
from vrambench.dataset.model import Configuration, Dataset, assemble, job_summary
from vrambench.dataset.stored import FORMAT_VERSION, INDEX, entry_for
from vrambench.files.atomic import json_text, replacing, write_text
from vrambench.files.tables import csv_text
from vrambench.spec import Job, Run

_TEXT, _WHOLE, _REAL, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_TOKEN_COUNT = re.compile("(?:mean|max)_(?:prompt|response)_tokens")
_COLUMNS = {
    "configurations.parquet": {
        **dict.fromkeys(("configuration_id", "study", "panel", "condition", "level", "case_id"), _TEXT),
        "state": _TEXT,
        "peak_mib": _REAL,
        **dict.fromkeys(("eligible_runs", "recorded_attempts"), _WHOLE),
        **dict.fromkeys(("framework", "model", "gpu", "workload", "algorithm"), _TEXT),
        **dict.fromkeys(("gpus", "capacity_mib", "margin_mib", "lora_rank", "micro_batch"), _WHOLE),
        **dict.fromkeys(("batch_size", "samples", "max_prompt", "max_response", "steps"), _WHOLE),
        "utilization": _REAL,
        **dict.fromkeys(("param_offload", "sleep"), _FLAG),
        **dict.fromkeys(("job_id", "job", "assumed", "settings", "published"), _TEXT),
    },
    "runs.parquet": {
        **dict.fromkeys(("run_id", "configuration_id", "study", "panel"), _TEXT),
        "seed": _WHOLE,
        **dict.fromkeys(("state", "failure_kind", "terminal_stage"), _TEXT),
        **dict.fromkeys(("observed_peak_mib", "elapsed_seconds"), _REAL),
        "details": _TEXT,
    },
    "stage_peaks.parquet": {"run_id": _TEXT, "stage": _TEXT, "peak_mib": _REAL, "run_completed": _FLAG},
}


def dataset_files(data: Dataset | Iterable[Run]) -> dict[str, bytes]:
    """The three tables and their index, by file name."""
    dataset = data if isinstance(data, Dataset) else assemble(data)
    rows = (
        [_configuration_row(configuration) for configuration in dataset.configurations],
        [_run_row(run) for run in dataset.runs],
        [row for run in dataset.runs for row in _stage_rows(run)],
    )
    files = {name: parquet_bytes(_COLUMNS[name], table) for name, table in zip(_COLUMNS, rows, strict=True)}
    entries = {
        name: entry_for(files[name]) | {"rows": len(table)} for name, table in zip(files, rows, strict=True)
    }
    return files | {INDEX: json_text({"format_version": FORMAT_VERSION, "files": entries}).encode()}


def write_dataset(data: Dataset | Iterable[Run], folder: str | PathLike[str]) -> None:
    """Write the tables, and last the index that vouches for them."""
    for name, content in dataset_files(data).items():
        with replacing(Path(folder) / name) as stream:
            stream.write(content)


def write_run_table(rows: Iterable[Run | Job], path: str | PathLike[str]) -> None:
    """Write CSV with a column for every setting, and with the outcomes of the rows that are runs."""
    table = [
        cells_of(row) | {"run_id": f"row-{number}"}
        if isinstance(row, Job)
        else cells_of(row.job) | _outcome(row)
        for number, row in enumerate(rows, 1)
    ]
    columns = ["run_id", *(PREFIX + each for each in PATHS), *(column for row in table for column in row)]
    write_text(Path(path), csv_text(dict.fromkeys(columns), table))


def _outcome(run: Run) -> dict[str, Any]:
    """Of a run's details, only its token counts are kept: others could be taken for settings."""
    plain = (name for name in _COLUMNS["runs.parquet"] if name not in ("panel", "details"))
    return (
        {name: getattr(run, name) for name in (*plain, "condition")}
        | {f"peak_{row['stage']}_mib": row["peak_mib"] for row in _stage_rows(run)}
        | {name: cell for name, cell in run.details.items() if _TOKEN_COUNT.fullmatch(name)}
    )


def parquet_bytes(columns: dict[str, Any], rows: list[dict[str, Any]]) -> bytes:
    """A table with these columns, each of its Arrow type."""
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, pa.schema(columns)), sink, compression="zstd")
    return bytes(sink.getvalue())


def _json(value: object, *, sort_keys: bool = True) -> str:
    return json.dumps(value, sort_keys=sort_keys, separators=(",", ":"))


def _configuration_row(configuration: Configuration) -> dict[str, Any]:
    plain = ("study", "panel", "condition", "level", "case_id", "peak_mib", "eligible_runs")
    return {
        "configuration_id": configuration.id,
        "state": configuration.state.value,
        "recorded_attempts": configuration.recorded_attempts,
        **{name: getattr(configuration, name) for name in plain},
        **job_summary(configuration.job),
        "job_id": configuration.job.id,
        "job": _json(configuration.job.to_dict()),
        "assumed": _json(configuration.assumed),
        "settings": _json(configuration.settings, sort_keys=False),
        "published": _json(configuration.published, sort_keys=False),
    }


def _run_row(run: Run) -> dict[str, Any]:
    return {name: getattr(run, name) for name in _COLUMNS["runs.parquet"]} | {"details": _json(run.details)}


def _stage_rows(run: Run) -> Iterator[dict[str, Any]]:
    peaks = {stage.value: peak for stage, peak in run.stage_peaks_mib.items()} | run.other_peaks_mib
    for stage in sorted(peaks):
        yield {"run_id": run.run_id, "stage": stage, "peak_mib": peaks[stage], "run_completed": run.completed}
