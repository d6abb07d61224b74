"""A value model that shares the policy's loop, as in TRL's `experimental/ppo/ppo_trainer.py` (1.12)."""

from dataclasses import dataclass

from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.heads import LossHead
from vrambench.memory.roles import Batch, Role
from vrambench.memory.terms import EXACT, MIB, Terms
from vrambench.spec import Job, Trainer


def is_joint(job: Job) -> bool:
    """Whether the job has such a value model."""
    return bool(job.trainer and job.trainer.critic and isinstance(behaviour_of(job).head, JointLogits))


def scores(job: Job, copies: int) -> Terms:
    """`generate`'s fp32 scores for every token of a GPU's batch, padded to whole chunks.

    `logitss` is never deleted, so one copy lasts until the next batch has its own, and that one's chunks.
    """
    if not (job.trainer and is_joint(job)):
        return []
    chunk, sequences = job.rollout.requests or 1, job.trainer.batch_size // job.gpus
    size = -(-sequences // chunk) * chunk * job.lengths.max_response * job.model.vocab_size * 4
    return [("logits", copies * size / MIB, EXACT)]


def outputs(job: Job, role: Role, batch: Batch) -> Terms:
    """Every pass returns all its hidden states, and a language model builds an unused KV cache."""
    if not is_joint(job):
        return []
    shape = role.shape
    elements = (shape.layers + 1) * shape.hidden_size + (not role.value_head) * shape.kv_elements_per_token(1)
    return [("layer_activations", batch.tokens * elements * role.stream_bytes / MIB, EXACT)]


def waiting(terms: Terms, *names: str) -> Terms:
    """What one model holds while the backward pass is in the other."""
    return [term for term in terms if term[0] in names]


@dataclass(frozen=True, slots=True)
class JointLogits:
    """Whole logits where a value model is trained alongside; else those of the framework's other trainers."""

    otherwise: LossHead

    def size_bytes(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, training: bool, entropy: bool
    ) -> float:
        if trainer.critic is None:
            return self.otherwise.size_bytes(job, trainer, role, batch, training=training, entropy=entropy)
        shape = role.shape
        if not training:  # the reference runs outside autocast, and takes one row's log-softmax at a time
            return (batch.tokens + job.lengths.max_response) * shape.vocab_size * role.master_bytes
        # Accelerate returns the logits and the hidden states in fp32. Temperature divides a view in place,
        # so `CopySlices` holds two whole gradients and two of the responses; the last `prob_dist` stays.
        hidden = batch.tokens * (shape.layers + 1) * shape.hidden_size * 4 * (role.stream_bytes < 4)
        return 12 * (batch.tokens + batch.response_tokens) * shape.vocab_size + hidden
