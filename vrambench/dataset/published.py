"""The RLVRAMBench layout as published: `benchmark/`, and beside it `extracts/` and `panels/`."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from vrambench.catalog.study import A100_STACK
from vrambench.dataset import cells as parse
from vrambench.dataset.model import BENCHMARK, Configuration, Dataset
from vrambench.dataset.outcomes import read_panel, read_run
from vrambench.dataset.run_table import at
from vrambench.dataset.settings import read_settings
from vrambench.dataset.stored import Manifest
from vrambench.errors import InputError, first_few
from vrambench.files.schema import read_json
from vrambench.files.tables import Table, parse_table, read_table
from vrambench.spec import PREDICTABLE, Run, State

# What the launcher fixed for every configuration, and configurations.csv has no column for.
_LAUNCHER = {
    "versions.verl": A100_STACK.verl,
    "versions.vllm": A100_STACK.vllm,
    "trainer.lora_rank": 64,
    "trainer.reference": True,
    "rollout.enforce_eager": False,
    "rollout.layered_summon": True,
    "rollout.load_format": "safetensors",
}


@dataclass(frozen=True, slots=True)
class Published:
    """A published folder. Every file in `benchmark/` is checked against the manifest as it is read."""

    manifest: Manifest

    @classmethod
    def find(cls, folder: Path) -> "Published | None":
        """The layout at a folder, which may be `benchmark/` or the one above it."""
        for candidate in (folder, folder / BENCHMARK):
            if (candidate / "configurations.csv").is_file():
                path = candidate / "manifest.json"
                return cls(Manifest.of(path, read_json(path)))
        return None

    @property
    def root(self) -> Path:
        """The folder above `benchmark/`."""
        return self.manifest.path.resolve().parent.parent

    def table(self, name: str, *columns: str) -> Table:
        """A table of `benchmark/` that has the columns."""
        place = str(self.manifest.path.with_name(name))
        return parse_table(self.manifest.read(name), place, columns).require(*columns)

    def run_table(self, name: str, *columns: str) -> Table | None:
        """A table of runs: the published one, else its extract, else none."""
        if self.manifest.path.with_name(name).is_file():
            return self.table(name, *columns)
        extract = self.root / "extracts" / name
        return read_table(extract, columns).require(*columns) if extract.is_file() else None


def read_benchmark(published: Published) -> Dataset:
    """The configurations of `benchmark/`, with their published labels and their runs."""
    configurations = _configurations(published)
    runs = _runs(published, configurations)
    return Dataset(
        tuple(replace(configurations[key], runs=tuple(runs[key])) for key in sorted(configurations))
    )


def read_published(published: Published) -> Dataset:
    """The benchmark's configurations and every panel."""
    panels = [read_panel(path) for path in sorted((published.root / "panels").glob("*.csv"))]
    return joined([read_benchmark(published), *panels])


def joined(datasets: list[Dataset]) -> Dataset:
    """One data set from several that share no id."""
    every = sorted((each for part in datasets for each in part.configurations), key=lambda each: each.id)
    for kind, ids in (
        ("configuration", [each.id for each in every]),
        ("run", sorted(run.run_id for each in every for run in each.runs)),
    ):
        if repeated := dict.fromkeys(name for name, after in pairwise(ids) if name == after):
            raise InputError(f"these {kind} ids occur more than once in the tables: {first_few(repeated)}.")
    return Dataset(tuple(every))


def relabelled(dataset: Dataset) -> Dataset:
    """Labels and peaks computed from the runs, which must agree with those that were published."""
    computed = [each.with_runs(each.runs) if each.runs else each for each in dataset.configurations]
    differing = [
        f"{old.id} (published {old.state}, {old.peak_mib} MiB; computed {new.state}, {new.peak_mib} MiB)"
        for old, new in zip(dataset.configurations, computed, strict=True)
        if (old.state, old.peak_mib) != (new.state, new.peak_mib)
    ]
    if differing:
        raise InputError(
            f"the runs contradict outcomes.csv for {first_few(differing, 3)}. "
            "Check that runs.csv is whole and belongs to this version of the benchmark."
        )
    return Dataset(tuple(computed))


def _by_id(table: Table) -> dict[str, tuple[str, dict[str, str]]]:
    rows = {}
    for place, row in table.records():
        if not row["configuration_id"] or row["configuration_id"] in rows:
            raise InputError(
                f"{place}: the configuration_id {row['configuration_id']!r} is blank or repeated."
            )
        rows[row["configuration_id"]] = place, row
    return rows


def _configurations(published: Published) -> dict[str, Configuration]:
    settings = _by_id(published.table("configurations.csv", "configuration_id", "case_id", "study"))
    outcomes = _by_id(published.table("outcomes.csv", "configuration_id", "observed_state"))
    if lonely := sorted(settings.keys() ^ outcomes.keys()):
        raise InputError(f"only one of configurations.csv and outcomes.csv has {first_few(lonely)}.")
    configurations = {}
    for key, (place, row) in settings.items():
        with at(place):
            reading = read_settings(row, _LAUNCHER)
        place, outcome = outcomes[key]
        state = outcome["observed_state"]
        with at(place):
            configurations[key] = Configuration(
                id=key,
                job=reading.job,
                study=row["study"],
                panel=BENCHMARK,
                condition=row.get("condition", ""),
                level=row.get("configuration_level", ""),
                case_id=row["case_id"],
                state=State(state) if state in PREDICTABLE else State.UNRESOLVED,
                peak_mib=parse.mebibytes(outcome.get("max_completed_run_peak_mib", ""), "the peak"),
                eligible_runs=parse.whole(outcome.get("eligible_processes", ""), "eligible_processes") or 0,
                recorded_attempts=parse.whole(outcome.get("recorded_attempts", ""), "recorded_attempts") or 0,
                assumed=reading.assumed,
                settings=row,
                published=outcome,
            )
    return configurations


def _stage_peaks(published: Published) -> dict[str, dict[str, float]]:
    peaks: dict[str, dict[str, float]] = defaultdict(dict)
    table = published.run_table("stage_measurements.csv", "run_id", "stage")
    for place, row in table.records() if table else ():
        with at(place):
            peak = parse.mebibytes(row.get("peak_mib", row.get("observed_peak_mib", "")), "the peak")
        if peak is not None:
            peaks[row["run_id"]][row["stage"]] = peak
    return peaks


def _runs(published: Published, configurations: dict[str, Configuration]) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = defaultdict(list)
    table = published.run_table("runs.csv", "run_id", "configuration_id", "observed_state")
    peaks = _stage_peaks(published)
    for place, row in sorted(table.records(), key=lambda record: record[1]["run_id"]) if table else ():
        with at(place):
            if (key := row["configuration_id"]) not in configurations:
                raise InputError(f"configurations.csv has no configuration {key!r}.")
            runs[key].append(read_run(row, configurations[key], peaks[row["run_id"]]))
    return runs
