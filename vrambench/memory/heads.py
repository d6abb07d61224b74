"""The ways in which frameworks get from the last hidden state to log-probabilities."""

from dataclasses import dataclass
from typing import Literal, Protocol

from vrambench.memory.roles import Batch, Role
from vrambench.spec import Job, Trainer

_FUSED_CHUNK_TOKENS = 512  # verl/utils/experimental/torch_functional.py
_FUSED_BYTES_PER_LOGIT = 18  # the chunk's logits, their fp32 copy, probabilities and gradient
_ENTROPY_CHUNK_TOKENS = 2048  # verl/utils/torch_functional.py
_TILE_TOKENS, _TILE_VOCABULARY = 4096, 32768  # trl/kernels/chunked_logprob.py


class LossHead(Protocol):
    def size_bytes(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, training: bool, entropy: bool
    ) -> float:
        """The logits, and what is computed from them, for a whole micro-batch."""


@dataclass(frozen=True, slots=True)
class WholeLogits:
    """Logits for the prompt and the response, in the compute dtype."""

    # The temperature divides them: in place through a view, into a copy, or so only unless it is 1.
    scaling: Literal["in_place", "always", "unless_one"] = "unless_one"

    def size_bytes(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, training: bool, entropy: bool
    ) -> float:
        vocabulary, element = role.shape.vocab_size, role.compute_bytes
        if trainer.fused_head:
            return min(batch.tokens, _FUSED_CHUNK_TOKENS) * vocabulary * _FUSED_BYTES_PER_LOGIT
        # Flash-attn's cross-entropy writes the gradient over the logits, so one copy is the least.
        in_place = self.scaling == "in_place" and trainer.remove_padding
        copies = 1 if in_place or (self.scaling == "unless_one" and job.rollout.temperature == 1) else 2
        copies = max(copies, role.shape.family.logit_copies)
        chunk = 0.0
        if entropy and training:
            # The logits must survive, beside their fp32 softmax and a gradient from each of their two uses.
            copies = 6 if trainer.chunked_entropy and not trainer.entropy_checkpointing else 5
        if training and not trainer.flash_attention:
            # `logprobs_from_logits_v2` saves every row's log-softmax, which autocast computes in fp32.
            copies += 4 // element
        if training and in_place:
            # Autograd's `CopySlices` holds the gradient, a result, a clone and the quotient.
            copies = max(copies, 4)
        if training and trainer.topk_distillation:
            # Autocast computes its log-softmax in fp32, which is saved beside two gradients of that size.
            copies += 12 // element
        if not trainer.remove_padding:
            # The real rows are copied out again, and this path's entropy is neither compiled nor chunked.
            copies += 6 if entropy else 1
        elif entropy and not training and trainer.chunked_entropy:
            chunk = min(batch.tokens, _ENTROPY_CHUNK_TOKENS) * vocabulary * 12
        elif entropy:
            copies = max(copies, 2)
        if entropy and not training and trainer.sum_pi_squared:
            copies += 1 + 8 // element  # the doubled logits, their fp32 cast, and `logsumexp`'s temporary
        return batch.tokens * vocabulary * element * copies + chunk


@dataclass(frozen=True, slots=True)
class ResponseLogits:
    """Logits for the response alone: whole and in fp32, or tile by tile."""

    tiled: bool = False

    def size_bytes(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, training: bool, entropy: bool
    ) -> float:
        shape = role.shape
        if trainer.fused_head or self.tiled:
            # The tile, and the casts of two slices of the head.
            rows = min(batch.response_tokens, _TILE_TOKENS) + 2 * shape.hidden_size
            return rows * _TILE_VOCABULARY * role.compute_bytes
        # Accelerate returns the logits in fp32; the temperature and log-softmax each copy them.
        width = 16 if training else 10
        if trainer.strategy.startswith("zero") and role.compute_bytes == 2:
            # Under DeepSpeed it neither autocasts nor converts (`Accelerator.__init__`), so they stay in 16
            # bits: the logits, their quotient and its log-softmax, and in the update a gradient.
            width = 8 if training else 6
        logits = batch.response_tokens * shape.vocab_size * width
        return logits + shape.embedding_parameters * role.compute_bytes


@dataclass(frozen=True, slots=True)
class UpcastLogits:
    """Logits for the prompt and the response, cast to fp32 (OpenRLHF's `models/actor.py`)."""

    sliced: bool = False  # the last position is cut off
    compiles_entropy: bool = True

    def size_bytes(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, training: bool, entropy: bool
    ) -> float:
        # The cast; in the update, the logits, their gradient and its cast.
        width = 10 if training else 6
        if self.sliced:  # the gradient is padded again, and the rows of a padded batch are copied
            copied = not trainer.remove_padding or trainer.sequence_parallel > 1
            width = (12 + 4 * copied) if training else (6 + 2 * copied)
        if training and (entropy or job.rollout.temperature != 1):
            width = max(width, 12)  # a second gradient in fp32
        if training and entropy and not self.compiles_entropy:
            width = 24  # the softmax, a gradient for it, and one from each of three uses of the logits
        return batch.tokens * role.shape.vocab_size * width


@dataclass(frozen=True, slots=True)
class SoftmaxLogits:
    """Megatron's fp32 logits and a softmax that is kept for the backward pass (slime's `ppo_utils.py`)."""

    clones: bool = False  # the log-probabilities and the entropy each get a copy, and the entropy a softmax
    always_scales: bool = False

    def size_bytes(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, training: bool, entropy: bool
    ) -> float:
        copies = 2 + (self.always_scales or job.rollout.temperature != 1)
        if training and self.clones:
            copies += 2  # it computes the entropy whatever its coefficient
        elif training and entropy:
            copies = 3  # the scaled logits are saved too, and the entropy has a gradient of its own
        # A mask and its inverse; the entropy, which the update always logs, then needs its own softmax.
        replay = (2 + 4 * training) * trainer.replays_top_p
        return batch.tokens * role.shape.vocab_size * (4 * copies + replay)
