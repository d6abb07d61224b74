from dataclasses import replace

import pytest

from tests.jobs import PHI, level
from vrambench.fitting.fit import fit_constants
from vrambench.memory.constants import PRIORS, Constants, Stack
from vrambench.memory.forecast import forecast
from vrambench.spec import Run, State

JOBS = [level(name, model) for name in ("c0", "c1", "c2") for model in (PHI, "Qwen/Qwen2.5-3B-Instruct")]


def runs_under(values):
    truth = Constants("truth", {"nvidia": Stack(values)})
    forecasts = [forecast(job, truth) for job in JOBS]
    return [
        Run(
            str(number),
            each.job,
            each.state,
            observed_peak_mib=each.peak_mib,
            stage_peaks_mib={stage: part.peak_mib for stage, part in each.stages.items()},
        )
        for number, each in enumerate(forecasts)
    ]


def errors(runs, constants):
    return [abs(forecast(run.job, constants).peak_mib - run.observed_peak_mib) for run in runs]


def test_with_no_runs_the_priors_stand():
    assert fit_constants([]).stack(JOBS[0]).factors.items() >= {n: p.value for n, p in PRIORS.items()}.items()


def test_the_fit_recovers_the_constants_that_made_the_runs():
    runs = runs_under({"contexts": 2300, "discarded_head": 0.7})
    assert min(errors(runs, Constants())) > 400
    assert max(errors(runs, fit_constants(runs))) < 50


def test_one_spike_hardly_moves_the_fit():
    runs = runs_under({})
    spiked = [replace(runs[0], observed_peak_mib=runs[0].observed_peak_mib + 2048), *runs[1:]]
    assert max(errors(runs, fit_constants(spiked))) < 80


def test_a_failure_is_a_bound_and_its_peak_is_not_read():
    job = level("c3", PHI)
    assert forecast(job, Constants()).state is State.ABOVE_MARGIN
    early, late = (
        fit_constants([Run("r", job, State.MEMORY_FAILURE, observed_peak_mib=mib)]) for mib in (5000, 40900)
    )
    assert early == late
    assert forecast(job, early).state is State.MEMORY_FAILURE


def test_an_expected_failure_and_an_unresolved_run_change_nothing():
    runs = [
        Run("a", level("c5"), State.MEMORY_FAILURE),
        Run("b", level(), State.UNRESOLVED, observed_peak_mib=9),
    ]
    assert forecast(level(), fit_constants(runs)).peak_mib == pytest.approx(
        forecast(level(), Constants()).peak_mib, abs=2
    )


def test_each_software_of_a_vendor_gets_constants_of_its_own():
    old = runs_under({})
    newer = {"versions.vllm": "0.19.0"}
    new = [replace(run, job=run.job.changed(newer)) for run in runs_under({"contexts": 2300})[:4]]
    constants = fit_constants([*new, *old])
    assert constants.stacks["nvidia"] == fit_constants(old).stacks["nvidia"]
    assert max(errors(new, constants)) < 100
    assert Constants.from_dict(constants.to_dict(), "here") == constants
