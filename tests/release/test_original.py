import json
import shutil

import pytest

from vrambench.release.archive import Member, write_archive
from vrambench.release.manifest import FileHash
from vrambench.release.verify import verify_release


@pytest.fixture
def study(shared, tmp_path):
    """The published tables, without the panels, which take a second to read."""
    ignored = shutil.ignore_patterns("panels")
    return shutil.copytree(
        shared / "rlvrambench", tmp_path / "s", ignore=ignored, copy_function=shutil.copyfile
    )


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def details(verification, status):
    return {check.name: check.detail for check in verification.with_status(status)}


def test_the_real_manifest_is_checked_as_far_as_it_can_be(cli, shared):
    result = cli("release", "verify", shared / "rlvrambench/published/release.json", "--json")
    assert (result.code, result.json["release"]) == (0, "submission-20260915-6a7606f")
    checks = {check["name"]: check for check in result.json["checks"]}
    assert all(
        checks[name]["status"] == "passed" for name in ("file hashes", "counts", "labels", "baseline scores")
    )
    assert {"archive", "protocol and seal hashes", "other counts"} <= set(result.json["not_checked"])
    assert "manifest_entries" in checks["other counts"]["detail"]
    assert "estimation_counts" not in checks["other counts"]["detail"]


@pytest.mark.parametrize("place", ["", "published", "benchmark"])
def test_any_of_its_folders_will_do(study, place):
    verification = verify_release(study / place)
    assert (
        verification.passed and {"file hashes", "counts", "labels"} <= details(verification, "passed").keys()
    )


def test_alone_it_is_compared_with_the_bundled_copy(study, tmp_path):
    (tmp_path / "alone").mkdir()
    alone = shutil.copy(study / "published/release.json", tmp_path / "alone" / "theirs.json")
    assert "counts" in details(verify_release(alone), "passed")
    counts = json.loads(alone.read_text())["estimation_counts"]
    edit(alone, estimation_counts=counts | {"eligible_processes": 24})
    assert "eligible_processes is stated as 24 and computed as 23" in verify_release(alone).failures
    edit(alone, release="a-later-one")
    assert "counts, labels and scores" in details(verify_release(alone), "skipped")


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        (
            "benchmark/transfer_configurations.csv",
            "cfg-",
            "cfg_",
            "transfer_configurations.csv does not match",
        ),
        ("published/release.json", '"benchmark_queries": 400', '"benchmark_queries": 401', "stated as 401"),
        ("published/release.json", '"b9b62e1d', '"z9b62e1d', "archive.sha256"),
        (
            "published/scores.json",
            '"correct_three_state": 352',
            '"correct_three_state": 353',
            "stated as 353",
        ),
        ("extracts/runs.csv", "within_margin", "memory_failure", "its runs give memory_failure"),
    ],
)
def test_a_change_is_named(study, name, old, new, message):
    (study / name).write_text((study / name).read_text().replace(old, new))
    assert message in verify_release(study).failures


def test_with_the_archive_more_is_checked(tmp_path):
    (archive := tmp_path / "releases" / "theirs.tar.zst").parent.mkdir()
    _, entry = write_archive(archive, {"protocol.json": Member(b"{}")})
    stated = {"path": "releases/theirs.tar.zst", "sha256": entry.sha256, "size_bytes": entry.size_bytes}
    (path := tmp_path / "release.json").write_text('{"release": "x", "manifest_entries": 1}')
    edit(
        path,
        archive=stated,
        archive_members=2,
        a_protocol_sha256=FileHash.of(b"{}").sha256,
        b_sha256="0" * 64,
    )
    verification = verify_release(tmp_path)
    assert "a_protocol_sha256" in details(verification, "passed")["protocol and seal hashes"]
    assert "b_sha256" in details(verification, "skipped")["other hashes"]
    edit(path, archive_members=3)
    assert "it has 2 members, not 3" in verify_release(tmp_path).failures
    archive.write_bytes(archive.read_bytes()[:-1])
    assert "does not match its SHA-256" in verify_release(tmp_path).failures
