"""Unsloth's trainer: one whole model on each GPU, with its own layers and its own head.

From `unsloth/kernels/fast_lora.py`, `unsloth/models/rl_replacements.py`, and `rl_replacements.py` and
`fused_losses/chunked_logprob.py` in `unsloth_zoo`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from vrambench.catalog.unsloth import four_bit_format
from vrambench.catalog.versions import Release, release_of
from vrambench.memory.behaviour import ExtrapolationError
from vrambench.memory.engines.unsloth import sizing
from vrambench.memory.heads import ResponseLogits
from vrambench.memory.layers import TokenBytes, token_bytes
from vrambench.memory.levers import Lever, switch
from vrambench.memory.roles import Batch, Role
from vrambench.memory.terms import EXACT, MIB, Terms
from vrambench.memory.trainers.base import TRAINERS, Footprint
from vrambench.memory.trainers.ddp import Ddp
from vrambench.spec import Job, Trainer
from vrambench.spec.quantization import FP8

HAND_WRITTEN = ("llama", "mistral", "gemma", "gemma2", "qwen2", "qwen3")
_CHUNK_BYTES_PER_LOGIT = 8  # the logits, their fp32 form and the gradient
_CHUNK_BYTES = 2 << 30
_LEAST_CHUNK_TOKENS = 512


@dataclass(frozen=True, slots=True)
class ChunkedLogits:
    """GRPO's log-probabilities, from the last hidden states."""

    release: Release

    def size_bytes(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, training: bool, entropy: bool
    ) -> float:
        release, vocabulary = self.release, role.shape.vocab_size
        if release < (2025, 2, 13) or (release < (2025, 6) and role.shape.model_type not in HAND_WRITTEN):
            return ResponseLogits().size_bytes(job, trainer, role, batch, training=training, entropy=entropy)
        if release > (2026, 10, 1):  # each chunk is computed again in the backward pass
            tokens = min(batch.tokens, max(_LEAST_CHUNK_TOKENS, batch.tokens / 8))
            return min(tokens * vocabulary * _CHUNK_BYTES_PER_LOGIT, _CHUNK_BYTES)
        # From 2025.9 the scored columns begin where the shortest prompt ends.
        ragged = release >= (2025, 9) and trainer.batch_size > 1
        scored = batch.tokens if ragged else batch.response_tokens
        rows = trainer.micro_batch if training else _rows(job, batch)
        if release < (2026, 1):  # one sequence at a time, beside the reference's logits
            return training * scored / rows * vocabulary * (_CHUNK_BYTES_PER_LOGIT + 2 * trainer.reference)
        # A quarter of a sequence at a time, but autograd keeps every chunk's half-precision logits.
        chunk = scored / rows / max(4, batch.tokens / rows // 4096)
        return (training * 2 * scored + chunk * _CHUNK_BYTES_PER_LOGIT) * vocabulary


def _rows(job: Job, batch: Batch) -> int:
    """The sequences of a pass without gradients, at least."""
    return max(1, round(batch.tokens / (job.lengths.max_prompt + job.lengths.max_response)))


class UnslothTrainer(Ddp):
    title = "Unsloth"
    extrapolation_error = ExtrapolationError(300, 0.04)
    loads_whole_model = False

    def prepare(self, job: Job, role: Role) -> Role:
        """Adapters work in the base's dtype. transformers loads a separate reference, in fp32."""
        assert job.trainer
        base = FP8 if job.rollout.quantization else role.base
        if base and role.shape.model_type == "gpt_oss":  # its copy has a linear module for each expert
            base = replace(base, kept=())
        return role._replace(
            base=base,
            master_bytes=role.master_bytes if role.trained else 4,
            autocast=not role.lora_rank,
            fused_layers=job.trainer.fused_layers,
            embedding_offload=job.trainer.embedding_offload and not role.shape.tied_embeddings,
        )

    def footprint(self, role: Role) -> Footprint:
        size = super().footprint(role)
        return replace(size, weights_mib=size.weights_mib - self.host_mib(role))

    def host_mib(self, role: Role) -> float:
        return role.embedding_offload * role.shape.embedding_parameters * role.master_bytes / MIB

    def per_token(self, role: Role) -> TokenBytes:
        """The fused MLP saves its two projections and overwrites them with their gradients.

        Without flash-attn, keys and values are repeated to the queries' width.
        """
        usual, shape, element = token_bytes(role), role.shape, role.compute_bytes
        if not role.fused_layers:
            return usual
        hidden, inner = shape.hidden_size, shape.intermediate_size
        attention = 4 * shape.query_size + shape.qk_norm * (shape.query_size + shape.key_size)
        return usual._replace(
            layer_saved=element * (4 * hidden + attention + 2 * inner),
            layer_backward=element * (3 * hidden + inner),
            layer_forward=element * (4 * hidden + 3 * inner),
        )

    def forward(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, entropy: bool = False
    ) -> Terms:
        """From 2026.1 `autotune_batch_and_chunks` splits the batch by an estimate of its own."""
        rows, shape = _rows(job, batch), role.shape
        if release_of(job.versions.of("unsloth")) >= (2026, 1) and rows > 1:
            awake = job.rollout.engine == "vllm" and not job.rollout.sleep
            total = job.device.usable_mib
            free = total - (sizing(job).utilization * total if awake else self.footprint(role).weights_mib)
            length = batch.tokens / rows
            hidden = 8 * role.compute_bytes * length * shape.hidden_size / MIB
            logits = 8 * role.compute_bytes * length * shape.vocab_size / max(4, length // 4096) / rows / MIB
            fitting = int((math.sqrt(hidden**2 + 3.2 * logits * max(free, 0)) - hidden) / (2 * logits))
            share = math.ceil(rows / (rows // min(fitting or 4, rows))) / rows
            batch = batch._replace(tokens=batch.tokens * share, response_tokens=batch.response_tokens * share)
        return super().forward(job, trainer, role, batch, entropy=entropy)

    def earlier_training(self, job: Job, trainer: Trainer, role: Role) -> list[Terms]:
        """`SFTTrainer`'s fused cross-entropy fits its chunks to what is free, so the least one is counted."""
        if not (tokens := trainer.supervised_tokens):
            return []
        chunk = min(tokens, _LEAST_CHUNK_TOKENS) * role.shape.vocab_size * _CHUNK_BYTES_PER_LOGIT / MIB
        return [
            [(name, chunk if name == "logits" else mib, constant) for name, mib, constant in terms]
            for terms in self.update(job, trainer, role, Batch(tokens, tokens, 2), warm=True)
        ]

    def export(self, job: Job, trainer: Trainer, role: Role, *, first: bool) -> list[Terms]:
        """`load_lora` hands the engine the adapters alone, which it casts."""
        return [[("sync_copies", role.adapters * 2 / MIB, EXACT)]]

    def levers(self, job: Job, trainer: Trainer) -> Iterator[Lever]:
        shape, lora = job.model, trainer.lora_rank
        own_path = shape.model_type not in HAND_WRITTEN and job.rollout.engine != "vllm"
        wanted = lora and own_path and not (shape.tied_embeddings or trainer.embedding_offload)
        effect = "the embedding stays on the host"
        yield switch("embedding offload", wanted, {"trainer.embedding_offload": True}, 1, effect)
        quantisable = not shape.experts or shape.model_type == "gpt_oss"
        if quantisable and not (trainer.base_format or job.rollout.quantization):
            step = {"trainer.base_format": four_bit_format(shape.name), "trainer.lora_rank": lora or 32}
            effect = "adapters are trained on a base that is quantised to 4 bits"
            yield Lever("QLoRA", (step,), 4, effect, changes_training=True)
        if trainer.base_format == "4bit_dynamic":
            effect = "every layer is quantised, where Unsloth's dynamic copy keeps some in 16 bits"
            yield Lever("plain 4 bits", ({"trainer.base_format": "4bit_nested"},), 3, effect, True)


TRAINERS.register("unsloth", UnslothTrainer())
