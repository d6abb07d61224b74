import json

from vrambench.bench import baselines
from vrambench.bench.rules import RULES
from vrambench.bench.tasks import FIELD_TRACKS, TRACKS
from vrambench.files.schema import check


def by_method(board, track):
    return {row["method"]: row for row in board["tracks"][track]}


def test_every_rule_on_every_track_with_approved_failures_first(cli):
    board = cli("leaderboard", "--json").json
    check(board, "leaderboard", "the leaderboard")
    assert list(board["tracks"]) == ["all", *TRACKS, *FIELD_TRACKS, "step_time"]
    for rows in map(board["tracks"].get, ("all", *TRACKS)):
        assert {row["method"] for row in rows if row["origin"] == "reference"} == RULES.keys()
        assert [row["method"] for row in rows if row["saw_targets"]] == ["shipped"]
        merits = [
            (row["approved_memory_failure"], -row["correct_three_state"]) for row in rows if row["rank"]
        ]
        assert merits == sorted(merits) and not any(row["rank"] for row in rows[len(merits) :])
        assert {"shipped", "always_approve", "always_reject"} <= {
            row["method"] for row in rows[len(merits) :]
        }
    overall = by_method(board, "all")
    assert overall["source_label"]["correct_three_state"] == 352
    analytic = overall["analytic_fp32_master"]
    assert (analytic["origin"], analytic["three_state_accuracy"]) == ("published", 0.915)


def test_a_file_is_ranked_on_the_tracks_that_it_covers(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = "[bold]mine.csv"
    cli("baseline", "--output", name)
    text = cli("leaderboard", name, "--output", "board.json").out
    board = json.loads((tmp_path / "board.json").read_text())
    assert by_method(board, "all")[name]["rank"] == by_method(board, "all")["source_label"]["rank"]
    assert name not in by_method(board, "zero_shot")
    assert all(
        part in text
        for part in (name, "shipped (*)", "ds3_full (tp)", "analytic_fp32_master (p)", "(*) saw the targets")
    )
    (tmp_path / name).write_text("".join((tmp_path / name).read_text().splitlines(keepends=True)[:-1]))
    assert "1 missing" in cli("leaderboard", name).err


def test_another_margin_recomputes_and_drops_the_published_figures(cli):
    board = cli("leaderboard", "--track", "horizon_transfer", "--margin", 0, "--json").json
    rows = by_method(board, "horizon_transfer")
    assert rows.keys() == RULES.keys() and rows["always_approve"]["three_state_accuracy"] == 1


def test_check_forgives_last_digits_and_nothing_else(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(baselines, "RULES", ["donor_copy"])
    arguments = ("leaderboard", "--track", "horizon_transfer", "--output-dir", tmp_path)
    assert cli(*arguments, "--check").code == 1
    assert cli(*arguments).code == 0
    file = tmp_path / "predictions/donor_copy.jsonl"
    first, *rest = map(json.loads, file.read_text().splitlines())
    for change, code in (
        ({"predicted_peak_mib": first["predicted_peak_mib"] + 0.1}, 0),
        ({"predicted_peak_mib": first["predicted_peak_mib"] + 50}, 1),
        ({"predicted_state": "memory_failure"}, 1),
    ):
        file.write_text("\n".join(map(json.dumps, [first | change, *rest])))
        result = cli(*arguments, "--check", "--json")
        assert (result.code, len(result.json["stale"])) == (code, code)
