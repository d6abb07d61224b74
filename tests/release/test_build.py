import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.release.evidence import LOG, OOM, SECRETS, tree, write_run, write_seeds
from vrambench.dataset.load import load_dataset
from vrambench.measure.isolation import locked
from vrambench.measure.store import read_record, rebuild_outcome
from vrambench.release import folders
from vrambench.release.verify import verify_release
from vrambench.spec import State


def added(folder):
    return [each for each in load_dataset(folder).configurations if each.study == "contributed"]


def test_the_bundled_data_alone_makes_a_release_that_data_takes(cli, tmp_path):
    built = cli("release", "build", "--output", tmp_path, "--name", "mine-1", "--json").json
    assert (built["runs"], built["benchmark_queries"], built["archive"]["path"]) == (
        1480,
        400,
        "mine-1.tar.zst",
    )
    assert built["baseline_scores"]["source_label"]["overall"]["correct_three_state"] == 352
    assert cli("release", "verify", tmp_path, "--strict").code == 0
    assert cli("baseline", "--data", tmp_path).out == cli("baseline").out


def test_runs_are_labelled_scrubbed_and_still_judged_alike(build, cli, tmp_path):
    runs = write_seeds(tmp_path / "runs")
    write_run(runs / "died", "run-4", 4, log=LOG + OOM)
    (runs / "died" / "weights.pt").write_bytes(b"\0adalove")
    before = tree(runs)
    assert build(runs).json["added_runs"] == 4
    assert verify_release(tmp_path / "out").passed and tree(runs) == before
    (configuration,) = (each for each in added(tmp_path / "out") if len(each.runs) == 5)
    assert (configuration.state, configuration.peak_mib) == (State.MEMORY_FAILURE, 39000)

    cli("release", "extract", tmp_path / "out", "-o", tmp_path / "x")
    everything = b"".join(tree(tmp_path / "x").values()) + repr(load_dataset(tmp_path / "out").runs).encode()
    assert [secret for secret in SECRETS if secret in everything] == []
    released = tmp_path / "x/evidence/runs/run-4"
    assert sorted(tree(released)) == ["exit.json", "log.txt", "marks.jsonl", "run.json", "trace.csv"]
    assert rebuild_outcome(released) == read_record(released).outcome == read_record(runs / "died").outcome


def test_the_same_inputs_give_the_same_bytes(build, builder, tmp_path, monkeypatch):
    runs = write_seeds(tmp_path / "runs")
    build(runs)
    elsewhere = tmp_path / "far" / "away"
    moved = [shutil.copytree(runs / f"seed-{seed}", elsewhere / name) for seed, name in enumerate("cba", 1)]
    for path in elsewhere.rglob("*"):
        path.chmod(0o700)
        os.utime(path, (12345, 12345))
    builder("other7", "tower7", "/srv/accounts/other7")
    monkeypatch.chdir(elsewhere)
    monkeypatch.setattr("time.time", lambda: 4e9)
    umask = os.umask(0o077)
    try:
        assert build("a", *moved, moved[0] / "attempt-1/run.json", output="again").code == 0
    finally:
        os.umask(umask)
    assert tree(tmp_path / "again") == tree(tmp_path / "out")


def test_adding_to_a_release_in_steps_is_as_adding_at_once(build, tmp_path):
    runs = write_seeds(tmp_path / "runs")
    build(runs, output="at-once")
    build(runs / "seed-1", runs / "seed-2")
    result = build(runs, data=tmp_path / "out").json
    assert (result["added_runs"], result["duplicate_runs"]) == (1, 2)
    assert tree(tmp_path / "out") == tree(tmp_path / "at-once")
    build(tmp_path / "out", tmp_path / "at-once", output="joined")
    assert tree(tmp_path / "joined") == tree(tmp_path / "out")


@pytest.mark.parametrize("other", [{"peak_mib": 100}, {"log": "ok\n"}])
def test_two_different_runs_under_one_id_are_refused(build, tmp_path, other):
    result = build(write_run(tmp_path / "a", "run-1"), write_run(tmp_path / "b", "run-1", **other))
    assert result.code == 2 and "with other files" in result.err and str(tmp_path / "b") in result.err
    assert not (tmp_path / "out").exists()


def test_what_is_no_gpu_data_is_left_out(build, tmp_path):
    write_run(tmp_path / "runs/cpu", "run-cpu", rehearsal=True)
    plain, going = (write_run(tmp_path / "runs" / name, f"run-{name}") for name in ("plain", "going"))
    for folder, change in ((plain, {"job": None}), (going, {"ended_at": None})):
        (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | change))
    with locked(going / "log.txt", pytest.fail):
        result = build(tmp_path / "runs").json
    assert result["added_runs"] == 0 and result["manifest_entries"] == build().json["manifest_entries"]
    assert [note.split(" ", 1)[1] for note in result["notes"]] == [
        f"{why}, and was left out."
        for why in ("is a CPU rehearsal", "is still running", "ran a plain command")
    ]


TABLE = """\
run_id,model_id,workload,accelerator,gpu_count,actor_micro_batch,vllm_gpu_memory_utilization,seed,state,\
observed_peak_mib,hostname,note
t1,Qwen/Qwen2.5-3B-Instruct,gsm8k,A100-40GB,2,4,0.5,1,within_margin,{},gpu-017,see /home/adalove/a on gpu-018
"""


def test_a_run_table_is_scrubbed_whatever_its_file_is_called(build, tmp_path):
    for name in ("adalove", "b"):
        (tmp_path / f"{name}.csv").write_text(TABLE.format(30000))
        build(tmp_path / f"{name}.csv", output=name)
    (run,) = (run for run in load_dataset(tmp_path / "b").runs if run.run_id == "t1")
    assert run.details == {"hostname": "<host>", "note": "see ~/a on <host>"}
    assert tree(tmp_path / "adalove") == tree(tmp_path / "b")
    (tmp_path / "b.csv").write_text(TABLE.format(40000))
    assert "t1 is within_margin at 40,000 MiB" in build(tmp_path / "b.csv").err
    assert "with another job or outcome" in build(tmp_path / "b.csv", tmp_path / "adalove.csv").err


def test_the_study_s_own_runs_are_not_added_again(cli, shared, tmp_path):
    result = cli(
        "release", "build", "-o", tmp_path, shared / "rlvrambench/panels/decision.csv", "--json"
    ).json
    assert (result["runs"], result["contributed_runs"], result["duplicate_runs"]) == (1480, 0, 48)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "no such file or folder"),
        (["empty"], "holds no run"),
        (["--name", "../up"], "must be up to 100 letters"),
        (["--repo", "nobody"], "owner/name"),
        (["--source-commit", "abc"], "40 hexadecimal"),
        (["--output", "notes"], "they would be lost: mine.txt"),
        (["--output", "notes/mine.txt"], "is a file"),
        (["--output", "release"], "they would be lost: mine.txt"),
        (["run", "--output", "run/inside"], "which is being released"),
        (["--data", "notes/mine.txt"], "must be a release's folder"),
        (["--data", "release"], "does not verify"),
    ],
)
def test_bad_input_changes_nothing(build, release, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run", "run-1")
    for name in ("empty", "notes"):
        (tmp_path / name).mkdir()
    for folder in (tmp_path / "notes", release):
        (folder / "mine.txt").write_text("keep me")
    before = tree(tmp_path)
    result = build(*arguments)
    assert result.code == 2 and message in result.err
    assert tree(tmp_path) == before


def test_the_current_folder_takes_a_release_only_while_it_is_empty(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert build(output=".").code == 0 and verify_release(".").passed
    assert "cannot be replaced in one step" in build(output=".").err


@pytest.mark.parametrize("step", ["build.write_archive", "build.release_files", "folders._swap"])
def test_an_interrupted_build_leaves_the_earlier_release(build, release, tmp_path, monkeypatch, step):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    before = tree(tmp_path)
    monkeypatch.setattr(f"vrambench.release.{step}", interrupt)
    assert build("--name", "next", output="release").code != 0
    assert tree(tmp_path) == before


KILLED = """
import os, pathlib, signal, sys
from vrambench.release import folders
def die(*_): os.kill(os.getpid(), signal.SIGKILL)
folders._exchange = lambda *_: False
rename = pathlib.Path.rename
pathlib.Path.rename = lambda path, to: die() if path.name == sys.argv[2] else rename(path, to)
with folders.replacing_folder(pathlib.Path(sys.argv[1])) as draft:
    (draft.folder / "half").touch()
"""


@pytest.mark.parametrize("before_moving", ["release", "new"])
def test_the_next_writer_recovers_from_a_killed_one(release, tmp_path, before_moving):
    """Where folders cannot be exchanged, as on NFS, there is a moment between two renames."""
    before = tree(tmp_path)
    killed = subprocess.run([sys.executable, "-c", KILLED, release, before_moving], check=False)
    assert killed.returncode == -signal.SIGKILL and release.exists() == (before_moving == "release")
    with pytest.raises(ZeroDivisionError), folders.replacing_folder(release):
        raise ZeroDivisionError
    assert tree(tmp_path) == before


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_is_replaced_whole_by_one_writer_at_a_time(
    build, release, tmp_path, monkeypatch, can_exchange
):
    if not can_exchange:
        monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    with folders.replacing_folder(release) as draft:
        (draft.folder / "new").write_text("text")
        assert "another process is writing" in build(output="release").err
    assert tree(tmp_path) == {"release/new": b"text"}
