import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.release.conftest import SAMPLE
from tests.release.evidence import tree
from vrambench.bench.benchmark import open_suite
from vrambench.bench.suite import Suite
from vrambench.dataset.hub import Repository
from vrambench.dataset.load import load_dataset, locate
from vrambench.dataset.model import Dataset
from vrambench.release.archive import Member, write_archive
from vrambench.release.completing import completed

REAL, MINE = "kobzaond/RLVRAMBench", "lab/runs"


def under(prefix, files):
    return {prefix + name: data for name, data in files.items()}


def cache():
    return tree(Path(os.environ["VRAMBENCH_HOME"]))


@pytest.fixture
def published(shared):
    return tree(shared / "rlvrambench")


@pytest.fixture
def tables(published):
    return {name.removeprefix("benchmark/"): data for name, data in published.items() if "benchmark/" in name}


def test_the_default_is_pulled_verified_and_then_taken_by_name(cli, hub, published):
    commit = hub.publish(REAL, published | {"releases/big.tar.zst": b"large", "paper/manifest.json": b"{}"})
    assert f"release pull {REAL}" in cli("baseline", "--data", REAL).err
    pulled = cli("release", "pull", "--json").json
    assert (pulled["status"], pulled["revision"], pulled["archive"]) == ("passed", commit, None)
    assert {revision for revision, _ in hub.downloads} == {commit}
    assert not any(name.startswith(("releases/", "paper/")) for _, name in hub.downloads)
    assert {"archive", "absent files"} <= set(pulled["not_checked"])

    hub.refuse = lambda *_: pytest.fail("--data must not ask the Hub")
    assert open_suite(REAL) == open_suite(None)
    assert cli("baseline", "--data", REAL.lower()).out == cli("baseline").out
    stated = json.loads((locate(REAL) / "release.json").read_text())
    assert (stated["huggingface_repository"], stated["huggingface_revision"]) == (REAL, commit)
    assert cli("release", "verify", REAL, "--strict").code == 0


@pytest.mark.parametrize("prefix", ["", "data/v1.1/tables/"])
def test_the_tables_are_found_by_their_manifest(cli, hub, tables, prefix):
    older = under("archive/old/copy/of/", tables | {"queries.csv": b"damaged"})
    hub.publish(MINE, under(prefix, tables) | older | {"x/configurations.csv": b"a,b\n"})
    assert cli("release", "pull", MINE).code == 0
    assert load_dataset(MINE).by_id.keys() == load_dataset().by_id.keys()


def test_what_the_download_lacks_comes_from_the_bundled_release(cli, hub, published, tables, tmp_path):
    hub.publish(REAL, under("benchmark/", tables) | {"release.json": published["published/release.json"]})
    said = cli("release", "pull").out
    assert "taken from the bundled release" in said and "the decision design" in said
    assert "the runs behind 212 configurations" in said
    again = cli("release", "pull", "--json").json
    assert not again["downloaded"] and all(part in said for part in again["from_bundled_release"])
    assert open_suite(REAL) == open_suite(None)
    assert cli("replay", "--data", REAL, "--json").json == cli("replay", "--json").json
    cli("baseline", "--track", "size_transfer", "--output", path := tmp_path / "p.jsonl")
    assert cli("evaluate", path, "--track", "size_transfer", "--data", REAL).code == 0


def test_the_download_wins_over_the_bundled_release_and_a_stranger_gets_none_of_it():
    bundled, suite = open_suite(None)
    first, *rest = (each for each in bundled.configurations if each.panel == "benchmark")
    changed = replace(first, peak_mib=1.0, runs=())
    assert completed(Dataset((changed, *rest)), Suite(()))[0].by_id[first.id] == changed
    stranger = Dataset((replace(changed, id="cfg-own"),)), Suite(suite.tasks[:1])
    assert completed(*stranger) == (*stranger, [])


@pytest.mark.parametrize("by_name", [False, True])
def test_a_manifest_may_state_several_archives(cli, hub, published, tables, tmp_path, by_name):
    stated, files, archives = json.loads(published["published/release.json"]), under("benchmark/", tables), {}
    for name in ("review", "evidence", "estimation", "host"):
        _, entry = write_archive(tmp_path / name, {name: Member(b"x")})
        files[path := f"releases/{name}.tar.zst"] = (tmp_path / name).read_bytes()
        archives[name] = {"path": path, "sha256": entry.sha256, "size_bytes": entry.size_bytes}
    stated = {key: value for key, value in stated.items() if not key.startswith(("archive", "manifest_"))}
    stated["archives"] = archives if by_name else list(archives.values())
    hub.publish(REAL, files := files | {"release.json": json.dumps(stated).encode()})
    assert "archive 4" in cli("release", "pull", "--json").json["not_checked"]
    pulled = cli("release", "pull", "--archive", "--json").json
    assert [Path(path).name.partition(".")[0] for path in pulled["archives"]] == list(archives)
    assert "archive 4" not in pulled["not_checked"]
    hub.publish(REAL, files | {path: b"damaged"})
    assert "host.tar.zst does not match" in cli("release", "pull", "--archive").err


def test_several_sets_of_tables_need_a_choice(cli, hub):
    hub.publish(MINE, under("a/", tree(SAMPLE)) | under("b/", tree(SAMPLE)))
    assert "has tables in a, b. Choose one with --path" in cli("release", "pull", MINE).err
    assert cli("release", "pull", MINE, "--path", "b").code == 0
    assert {name[0] for _, name in hub.downloads} == {"b"}


def test_the_original_s_archive_comes_when_asked_for(cli, hub, published, tables, tmp_path):
    _, entry = write_archive(tmp_path / "a", {"x": Member(b"x")})
    stated = json.loads(published["published/release.json"]) | {"archive_members": 2}
    stated["archive"] |= {"sha256": entry.sha256, "size_bytes": entry.size_bytes}
    files = under("benchmark/", tables) | {"release.json": json.dumps(stated).encode()}
    files["releases/older/release.json"] = published["published/release.json"]
    hub.publish(REAL, files)
    assert "does not hold its archive" in cli("release", "pull", "--archive").err
    hub.publish(REAL, files | {stated["archive"]["path"]: (tmp_path / "a").read_bytes()})
    pulled = cli("release", "pull", "--archive", "--json").json
    assert Path(pulled["archive"]).read_bytes() == (tmp_path / "a").read_bytes()
    assert "archive" not in pulled["not_checked"]


def test_an_export_comes_back_and_is_cached(cli, hub, tmp_path):
    commit = hub.publish(MINE, tree(SAMPLE) | {"README.md": b"edited on the Hub", ".gitattributes": b""})
    assert cli("release", "pull", f"https://huggingface.co/datasets/{MINE}").code == 0
    assert load_dataset(MINE) == load_dataset(SAMPLE) and (commit, "sample.tar.zst") not in hub.downloads
    assert "--archive" in cli("release", "extract", MINE, "-o", tmp_path / "x").err
    hub.downloads.clear()
    assert not cli("release", "pull", MINE, "--json").json["downloaded"] and not hub.downloads
    (locate(MINE) / "runs.parquet").write_bytes(b"damaged")
    assert cli("release", "pull", MINE, "--json").json["downloaded"]
    assert cli("release", "pull", MINE, "--archive", "--json").json["downloaded"]
    assert cli("release", "extract", MINE, "-o", tmp_path / "x").code == 0
    hub.refuse = lambda *_: (503,)
    assert cli("release", "pull", f"{MINE}@{commit}").code == 0


def test_each_revision_keeps_its_own_copy(cli, hub):
    first = hub.publish(MINE, tree(SAMPLE))
    second = hub.publish(MINE, under("moved/", tree(SAMPLE)), branch="v2")
    cli("release", "pull", MINE)
    cli("release", "pull", MINE, "--revision", "v2")
    names = (MINE, f"{MINE}@v2", f"{MINE}@main", f"{MINE}@{first[:8]}")
    assert [locate(name).parent.name for name in names] == [second, second, first, first]


@pytest.mark.parametrize("name", ["runs.parquet", "manifest.json", "release.json"])
def test_damage_fails_and_leaves_the_earlier_copy(cli, hub, name):
    hub.publish(MINE, files := tree(SAMPLE))
    cli("release", "pull", MINE)
    before = cache()
    hub.publish(MINE, files | {name: files[name] + b" "})
    result = cli("release", "pull", MINE)
    assert result.code == 1 and f"{name} does not match" in result.err and "draft" not in result.err
    assert cache() == before


def test_a_damaged_published_table_fails(cli, hub, tables):
    hub.publish(MINE, tables | {"outcomes.csv": tables["outcomes.csv"].replace(b"above", b"within")})
    result = cli("release", "pull", MINE, "--json")
    assert (result.code, result.json["status"], cache()) == (1, "failed", {})
    assert "outcomes.csv does not match" in result.err


def test_a_manifest_cannot_send_a_download_out_of_the_cache(cli, hub, tables):
    manifest = json.dumps({"files": {"../../x.csv": {"sha256": "0"}}}).encode()
    hub.publish(MINE, tables | {"manifest.json": manifest, "../../x.csv": b""})
    result = cli("release", "pull", MINE)
    assert result.code == 1 and "outside its folder" in result.err and len(hub.downloads) == 1


def test_an_interrupted_pull_leaves_the_earlier_copy(cli, hub, monkeypatch):
    hub.publish(MINE, tree(SAMPLE))
    cli("release", "pull", MINE)
    before = cache()
    hub.publish(MINE, under("moved/", tree(SAMPLE)))
    hub.refuse = lambda _, path: (500,) if path.endswith("runs.parquet") else None
    assert "HTTP 500" in cli("release", "pull", MINE).err and cache() == before

    def interrupt(folder):
        raise KeyboardInterrupt

    hub.refuse = lambda *_: None
    monkeypatch.setattr("vrambench.release.folders._flush", interrupt)
    assert cli("release", "pull", MINE).code != 0 and cache() == before


@pytest.mark.parametrize(
    ("arguments", "refused", "refusal", "message"),
    [
        (["lab/absent"], "", None, "was not found on the Hub"),
        ([MINE, "--revision", "v9"], "", None, "no branch, tag or commit 'v9'"),
        ([MINE], "/api/", (429, {"Retry-After": 42}), "rate limit was reached (HTTP 429). Try again in 42 s"),
        ([MINE], "/datasets/", (429,), "rate limit was reached"),
        ([MINE], "/datasets/", (403, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ([MINE], "/api/", (200, {}, b"<html>Log in to the proxy</html>"), "did not answer as the Hub does"),
        (["lab/other"], "", None, "holds no measurements"),
        (["not a name"], "", None, "Give it as OWNER/NAME"),
    ],
)
def test_each_refusal_has_its_own_message(cli, hub, arguments, refused, refusal, message):
    hub.publish(MINE, tree(SAMPLE))
    hub.publish("lab/other", {"train.csv": b"a\n1\n"})
    hub.refuse = lambda _, path: refusal if path.startswith(refused) else None
    result = cli("release", "pull", *arguments)
    assert (result.code, result.out, cache()) == (2, "", {}) and message in result.err


def test_offline_it_says_so_and_points_to_the_earlier_copy(cli, hub, monkeypatch):
    hub.publish(MINE, tree(SAMPLE))
    cli("release", "pull", MINE)
    hub.shutdown()
    hub.server_close()
    result = cli("release", "pull", MINE)
    assert result.code == 2 and "cannot be reached" in result.err and "pulled earlier" in result.err
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE is set" in cli("release", "pull").err


def test_a_record_of_the_first_format_still_opens():
    repository = Repository("someone/runs")
    for commit in ("a" * 40, "b" * 40):
        (repository.snapshot(commit) / "release").mkdir(parents=True)
    shutil.copy(SAMPLE.with_name("pulled.json"), repository.snapshot("").resolve())
    assert [locate(f"someone/runs{end}").parent.name[0] for end in ("", "@main", "@v2")] == ["b", "a", "b"]


@given(text=st.text("ab./@- \\:", max_size=9))
def test_a_repository_s_cache_is_its_own_folder(text):
    if repository := Repository.parse(text):
        assert Repository.parse(str(repository)) == repository
        assert repository.snapshot("0").resolve().parents[1].name == "datasets"
