import json
from pathlib import Path

import pytest

from vrambench.bench.replay.curves import budget_rows
from vrambench.bench.replay.scores import BUDGET
from vrambench.files.locations import bundled
from vrambench.report.html.benchmark import budget_charts
from vrambench.report.html.drawing import NARROW_INCHES, inline, pens_for
from vrambench.report.html.scatter import Point, scatters


def test_every_track_is_ranked_as_the_leaderboard_ranks_it(report, no_charts):
    page = report()
    for track, rows in json.loads(bundled("baselines", "leaderboard.json").read_text())["tracks"].items():
        (part,) = [
            each for each in page.all("section") + page.all("details") if each.text.startswith(f"{track} ")
        ]
        shown = list(part.rows().items())[1:]
        assert [name.split()[0] for name, _ in shown] == [row["method"] for row in rows]
        for (name, cells), row in zip(shown, rows, strict=True):
            assert ("saw the targets" in name) == bool(row["saw_targets"])
            assert ("published" in name) == (row["origin"] == "published")
            assert cells[1].removeprefix("✕ ") == str(row["approved_memory_failure"])
    captions = [each.text for each in page.all("figcaption") if each.text.startswith("shipped")]
    assert captions and all("saw the targets" in caption for caption in captions)
    tune = [row for row in budget_rows() if (row["panel"], row["rule"]) == ("pooled", "tune")]
    cells = page.section("Usable settings found").rows()["tune"]
    assert [cell.partition("%")[0] for cell in cells] == [
        f"{100 * row['within_margin_recall']:.1f}" for row in tune
    ]


def test_the_users_files_are_ranked_and_plotted(cli, report, no_charts):
    track = ("--track", "horizon_transfer")
    for rule, name in (("donor_copy", "a<b>&$x$.csv"), ("always_approve", "b.jsonl")):
        assert cli("baseline", "--rule", rule, *track, "--output", name).code == 0
    section = report("a<b>&$x$.csv", "b.jsonl", *track).section("horizon_transfer")
    yours = {row.all("th")[0].text for row in section.all("tr", "yours")}
    assert yours == {"a<b>&$x$.csv", "b.jsonl trivial"}
    assert yours & {each.text for each in section.all("figcaption")} == {"a<b>&$x$.csv"}


def test_an_approved_failure_has_a_mark_of_its_own_and_a_wild_guess_stays_in_sight():
    points = [Point(10_240, 20_480), Point(40_960, 1e12, failed=True), Point(40_960, 30_720, True, True)]
    (chart,) = scatters("some", [("mine", points)])
    marks = {
        line.get_marker(): line.get_xydata().tolist() for line in chart.draw(NARROW_INCHES).axes[0].lines
    }
    assert (marks["o"], marks[">"], marks["x"]) == ([[10, 20]], [[40, 50]], [[40, 30]])
    assert "measured, GiB" in inline(chart)


def test_the_budget_is_drawn_in_attempts_and_in_gpu_time():
    rows = [row for row in budget_rows() if (row["panel"], row["rule"]) == ("pooled", "source_copy")]
    charts = budget_charts("pooled", rows, pens_for(["source_copy"]))
    for chart, cost in zip(charts, (BUDGET, "gpu_time_share"), strict=True):
        line, crosses = chart.draw(NARROW_INCHES).axes[0].lines
        assert list(line.get_xdata()) == [row[cost] for row in rows]
        assert line.get_ydata() == pytest.approx([row["within_margin_recall"] for row in rows])
        assert crosses.get_markevery() == [
            at for at, row in enumerate(rows) if row["approved_memory_failure"]
        ]
        assert "usable settings found" in inline(chart)


def test_bad_predictions_get_the_benchmarks_message(refused):
    Path("mine.csv").write_text("Query ID;label\nquery-1;within_margin\n")
    assert "no column predicted_state" in refused("mine.csv")
