import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import vrambench
from vrambench.bench.rules import load_rule
from vrambench.bench.running import run_rule
from vrambench.fitting.fit import fit_constants
from vrambench.memory.constants import shipped
from vrambench.memory.forecast import forecast
from vrambench.spec import State

ROOT = Path(__file__).parents[2]
HEADER = "from vrambench.bench.predictor import Prediction\nclass Mine:\n  def predict(self, task):\n    "


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Writes the module `mine` in the working folder, with this body for `Mine.predict`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda body: (tmp_path / "mine.py").write_text(HEADER + body)
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("rule", ["component_regression", "logistic", "lightgbm"])
def test_with_too_few_sources_a_learned_rule_copies_and_counts(cli, copied, rule):
    report = cli("baseline", "--rule", rule, "--json").json
    labels = {row["query_id"]: row["predicted_state"] for row in copied}
    fallbacks = [row for row in report["predictions"] if row.get("fallback")]
    assert report["fallback_tasks"] == (26 if rule == "logistic" else 52)
    assert len(fallbacks) == report["fallback_queries"]
    assert all(row["predicted_state"] == labels[row["query_id"]] for row in fallbacks)


def test_lightgbm_learns_the_folds_and_repeats_itself(every):
    benchmark = every.narrowed("family_holdout")
    predictions = run_rule("lightgbm", benchmark)
    report = vrambench.evaluate(predictions, track="family_holdout")
    assert report["fallbacks"]["overall"] == 0 and report["overall"]["correct_three_state"] > 60
    assert predictions == run_rule("lightgbm", benchmark)


def test_the_start_up_guard_overrules_the_regression(every):
    view = every.view(every.narrowed("size_transfer").tasks[0])
    job = next(q.job for q in view.queries if q.job.gpus == 2 and not q.job.trainer.param_offload)
    # Peaks so low that the regression itself approves anything.
    sources = tuple(replace(each, peak_mib=1000.0) for each in view.sources)
    queries = (replace(view.queries[0], job=job.changed({"rollout.utilization": 0.9})),)
    (guarded,) = load_rule("component_regression")().predict(replace(view, sources=sources, queries=queries))
    assert (guarded.state, round(guarded.peak_mib)) == (State.MEMORY_FAILURE, 1000)


def test_without_measurements_nothing_is_copied_or_approved(every):
    predictions = run_rule("donor_copy", every.narrowed("zero_shot"))
    assert {(each.state, each.fallback) for each in predictions} == {(State.MEMORY_FAILURE, True)}


def test_the_timeline_beats_copying_on_the_400_queries():
    overall = vrambench.evaluate(load_rule("timeline"))["overall"]
    assert overall["correct_three_state"] > 352 and overall["approved_memory_failure"] <= 2


def test_the_timeline_learns_from_the_sources_and_never_from_the_shipped_constants(every):
    view = every.view(every.narrowed("horizon_transfer").tasks[0])
    jobs = [query.job for query in view.queries]

    def peaks(task):
        return [each.peak_mib for each in load_rule("timeline")().predict(task)]

    unfitted = peaks(replace(view, sources=()))
    assert unfitted == [forecast(job, fit_constants(())).peak_mib for job in jobs]
    assert unfitted != [forecast(job, shipped()).peak_mib for job in jobs]
    assert unfitted != peaks(view) == [forecast(job, fit_constants(view.runs)).peak_mib for job in jobs]


def test_a_rule_that_saw_the_targets_says_so_wherever_it_is_scored(cli, tmp_path):
    track = ("--track", "horizon_transfer")
    assert (
        "fitted to these targets"
        in cli("baseline", "--rule", "shipped", "-o", tmp_path / "p.csv", *track).out
    )
    assert "fitted to these targets" in cli("evaluate", tmp_path / "p.csv", *track).out


def test_the_example_estimator(cli, plugin, copied, tmp_path):
    rule = f"{ROOT / 'examples/my_estimator.py'}:Shifted"
    assert cli("baseline", "--rule", rule, "--output", "mine.jsonl").code == 0
    assert cli("baseline", "--output", "copy.csv").code == 0
    result = cli("evaluate", "mine.jsonl", "--against", "copy.csv", "--output", "score.json")
    report = json.loads((tmp_path / "score.json").read_text())
    assert report["comparison"]["overall"]["differences"]["three_state_accuracy"]["difference"] > 0
    assert "Against copy.csv" in result.out and "Peaks, in GiB" in result.out


def test_an_entry_point_that_prints_and_answers_in_plain_strings(cli, plugin, tmp_path, monkeypatch):
    plugin("print('hello'); return [Prediction(q.query_id, 'above_margin') for q in task.queries]")
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[vrambench.rules]\nwary = mine:Mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    predictions = cli("baseline", "--rule", "wary", "--json").json["predictions"]
    assert [row["predicted_state"] for row in predictions] == ["above_margin"] * 400


@pytest.mark.parametrize(
    ("rule", "body", "message"),
    [
        ("mine:Mine", "1 / 0", "mine.py, line 4"),
        ("mine:Mine", "return []", "each query needs exactly one"),
        ("mine:Mine", "return ['fits']", "must give Prediction objects"),
        ("mine:Mine", "return [Prediction(q.query_id, 'fits') for q in task.queries]", "'fits'"),
        ("mine:Mine", "(", "SyntaxError"),
        ("mine:Mien", "pass", "Did you mean Mine"),
        ("mine:Prediction", "pass", "method predict"),
        ("absent:Mine", "pass", "No module named"),
        ("logistik", "pass", "Did you mean logistic"),
    ],
)
def test_a_faulty_estimator_gets_a_message_and_no_file(cli, plugin, rule, body, message):
    plugin(body)
    result = cli("baseline", "--rule", rule, "--output", "p.jsonl")
    assert result.code == 2 and message in result.err and not Path("p.jsonl").exists()
