"""`protocol run`, `status` and `collect`, on a stand-in for the GPUs."""

import json
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.study import machine as ends
from tests.study.conftest import GRID, edit_json, ledger_of, snapshot
from tests.study.machine import write_attempt
from vrambench.dataset.model import assemble
from vrambench.errors import InputError
from vrambench.measure.isolation import locked
from vrambench.spec import State
from vrambench.study.accounting import due_slots
from vrambench.study.design import Replacing
from vrambench.study.ledger import Attempt, SlotLaunch
from vrambench.study.matrix import Slot
from vrambench.study.opening import open_study
from vrambench.study.running import StudyRunOptions, next_requests
from vrambench.study.seal import this_code
from vrambench.study.verifying import check_study

ONE, TWO, THREE = (f"est-qwen25-3b-gsm8k-c2-s{seed}" for seed in (151, 152, 153))


def launch_and_die(folder):
    """The request of a runner that was killed just after it wrote its launch."""
    (request,) = next_requests(folder, StudyRunOptions())
    check_study(folder).ledger().append(SlotLaunch(request.output.name, "gpu", "local", this_code()))
    return request


def test_an_unsealed_or_altered_study_does_not_run(protocol, design, machine):
    assert "not sealed" in protocol("run", design, code=2).err
    protocol("seal", design)
    edit_json(design / "protocol.json", lambda it: it.update(margin_mib=0))
    assert "margin_mib was 2048 and is 0" in protocol("run", design, code=2).err
    assert not machine.ran


def test_it_resumes_and_each_run_names_its_seal(protocol, sealed, machine):
    assert protocol("run", sealed, "--limit", 1, "--json").json["progress"]["pending"] == 2
    protocol("run", sealed, "--only", "s153")
    protocol("run", sealed)
    assert protocol("run", sealed, "--json").json["new_attempts"] == 0
    assert machine.ran == [ONE, THREE, TWO]
    record = json.loads((sealed / "runs" / TWO / "attempt-1" / "run.json").read_text())
    seal = json.loads((sealed / "seal.json").read_text())["sha256"]
    assert (record["seed"], record["provenance"]["seal_sha256"]) == (152, seal)
    assert record["provenance"]["execution_commit"] == this_code().commit
    entries = ledger_of(sealed)
    assert [entry["previous_sha256"] for entry in entries] == [
        seal,
        *(entry["sha256"] for entry in entries[:-1]),
    ]
    assert "matches no slot" in protocol("run", sealed, "--only", "c9", code=2).err


def test_the_ledger_only_grows(protocol, sealed, machine):
    before = b""
    for arguments in (
        ("run", "--limit", 1),
        ("collect",),
        ("amend", "--reason", "x"),
        ("run",),
        ("collect",),
    ):
        protocol(arguments[0], sealed, *arguments[1:])
        now = (sealed / "ledger.jsonl").read_bytes()
        assert now.startswith(before) and len(now) > len(before)
        before = now


def test_a_machine_that_cannot_run_it_leaves_no_trace(protocol, sealed, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    before = snapshot(sealed)
    protocol("run", sealed, code=2)
    (planned,) = protocol("run", sealed, "--dry-run", "--executor", "slurm", "--json").json["runs"]
    assert "++data.seed=151" in planned["command"] and planned["sbatch"]["gres"] == "gpu:2"
    assert snapshot(sealed) == before


def test_only_setup_failures_are_replaced_and_only_so_often(protocol, sealed, machine):
    machine.script = {"s151": [ends.LOSES_SAMPLER], "s152": [ends.OUT_OF_MEMORY], "s153": [ends.CRASHES]}
    protocol("run", sealed)
    assert machine.ran == [ONE, ONE, TWO, THREE]
    protocol("amend", sealed, "per_slot=2", "--reason", "the sampler is mended")
    assert protocol("status", sealed, "--json").json["progress"]["to_replace"] == 1
    protocol("run", sealed)
    assert Counter(machine.ran) == {ONE: 3, TWO: 1, THREE: 1}


def test_a_run_stopped_after_it_ran_out_of_memory_is_not_tried_again(protocol, sealed, machine):
    machine.script = {"s151": [ends.Ends(40000, ends.OOM, -15, "interrupted"), ends.FITS]}
    protocol("run", sealed)
    protocol("run", sealed)
    assert machine.ran == [ONE, TWO, THREE]
    score = protocol("collect", sealed, "--json").json["scores"]["always_approve"]
    assert (score["queries"], score["approved_unresolved_known_memory_failure"]) == (0, 1)


@given(
    kinds=st.lists(st.sampled_from([None, "gpu_lost", "exception", "interrupted"]), max_size=30),
    rules=st.builds(Replacing, st.integers(0, 3), st.integers(0, 4), resume_interrupted=st.booleans()),
    at_once=st.integers(1, 4),
)
def test_replacements_stay_within_their_limits(kinds, rules, at_once):
    slots, attempts = [Slot(f"s{n}", "c", n) for n in range(4)], []
    endings = iter(kinds)
    while due := list(due_slots(slots, attempts, rules))[:at_once]:
        for slot in due:
            kind = next(endings, None)
            state = State.UNRESOLVED if kind else State.WITHIN_MARGIN
            attempts.append(Attempt(slot.slot_id, 1, "", "", state, False, 0, {}, kind))
    replaced = [[a.failure_kind for a in attempts if a.slot_id == slot.slot_id][:-1] for slot in slots]
    assert {attempt.slot_id for attempt in attempts} == {slot.slot_id for slot in slots}
    allowed = {"gpu_lost", "interrupted"} if rules.resume_interrupted else {"gpu_lost"}
    assert all(set(own) <= allowed and own.count("gpu_lost") <= rules.per_slot for own in replaced)
    assert sum(own.count("gpu_lost") for own in replaced) <= rules.in_all


def test_it_stops_when_the_gpu_hours_are_spent(protocol, sealed, machine):
    protocol("amend", sealed, f"max_gpu_hours={3 * ends.SECONDS / 3600}", "--reason", "a budget")
    assert "max_gpu_hours" in protocol("run", sealed, "--json", code=1).json["stopped"]
    protocol("run", sealed, code=1)
    assert machine.ran == [ONE, TWO]
    protocol("amend", sealed, "max_gpu_hours=none", "--reason", "more budget")
    protocol("run", sealed)
    assert machine.ran == [ONE, TWO, THREE]


def test_it_stops_when_runs_keep_ending_unresolved(protocol, machine, tmp_path):
    protocol("new", tmp_path, *GRID, "--config", "c1,c2")
    protocol("seal", tmp_path)
    machine.script = {"est": [ends.CRASHES]}
    assert "3 attempts in a row were unresolved" in protocol("run", tmp_path, code=1).out
    machine.script = {}
    assert protocol("run", tmp_path, "--json").json["new_attempts"] == 3


def test_ctrl_c_is_recorded_and_the_slot_resumed(protocol, cli, sealed, machine):
    def interrupt(request):
        write_attempt(request, ends.INTERRUPTED)
        raise KeyboardInterrupt

    machine.script = {"s152": [interrupt, interrupt, ends.FITS]}
    for _ in range(2):
        assert cli("protocol", "run", sealed).code != 0
        protocol("verify", sealed)
    protocol("run", sealed)
    results = protocol("collect", sealed, "--json").json
    assert (results["counts"]["completed_processes"], results["recorded_attempts"]) == (3, 5)


def test_what_is_always_cut_short_does_not_loop(protocol, sealed, machine):
    machine.script = {"s151": [ends.INTERRUPTED]}
    protocol("run", sealed)
    assert machine.ran == [ONE, TWO, THREE]


@pytest.mark.parametrize("then", ["run", "collect"])
def test_a_run_whose_runner_was_killed_is_recorded_later(protocol, sealed, machine, then):
    write_attempt(launch_and_die(sealed), ends.OUT_OF_MEMORY)
    assert "not yet on record" in protocol("verify", sealed).out
    protocol(then, sealed)
    assert ONE not in machine.ran
    assert open_study(sealed).slots[0].state is State.MEMORY_FAILURE


def test_a_run_that_is_still_going_is_left_alone(protocol, sealed, machine):
    stored = write_attempt(launch_and_die(sealed))
    edit_json(stored.folder / "run.json", lambda it: it.update(ended_at=None))
    with locked(stored.folder / "log.txt", print):
        assert protocol("run", sealed, "--json").json["progress"]["running"] == 1
    assert machine.ran == [TWO, THREE]
    assert protocol("collect", sealed, "--json").json["counts"]["completed_processes"] == 3


def test_a_run_that_was_thrown_away_leaves_a_trace(protocol, sealed, machine):
    request = launch_and_die(sealed)
    shutil.rmtree(write_attempt(request, ends.OUT_OF_MEMORY).folder)
    counts = protocol("collect", sealed, "--json").json["counts"]
    assert (counts["unknown_launch_status_processes"], counts["known_launched_processes"]) == (1, 0)
    protocol("run", sealed)
    assert f"lost or never began: {ONE}" in protocol("verify", sealed).out


def test_a_runner_killed_before_its_job_began_does_no_harm(protocol, sealed, machine):
    folder = launch_and_die(sealed).output / "attempt-1"
    folder.mkdir(parents=True)
    (folder / "log.txt").touch()
    protocol("run", sealed)
    assert protocol("verify", sealed, "--json").json["attempts"] == 3


def test_a_launch_that_is_refused_is_not_counted_as_one(protocol, sealed, machine):
    def refuse(request):
        raise InputError("Slurm refused the job.")

    machine.script = {"s152": [refuse]}
    protocol("run", sealed, "--executor", "slurm", code=2)
    counts = open_study(sealed).counts
    assert (counts["known_launched_processes"], counts["unknown_launch_status_processes"]) == (1, 0)
    assert ledger_of(sealed)[-1]["no_run"] == {
        "slot_id": THREE,
        "refused": True,
        "reason": "Slurm refused the job.",
    }


def test_slurm_gets_batches(protocol, sealed, machine):
    assert "no effect" in protocol("run", sealed, "--at-once", 2, code=2).err
    protocol("run", sealed, "--executor", "slurm", "--at-once", 2)
    assert machine.batches == [2, 1]
    protocol("verify", sealed)


def test_one_runner_at_a_time_but_amendments_reach_it(protocol, sealed, machine):
    def meanwhile(request):
        stored = write_attempt(request)
        assert "another process" in protocol("run", sealed, code=2).err
        protocol("amend", sealed, "timeout_s=77", "--reason", "meanwhile")
        return stored

    machine.script = {"s151": [meanwhile]}
    protocol("run", sealed)
    assert [request.timeout_s for request in machine.requests] == [3600, 77, 77]
    protocol("verify", sealed)


def test_a_rehearsal_is_marked_and_never_mixed_with_gpu_runs(protocol, sealed, machine):
    protocol("run", sealed, "--device", "cpu", "--limit", 1)
    assert "never mixes" in protocol("run", sealed, code=2).err
    study = open_study(sealed)
    assert study.rehearsal and study.runs[0].details["rehearsal"] and study.gpu_hours == 0


def test_collect_accounts_for_every_slot_and_scores_only_labels(protocol, finished):
    results = protocol("collect", finished, "--json").json
    assert results == json.loads((finished / "results.json").read_text())
    assert list(results["counts"].values()) == [12, 0, 4, 10, 6, 2, 12, 0, 3, 1]
    assert results["recorded_attempts"] == 13
    assert results["gpu_hours"] == pytest.approx(13 * 2 * ends.SECONDS / 3600, abs=1e-6)
    labels = ["within_margin", "above_margin", "memory_failure", "unresolved"]
    assert [row["state"] for row in results["configurations"]] == labels
    bold, mine = results["scores"]["always_approve"], results["scores"]["mine"]
    assert (bold["queries"], bold["correct_three_state"], bold["approved"]) == (3, 1, 3)
    assert (bold["approved_memory_failure"], bold["approved_above_margin"]) == (1, 1)
    assert bold["approved_unresolved_configurations"] == ["est-qwen25-3b-gsm8k-c4"]
    assert bold["approved_unresolved_known_memory_failure"] == 1
    assert (mine["queries"], mine["correct_three_state"], mine["approved_unresolved"]) == (3, 3, 0)
    assert (mine["peaks"]["mean_absolute_error_mib"], mine["peaks"]["worst_underestimate_mib"]) == (750, 1000)
    assert "always_approve approved 1 unresolved configuration" in protocol("collect", finished).out


def test_collecting_again_changes_nothing_and_mends_the_results(protocol, finished):
    before = snapshot(finished)
    (finished / "results.json").write_text("{}")
    protocol("collect", finished)
    assert snapshot(finished) == before


def test_outcomes_come_from_the_evidence_and_not_from_the_record(protocol, sealed, machine):
    def flattering(request):
        stored = write_attempt(request, ends.OUT_OF_MEMORY)
        edit_json(stored.folder / "run.json", lambda it: it.update(state="within_margin", failure_kind=None))
        return stored

    machine.script = {"s151": [flattering]}
    protocol("run", sealed)
    assert f"{ONE} was recorded as within_margin; it is now memory_failure" in protocol("collect", sealed).out
    assert open_study(sealed).configurations[0].state is State.MEMORY_FAILURE


def test_a_run_of_another_job_is_reported_and_kept_apart(protocol, sealed, machine):
    def upgraded(request):
        stored = write_attempt(request)
        edit_json(stored.folder / "run.json", lambda it: it["job"]["versions"].update(vllm="9.9"))
        return stored

    machine.script = {"s153": [upgraded]}
    protocol("run", sealed)
    assert "1 run differed from the job that was predicted: versions.vllm" in protocol("collect", sealed).out
    assert len(assemble(open_study(sealed).runs).configurations) == 2


def test_stopping_early_gives_no_label_and_screens_give_none(protocol, machine, tmp_path):
    protocol("new", tmp_path, *GRID, "--config", "c2", "--seed", "1,2,3,4", "--screen-seed", 9)
    protocol("seal", tmp_path)
    machine.script = {"s9": [ends.OUT_OF_MEMORY]}
    protocol("run", tmp_path, "--limit", 4)
    assert "No attempt is on record for 1 of 5 slots" in protocol("collect", tmp_path).out
    assert open_study(tmp_path).configurations[0].state is State.UNRESOLVED
    protocol("run", tmp_path)
    assert open_study(tmp_path).configurations[0].state is State.WITHIN_MARGIN


def test_pairs_run_back_to_back_and_are_compared(protocol, machine, tmp_path):
    protocol("new", tmp_path, *GRID, "--config", "c2", "--gpus", "2,4")
    protocol("seal", tmp_path)
    machine.script = {"s153-4gpu": [ends.CRASHES], "4gpu": [ends.Ends(28000)]}
    protocol("run", tmp_path)
    assert [name[-6:] for name in machine.ran[:4]] == ["1-2gpu", "1-4gpu", "2-4gpu", "2-2gpu"]
    pairs = protocol("collect", tmp_path, "--json").json["pairs"]
    assert [pair["last_minus_first_peak_mib"] for pair in pairs] == [-2000, -2000, None]


def test_status_shows_each_slot(protocol, finished):
    out = protocol("status", finished, "--slots").out
    assert "Progress: 12 done." in out and "est-qwen25-3b-gsm8k-c4-s153" in out and "39.94" in out
