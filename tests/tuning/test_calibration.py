from dataclasses import replace
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.calibration import score_draw, starting_point
from tests.jobs import PHI, jobs, level
from tests.tuning.machine import a_run, truth
from vrambench.fitting.calibration import calibrate
from vrambench.memory.constants import shipped
from vrambench.memory.forecast import at_caps, forecast_once
from vrambench.spec import Profile, Run, Stage, State

H100 = "H100-80GB"


def peak(job, constants):
    return forecast_once(job, constants).peak_mib


def width(job, constants):
    result = forecast_once(job, constants)
    return result.peak_mib - result.interval_mib[0]


def test_three_runs_halve_the_error_on_a_new_vendors_gpu():
    start, runs = starting_point()
    none = score_draw(start, runs, 0, 0)
    three = [score_draw(start, runs, 3, seed) for seed in range(25)]
    assert mean(score.error_mib for score in three) <= none.error_mib / 2
    assert mean(score.coverage for score in three) >= 0.8
    assert sum(score.newly_called_safe for score in three) == 0


def test_runs_correct_other_jobs_on_their_gpu_and_no_other_gpu():
    runs = [a_run(level(name, gpu=H100), 2000, name) for name in ("c1", "c2", "c3")]
    constants, unseen = calibrate(runs, shipped()), level("c2", PHI, gpu=H100)
    assert peak(unseen, constants) == pytest.approx(truth(unseen, 2000).peak_mib, abs=500)
    for other in (level(), level(gpu="MI250X"), level(gpu="H200")):
        assert peak(other, constants) == peak(other, shipped())


@settings(max_examples=30)
@given(jobs(), st.none() | st.sampled_from(Stage), st.booleans())
def test_a_job_that_crashed_is_forecast_to_crash(job, stage, completed_too):
    runs = [Run("crash", job, State.MEMORY_FAILURE, observed_peak_mib=1000, terminal_stage=stage)]
    runs += [Run(f"{n}", job, State.WITHIN_MARGIN, observed_peak_mib=9000) for n in range(3 * completed_too)]
    assert forecast_once(job, calibrate(runs, shipped())).state is State.MEMORY_FAILURE


def test_a_failure_is_a_bound_and_where_it_died_is_no_peak():
    job = level("c5")
    crash = Run("crash", job, State.MEMORY_FAILURE, observed_peak_mib=12_000)
    assert peak(level(), calibrate([crash], shipped())) == pytest.approx(peak(level(), shipped()), abs=50)


def test_a_crash_raises_the_stage_in_which_it_happened():
    job = level("c2", changes={"trainer.micro_batch": 32, "lengths.profile": Profile(100, 500)})
    before = forecast_once(job, shipped())
    assert before.state is State.WITHIN_MARGIN
    crash = Run("crash", job, State.MEMORY_FAILURE, terminal_stage=Stage.ACTOR_UPDATE)
    after = forecast_once(job, calibrate([crash], shipped()))
    assert after.stages[Stage.ACTOR_UPDATE].peak_mib > job.device.capacity_mib


@pytest.mark.parametrize("extra_mib", [-1200, 0, 3000])
def test_one_run_never_narrows_an_interval(extra_mib):
    job = level(gpu=H100, changes={"versions.vllm": "0.35.0", "trainer.strategy": "fsdp2"})
    constants = calibrate([a_run(job, extra_mib)], shipped())
    assert width(job, constants) >= 0.95 * width(job, shipped())
    sibling = replace(job, device=level(gpu="H200").device)
    assert width(sibling, constants) >= 0.95 * width(sibling, shipped())


def test_one_low_run_does_not_make_a_larger_job_safe():
    small = level("c1", gpu=H100)
    run = a_run(small)
    lower = {stage: mib - 6000 for stage, mib in run.stage_peaks_mib.items()}
    low = replace(run, observed_peak_mib=run.observed_peak_mib - 6000, stage_peaks_mib=lower)
    constants = calibrate([low], shipped())
    larger = [level("c3", gpu=H100, changes={"rollout.utilization": n / 100}) for n in range(80, 99)]
    failing = [job for job in larger if forecast_once(job, shipped()).state is State.MEMORY_FAILURE]
    assert failing
    assert not any(forecast_once(job, constants).safe for job in failing)


def test_a_run_of_unknown_lengths_does_not_lower_the_forecast_at_the_caps():
    real = level("c2", gpu=H100, changes={"trainer.micro_batch": 16, "rollout.utilization": 0.3})
    capped = at_caps(real)
    assert peak(capped, shipped()) > peak(real, shipped()) + 10_000
    constants = calibrate([replace(a_run(real), job=capped)], shipped())
    assert peak(capped, constants) == pytest.approx(peak(capped, shipped()), rel=0.01)


def test_the_lengths_that_a_run_counted_explain_its_peak():
    planned = level("c2", gpu=H100, changes={"trainer.micro_batch": 16, "rollout.utilization": 0.3})
    profile = planned.changed({"lengths.profile": Profile(111, 1084, 198, 440)})
    counts = {"mean_prompt_tokens": "111", "mean_response_tokens": "1084"}
    run = replace(a_run(profile), job=planned)
    counted, uncounted = (calibrate([each], shipped()) for each in (replace(run, details=counts), run))
    before, with_counts, without = (
        forecast_once(planned, each).stages[Stage.ACTOR_UPDATE].peak_mib
        for each in (shipped(), counted, uncounted)
    )
    assert abs(with_counts - before) < (without - before) / 5
