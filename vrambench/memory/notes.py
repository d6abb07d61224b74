"""What a forecast assumes, and what it knows that it leaves out."""

from vrambench.catalog.workloads import profile_of
from vrambench.spec import Job


def assumptions_of(job: Job) -> tuple[str, ...]:
    """Sentences on the lengths used."""
    lengths, trainer = job.lengths, job.trainer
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
    if profile is None and trainer and trainer.token_budget and not trainer.remove_padding:
        notes.append("Padding is taken to double the token budget; with short sequences it adds far more.")
    return tuple(notes)


def unmodelled_of(job: Job) -> tuple[str, ...]:
    """What the model's architecture adds that no term covers."""
    critic = job.trainer.critic if job.trainer else None
    return (*job.model.unmodelled, *(critic.model.unmodelled if critic and critic.model else ()))
