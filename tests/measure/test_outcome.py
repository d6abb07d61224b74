"""The rules from evidence to outcome."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.measure.evidence import OOM, study_job, write_run, write_trace
from vrambench.measure.store import load_run, rebuild_outcome
from vrambench.spec import Stage


def verdict(folder):
    outcome = rebuild_outcome(folder)
    return outcome.state.value, outcome.failure_kind


def others(*sizes):
    return [("others", {"device": 0, "used_mib": mib or 0, "processes": int(mib != 0)}) for mib in sizes]


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        ({"peak_mib": 38912}, ("within_margin", None)),
        ({"peak_mib": 38913}, ("above_margin", None)),
        ({"peak_mib": 40960}, ("above_margin", None)),
        ({"steps_done": 1}, ("unresolved", "incomplete")),
        ({"steps_done": 0, "job": None, "steps": None}, ("within_margin", None)),
        ({"job": study_job(**{"schedule.checkpoint": True})}, ("unresolved", "incomplete")),
        ({"code": 1, "peak_mib": 40960}, ("unresolved", "exit_status")),
        ({"code": -9}, ("unresolved", "killed")),
        ({"code": 1, "log": OOM}, ("memory_failure", "torch_oom")),
        ({"steps_done": 1, "log": OOM}, ("memory_failure", "torch_oom")),
        ({"cause": "timeout", "code": -15}, ("unresolved", "timeout")),
        ({"cause": "timeout", "code": 0}, ("unresolved", "timeout")),
        ({"cause": "timeout", "code": -15, "log": OOM}, ("memory_failure", "torch_oom")),
        ({"cause": "interrupted", "log": OOM}, ("unresolved", "interrupted")),
        ({"nodes": 2}, ("unresolved", "broken_evidence")),
        ({"events": others(300, 400)}, ("within_margin", None)),
        ({"events": others(0, 900), "code": 1, "log": OOM}, ("unresolved", "other_process")),
        ({"events": others(0, None)}, ("unresolved", "other_process")),
    ],
)
def test_the_rules(tmp_path, evidence, expected):
    assert verdict(write_run(tmp_path, **evidence)) == expected


def test_only_a_gpu_message_makes_a_memory_failure(shared, tmp_path):
    with (shared / "inputs/logs/expected.csv").open() as rows:
        for row in csv.DictReader(rows):
            log = (shared / "inputs/logs" / row["file"]).read_text().encode("ascii", "replace").decode()
            state, _ = verdict(write_run(tmp_path / row["file"], log=log, code=1))
            assert state == ("memory_failure" if row["outcome"] == "memory_failure" else "unresolved"), row


def test_a_job_becomes_a_run(tmp_path):
    provenance = {"study": "mine", "configuration_id": "cfg-1", "seal": {"sha256": "ab", "note": None}}
    stored = load_run(write_run(tmp_path, code=1, log=OOM, seed=151, provenance=provenance))
    run = stored.run
    assert (run.study, run.configuration_id, run.seed, run.job) == ("mine", "cfg-1", 151, study_job())
    assert run.stage_peaks_mib == {Stage.INITIALIZING: 500, Stage.ROLLOUT: 30000, Stage.ACTOR_UPDATE: 800}
    assert run.terminal_stage is Stage.ACTOR_UPDATE
    assert stored.record.lengths.mean_response == 150
    assert stored.record.provenance == provenance


def test_the_stored_outcome_has_no_say(tmp_path):
    path = write_run(tmp_path, code=1, log=OOM) / "run.json"
    edited = json.loads(path.read_text()) | {"state": "within_margin", "observed_peak_mib": 1, "exit_code": 0}
    path.write_text(json.dumps(edited))
    assert verdict(tmp_path) == ("memory_failure", "torch_oom")
    assert rebuild_outcome(tmp_path).observed_peak_mib == 30000


def test_a_stalled_sampler_voids_the_run(tmp_path):
    write_trace(write_run(tmp_path), [(100.0, (1, 1)), (106.0, (1, 1))])
    assert verdict(tmp_path) == ("unresolved", "broken_evidence")


def test_a_stage_between_two_samples_has_no_peak(tmp_path):
    write_trace(write_run(tmp_path), [(100.05, (9, 9)), (100.35, (1, 1))])
    assert [stage.peak_mib for stage in rebuild_outcome(tmp_path).stages.values()] == [9, None, 1]


EVIDENCE = ["trace.csv", "marks.jsonl", "log.txt", "exit.json"]


@pytest.mark.parametrize("name", EVIDENCE)
def test_missing_evidence_is_unresolved(tmp_path, name):
    (write_run(tmp_path, code=1, log=OOM) / name).unlink()
    assert verdict(tmp_path)[0] == "unresolved"


@given(name=st.sampled_from(EVIDENCE), share=st.floats(0, 1), junk=st.binary(max_size=20))
def test_evidence_that_is_cut_short_never_completes(tmp_path, name, share, junk):
    path = write_run(tmp_path, log="some output\n") / name
    whole = path.read_bytes()
    path.write_bytes(whole[: int(share * (len(whole) - 2))])
    assert verdict(tmp_path)[0] == "unresolved"
    path.write_bytes(path.read_bytes() + junk + whole[-40:])
    assert verdict(tmp_path)[0] != "memory_failure"
