"""The figures of accuracy, on forecasts whose errors are known."""

from dataclasses import replace

import pytest

from vrambench.bench import accuracy
from vrambench.bench.predictions import Submission
from vrambench.bench.predictor import Prediction
from vrambench.bench.scoring.answers import match
from vrambench.bench.scoring.resampling import confidence_intervals
from vrambench.fitting.equations import settings_of, stage_peaks_mib
from vrambench.memory.constants import Constants
from vrambench.memory.forecast import forecast
from vrambench.spec import Schedule, Stage, State


def test_a_summary_of_known_errors(every):
    runs = [run for run in every.dataset.runs if run.job.device.vendor == "nvidia"][:150]
    settings = settings_of(runs)
    usable = [each for each in settings if all(run.state is State.WITHIN_MARGIN for run in each.runs)]
    failed = next(each for each in settings if each.failed)

    def trial(setting, error_mib):
        result, peak = forecast(setting.job), (setting.peak_mib or 0) + error_mib
        measured = stage_peaks_mib(setting).get((Stage.ROLLOUT,), 0)
        rollout = {Stage.ROLLOUT: replace(result.stages[Stage.ROLLOUT], peak_mib=1.25 * measured)}
        changes = {"state": State.WITHIN_MARGIN, "peak_mib": peak, "interval_mib": (peak - 100, peak + 100)}
        return accuracy.Trial(setting, replace(result, stages=result.stages | rollout, **changes))

    summary = accuracy.summarize([trial(usable[0], 100), trial(usable[1], -300), trial(failed, 0)])
    expected = {"settings": 3, "labels_right": 2 / 3, "failures": 1, "approved_memory_failure": 1}
    expected |= {"approved_above_margin": 0, "usable_approved": 1, "peaks": 2, "mean_error_mib": 200}
    expected |= {"worst_underestimate_mib": 300, "interval_coverage": 0.5}
    assert {key: summary[key] for key in expected} == pytest.approx(expected)
    assert summary["stage_errors"]["rollout"] == pytest.approx(0.25)


def test_a_held_out_setting_is_not_fitted_at_another_number_of_steps(every, monkeypatch):
    held, *rest = every.dataset.runs
    other = next(run for run in rest if run.job.model != held.job.model)
    longer = replace(held, run_id="longer", job=replace(held.job, schedule=Schedule(77)))
    fitted = []
    monkeypatch.setattr(accuracy, "fit_constants", lambda runs: fitted.extend(runs) or Constants())
    (trial,) = accuracy.hold_out([held, longer, other], lambda run: run is held)
    assert fitted == [other] and trial.setting.job == held.job


def test_an_error_that_never_varies_is_its_own_interval(every):
    benchmark = every.narrowed("gpu_count_transfer")
    targets = {query.query_id: every.dataset.by_id[query.target] for _, query in benchmark.questions()}
    made = tuple(Prediction(key, each.state, (each.peak_mib or 500) - 100) for key, each in targets.items())
    intervals = confidence_intervals(match(Submission("short", made), benchmark))
    assert intervals["mean_absolute_error_mib"] == pytest.approx([100, 100])
