import json
import shutil
from dataclasses import replace

import pytest

from tests.release.conftest import SAMPLE
from tests.release.evidence import LOG, OOM, SECRETS, run_slots, tree, write_study
from vrambench import logs
from vrambench.dataset.load import load_dataset
from vrambench.files.locations import bundled
from vrambench.release import build as building
from vrambench.release.archive import Member
from vrambench.release.manifest import FileHash
from vrambench.release.verify import verify_release
from vrambench.study.ledger import NoRun, SlotLaunch
from vrambench.study.opening import open_study
from vrambench.study.seal import Code
from vrambench.study.verifying import check_study


def statuses(folder):
    return {check.name: check.status for check in verify_release(folder).checks if "trial" in check.name}


def unpacked(cli, tmp_path):
    cli("release", "extract", tmp_path / "out", "-o", tmp_path / "x")
    (folder,) = (tmp_path / "x/evidence/studies").glob("trial-*")
    return folder


def test_a_study_keeps_its_seal_and_its_original_hashes(build, cli, tmp_path):
    folder = write_study(tmp_path / "study")
    (folder / "notes.txt").write_text("private")
    study, built = open_study(folder), build(folder, folder / "runs").json
    assert (built["added_runs"], built["duplicate_runs"], built["trial_counts"]) == (3, 3, study.counts)
    assert built["trial_prediction_seal_sha256"] == study.seal.sha256
    assert built["trial_execution_commits"] == dict.fromkeys(study.matrix.slot, "c" * 40)
    assert statuses(tmp_path / "out") == {"study trial": "passed", "study trial, originals": "noted"}
    assert cli("release", "verify", tmp_path / "out", "--strict").code == 0

    copy = unpacked(cli, tmp_path)
    released, original = tree(copy), tree(folder)
    assert [secret for secret in SECRETS if secret in b"".join(released.values())] == []
    assert "notes.txt" not in released
    listed = json.loads((tmp_path / "out/manifest.json").read_text())["files"]
    for name, data in released.items():
        entry = listed[f"evidence/studies/{copy.name}/{name}"]
        assert entry.get("original_sha256", entry["sha256"]) == FileHash.of(original[name]).sha256
        assert data == original[name] or name.startswith("runs/")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_home_path_in_the_design_is_removed_too(build, cli, tmp_path, encoding):
    (model := tmp_path / "fitted.bin").write_bytes(b"\0/home/adalove")
    folder = write_study(tmp_path / "s", slots=1, model="/home/adalove/q", models=[model], saved_as=encoding)
    built = build(folder).json
    assert built["trial_withheld_files"] == ["sealed/models/guess/fitted.bin"]
    assert statuses(tmp_path / "out")["study trial"] == "passed"
    assert b"adalove" not in b"".join(tree(unpacked(cli, tmp_path)).values()).replace(b"\0", b"")


def test_a_name_in_the_ledger_costs_the_chain_and_verify_says_so(build, cli, tmp_path):
    folder = write_study(tmp_path / "study", slots=2)
    ledger = check_study(folder).ledger()
    ledger.append(SlotLaunch("trial-c2-s3", "gpu", "local", Code("0.1.0", "0" * 64)))
    assert "whose end is not on record: trial-c2-s3" in build(folder).err
    ledger.append(NoRun("trial-c2-s3", True, "/home/adalove/data is missing"))
    assert build(folder).code == 0
    found = statuses(tmp_path / "out")
    assert (found["study trial"], found["study trial, chain"]) == ("passed", "noted")
    assert cli("release", "verify", tmp_path / "out", "--strict").code == 0
    assert b"adalove" not in b"".join(tree(unpacked(cli, tmp_path)).values())


def test_a_name_in_a_sealed_id_is_refused_unless_it_is_kept(build, tmp_path):
    folder = write_study(tmp_path / "study", name="adalove", slots=1)
    assert "adalove-c2-s1 holds a user or host name" in build(folder).err
    assert build(folder, "--keep", "adalove").json["adalove_counts"]["eligible_processes"] == 1


def test_strict_asks_only_for_the_files_that_a_release_names(build, cli, tmp_path):
    folder = write_study(tmp_path / "study", slots=1)
    assert cli("release", "export", "-o", tmp_path / "tables", "--data", SAMPLE, folder).code == 0
    assert cli("release", "verify", tmp_path / "tables", "--strict").code == 0
    (tmp_path / "out" / build(folder).json["archive"]["path"]).unlink()
    assert statuses(tmp_path / "out") == {"study trial": "skipped"}
    assert cli("release", "verify", tmp_path / "out", "--strict").code == 1


def test_the_variables_in_an_earlier_release_are_not_passed_on(build, cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("vrambench.study.sealing.refuse_secrets", lambda *_: None)
        patch.setattr("vrambench.release.contributions.STORED_VARIABLES", {"JUDGE"})
        patch.setattr("vrambench.release.scrub.STORED_VARIABLES", {"JUDGE"})
        fields = {"variables": {"JUDGE": "opensesame-2"}, "log": f"{LOG}as opensesame-2\n"}
        build(write_study(tmp_path / "study", slots=1, **fields), output="earlier")
    assert build(data=tmp_path / "earlier").code == 0
    assert cli("release", "verify", tmp_path / "out", "--strict").code == 0
    assert b"opensesame" not in b"".join(tree(unpacked(cli, tmp_path)).values())


def test_the_variables_that_an_earlier_version_sealed_are_not_released(build, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("vrambench.study.sealing.refuse_secrets", lambda *_: None)
    variables = {"WANDB_KEY": "opensesame-1", "JUDGE": "opensesame-2", "VLLM_USE_V1": "1"}
    log = f"{LOG}as opensesame-1 and opensesame-2\n"
    fields = {"log": log, "command": ("train", "--hf-auth", "opensesame-3")}
    assert build(write_study(tmp_path / "study", slots=1, variables=variables, **fields)).code == 0
    assert cli("release", "verify", tmp_path / "out", "--strict").code == 0
    released = tree(unpacked(cli, tmp_path))
    assert b"opensesame" not in b"".join(released.values())
    assert json.loads(released["protocol.json"])["jobs"][0]["variables"]["VLLM_USE_V1"] == "1"


def test_an_altered_study_is_refused(build, tmp_path):
    folder = write_study(tmp_path / "study", slots=1)
    path = folder / "sealed/predictions/guess.jsonl"
    path.write_text(path.read_text().replace("within_margin", "above_margin"))
    result = build(folder)
    assert result.code == 2 and "was edited after the seal" in result.err


@pytest.mark.parametrize("claims_scrubbing", [False, True])
def test_a_prediction_edited_inside_a_release_does_not_pass(build, tmp_path, monkeypatch, claims_scrubbing):
    def forging(path, members):
        (name,) = (name for name in members if "trial-" in name and name.endswith("guess.jsonl"))
        edited = members[name].content.read_bytes().replace(b"within_margin", b"above_margin")
        return honest(path, members | {name: Member(edited, "0" * 64 if claims_scrubbing else None)})

    honest = building.write_archive
    monkeypatch.setattr(building, "write_archive", forging)
    build(write_study(tmp_path / "study", slots=1))
    assert (
        "guess.jsonl was not made from the file that was sealed" in verify_release(tmp_path / "out").failures
    )


def test_a_version_that_reads_logs_otherwise_still_verifies_it(build, tmp_path, monkeypatch):
    build(write_study(tmp_path / "study", log=LOG + OOM))
    diagnose = logs.diagnose_file
    monkeypatch.setattr(logs, "diagnose_file", lambda p: replace(diagnose(p), outcome=logs.Outcome.HOST_OOM))
    assert open_study(tmp_path / "study").counts["eligible_processes"] == 0
    assert verify_release(tmp_path / "out").passed


def test_a_rehearsed_study_has_no_rows(build, tmp_path):
    built = build(write_study(tmp_path / "study", slots=1, rehearsal=True)).json
    assert (built["added_runs"], built["trial_rehearsal"], built["trial_gpu_hours"]) == (0, True, 0)
    assert "CPU rehearsal" in built["notes"][0] and statuses(tmp_path / "out")["study trial"] == "passed"
    assert load_dataset(tmp_path / "out") == load_dataset(SAMPLE)


def test_a_study_that_went_on_replaces_its_earlier_copy_but_a_fork_does_not(build, tmp_path):
    folder = write_study(tmp_path / "study", slots=1)
    early, fork = (shutil.copytree(folder, tmp_path / name) for name in ("early", "fork"))
    build(folder)
    run_slots(folder, [1, 2])
    assert build(folder, data=tmp_path / "out").json["trial_counts"]["resolved_configurations"] == 1
    build(folder, early, output="at-once")
    assert tree(tmp_path / "out") == tree(tmp_path / "at-once") and verify_release(tmp_path / "out").passed
    assert "ledgers that part ways" in build(folder, run_slots(fork, [1])).err


def test_studies_of_one_name_are_never_pooled(build, tmp_path):
    built = build(*(write_study(tmp_path / name, slots=2) for name in "ab")).json
    assert len([name for name in built["studies"] if name.startswith("trial_")]) == 2
    added = [
        each for each in load_dataset(tmp_path / "out").configurations if each.study.startswith("trial-")
    ]
    assert [(each.state, len(each.runs)) for each in added] == [("unresolved", 2)] * 2
    assert verify_release(tmp_path / "out").passed


def test_the_shipped_designs_add_no_run(cli, tmp_path):
    built = cli("release", "build", "-o", tmp_path, bundled("protocols"), "--json").json
    sealed = sorted(path.parent.name.replace("-", "_") for path in bundled("protocols").glob("*/seal.json"))
    assert (built["runs"], built["studies"], len(built["notes"])) == (1480, sealed, 4)
