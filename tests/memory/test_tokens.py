"""The fullest micro-batch, against figures worked out by hand or integrated numerically."""

import math
from statistics import NormalDist, fmean

import pytest

from tests.memory.toy import TRL, toy
from vrambench.memory.tokens import fullest_batch, mean_lengths
from vrambench.spec import Lengths, Profile

NORMAL = NormalDist()
SCORES = [NORMAL.inv_cdf((index + 0.5) / 20000) for index in range(20000)]


def longest_responses(share, mean=300, spread=150, cap=768):
    """The mean of the longest of log-normal responses, each cut off at the cap."""
    variance = math.log(1 + (spread / mean) ** 2)
    top = SCORES[-round(share * len(SCORES)) :]
    return fmean(min(cap, mean * math.exp(math.sqrt(variance) * score - variance / 2)) for score in top)


# 16 prompts with 2 responses each, on 4 GPUs. Three quarters of a sequence are its response.
@pytest.mark.parametrize(
    ("changes", "micro_batch", "budget", "ways", "tokens", "count"),
    [
        ({}, 3, None, 1, 3 * 1024, 3),
        ({}, 20, None, 1, 8 * 1024, 1),
        ({}, 2, None, 2, 1024, 8),
        ({}, 1, 3000, 1, 3000, 3),
        ({}, 1, 3000, 4, 3000, 3),
        ({}, 1, 20000, 1, 8 * 1024, 1),
        ({}, 1, 100, 2, 512, 82),  # a sequence is never split
        ({"versions.verl": "0.9.0"}, 1, 3000, 2, 3000 + 512, 3),
        ({"trainer.remove_padding": False}, 1, 160, 2, 5 * 512, 52),  # five of 64 tokens, each padded
    ],
)
def test_at_the_caps(changes, micro_batch, budget, ways, tokens, count):
    assert fullest_batch(toy(changes), 16, micro_batch, budget, ways) == (tokens, 0.75 * tokens, count)


def test_forced_responses_take_the_place_of_the_cap_and_of_the_profile():
    job = toy({"lengths.forced_response": 500, "lengths.profile": Profile(100, 50, 100)})
    assert fullest_batch(job, 16, 2, None, 1) == pytest.approx((2 * 600, 2 * 500, 4))


@pytest.mark.parametrize(("steps", "prompts", "share"), [(1, 16, 2 / 8), (8, 16, 1 / 8), (8, 4, 1 / 8)])
def test_a_sorted_micro_batch_holds_the_tail_of_the_whole_step(steps, prompts, share):
    job = toy({"lengths.profile": Profile(100, 300, 100), "schedule.steps": steps})
    batch = fullest_batch(job, prompts, 2, None, 1)
    assert batch.response_tokens == pytest.approx(2 * longest_responses(share), rel=1e-3)
    assert batch.tokens - batch.response_tokens == pytest.approx(2 * 100)


def test_an_unsorted_micro_batch_lies_nearer_the_mean():
    job = toy({"lengths.profile": Profile(100, 300, 100), "schedule.steps": 1, "versions.verl": "0.6.0"})
    expected = 4 * (300 + (longest_responses(1 / 8) - 300) / 2)
    assert fullest_batch(job, 16, 4, None, 1).response_tokens == pytest.approx(expected, rel=1e-3)


def test_prompts_reach_into_their_tail_as_far_as_they_decide_the_rank():
    # Prompts spread by (460 - 100) / 4 = 90 and responses by 120, so sequences by 150. Half are taken.
    job = toy({"lengths": Lengths(512, 768, profile=Profile(100, 300, 460)), "schedule.steps": 1})
    batch, upper_half = fullest_batch(job, 16, 4, None, 1), math.sqrt(2 / math.pi)
    assert batch.tokens - batch.response_tokens == pytest.approx(4 * (100 + 90 * 90 / 150 * upper_half))


@pytest.mark.parametrize(
    ("profile", "prompt", "response"),
    [(Profile(100, 300, 200, None, 700), 200, 700), (Profile(100, 300, 900, None, 900), 256, 768)],
)
def test_a_padded_batch_takes_its_longest_sequence(profile, prompt, response):
    batch = fullest_batch(toy(TRL, {"lengths.profile": profile}), 16, 2, None, 1)
    assert batch == pytest.approx((2 * (prompt + response), 2 * response, 4))


def test_a_cap_does_not_lower_a_logged_mean_again():
    assert mean_lengths(Lengths(256, 768, profile=Profile(100, 700))) == pytest.approx((100, 700))
    assert mean_lengths(Lengths(256, 768, profile=Profile(300, 900))) == pytest.approx((256, 768))
