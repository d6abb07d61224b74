import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.release.conftest import SAMPLE
from tests.release.evidence import tree
from vrambench.bench.benchmark import open_suite
from vrambench.dataset.load import load_dataset, locate
from vrambench.dataset.model import Dataset
from vrambench.dataset.write import write_dataset
from vrambench.files import locations
from vrambench.release.describe import Contents, describe_import
from vrambench.release.verify import verify_release
from vrambench.spec import State

REGENERATE = "run: vrambench release import DIR --output releases/rlvrambench --tasks tasks"


def statuses(folder):
    return {check.name: check.status for check in verify_release(folder).checks}


def test_the_bundled_release_verifies_in_full(cli):
    result = cli("release", "verify", "--strict", "--json")
    assert result.code == 0, REGENERATE
    assert {"file hashes", "counts", "labels", "baseline scores"} <= {
        c["name"] for c in result.json["checks"]
    }


def test_the_committed_files_are_current(cli, shared, tmp_path):
    """Parquet's bytes change with pyarrow, so the tables are compared by their content."""
    fresh, committed = tmp_path / "fresh", locate(None)
    published = shutil.copytree(shared / "rlvrambench", tmp_path / "published", copy_function=shutil.copyfile)
    (published / "panels").chmod(0o755)
    shutil.copyfile(shared / "rlvrambench-more/mi250x_7b.csv", published / "panels/mi250x_7b.csv")
    assert cli("release", "import", published, "--output", fresh).code == 0
    assert verify_release(fresh).passed
    dataset, suite = open_suite(fresh)
    current = (dataset, suite) == open_suite(None) and tree(fresh)["NOTICE"] == tree(committed)["NOTICE"]
    assert current, REGENERATE
    again = shutil.copytree(committed, tmp_path / "again")
    describe_import(again, Contents(dataset, suite), tmp_path / "tasks")
    assert tree(again) == tree(committed), REGENERATE


def test_the_bundled_release_verifies_as_a_wheel_lays_it_out(tmp_path, monkeypatch):
    data = tmp_path / "_data"
    for name in ("releases", "tasks"):
        shutil.copytree(locations.bundled(name), data / name)
    monkeypatch.setattr(locations, "_PACKAGE", tmp_path)
    assert set(statuses(None).values()) == {"passed"}
    copy = shutil.copytree(locate(None), tmp_path / "copy")
    (data / "tasks" / "zero_shot.json").write_text('{"format_version": 1, "tasks": []}')
    assert "tasks/zero_shot.json does not match" in verify_release(None).failures
    assert verify_release(copy).passed and statuses(copy)["baseline scores"] == "skipped"


def test_a_release_of_the_first_format_still_verifies_and_opens():
    found = statuses(SAMPLE)
    assert found.pop("study sample, originals") == "noted"
    assert set(found.values()) == {"passed"}
    assert {"archive", "counts", "labels", "baseline scores", "run records", "study sample"} <= found.keys()
    assert len(load_dataset(SAMPLE).runs) == 28


@pytest.mark.parametrize("name", tree(SAMPLE))
@settings(max_examples=20)
@given(place=st.floats(0, 1), mask=st.sampled_from([1, 0x20, 0x80]) | st.integers(1, 255))
def test_one_flipped_byte_anywhere_fails(release, cli, name, place, mask):
    data = bytearray(original := (SAMPLE / name).read_bytes())
    data[round(place * (len(data) - 1))] ^= mask
    (release / name).write_bytes(data)
    result = cli("release", "verify", release, "--json")
    (release / name).write_bytes(original)
    assert (result.code, result.json["status"]) == (1, "failed")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'\n  "release"', b'\n\t "release"', "was changed or damaged"),
        (b"\n", b"\r\n", "in its line ends"),
        (b'"format_version": 1', b'"format_version": 2', "Upgrade"),
        (b'"runs": 28', b'"runs": "28"', "not a valid release file: runs"),
    ],
)
def test_release_json_must_be_as_it_was_written(release, old, new, message):
    path = release / "release.json"
    path.write_bytes(path.read_bytes().replace(old, new))
    assert message in verify_release(release).failures


@pytest.mark.parametrize("name", sorted(tree(SAMPLE).keys() - {"README.md", "sample.tar.zst"}))
def test_a_missing_file_is_named(release, name):
    (release / name).unlink()
    assert name in verify_release(release).failures


def test_an_added_file_fails_but_a_hidden_one_does_not(release):
    (release / ".gitattributes").touch()
    assert verify_release(release).passed
    (release / "tasks" / "zero_shot.json").touch()
    assert "tasks/zero_shot.json is not in manifest.json" in verify_release(release).failures


def test_without_the_archive_it_says_what_was_not_checked(cli, release):
    (release / "sample.tar.zst").unlink()
    result = cli("release", "verify", release / "release.json", "--json")
    assert (result.code, result.json["not_checked"]) == (0, ["archive", "study sample"])
    assert cli("release", "verify", release, "--strict").code == 1


@pytest.mark.parametrize(
    ("path", "value", "check"),
    [
        (["curated_eligible_processes"], 25, "counts"),
        (["archive_members"], 3, "counts"),
        (["baseline_scores", "always_approve", "overall", "approved_within_margin"], 0, "baseline scores"),
        (["sample_counts", "unresolved_processes"], 1, "study sample"),
        (["sample_protocol_sha256"], "0" * 64, "study sample"),
        (["sample_rehearsal"], True, "study sample"),
    ],
)
def test_a_false_figure_fails_although_every_hash_is_right(release, restate, path, value, check):
    def edit(document):
        for key in path[:-1]:
            document = document[key]
        document[path[-1]] = value

    restate(release, edit)
    (failed,) = verify_release(release).with_status("failed")
    assert failed.name == check and path[-1].removeprefix("sample_") in failed.detail


@pytest.mark.parametrize("wrong", ["label", "run"])
def test_a_false_label_fails_although_every_hash_is_right(release, wrong):
    dataset, suite = open_suite(release)
    first = next(each for each in dataset.configurations if each.state is State.WITHIN_MARGIN)
    false = replace(first, state=State.ABOVE_MARGIN)
    if wrong == "run":
        false = first.with_runs(replace(run, state=State.ABOVE_MARGIN) for run in first.runs)
    dataset = Dataset(tuple(false if each is first else each for each in dataset.configurations))
    for name in ("README.md", "sample.tar.zst"):
        (release / name).unlink()
    write_dataset(dataset, release)
    describe_import(release, Contents(dataset, suite))
    (failed,) = verify_release(release).with_status("failed")
    assert (
        failed.name == "labels" and (first.id if wrong == "label" else first.runs[0].run_id) in failed.detail
    )


def test_the_bundled_counts_are_those_of_the_real_manifest(shared):
    real = json.loads((shared / "rlvrambench/published/release.json").read_text())
    ours = json.loads((locate(None) / "release.json").read_text())
    of_the_deposit = {"release", "source_commit", "huggingface_repository", "archive", "archive_members"}
    common = real.keys() & ours.keys() - of_the_deposit - {"manifest_entries"}
    assert {key: ours[key] for key in common} == {key: real[key] for key in common}
    assert {"estimation_counts", "host_capacity_counts", "benchmark_queries", "decision_cases"} <= common


def test_what_is_no_release_is_bad_input(cli, tmp_path):
    for place, message in ((tmp_path, "is not a release"), ("absent", "no such folder")):
        result = cli("release", "verify", place)
        assert result.code == 2 and message in result.err
