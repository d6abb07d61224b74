"""The accuracy that the project promises, with constants fitted without the rows being scored."""

import pytest

import vrambench
from vrambench.bench import accuracy
from vrambench.bench.rules.timeline import TimelineRule


@pytest.fixture(scope="module")
def trials():
    return accuracy.held_out_trials(vrambench.load_dataset())


def test_the_400_queries():
    overall = vrambench.evaluate(TimelineRule)["overall"]
    assert overall["three_state_accuracy"] >= 0.99
    assert overall["approved_memory_failure"] == 0 and overall["approved_above_margin"] <= 2


def test_the_family_folds():
    assert vrambench.evaluate(TimelineRule, track="family_holdout")["overall"]["correct_three_state"] >= 89


@pytest.mark.slow
def test_the_held_out_targets(trials):
    panels, large, amd = (accuracy.summarize(trials[name]) for name in ("a100_panels", "7b", "mi250x_models"))
    assert panels["mean_error_mib"] <= 350 and panels["usable_approved"] >= 0.97
    assert large["mean_error_mib"] <= 700
    assert amd["mean_error_mib"] <= 800 and amd["labels_right"] >= 0.92
    assert [each["approved_memory_failure"] for each in (panels, large, amd)] == [0, 0, 0]
    errors = panels["stage_errors"]
    assert errors["rollout"] <= 0.02 and errors["actor_update"] <= 0.05 and errors["weight_sync"] <= 0.02
    assert panels["terminal_stage_right"] >= 0.85
    pooled = accuracy.summarize(
        [trial for name, each in trials.items() if name != "7b_mi250x" for trial in each]
    )
    assert 0.85 <= pooled["interval_coverage"] <= 0.95


def test_a_held_out_setting_is_not_fitted_under_another_name(monkeypatch):
    seen, fit = [], accuracy.fit_constants
    monkeypatch.setattr(accuracy, "fit_constants", lambda runs: seen.extend(runs) or fit([]))
    trials = accuracy.hold_out(vrambench.load_dataset().runs, lambda run: run.panel == "near_boundary")
    scored = {trial.setting.job for trial in trials}
    assert seen and scored and not scored & {run.job for run in seen}
