import json
from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.jobs import jobs, level
from vrambench.memory.constants import PRIORS
from vrambench.memory.forecast import forecast
from vrambench.memory.timeline import timeline
from vrambench.memory.tokens import SHORTEST_TOKENS
from vrambench.memory.trainers.allocator import CachingAllocator
from vrambench.spec import PREDICTABLE, Profile, State

many = settings(max_examples=100)


def no_less(smaller, larger):
    # With padding under a token budget, shorter sequences mean more padding, and really do need more.
    trainer = smaller.job.trainer
    assume(not (trainer and trainer.token_budget and not trainer.remove_padding))
    assert larger.peak_mib >= smaller.peak_mib - 1e-6
    assert PREDICTABLE.index(larger.state) >= PREDICTABLE.index(smaller.state)


@many
@given(jobs())
def test_terms_add_up_to_their_stage_and_the_peak_is_the_largest_stage(job):
    result = forecast(job)
    for stage in result.stages.values():
        assert sum(stage.terms.values()) == pytest.approx(stage.peak_mib)
        assert min(stage.terms.values()) > 0
    assert result.peak_mib == max(stage.peak_mib for stage in result.stages.values())
    assert result.limiting_stage in result.stages
    json.dumps(result.to_dict(), allow_nan=False)


@many
@given(jobs())
def test_the_verdict_the_interval_and_the_risk_agree(job):
    result = forecast(job)
    low, high = result.interval_mib
    assert 0 < low < result.peak_mib <= high
    assert (result.failure_probability > 0.5) == (result.state is State.MEMORY_FAILURE)
    assert result.safe == (not result.unsafe_because)
    if result.safe:
        assert result.state is State.WITHIN_MARGIN and high < job.device.capacity_mib
        assert all(check.passed for check in result.checks)


@many
@given(jobs(), st.sampled_from(["max_prompt", "max_response"]), st.integers(1, 4000))
def test_a_higher_cap_never_needs_less(job, cap, more):
    no_less(forecast(job), forecast(job.changed({f"lengths.{cap}": getattr(job.lengths, cap) + more})))


@many
@given(jobs(), st.sampled_from(["mean_prompt", "mean_response"]), st.integers(1, 2000))
def test_longer_real_lengths_never_need_less(job, mean, more):
    assume(job.lengths.profile)
    longer = job.changed({f"lengths.profile.{mean}": getattr(job.lengths.profile, mean) + more})
    no_less(forecast(job), forecast(longer))


@many
@given(jobs())
def test_no_lengths_need_more_than_the_worst_case(job):
    profile = job.lengths.profile
    assume(profile and profile.mean_prompt + profile.mean_response >= SHORTEST_TOKENS)
    assert forecast(job, worst_case=True).peak_mib >= forecast(job).peak_mib - 1e-6


@given(st.sampled_from(["0.5.0", "0.9.1"]), st.sampled_from([64, 128]), st.booleans(), st.floats(0.05, 1))
def test_a_job_fits_at_every_length_that_its_headline_promises(verl, micro_batch, padded, share):
    batches = {"trainer.micro_batch": micro_batch, "trainer.batch_size": 256}
    if padded:
        batches |= {"trainer.remove_padding": False, "trainer.token_budget": 4096}
    job = level(gpu="A100-80GB", changes=batches | {"lengths.workload": None, "versions.verl": verl})
    job = job.changed({"lengths.max_prompt": 512, "lengths.max_response": 3584})
    means = forecast(job).fits_while
    assert means.or_longer == padded
    response = means.mean_response_tokens / share if means.or_longer else means.mean_response_tokens * share
    prompt = means.mean_prompt_tokens if means.or_longer else means.mean_prompt_tokens * share
    within = job.changed({"lengths.profile": Profile(prompt, response, job.lengths.max_prompt)})
    assert forecast(within).state is State.WITHIN_MARGIN


@many
@given(jobs(), st.integers(1, 30000))
def test_memory_in_use_never_helps(job, used):
    assume(used < job.device.capacity_mib)
    # Before 0.9.1 vLLM shrinks its cache to make room for others.
    job = job.changed({"versions.vllm": "0.18.0"}) if job.versions.vllm == "0.8.3" else job
    no_less(forecast(job), forecast(replace(job, already_used_mib=used)))


@many
@given(jobs())
def test_a_larger_micro_batch_never_needs_less_while_gradients_accumulate(job):
    assume(job.trainer)
    job = job.changed({"trainer.batch_size": 1024, "trainer.mini_batch_size": None})
    no_less(forecast(job), forecast(job.changed({"trainer.micro_batch": 2 * job.trainer.micro_batch})))


@given(jobs())
def test_a_forecast_does_not_depend_on_the_models_name(job):
    assert forecast(job.changed({"model.name": "other"})).stages == forecast(job).stages


@given(jobs())
def test_every_constant_in_a_timeline_has_a_prior(job):
    assert {term[2] for moment in timeline(job).moments for term in moment.terms} <= {"", *PRIORS}


@given(st.lists(st.integers(1, 300 << 20), min_size=1, max_size=30), st.randoms())
def test_the_allocator_returns_everything_once_all_is_freed(sizes, random):
    allocator, held = CachingAllocator(), []
    for size in sizes:
        held.append(allocator.allocate(size))
        if random.random() < 0.4:
            allocator.release([held.pop(random.randrange(len(held)))])
        assert (
            allocator.reserved_bytes >= allocator.allocated_bytes == sum(block[0] for block in held if block)
        )
    allocator.release(held)
    allocator.empty_cache()
    assert allocator.reserved_bytes == allocator.allocated_bytes == 0
