"""vrambench's own Parquet tables, read back once their SHA-256 has matched the folder's manifest."""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from vrambench.dataset.model import Configuration, Dataset
from vrambench.errors import InputError
from vrambench.files.schema import check, read_json
from vrambench.files.tables import parquet_rows
from vrambench.files.text import read_bytes
from vrambench.spec import Job, Run, Stage, State

INDEX = "tables.json"
FORMAT_VERSION = 1
_STAGES = {stage.value: stage for stage in Stage}


def entry_for(data: bytes) -> dict[str, str | int]:
    """What a manifest says about a file."""
    return {"sha256": sha256(data).hexdigest(), "size_bytes": len(data)}


@dataclass(frozen=True, slots=True)
class Manifest:
    """The hashes of the files beside `path`, by name."""

    path: Path
    hashes: dict[str, str]

    @classmethod
    def of(cls, path: Path, document: object) -> "Manifest":
        """The manifest that a document holds under `files`."""
        files = document.get("files") if isinstance(document, dict) else None
        if not isinstance(files, dict) or not all(isinstance(entry, dict) for entry in files.values()):
            raise InputError(f'{path} is not a manifest: it needs "files", with a "sha256" for each.')
        for name in files:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise InputError(f"{path} names {name!r}, which is outside its folder.")
        return cls(path, {name: str(entry.get("sha256")).lower() for name, entry in files.items()})

    def read(self, name: str) -> bytes:
        """The bytes of a listed file."""
        file = self.path.with_name(name)
        if name not in self.hashes:
            raise InputError(f"{self.path} does not list {name}, so that file cannot be checked.")
        data = read_bytes(file, stored=True)
        if sha256(data).hexdigest() != self.hashes[name]:
            raise InputError(
                f"{file} does not match its SHA-256 in {self.path.name}: it was changed or damaged, "
                "perhaps only in its line ends. Fetch or build it again."
            )
        return data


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
