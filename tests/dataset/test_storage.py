import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vrambench
from vrambench.dataset.load import load_dataset
from vrambench.dataset.model import assemble
from vrambench.dataset.write import dataset_files, write_dataset
from vrambench.errors import InputError
from vrambench.files.schema import read_json
from vrambench.spec import Stage, State

SAMPLE = Path(__file__).parents[1] / "samples/tables"


def test_the_bundled_release_holds_every_run():
    dataset = vrambench.load_dataset()
    panels = Counter(run.panel for run in dataset.runs)
    assert (len(dataset.runs), panels["benchmark"], panels["mi250x"], panels["mi250x_7b"]) == (
        1480,
        612,
        342,
        36,
    )
    assert all("trainer.strategy" in each.assumed for each in dataset.configurations)
    assert all(
        "versions.vllm" in each.assumed for each in dataset.configurations if each.panel == "benchmark"
    )


def test_stage_peaks_have_our_names_and_blanks_stay_unknown():
    runs = load_dataset().runs
    benchmark = [run for run in runs if run.panel == "benchmark"]
    assert sum(len(run.stage_peaks_mib) + len(run.other_peaks_mib) for run in benchmark) == 3434
    assert all(not run.stage_peaks_mib for run in runs if run.panel == "completion_replication")
    assert sum(run.observed_peak_mib is None for run in runs) == 23
    assert sum(Stage.CRITIC_VALUES in run.stage_peaks_mib for run in runs) == 12
    died = Counter(run.terminal_stage for run in runs if run.panel == "mi250x" and not run.completed)
    assert died == {Stage.WEIGHT_SYNC: 60, Stage.ACTOR_UPDATE: 2, Stage.ROLLOUT: 1}


def test_jobs_validate_exactly_where_validation_was_measured():
    for run in load_dataset().runs:
        if run.completed:
            assert run.job.schedule.validation == (Stage.VALIDATION in run.stage_peaks_mib)
            assert run.job.schedule.checkpoint == (Stage.CHECKPOINT in run.stage_peaks_mib)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 1443), max_size=20, unique=True))
def test_any_runs_give_the_same_bytes_in_any_order_and_come_back(tmp_path, indices):
    runs = [load_dataset().runs[index] for index in indices]
    assert dataset_files(runs) == dataset_files(reversed(runs))
    write_dataset(runs, tmp_path)
    assert load_dataset(tmp_path) == assemble(runs)


def test_descriptions_survive_regrouping():
    dataset = load_dataset()
    assert assemble(reversed(dataset.runs), dataset.configurations) == dataset


def test_the_first_format_still_opens():
    assert read_json(SAMPLE / "tables.json", "tables")["format_version"] == 1
    (configuration,) = load_dataset(SAMPLE).configurations
    assert (configuration.state, configuration.peak_mib) == (State.WITHIN_MARGIN, 33108)
    assert (configuration.job.trainer.micro_batch, len(configuration.runs)) == (8, 3)


def test_damage_and_a_newer_format_are_refused(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "runs.parquet").open("ab") as stream:
        stream.write(b"x")
    with pytest.raises(InputError, match=r"runs\.parquet does not match"):
        load_dataset(tmp_path)
    (tmp_path / "tables.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade"):
        load_dataset(tmp_path)


def test_a_folder_without_measurements(tmp_path):
    with pytest.raises(InputError, match="holds no measurements"):
        load_dataset(tmp_path)
    with pytest.raises(InputError, match="no such folder"):
        load_dataset(tmp_path / "absent")
