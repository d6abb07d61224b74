"""What a forecast assumes, and what it knows that it leaves out."""

from vrambench.catalog.workloads import profile_of
from vrambench.memory.tokens import shortest_is_worst, shortest_sequence
from vrambench.spec import Job


def assumptions_of(job: Job) -> tuple[str, ...]:
    """Sentences on the lengths used."""
    lengths = job.lengths
    profile = profile_of(lengths)
    if profile is None:
        notes = [
            f"Every sequence reaches the caps: {lengths.max_prompt:,} prompt and "
            f"{lengths.forced_response or lengths.max_response:,} response tokens. "
            "Real lengths come from --workload or --lengths."
        ]
    else:
        source = f" ({lengths.workload})" if lengths.workload and lengths.profile is None else ""
        response = min(lengths.forced_response or profile.mean_response, lengths.max_response)
        notes = [
            f"Prompts average {min(profile.mean_prompt, lengths.max_prompt):,.0f} tokens and responses "
            f"{response:,.0f}{source}; the fullest micro-batch holds the longest of them."
        ]
    if profile is None and shortest_is_worst(job):
        notes.append(
            "A token budget does not count padding, so short sequences are the worst there: they are taken "
            f"to average {shortest_sequence(lengths):,} tokens, each padded to the caps."
        )
    return tuple(notes)


def unmodelled_of(job: Job) -> tuple[str, ...]:
    """What the model's architecture adds that no term covers."""
    critic = job.trainer.critic if job.trainer else None
    return (*job.model.unmodelled, *(critic.model.unmodelled if critic and critic.model else ()))
