"""How ms-swift gets from the last hidden state to log-probabilities (`rlhf_trainers/grpo_trainer.py`)."""

from dataclasses import dataclass

from vrambench.memory.roles import Batch, Role
from vrambench.spec import Job, Trainer

_LIGER_BYTES_PER_LOGIT = 16  # in 16 bits with their quotient; in fp32 the log-softmax and two gradients


@dataclass(frozen=True, slots=True)
class KeptLogits:
    """Logits from the micro-batch's first response token on, through TRL's `selective_log_softmax`."""

    def size_bytes(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, training: bool, entropy: bool
    ) -> float:
        shape, size = role.shape, trainer.micro_batch
        # A prompt's generations are neighbours. Beside a shorter prompt, a longer one's logits are kept too.
        one_prompt = size == 1 or (job.rollout.samples % size == 0 and not trainer.remove_padding)
        trimmed = (
            one_prompt and trainer.sequence_parallel == 1 and not (shape.tower or job.rollout.multi_turn)
        )
        logits = (batch.response_tokens if trimmed else batch.tokens) * shape.vocab_size
        if training and trainer.fused_head:
            # Liger takes one sequence at a time, and sums the head's gradient. Other passes do not use it.
            return (
                logits / size * _LIGER_BYTES_PER_LOGIT + 2 * shape.embedding_parameters * role.compute_bytes
            )
        # Accelerate returns them in fp32, unless DeepSpeed runs the model. The update holds four copies,
        # as a profile of those operations shows, and the entropy saves up to one more.
        element = role.compute_bytes if trainer.strategy.startswith("zero") else 4
        copies = 4 + trainer.entropy_in_update if training else 2
        return logits * element * max(copies, shape.family.logit_copies)
