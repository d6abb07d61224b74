"""What edbfa65 stored opens, verifies and goes on. Its runs are of stand-ins; none is a GPU measurement."""

import json
import os
import pickle
import re
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import vrambench
from tests.needs import need_programs
from tests.released.interface import keys
from tests.standins.board import Board, build_library
from tests.study.machine import Machine
from vrambench.measure.store import find_runs, rebuild_outcome
from vrambench.spec import Job

with tarfile.open(Path(__file__).with_name("stored.tar.xz")) as archive:
    ANSWERS = json.load(archive.extractfile("stored/answers.json"))


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("line", ANSWERS)
def test_a_command_reads_the_old_files_and_gives_the_old_keys(cli, stored, line):
    result = cli(*shlex.split(line), "--json")
    assert result.code == 0, result.out + result.err
    today = keys(result.json)
    if line.startswith("tune") and result.json["best"] is None:  # it has the same keys as `next`
        today |= keys(dict.fromkeys(("best", "best_at_caps"), result.json["next"]))
    # These are names of terms, variables and changed settings, which depend on the model or the machine.
    gone = keys(ANSWERS[line]) - today
    assert not {key for key in gone if not re.search(r"\.(terms|variables|changes)\.", key)}
    for key in ("ok", "status", "seal_sha256", "counts", "progress", "scores", "slots", "outcome", "kind"):
        if key in ANSWERS[line] and not line.startswith(("protocol seal", "protocol new")):
            assert result.json[key] == ANSWERS[line][key], key


def test_a_run_keeps_its_outcome_and_its_job_id(stored):
    runs = list(find_runs(["runs", "finished", "begun"]))
    assert len(runs) == 8
    for run in runs:
        written, outcome = read(run.folder / "run.json"), rebuild_outcome(run.folder)
        assert (outcome.state, outcome.observed_peak_mib) == (written["state"], written["observed_peak_mib"])
        assert (run.record.job and run.record.job.id) == written["job_id"]


def test_a_measurement_resumes_without_running_again(stored, tmp_path):
    need_programs("cc")
    variables = {name: value for name, value in os.environ.items() if "VISIBLE_DEVICES" not in name} | {
        "LD_LIBRARY_PATH": str(build_library(tmp_path)),
        "NVML_STANDIN_STATE": str(Board.create(tmp_path / "state").path),
        "PYTHONPATH": str(Path(vrambench.__file__).parents[1]),
    }
    flags = "--config c2 --seed 151 --data synthetic --verl-version 0.9.1 --vllm-version 0.24.0 --resume"
    (record,) = Path("runs/level").rglob("run.json")
    # The interpreter's path is part of what was asked for.
    python = read(record)["command"][0]
    program = f"import sys; sys.executable = {python!r}; from vrambench.cli.main import run; run()"
    command = [sys.executable, "-c", program, "measure", *flags.split(), "--output", "runs/level", "--json"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert read(record)["run_id"] in done.stdout
    assert list(Path("runs/level").rglob("run.json")) == [record]


def test_results_are_computed_again_to_the_byte(cli, stored):
    before = {name: Path("finished", name).read_bytes() for name in ("results.json", "ledger.jsonl")}
    assert "and agree" in " ".join(cli("protocol", "verify", "finished", "--json").json["notes"])
    assert cli("protocol", "collect", "finished").code == 0
    assert {name: Path("finished", name).read_bytes() for name in before} == before


def test_a_study_that_was_begun_is_finished_and_released(cli, stored, monkeypatch):
    machine = Machine().stand_in(monkeypatch)
    assert cli("protocol", "run", "begun", "--json").json["new_attempts"] == len(machine.ran) == 2
    results = cli("protocol", "collect", "begun", "--json").json
    assert results["seal_sha256"] == ANSWERS["protocol verify begun"]["seal_sha256"]
    assert results["counts"]["resolved_configurations"] == 1
    assert cli("protocol", "verify", "begun").code == 0
    assert cli("release", "build", "--output", "next", "--data", "release", "begun").code == 0
    assert cli("release", "verify", "next", "--strict").code == 0


def test_an_edit_of_an_old_seal_is_still_found(cli, stored):
    matrix = Path("finished/sealed/matrix.json")
    matrix.write_text(matrix.read_text().replace('"gpus": 2', '"gpus": 4'))
    assert cli("protocol", "verify", "finished").code == 1


@pytest.mark.parametrize("name", ["forecast.json", "trl-forecast.json"])
def test_a_saved_job_opens_whole(stored, name):
    saved = read(name)
    job = Job.from_dict(saved["job"])
    assert job.id == read("job-ids.json")[name]
    assert vrambench.predict(job).job.model == job.model


def test_the_same_script_is_the_same_job(stored):
    forecast = vrambench.predict("train.sh", gpu="A100-40GB", verl_version="0.9.1", vllm_version="0.24.0")
    assert forecast.job.id == read("job-ids.json")["forecast.json"]


def test_pickles_open_whole(stored):
    job, forecast, diagnosis, request, run = (
        pickle.loads(Path(f"{name}.pickle").read_bytes())
        for name in ("job", "forecast", "diagnosis", "request", "run")
    )
    assert job == forecast.job == request.job == vrambench.predict(config="c2").job
    assert forecast.to_dict()["peak_mib"] == ANSWERS["predict --config c2"]["peak_mib"]
    assert diagnosis.to_dict()["kind"] == "torch_oom"
    assert json.loads(request.to_json())["seed"] == 151
    assert run == next(iter(find_runs(["runs/script"]))).record.to_run()
