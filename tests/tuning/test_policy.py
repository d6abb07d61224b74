from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jobs import level
from tests.tuning.machine import a_run, truth
from vrambench.memory.constants import shipped
from vrambench.memory.forecast import at_caps
from vrambench.spec import Run, State
from vrambench.tuning.candidates import at_most, size_of
from vrambench.tuning.policy import Basis, Standing, outlook


def setting(batch, utilization, gpu="A100-40GB"):
    return level(gpu=gpu, changes={"trainer.micro_batch": batch, "rollout.utilization": utilization})


def grid(gpu="A100-40GB"):
    return [setting(batch, n / 10, gpu) for batch in (2, 8, 32) for n in range(4, 10)]


def standing(job, runs, **options):
    (belief,) = outlook([job], runs, shipped(), **options).beliefs
    return belief.standing, belief.basis


@settings(max_examples=10)
@given(st.integers(-1000, 9000))
def test_on_a_new_gpu_a_few_runs_find_the_largest_setting_that_fits(extra_mib):
    jobs, runs = grid("L40S"), []
    while trial := (known := outlook(jobs, runs, shipped())).next_trial:
        runs.append(a_run(trial.job, extra_mib, f"run-{len(runs)}"))
    fitting = [job for job in jobs if truth(job, extra_mib).state is State.WITHIN_MARGIN]
    assert known.best.job == max(fitting, key=size_of)
    assert len({run.job for run in runs}) == len(runs) <= 5


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(grid()), st.sampled_from(State)), max_size=4))
def test_however_runs_contradict_each_other_no_failed_setting_is_the_answer(outcomes):
    peaks = {State.WITHIN_MARGIN: 35_000, State.ABOVE_MARGIN: 40_000}
    runs = [
        Run(f"{n}", job, state, observed_peak_mib=peaks.get(state)) for n, (job, state) in enumerate(outcomes)
    ]
    known = outlook(grid(), runs, shipped())
    for belief in (each for each in known.beliefs if each.standing is Standing.FITS):
        assert (belief.job, State.ABOVE_MARGIN) not in outcomes
        assert not any(at_most(job, belief.job) for job, state in outcomes if state is State.MEMORY_FAILURE)
    assert known.next_trial is None or known.next_trial.job not in dict(outcomes)


def test_a_forecast_is_enough_only_inside_the_evidence_and_unless_told_otherwise():
    assert standing(setting(2, 0.4), []) == (Standing.FITS, Basis.FORECAST)
    assert standing(setting(2, 0.4), [], confirm=True)[0] is Standing.OPEN
    assert standing(setting(2, 0.4, "H200"), [])[0] is Standing.OPEN
    assert standing(setting(2, 0.4), [a_run(setting(8, 0.5))], confirm=True) == (Standing.FITS, Basis.IMPLIED)


def test_a_run_of_another_job_proves_nothing():
    other = a_run(setting(8, 0.5).changed({"trainer.lora_rank": 8}))
    assert standing(setting(2, 0.4), [other], confirm=True)[0] is Standing.OPEN


def test_a_trial_with_short_responses_does_not_prove_the_caps():
    job = setting(32, 0.5)
    run = a_run(job)
    assert standing(job, [run]) == (Standing.FITS, Basis.MEASURED)
    assert standing(at_caps(job), [run])[0] is Standing.RULED_OUT
    assert standing(at_caps(job), [replace(run, job=at_caps(job))])[0] is Standing.RULED_OUT


def test_too_small_a_cache_rules_out_lower_utilizations_and_not_higher_ones():
    refused = [Run("refused", setting(8, 0.4), State.MEMORY_FAILURE, failure_kind="vllm_kv_too_small")]
    assert standing(setting(2, 0.35), refused) == (Standing.RULED_OUT, Basis.IMPLIED)
    assert standing(setting(8, 0.5), refused)[0] is Standing.FITS


def test_nothing_fits_on_a_host_that_is_too_small():
    job = setting(2, 0.4)
    assert standing(replace(job, host_memory_mib=1000), [a_run(job)])[0] is Standing.RULED_OUT


@pytest.mark.parametrize("field", ["unmodelled", "uncounted_savings"])
def test_a_trial_that_calibrates_nothing_still_proves_its_own_setting_and_only_a_run_does(field):
    small, large = (setting(batch, 0.4).changed({field: ("an_option=1: why",)}) for batch in (2, 8))
    known = outlook([small, large], [a_run(small, 1500)], shipped())
    assert known.constants == shipped()
    assert [(each.standing, each.basis) for each in known.beliefs] == [
        (Standing.FITS, Basis.MEASURED),
        (Standing.OPEN, Basis.FORECAST),
    ]
