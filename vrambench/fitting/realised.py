"""The lengths that a run really had."""

from collections.abc import Iterable
from dataclasses import replace

from vrambench.catalog.workloads import profile_of
from vrambench.dataset.cells import number
from vrambench.errors import InputError
from vrambench.measure.record import RealisedLengths
from vrambench.spec import Job, Profile, Run

# The run table's columns, under which a run keeps its token counts among its details.
_COLUMNS = {
    "mean_prompt": "mean_prompt_tokens",
    "mean_response": "mean_response_tokens",
    "longest_prompt": "max_prompt_tokens",
    "longest_response": "max_response_tokens",
}
SHORTEST = Profile(1, 1, 1, None, 1)


def has_known_lengths(job: Job) -> bool:
    """Whether the job's forecast is for its real lengths, and not just for its caps."""
    return profile_of(job.lengths) is not None


def with_counts(run: Run, lengths: RealisedLengths | None) -> Run:
    """A measured run with the token counts of its record."""
    counts = {column: getattr(lengths, name, None) for name, column in _COLUMNS.items()}
    return replace(run, details=run.details | {key: str(count) for key, count in counts.items() if count})


def counted_profile(run: Run) -> Profile | None:
    """The run's lengths if it recorded both means. What it did not record is as its job expected."""
    try:
        prompt, response, longest_prompt, longest_response = (
            number(run.details.get(column, ""), column) for column in _COLUMNS.values()
        )
    except InputError as error:
        raise InputError(f"the run {run.run_id}: {error}") from None
    if not prompt or not response or min(prompt, response) < 0:
        return None
    expected = profile_of(run.job.lengths) or Profile(prompt, response)
    spread = expected.response_spread
    return Profile(
        mean_prompt=prompt,
        mean_response=response,
        longest_prompt=int(longest_prompt) if longest_prompt else expected.longest_prompt,
        response_spread=spread and spread * response / expected.mean_response,
        longest_response=int(longest_response) if longest_response else None,
    )


def with_profile(job: Job, profile: Profile | None) -> Job:
    """The job with these lengths, if there are any."""
    return replace(job, lengths=replace(job.lengths, profile=profile)) if profile else job


def as_it_ran(run: Run) -> Run:
    """The run with its real lengths in its job. Forced lengths are exact already."""
    if run.job.lengths.forced_response:
        return run
    return replace(run, job=with_profile(run.job, counted_profile(run)))


def longest_profile(runs: Iterable[Run], expected: Profile | None) -> Profile | None:
    """The expected lengths, raised to the greatest means that the runs counted.

    A few steps do not show the longest response of a whole job, so that is left open.
    """
    counted = [
        found for run in runs if not run.job.lengths.forced_response and (found := counted_profile(run))
    ]
    if not counted:
        return expected
    profiles = [*counted, *filter(None, [expected])]
    response = max(profile.mean_response for profile in profiles)
    spread = expected and expected.response_spread and expected.response_spread / expected.mean_response
    return Profile(
        mean_prompt=max(profile.mean_prompt for profile in profiles),
        mean_response=response,
        longest_prompt=max(profile.longest_prompt or 0 for profile in profiles) or None,
        response_spread=spread * response if spread else None,
    )
