"""Files in the first version of each format, which every later vrambench must open."""

import json
from pathlib import Path

import pytest

from vrambench.bench.predictions import read_predictions
from vrambench.bench.suite import read_suite
from vrambench.dataset.field import load_field
from vrambench.errors import InputError
from vrambench.files.locations import bundled
from vrambench.files.schema import check, read_json
from vrambench.report.replay import print_replay
from vrambench.report.scores import print_leaderboard, print_scores

SAMPLES = Path(__file__).parents[1] / "samples"


def test_tasks():
    suite = read_suite(SAMPLES / "tasks")
    assert (len(suite.tasks), suite.design.budgets, suite.figures[0].method) == (4, (0, 1, 2, 3), "ds3_full")
    for path in (*(SAMPLES / "tasks").iterdir(), *bundled("tasks").glob("*.json")):
        assert read_json(path, "tasks")["format_version"] == 1


def test_newer_tasks_are_refused(tmp_path):
    (tmp_path / "zero_shot.json").write_text('{"format_version": 2, "tasks": []}')
    with pytest.raises(InputError, match="Upgrade"):
        read_suite(tmp_path)


def test_field_records():
    first, _ = load_field(SAMPLES / "field_record")
    assert (first.outcome, first.settings["actor_rollout_ref.rollout.n"]) == ("memory_failure", 8)


def test_predictions():
    path = SAMPLES / "prediction/v1.jsonl"
    for line in path.read_text().splitlines():
        check(json.loads(line), "prediction", path.name)
    assert all(each.interval_mib and each.stage_peaks_mib for each in read_predictions(path).predictions)


@pytest.mark.parametrize(
    ("kind", "show", "text"),
    [
        ("scores", print_scores, "Stage peaks"),
        ("leaderboard", print_leaderboard, "shipped (*)"),
        ("replay", print_replay, "source_copy"),
    ],
)
def test_reports(capsys, kind, show, text):
    show(read_json(SAMPLES / kind / "v1.json", kind))
    assert text in capsys.readouterr().out
