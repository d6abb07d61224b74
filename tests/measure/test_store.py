"""Finding, loading and resuming runs, and keeping secrets out of them."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.measure.evidence import OOM, study_job, write_run
from vrambench.errors import InputError
from vrambench.measure.campaign import standing_attempt
from vrambench.measure.request import Request
from vrambench.measure.secrets import hide, secret_values
from vrambench.measure.store import find_runs, gpu_runs, load_run, rebuild_outcome

SAMPLE = Path(__file__).parents[1] / "samples" / "run"


def test_the_first_format_still_opens_and_rebuilds():
    stored = load_run(SAMPLE / "run.json")
    assert (stored.record.state, stored.record.rehearsal, stored.record.last_step) == (
        "within_margin",
        True,
        2,
    )
    assert stored.run.job.id == json.loads((SAMPLE / "run.json").read_text())["job_id"]
    assert rebuild_outcome(SAMPLE) == stored.record.outcome


def test_nothing_is_counted_twice_and_only_gpu_jobs_are_data(tmp_path):
    real = write_run(tmp_path / "real")
    write_run(tmp_path / "rehearsal", rehearsal=True)
    write_run(tmp_path / "plain", job=None, steps=None)
    shutil.copytree(real, tmp_path / "a-copy")
    (tmp_path / "real" / "loop").symlink_to(tmp_path)
    found = find_runs([tmp_path, real, real / "run.json"])
    assert len(found) == 3
    assert [run.run_id for run in gpu_runs(found)] == ["run-real"]


@pytest.mark.parametrize(
    ("change", "words"),
    [({"format_version": 2}, "Upgrade"), ({"state": "fine"}, "state"), ({"job": {"gpus": 1}}, "lacks")],
)
def test_a_bad_record_is_named(tmp_path, change, words):
    path = write_run(tmp_path) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=f"run.json.*{words}"):
        find_runs([tmp_path])


def test_a_folder_above_a_run_points_to_it(tmp_path):
    write_run(tmp_path / "attempt-1")
    with pytest.raises(InputError, match=r"Did you mean .*attempt-1"):
        load_run(tmp_path)


@pytest.mark.parametrize(
    ("evidence", "stands_for"),
    [
        ({}, {"never", "interrupted", "unresolved"}),
        ({"code": 1, "log": OOM}, {"never", "interrupted", "unresolved"}),
        ({"cause": "timeout"}, {"never", "interrupted"}),
        ({"cause": "interrupted"}, {"never"}),
        ({"request_id": "request1-other"}, set()),
    ],
)
def test_which_attempts_are_run_again(tmp_path, evidence, stands_for):
    request = Request(tmp_path, study_job(), seed=1)
    write_run(tmp_path / "attempt-1", **{"request_id": request.id} | evidence)
    policies = ("never", "interrupted", "unresolved", "always")
    assert {redo for redo in policies if standing_attempt(request, redo)} == stands_for


@given(st.lists(st.text(), max_size=3), st.none() | st.integers(0, 99), st.booleans())
def test_a_request_survives_its_journey(tmp_path, words, seed, with_job):
    job = study_job() if with_job else None
    request = Request(
        tmp_path, job, ("train", *words), seed, provenance={"slot": [seed]}, variables={"A": "b"}
    )
    assert Request.from_json(request.to_json()) == request


@given(st.text("abcdefghijklmnop0123456789-", min_size=8), st.text(max_size=20))
def test_a_secret_is_hidden_wherever_it_stands(secret, around):
    for variables, command in [({"MY_API_KEY": secret}, []), ({}, [f"+hub.token={secret}"])]:
        assert secret not in hide(around + secret + around, secret_values(variables, command))


def test_ordinary_settings_are_not_taken_for_secrets():
    command = ["--eos_token", "<|im_end|>", "max_tokens=12345678", "data.prompt_key=question"]
    assert secret_values({"TOKENIZERS_PARALLELISM": "false", "HF_TOKEN_PATH": "/some/where"}, command) == []
    assert hide("https://me:pw@host/x a@b", []) == "https://<hidden>@host/x a@b"
