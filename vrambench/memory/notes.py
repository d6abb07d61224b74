"""What a forecast assumes, and what it knows that it leaves out."""

from vrambench.catalog.workloads import profile_of
from vrambench.memory.tokens import longest_sequence
from vrambench.spec import Job


def assumptions_of(job: Job) -> tuple[str, ...]:
    """Sentences on the lengths used, and on settings that stop a job for a reason other than memory."""
    lengths, trainer, rollout = job.lengths, job.trainer, job.rollout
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
    if trainer is None or job.framework != "verl":
        return tuple(notes)
    if trainer.token_budget and trainer.token_budget * trainer.sequence_parallel < longest_sequence(lengths):
        notes.append(
            f"The token budget of {trainer.token_budget:,} is below the longest sequence allowed; "
            "verl stops with an assertion if one exceeds it."
        )
    if trainer.lora_rank and rollout.layered_summon and rollout.load_format.startswith("dummy"):
        notes.append(
            "layered_summon needs load_format=safetensors; with dummy loading the sync gathers everything."
        )
    return tuple(notes)


def unmodelled_of(job: Job) -> tuple[str, ...]:
    """What the model's architecture adds that no term covers."""
    critic = job.trainer.critic if job.trainer else None
    return (*job.model.unmodelled, *(critic.model.unmodelled if critic and critic.model else ()))
