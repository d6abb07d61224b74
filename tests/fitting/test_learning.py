"""The logs here are made up: a forecast, scaled."""

import json
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks.learning import logs_by_source
from tests.jobs import PHI, QWEN_7B, jobs, level
from vrambench.advice.plan import plan
from vrambench.errors import InputError
from vrambench.fitting.folding import fold
from vrambench.fitting.learning import as_logged, learn, lesson_of, run_of_log
from vrambench.fitting.profiles import constants_for, load_profile
from vrambench.logs import Diagnosis, OtherProcesses, Outcome, Owner
from vrambench.memory.constants import shipped
from vrambench.memory.forecast import at_caps, forecast, forecast_once
from vrambench.memory.validate import validate
from vrambench.spec import Logged, Profile, Reading, Stage, State, Versions

APART, INSIDE = Versions(verl="0.9.1", vllm="0.24.0"), Versions(verl="0.4.1", vllm="0.8.5")


def job_on(versions=APART, model=QWEN_7B, **changes):
    own = {
        "versions": versions,
        "lengths.workload": None,
        "lengths.profile": Profile(100, 300),
        "schedule.steps": None,
        "trainer.lora_rank": 0,
        "trainer.batch_size": 512,
        "trainer.mini_batch_size": 256,
        "rollout.utilization": 0.4,
    }
    changes = {path.replace("__", "."): value for path, value in changes.items()}
    return level(model=model, gpus=8, gpu="H100-80GB", changes=own | changes)


def counter(job, constants=None):
    return forecast(job, constants).logged.max_memory_allocated_gib


def log_of(job, factor=1.0, steps=20, **figures):
    return run_of_log(job, Logged(factor * counter(job.changed({"schedule.steps": steps})), **figures), steps)


def crash_of(job, stage=Stage.ACTOR_UPDATE, others=None):
    diagnosis = Diagnosis(Outcome.MEMORY_FAILURE, "torch_oom", stage, other_processes=others)
    return run_of_log(job, Logged(), None, diagnosis)


def taught(*runs):
    return learn(runs, shipped())


def width(ends):
    return ends[1] - ends[0]


@pytest.mark.parametrize("versions", [APART, INSIDE])
@pytest.mark.parametrize("factor", [0.85, 1.0, 1.15])
def test_a_log_is_matched_and_narrows_a_larger_job(versions, factor):
    job, larger = job_on(versions), job_on(versions, trainer__micro_batch=64, rollout__utilization=0.25)
    run = log_of(job, factor)
    constants = taught(run)
    for same in (job, at_caps(job), as_logged(run)):
        assert counter(same, constants) == pytest.approx(run.logged.max_memory_allocated_gib, rel=0.02)
    before, after = forecast(larger), forecast(larger, constants)
    assert width(after.interval_mib) < width(before.interval_mib)
    name = "max_memory_allocated_gib"
    assert width(after.logged.interval_gib[name]) < width(before.logged.interval_gib[name])
    assert (after.peak_mib > before.peak_mib + 1) == (factor > 1)


def test_every_stock_field_run_is_matched_among_its_sources_others():
    for logs in logs_by_source().values():
        runs = [run for record, run in logs if record.stock]
        constants = taught(*runs)
        for run in runs:
            assert counter(run.job, constants) == pytest.approx(run.logged.max_memory_allocated_gib, rel=0.02)


def test_a_printed_kv_cache_is_not_blamed_on_the_trainer():
    job = job_on(INSIDE)
    before = forecast(job)
    total, cache = before.logged.max_memory_allocated_gib + 3, before.logged.kv_cache_gib + 3
    told, untold = (taught(run_of_log(job, Logged(total, kv_cache_gib=each), None)) for each in (cache, None))

    def rise(constants):
        stages = forecast(job, constants).stages
        return [
            stages[each].peak_mib - before.stages[each].peak_mib
            for each in (Stage.ACTOR_UPDATE, Stage.ROLLOUT)
        ]

    assert rise(told) == pytest.approx([0, 3072], abs=1)
    assert rise(untold)[0] > 2000
    assert forecast(job, told).logged.kv_cache_gib == pytest.approx(cache)


def test_a_smaller_kv_cache_can_fail_the_engines_check():
    job = job_on()
    tokens = forecast(job).logged.kv_cache_tokens
    constants = taught(run_of_log(job, Logged(kv_cache_tokens=int(0.9 * tokens)), None))
    long = job.changed({"rollout.max_model_len": int(0.95 * tokens)})
    assert forecast(job, constants).logged.kv_cache_tokens == pytest.approx(0.9 * tokens, rel=0.001)
    assert [forecast_once(long, each).checks[-1].passed for each in (shipped(), constants)] == [True, False]


@pytest.mark.parametrize("wild", [{"factor": 0.5}, {"factor": 1.6}, {"kv_cache_gib": 1.0}])
def test_a_wild_log_is_reported_and_changes_nothing(wild):
    sound, run = log_of(job_on(), 1.05), log_of(job_on(), **wild)
    assert taught(sound, run) == taught(sound)
    assert "disagrees wildly" in lesson_of(run, shipped())[1][0]


def test_a_log_teaches_only_its_stack_and_jobs_with_its_unmodelled_parts():
    odd = job_on(unmodelled=("reward_model.enable=True: a second model",))
    constants = taught(log_of(odd, 1.1))
    larger = {"trainer.micro_batch": 64}
    assert counter(odd.changed(larger), constants) > counter(odd.changed(larger))
    for other in (job_on(), odd.changed({"device": level().device})):
        assert forecast(other.changed(larger), constants) == forecast(other.changed(larger))


def test_a_surprising_crash_fails_its_job_and_larger_ones_and_no_other():
    job = job_on()
    run = crash_of(job)
    constants = taught(log_of(job, 0.9), run)
    assert forecast(job).safe and "--forget" in lesson_of(run, shipped())[1][0]
    for same_or_larger in (
        job,
        at_caps(job),
        job_on(trainer__micro_batch=16),
        job_on(Versions(verl="0.9.0", vllm="0.20.0"), trainer__micro_batch=64),
    ):
        result = forecast(same_or_larger, constants)
        assert (result.state, result.limiting_stage) == (State.MEMORY_FAILURE, Stage.ACTOR_UPDATE)
    assert forecast(job_on(model=PHI), taught(run)) == forecast(job_on(model=PHI))


def test_a_crash_before_any_length_was_printed_holds_for_real_lengths():
    assert not forecast(job_on(), taught(crash_of(at_caps(job_on())))).safe


def test_a_near_crash_raises_its_stage_for_other_models():
    job, other = job_on(rollout__utilization=0.7), job_on(model=PHI, rollout__utilization=0.7)
    before = forecast(job)
    assert before.state is not State.MEMORY_FAILURE
    constants = taught(crash_of(job, before.limiting_stage))
    assert forecast(job, constants).state is State.MEMORY_FAILURE
    assert forecast(other, constants).peak_mib > forecast(other).peak_mib


def test_a_plan_heeds_a_logged_crash():
    job = job_on(trainer__micro_batch=64)
    constants = taught(crash_of(job))
    options = plan(Reading(job), constants).options
    assert options and all(forecast(each.forecast.job, constants).safe for each in options)


def test_a_crash_on_a_shared_card_is_not_blamed_on_the_job():
    run = crash_of(job_on(), others=OtherProcesses(60_000, (7,), Owner.OUTSIDE))
    assert forecast(job_on(), taught(run)) == forecast(job_on())


@settings(max_examples=40)
@given(jobs(), st.floats(0.5, 1.5), st.sampled_from([1, 2, 16]), st.sampled_from([None, *Stage]))
def test_no_log_lowers_a_peak_and_a_crash_is_never_safe(job, factor, micro_batch, stage):
    assume(job.trainer)
    try:
        validate(job)
    except InputError:
        assume(False)
    run, other = log_of(job, factor), job.changed({"trainer.micro_batch": micro_batch})
    before, after = forecast_once(other, shipped()), forecast_once(other, taught(run))
    assert after.peak_mib >= before.peak_mib
    assert before.state is State.WITHIN_MARGIN or not after.safe
    assert forecast_once(job, taught(run, crash_of(job, stage))).state is State.MEMORY_FAILURE


def test_a_profile_keeps_logs_without_paths_or_values(tmp_path):
    job = job_on(unmodelled=("custom.key=hunter2: /home/ada/x.py is not read.",))
    job = job.changed({"model": replace(job.model, name="/home/ada/models/mine")})
    path, runs = tmp_path / "lab.json", [log_of(job, 1.1), crash_of(job_on(model=PHI))]
    assert fold(str(path), runs).added == 2 and fold(str(path), runs).already_there == 2
    text = path.read_text()
    assert not any(word in text for word in ("hunter2", "/home", str(tmp_path)))
    assert set(load_profile(str(path)).constants.lessons[0].job.unmodelled) <= {"custom.key"}
    matched = counter(job, constants_for(str(path)))
    assert matched == runs[0].logged.max_memory_allocated_gib
    path.write_text(json.dumps(json.loads(text) | {"base": "an older release", "lessons": []}))
    assert counter(job, constants_for(str(path))) == matched
    report = fold(str(path), [], forget=[runs[1].run_id]).to_dict()
    assert [(log["teaches"], log["crashed"]) for log in report["logs"]] == [("the stack", False)]
