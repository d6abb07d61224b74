import json
import shutil

import pytest

from vrambench.bench.benchmark import open_suite
from vrambench.dataset.stored import entry_for


@pytest.fixture
def published(shared, tmp_path):
    return shutil.copytree(shared / "rlvrambench", tmp_path / "published", copy_function=shutil.copyfile)


def edit(published, name, old, new, vouch=False):
    file = published / name
    file.write_text(file.read_text().replace(old, new, 1))
    if vouch:
        manifest = json.loads((published / "benchmark/manifest.json").read_text())
        manifest["files"][file.name] = entry_for(file.read_bytes())
        (published / "benchmark/manifest.json").write_text(json.dumps(manifest))


def test_the_bundled_release_and_tasks_are_what_an_import_gives(cli, shared, published, tmp_path):
    shutil.copyfile(shared / "rlvrambench-more/mi250x_7b.csv", published / "panels/mi250x_7b.csv")
    out = tmp_path / "out"
    report = cli("release", "import", published / "benchmark", "--output", out, "--json").json
    assert (report["runs"], report["confirmed_labels"], report["unconfirmed_labels"]) == (1480, 200, 0)
    current = open_suite(out) == open_suite(None)
    assert current, "run: vrambench release import DIR --output releases/rlvrambench --tasks tasks"
    assert "Ondřej Kobza and Jan Šedivý" in (out / "NOTICE").read_text(encoding="utf-8")


def test_an_import_without_the_later_panel_gives_the_same_tasks(cli, shared, tmp_path):
    assert cli("release", "import", shared / "rlvrambench", "-o", tmp_path, "--json").json["runs"] == 1444
    assert open_suite(tmp_path)[1] == open_suite(None)[1]


def test_the_benchmark_folder_alone_gives_the_400_queries(cli, published, tmp_path):
    alone = (published / "benchmark").rename(tmp_path / "alone")
    assert "200 labels are taken as published" in cli("release", "import", alone, "-o", tmp_path / "out").out
    for data in (alone, tmp_path / "out"):
        cli("baseline", "--data", data, "--output", tmp_path / "p.csv")
        assert "352 of 400" in cli("evaluate", tmp_path / "p.csv", "--data", data).out
        assert "no queries" in cli("inputs", "--data", data, "--track", "size_transfer").err
        assert "no decision design" in cli("replay", "--data", data).err


@pytest.mark.parametrize(
    ("name", "old", "new", "vouch", "message"),
    [
        ("benchmark/outcomes.csv", ",above_margin,", ",within_margin,", False, "does not match its SHA-256"),
        ("benchmark/outcomes.csv", ",above_margin,", ",within_margin,", True, "the runs contradict"),
        ("benchmark/outcomes.csv", "cfg-00e0", "cfg-ffff", True, "only one of"),
        ("benchmark/queries.csv", "model_transfer", "other", True, "line 2: unknown track"),
        ("benchmark/queries.csv", "case-6352", "case-ffff", True, "source_case_id contradicts"),
        ("benchmark/queries.csv", "009a04c3b1a51935", "01bc7d1d28c49108", True, "ids must differ"),
        ("benchmark/manifest.json", "attempts.csv", "../attempts.csv", False, "outside its folder"),
        ("extracts/runs.csv", "within_margin", "memory_failure", False, "the runs contradict"),
        ("panels/adaptation.csv", "within_margin", "fine", False, "line 2: the state is 'fine'"),
        ("panels/decision_design.json", "query_order", "order", False, "not the study's decision design"),
    ],
)
def test_damaged_tables_are_refused_before_anything_is_written(
    cli, published, name, old, new, vouch, message
):
    edit(published, name, old, new, vouch)
    result = cli("release", "import", published, "--output", published / "out")
    assert result.code == 2 and message in result.err and not (published / "out").exists()
