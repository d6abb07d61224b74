"""How long a step's sequences are: on average, at the longest, and as they finish one by one."""

import math
from functools import lru_cache
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

from vrambench.catalog.workloads import profile_of
from vrambench.spec import Lengths

# Where the lengths are unknown: shares of the caps. The timed field records' medians are 0.13 and 0.21.
ASSUMED_PROMPT_SHARE, ASSUMED_RESPONSE_SHARE = 0.2, 0.3
_ASSUMED_SPREAD = 0.6  # of the mean response
# The share of responses that run on to any cap. Public logs whose mean is far below it cut 0.1 to 1%.
_RUNAWAYS = 0.001
_NORMAL = NormalDist()


class DecodeSpan(NamedTuple):
    """A run of decode iterations, when all responses begin together."""

    iterations: float
    alive: float  # the share of responses not yet finished
    generated: float  # tokens so far


class BatchLengths(NamedTuple):
    """Tokens."""

    prompt: float
    response: float
    spread: float  # the responses' standard deviation
    longest_prompt: float
    longest_response: float
    spans: tuple[DecodeSpan, ...]

    @property
    def sequence(self) -> float:
        return self.prompt + self.response

    @property
    def weighted(self) -> float:
        """The length of the sequence that a random token lies in, which attention's work follows."""
        return self.sequence + self.spread**2 / self.sequence

    def longest_of(self, sequences: float) -> float:
        """The longest whole sequence among some of the step's."""
        tail = _longest(self.response, self.spread, self.longest_response, sequences)
        return self.prompt + tail


def are_assumed(lengths: Lengths) -> bool:
    """Whether nothing says how long the responses are."""
    return profile_of(lengths) is None and not lengths.forced_response


def step_lengths(lengths: Lengths, sequences: int) -> BatchLengths:
    """The lengths of a usual step of so many responses. They are log-normal, and cut off at the longest."""
    return _step_lengths(lengths, lengths.profile and lengths.profile.usual_response, sequences)


@lru_cache(maxsize=1024)
def _step_lengths(lengths: Lengths, usual: float | None, sequences: int) -> BatchLengths:
    profile, cap = profile_of(lengths), float(lengths.forced_response or lengths.max_response)
    if profile is None:
        prompt, response = ASSUMED_PROMPT_SHARE * lengths.max_prompt, ASSUMED_RESPONSE_SHARE * cap
    else:
        prompt, response = min(profile.mean_prompt, lengths.max_prompt), usual or profile.mean_response
    prompt, response = max(1.0, prompt), cap if lengths.forced_response else max(1.0, min(response, cap))
    stated, seen = (profile.response_spread, profile.longest_response) if profile else (None, None)
    top = max(response, min(cap, seen or cap))
    # Values between zero and the top, with that mean, can vary no more than this.
    spread = min(stated or _ASSUMED_SPREAD * response, math.sqrt(response * (top - response)))
    longest = top if seen and not stated else _longest(response, spread, top, sequences)
    longest_prompt = max(prompt, min((profile and profile.longest_prompt) or 2 * prompt, lengths.max_prompt))
    return BatchLengths(prompt, response, spread, longest_prompt, longest, _spans(response, spread, longest))


def _sigma(mean: float, spread: float) -> float:
    return math.sqrt(math.log1p((spread / mean) ** 2)) or 1e-6


@lru_cache(maxsize=4096)
def _longest(mean: float, spread: float, top: float, count: float) -> float:
    """The expected longest of `count` responses, by Blom's score for the largest of normal draws."""
    if count <= 1:
        return mean
    sigma = _sigma(mean, spread)
    usual = mean * math.exp(sigma * _NORMAL.inv_cdf((count - 0.375) / (count + 0.25)) - sigma**2 / 2)
    return top - (top - max(mean, min(usual, top))) * math.exp(-_RUNAWAYS * count)


def _spans(mean: float, spread: float, longest: float) -> tuple[DecodeSpan, ...]:
    sigma = _sigma(mean, spread)

    def generated_by(step: float) -> float:
        """The mean of min(length, step)."""
        score = math.log(step / mean) / sigma + sigma / 2
        return mean * _NORMAL.cdf(score - sigma) + step * _NORMAL.cdf(-score)

    ends = [*(mean * each for each in (0.75, 1.5, 3) if mean * each < longest), longest]
    scale = mean / generated_by(longest)  # the mean is that of responses already cut off
    marks = [(0.0, 0.0), *((end, scale * generated_by(end)) for end in ends)]
    return tuple(
        DecodeSpan(end - start, (after - before) / (end - start), (start + end) / 2)
        for (start, before), (end, after) in pairwise(marks)
    )
