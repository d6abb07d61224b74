from dataclasses import replace
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.calibration import score_draw, starting_point
from tests.jobs import PHI, QWEN_3B, jobs, level
from tests.tuning.machine import a_run, truth
from vrambench.fitting.calibration import calibrate
from vrambench.fitting.fit import fit_constants
from vrambench.memory.constants import FieldFit, shipped
from vrambench.memory.forecast import at_caps, forecast_once
from vrambench.spec import Profile, Run, Stage, State, Versions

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


def seen(job, constants):
    result = forecast_once(job, constants)
    return result.peak_mib, result.interval_mib, result.evidence, result.evidence_notes


def on_stack(job, framework="verl", engine="vllm", own="0.9.1", vllm="0.24.0"):
    versions = Versions(**{framework: own}, vllm=vllm)
    return job.changed({"framework": framework, "rollout.engine": engine, "versions": versions})


STACKS = st.sampled_from([("verl", "vllm"), ("trl", "vllm"), ("trl", "transformers")])


@settings(max_examples=12)
@given(STACKS, STACKS, st.sampled_from([H100, "H200", "A100-40GB"]), st.sampled_from([-1200, 3000]))
def test_runs_leave_other_libraries_and_other_gpus_exactly_as_they_were(ran, asked, gpu, extra_mib):
    job = level("c1", gpu=H100, changes={"trainer.strategy": "fsdp2", "rollout.tensor_parallel": 2})
    constants = calibrate([a_run(on_stack(job, *ran), extra_mib)], shipped())
    other = on_stack(replace(job, device=level(gpu=gpu).device), *asked)
    assert (seen(other, constants) == seen(other, shipped())) is ((ran, H100) != (asked, gpu))


def test_each_stack_of_a_profile_is_fitted_to_its_own_runs_and_a_patch_is_the_same_stack():
    old, new = (on_stack(level(gpu=H100), vllm=version) for version in ("0.24.0", "0.31.0"))
    runs = [a_run(old, 3000, "old"), a_run(new, -500, "new")]
    both = calibrate(runs, shipped())
    for run, near in zip(runs, ("0.25.0", "0.35.0"), strict=True):
        assert seen(run.job, both) == seen(run.job, calibrate([run], shipped()))
        assert both.stack(on_stack(old, vllm=near)).values == both.stack(run.job).values
    assert both.stack(on_stack(old, vllm="0.24.3")) is both.stack(old)


@pytest.mark.parametrize("extra_mib", [-1200, 3000])
def test_another_version_inherits_the_correction_but_says_so_and_is_no_surer(extra_mib):
    jobs = [on_stack(level(name, model, gpu=H100)) for name in ("c1", "c2") for model in (PHI, QWEN_3B)]
    constants = calibrate([a_run(job, extra_mib) for job in jobs], shipped())
    newer = on_stack(jobs[0], vllm="0.25.0")
    before, after = forecast_once(newer, shipped()), forecast_once(newer, constants)
    assert after.peak_mib == pytest.approx(before.peak_mib + extra_mib, abs=400)
    assert width(newer, constants) >= width(newer, shipped())
    assert after.interval_mib[1] >= before.interval_mib[1]
    note = "no run with verl 0.9 and vLLM 0.25: the constants are those of verl 0.9 and vLLM 0.24"
    assert note in after.evidence_notes
    assert forecast_once(jobs[0], constants).evidence_notes == ()


def test_the_shipped_constants_name_their_stack_and_keep_the_case_that_they_measured():
    newer = on_stack(level())
    (note,) = forecast_once(newer, replace(shipped(), logs=FieldFit())).evidence_notes
    assert note == "no run with verl 0.9 and vLLM 0.24: the constants are those of verl 0.10 and vLLM 0.18"
    assert seen(level(), calibrate([a_run(newer, 3000)], shipped())) == seen(level(), shipped())
    unknown = forecast_once(level(), calibrate([a_run(replace(newer, versions=Versions()), 3000)], shipped()))
    assert unknown.peak_mib > peak(level(), shipped()) + 2000
    assert "of unknown versions" in unknown.evidence_notes[0]


@pytest.mark.parametrize("field", ["unmodelled", "uncounted_savings", "model.unmodelled"])
def test_a_run_that_the_model_does_not_describe_teaches_nothing(field):
    run = replace(a_run(level(), -1200), job=level(changes={field: ("an_option=1: why",)}))
    assert calibrate([run], shipped()).stacks == shipped().stacks
    assert fit_constants([run]).stacks == {}
