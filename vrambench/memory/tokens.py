"""How many tokens the fullest micro-batch holds, and how many sequences generate at once."""

import math
from functools import lru_cache
from statistics import NormalDist

from vrambench.catalog.workloads import profile_of
from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.roles import Batch
from vrambench.spec import Job, Lengths, Profile

_NORMAL = NormalDist()
_DEFAULT_SPREAD = 0.5  # of the mean, when only the mean response length is known
_PROMPT_RANGE = 4  # standard deviations from the mean prompt to the longest
_RESPONSE_SCALE = 120  # tokens: about how much responses vary, against which a prompt's variation counts
MANY_STEPS = 100  # the longest measured runs; the fullest micro-batch hardly grows after that
_ATTENTION_TOKENS = 24576  # at which `seqlen_balancing.py` counts attention as half of a sequence's work
_STEP_EXPONENT = 1 / 3
SHORTEST_TOKENS = 64  # the shortest plausible sequences: a chat template, a question and a bare answer


def longest_sequence(lengths: Lengths) -> int:
    """The most tokens that the caps allow."""
    return lengths.max_prompt + (lengths.forced_response or lengths.max_response)


def mean_lengths(lengths: Lengths) -> tuple[float, float]:
    """The mean prompt and response; the caps if the real lengths are unknown."""
    return _top_lengths(lengths, profile_of(lengths), 1.0)


def fullest_batch(
    job: Job, prompts: int, micro_batch: int, budget: int | None, sequence_parallel: int
) -> Batch:
    """The fullest micro-batch when `prompts` prompts, with their responses, are shared among the GPUs."""
    lengths, profile = job.lengths, profile_of(job.lengths)
    sharing = sequence_parallel * (job.trainer.model_parallel if job.trainer else 1)
    sequences = math.ceil(prompts * job.rollout.samples * sharing / job.gpus)
    if job.trainer and job.trainer.dynamic_batching and not budget:
        budget = math.ceil(micro_batch * (lengths.max_prompt + lengths.max_response) / sequence_parallel)
    # The longer a job runs, the further into the tail its fullest micro-batch reaches.
    reach = min(job.schedule.steps or MANY_STEPS, MANY_STEPS) ** -_STEP_EXPONENT
    taken = sequences if budget else min(micro_batch, sequences)
    # The fullest micro-batch is the fullest of the whole step, whichever mini-batch it falls in.
    trainer, behaviour = job.trainer, behaviour_of(job)
    drawn = sequences * max(1.0, trainer.batch_size / prompts if trainer else 1)
    padded = behaviour.always_pads or (trainer is not None and not trainer.remove_padding)

    if padded and behaviour.pads_to_caps:
        prompt, response = float(lengths.max_prompt), float(lengths.max_response)
    elif padded:
        prompt, response = _longest_lengths(lengths, profile, reach / drawn)
    elif behaviour.sorts_by_length:
        prompt, response = _top_lengths(lengths, profile, reach * taken / drawn)
    else:
        prompt, response = _drawn_lengths(lengths, profile, reach * taken / drawn / 4, taken)

    tokens, count = taken * (prompt + response) / sequence_parallel, math.ceil(sequences / taken)
    if budget:
        # The budget counts real tokens, and a sequence is never split between micro-batches.
        longest = sum(_longest_lengths(lengths, profile, reach / drawn)) / sequence_parallel
        total = sequences * sum(_top_lengths(lengths, profile, reach)) / sequence_parallel
        count = math.ceil(total / budget)
        if padded:
            # The shorter the sequences, the more of them share a budget, and each is padded.
            real = sum(mean_lengths(lengths)) if profile else shortest_sequence(lengths)
            held = min(sequences, math.ceil(budget * sequence_parallel / real))
            tokens = held * (prompt + response) / sequence_parallel
        else:
            excess = (
                0 if behaviour.keeps_token_budget else min(longest, _overfill(job, budget, sequence_parallel))
            )
            tokens = max(min(total, budget + excess), longest)
    return Batch(tokens, tokens * response / (prompt + response), count)


def _overfill(job: Job, budget: int, sequence_parallel: int) -> float:
    """Tokens by which the fullest micro-batch passes its budget, where their number is fixed first.

    Sequences of nearly one length, just short of dividing the budget, overfill it by one of them. For real
    lengths this follows a simulation of the partition: half a sequence, and more where it balances
    attention's quadratic work, which gives short sequences more tokens.
    """
    if (profile := profile_of(job.lengths)) is None:
        return math.inf
    mean = sum(mean_lengths(job.lengths))
    variance = _prompt_spread(profile) ** 2 + _response_spread(profile) ** 2
    uneven = min(variance / mean, mean) / (_ATTENTION_TOKENS + mean) if behaviour_of(job).balances_work else 0
    return (mean / sequence_parallel + budget * uneven) / 2


def _response_spread(profile: Profile) -> float:
    return profile.response_spread or _DEFAULT_SPREAD * profile.mean_response


def _prompt_spread(profile: Profile) -> float:
    return max((profile.longest_prompt or 2 * profile.mean_prompt) - profile.mean_prompt, 0) / _PROMPT_RANGE


def shortest_sequence(lengths: Lengths) -> int:
    """The least that sequences of unknown length are taken to average."""
    return min(SHORTEST_TOKENS + (lengths.forced_response or 0), longest_sequence(lengths))


def shortest_is_worst(job: Job) -> bool:
    """Whether some pass pads its sequences under a token budget."""
    trainer = job.trainer
    if trainer is None or trainer.remove_padding:
        return False
    budgets = ("token_budget", "logprob_token_budget", "reference_token_budget", "critic.token_budget")
    return trainer.dynamic_batching or any(job.at(f"trainer.{budget}") for budget in budgets)


def _drawn_lengths(lengths: Lengths, profile: Profile | None, share: float, size: int) -> tuple[float, float]:
    """The means of a random micro-batch among the fullest `share` of them.

    Its mean lies nearer the overall mean by the square root of its size. The cap limits one sequence far
    more than such a mean, so there the tail is taken as normal, with the spread of the longer half.
    """
    score = _NORMAL.inv_cdf(1 - share) / (2 * _NORMAL.pdf(0))
    prompt, response = (
        min(top, mean + max(top - mean, score * (half - mean)) / math.sqrt(size))
        for mean, half, top in zip(
            *(_top_lengths(lengths, profile, each) for each in (1.0, 0.5, share)), strict=True
        )
    )
    return prompt, response


def _longest_lengths(lengths: Lengths, profile: Profile | None, share: float) -> tuple[float, float]:
    prompt, response = _top_lengths(lengths, profile, share)
    if profile is not None:
        prompt = max(prompt, min(profile.longest_prompt or 2 * prompt, lengths.max_prompt))
        if profile.longest_response and not lengths.forced_response:
            response = min(max(profile.longest_response, profile.mean_response), lengths.max_response)
    return prompt, response


@lru_cache(maxsize=4096)
def _top_lengths(lengths: Lengths, profile: Profile | None, share: float) -> tuple[float, float]:
    """The mean prompt and response of the longest `share` of all sequences."""
    cap = lengths.forced_response or lengths.max_response
    if profile is None:
        return lengths.max_prompt, cap
    share = min(share, 1 - 1e-9)
    threshold = _NORMAL.inv_cdf(1 - share)
    if lengths.forced_response:
        response = float(cap)
    else:
        tail = _capped_tail_mean(profile.mean_response, _response_spread(profile), cap, threshold)
        # A logged mean is that of responses already cut off, so the cap cannot lower it again.
        response = max(tail, min(profile.mean_response, cap))
        if profile.longest_response:
            response = min(response, max(profile.longest_response, profile.mean_response))

    # Sequences rank by their whole length, so the prompt reaches into its tail as far as it decides the rank.
    spread = _prompt_spread(profile)
    longest = profile.mean_prompt + _PROMPT_RANGE * spread
    excess = spread**2 / math.hypot(spread, _RESPONSE_SCALE) * _NORMAL.pdf(threshold) / share
    return min(profile.mean_prompt + excess, longest, lengths.max_prompt), response


def _capped_tail_mean(mean: float, spread: float, cap: int, threshold: float) -> float:
    """The mean of min(X, cap) for a log-normal X, given that its standard score is above `threshold`."""
    sigma = math.sqrt(math.log1p((spread / max(mean, 1)) ** 2)) or 1e-6
    at_cap = math.log(cap / max(mean, 1)) / sigma + sigma / 2
    if at_cap <= threshold:
        return cap
    below = mean * (_NORMAL.cdf(at_cap - sigma) - _NORMAL.cdf(threshold - sigma))
    return (below + cap * _NORMAL.cdf(-at_cap)) / _NORMAL.cdf(-threshold)


def sequences_per_engine(job: Job, ways: int) -> int:
    """The responses that one engine, spread over `ways` GPUs, is asked for in a step."""
    rollout = job.rollout
    if rollout.requests or job.trainer is None:
        return rollout.requests or rollout.max_num_seqs
    return math.ceil(job.trainer.batch_size * rollout.samples * ways / job.gpus)
