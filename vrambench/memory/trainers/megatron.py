"""Megatron as verl drives it (`workers/engine/megatron/transformer_impl.py`, `utils/megatron_utils.py`)."""

import math
from collections.abc import Iterable

from vrambench.memory.behaviour import ExtrapolationError, behaviour_of
from vrambench.memory.levers import Changes, Lever, switch, trained_parts
from vrambench.memory.roles import Batch, Role
from vrambench.memory.terms import EXACT, MIB, PINNED_ROUNDING, Terms
from vrambench.memory.tokens import longest_sequence
from vrambench.memory.trainers.base import TRAINERS, Footprint, TrainerBackend, rounded_mib, sync_bucket
from vrambench.memory.trainers.layouts import Layout, layout_changes, layouts
from vrambench.memory.trainers.pipeline import (
    StageShare,
    in_flight,
    layer_shares,
    stage_shares,
    stream_bytes,
    vocabulary_share,
)
from vrambench.memory.vision import TowerPass, tower_pass
from vrambench.memory.weights import largest_sent
from vrambench.spec import Job, Trainer
from vrambench.spec.parallel import Megatron

_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}
_FP8_BYTES = 1 + 1 / 32  # with the finest scales, MXFP8's
_DEFAULT = Megatron()
_FUSED_COLUMNS, _FUSED_SPLIT = 9504, 1024  # `utils/kernel/kernels.py`: of the backward pass, and the forward
_ENTROPY_CHUNK_TOKENS = 2048
_COMMUNICATOR = 0.6  # of an engine's tensor-parallel buffers, which hold a custom all-reduce beside NCCL's
_WORTH_A_STEP = 0.93  # a layout that costs more must need at most this share of the memory


class MegatronBackend(TrainerBackend):
    """A role's `group` is the whole job, and its `pipeline_stage` says which GPU is meant."""

    title = "Megatron"
    # A judgement: no peak of verl with Megatron was ever published for NVIDIA's or AMD's cards.
    extrapolation_error = ExtrapolationError(1000, 0.05)
    loads_whole_model = False
    splits_by_heads = False

    def prepare(self, job: Job, role: Role) -> Role:
        role = role._replace(frees_fp8_copies=behaviour_of(job).frees_fp8_copies)
        return role._replace(group=job.gpus, master_bytes=2, compute_bytes=2, cpu_offload=False)

    def describe(self, trainer: Trainer) -> str:
        dims = trainer.megatron or _DEFAULT
        sizes = {"TP": dims.tensor, "PP": dims.pipeline, "VPP": dims.virtual, "CP": trainer.sequence_parallel}
        sizes |= {"EP": dims.expert, "ETP": dims.expert_tensor or 1}
        return f", {self.title}" + "".join(f" {name}{size}" for name, size in sizes.items() if size > 1)

    def pipeline_layers(self, job: Job, trainer: Trainer) -> list[float]:
        return [stage.layers for stage in stage_shares(job.model, trainer.megatron or _DEFAULT)]

    def fullest_stages(self, job: Job, trainer: Trainer) -> list[int]:
        """Of stages that are alike, the earliest has the most micro-batches in flight."""
        dims, critic = trainer.megatron or _DEFAULT, trainer.critic
        roles = [stage_shares(job.model, dims), stage_shares(trainer.reference_model or job.model, dims)]
        roles += [stage_shares(critic.model or job.model, critic.megatron or _DEFAULT)] if critic else []
        earliest: dict[tuple[StageShare, ...], int] = {}
        for stage in range(dims.pipeline):
            earliest.setdefault(tuple(shares[min(stage, len(shares) - 1)] for shares in roles), stage)
        return list(earliest.values())

    def reference_on_host(self, job: Job, trainer: Trainer) -> bool:
        return trainer.reference_param_offload

    def footprint(self, role: Role) -> Footprint:
        """`optimizer_mib` is Adam's moments, which the first step makes; the master weights come before."""
        dims, stage = _dims(role), _stage(role)
        weights = 2 * (stage.dense + stage.experts + role.lora_rank * stage.adapter_width) / MIB
        trained, shard = _trained(role)
        moments = _BYTES[dims.first_moment_dtype], _BYTES[dims.second_moment_dtype]
        gradient = _BYTES[dims.gradient_dtype]
        # Narrow moments are stepped through fp32 copies, as narrow gradients are by the plain optimizer.
        scratch = 4 * (sum(size < 4 for size in moments) + (gradient < 4 and not dims.precision_aware))
        here = shard * (1 - dims.cpu_optimizer_share)
        if dims.sharded and role.trained and not role.lora_rank:
            weights, trained = 2 * shard, shard
        weights += _fp8_mib(role, freed=True)
        return Footprint(weights, trained * gradient, here * sum(moments), here * scratch)

    def kept(self, role: Role) -> Terms:
        """Offloading the weights discards the gradient buffers."""
        dims = _dims(role)
        groups = sum(size > 1 for size in (dims.tensor, dims.pipeline, dims.expert, role.context_parallel))
        communicators = groups * _COMMUNICATOR * (not role.value_head)
        return [
            ("contexts", communicators, "tensor_parallel_buffers"),
            ("weights", _fp8_mib(role, freed=False), EXACT),
            *self._buffers(role, offloaded=False),
        ]

    def left_gathered_mib(self, job: Job, trainer: Trainer, role: Role) -> float:
        """Nothing is gathered, but a reference leaves its fp8 copies behind."""
        return 0.0 if role.trained else _fp8_mib(role, freed=False)

    def loading(self, role: Role) -> Terms:
        """The whole role is built on the GPU before any of it is offloaded."""
        return [("loading", sum(mib for _, mib, _ in self._buffers(role, offloaded=True)), EXACT)]

    def forward(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, entropy: bool = False
    ) -> Terms:
        head = _head_mib(job, trainer, role, batch.tokens, training=False, entropy=entropy)
        layer = batch.tokens * max(each.passing for each in layer_shares(role.shape, _dims(role))) / MIB
        tower = _tower_pass(job, trainer, role, batch)
        layer = max(layer + _rounded_mib(role), tower.forward)
        returns = not role.trained and trainer.reference_param_offload
        return [
            *tower.held(0),
            ("reference_weights", self.footprint(role).weights_mib * returns, EXACT),
            ("reference_weights", self.left_gathered_mib(job, trainer, role), EXACT),
            *_gathered(role, 2),
            ("logits", head, "forward_activations"),
            ("layer_activations", max(0.0, layer - head), "forward_activations"),
        ]

    def update(self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, warm: bool) -> list[Terms]:
        size, buffers = self.footprint(role), self._buffers(role, offloaded=True)
        state = ("optimizer_state", size.optimizer_mib, EXACT)
        head = _head_mib(job, trainer, role, batch.tokens, training=True, entropy=trainer.entropy_in_update)
        held = [*buffers, *_gathered(role, 2 + 4), *([state] if warm else [])]
        # The tower's backward pass follows the layers', beside the other micro-batches in flight.
        tower, flying = _tower_pass(job, trainer, role, batch), min(_dims(role).pipeline, batch.micro_batches)
        images = tower.held(flying * tower.saved + (flying - 1) * tower.inputs + tower.backward)
        moments = [[*held, *terms, *images] for terms in backward_moments(role, batch, head)]
        return [*moments, [*buffers, state, ("optimizer_step", size.step_scratch_mib, EXACT)]]

    def export(self, job: Job, trainer: Trainer, role: Role, *, first: bool) -> list[Terms]:
        """One weight at a time is gathered in pieces and joined; an expert's comes from every expert rank."""
        shape, dims = role.shape, _dims(role)
        experts = dims.expert * 2 * shape.expert_intermediate_size * shape.hidden_size
        joined = 2 * shape.intermediate_size * shape.hidden_size  # Megatron keeps gate and up as one
        largest = max(shape.embedding_parameters, joined, experts, largest_sent(job))
        gathered = ("sync_gather", 2 * 2 * largest / MIB, "sync_gather")
        return [[*sync_bucket(job), gathered, *_gathered(role, 2)]]

    def host_mib(self, role: Role) -> float:
        """The host's optimizer has fp32 master weights, both moments and a pinned copy of the gradients."""
        size, stepped = self.footprint(role), _trained(role)[1] * _dims(role).cpu_optimizer_share
        moved = (size.optimizer_mib + master_mib(role)) * role.optimizer_offload
        moved += (size.weights_mib - _fp8_mib(role, freed=True)) * role.param_offload
        return (moved + 4 * stepped) * PINNED_ROUNDING + 12 * stepped

    def levers(self, job: Job, trainer: Trainer) -> Iterable[Lever]:
        for owner, path, part in trained_parts(trainer):
            dims, path = part.megatron or _DEFAULT, f"{path}megatron."
            changes: Changes = {path + "distributed_optimizer": True}
            effect = f"{owner}optimizer state is cut among the data-parallel GPUs"
            yield switch(
                f"{owner}distributed optimizer", not dims.distributed_optimizer, changes, 0.2, effect
            )
            changes = changes | {path + "precision_aware": True, path + "cpu_optimizer_share": 1.0}
            effect = f"the {owner}optimizer steps on the host; slower, and needs host RAM"
            yield switch(f"{owner}CPU optimizer", dims.cpu_optimizer_share < 1, changes, 5, effect)
        resident = trainer.reference and not trainer.lora_rank and not trainer.reference_param_offload
        effect = "the reference waits on the host between its passes; slower, and needs host RAM"
        yield switch("reference offload", resident, {"trainer.reference_param_offload": True}, 1, effect)
        effect = "the model is cut differently; more traffic between GPUs, and a pipeline idles at its ends"
        allowed, own = layouts(job, trainer), Layout(trainer.megatron or _DEFAULT, trainer.sequence_parallel)
        recomputed = {path + "gradient_checkpointing": True for _, path, _ in trained_parts(trainer)}
        # Recomputation changes which layouts are good, so it has a ladder of its own.
        for also in [{}] if trainer.gradient_checkpointing else [{}, recomputed]:
            steps, least = [], self._need_mib(job, trainer, own, bool(also))
            for layout in allowed:
                if (need := self._need_mib(job, trainer, layout, bool(also))) < _WORTH_A_STEP * least:
                    steps.append(layout_changes(job, trainer, layout) | also)
                    least = need
            again = "; activations are recomputed" * bool(also)
            yield Lever("layout", tuple(steps), 0.4, effect + again)

    def _need_mib(self, job: Job, trainer: Trainer, layout: Layout, recomputed: bool) -> float:
        """The actor's update, roughly, at either end of the pipeline."""
        dims, context = layout
        least, budget = math.ceil(longest_sequence(job.lengths) / context), trainer.token_budget
        tokens = least * trainer.micro_batch
        if budget:
            tokens = least if context > trainer.sequence_parallel else budget
        role = Role(job.model, job.gpus, 2, 2, lora_rank=trainer.lora_rank, megatron=dims)
        role = role._replace(gradient_checkpointing=recomputed or trainer.gradient_checkpointing)
        needs = []
        for stage in {0, dims.pipeline - 1}:
            role = role._replace(pipeline_stage=stage)
            size, head = (
                self.footprint(role),
                _head_mib(job, trainer, role, tokens, training=True, entropy=False),
            )
            moments = backward_moments(role, Batch(tokens, tokens, dims.pipeline), head)
            states = size.weights_mib + size.gradients_mib + size.optimizer_mib + master_mib(role)
            needs.append(states + max(sum(mib for _, mib, _ in terms) for terms in moments))
        return max(needs)

    def _buffers(self, role: Role, *, offloaded: bool) -> Terms:
        """The gradients and the master weights: those that come only for the update, or those that stay."""
        return [
            ("gradients", self.footprint(role).gradients_mib * (role.param_offload == offloaded), EXACT),
            ("gradients", placeholder_mib(role) * (role.optimizer_offload == offloaded), EXACT),
            ("master_weights", master_mib(role) * (role.optimizer_offload == offloaded), EXACT),
        ]


def master_mib(role: Role) -> float:
    """The precision-aware optimizer keeps only the 16 bits that bf16 lacks (`store_param_remainders`)."""
    dims = _dims(role)
    width = 2 if dims.precision_aware and not dims.cpu_optimizer_share else 4
    return _trained(role)[1] * (1 - dims.cpu_optimizer_share) * width


def placeholder_mib(role: Role) -> float:
    """Autograd is handed a 16-bit stand-in for a gradient that went straight to its buffer.

    Transformer Engine keeps one for each shape of weight (`get_dummy_wgrad`). verl frees them
    as it offloads the optimizer.
    """
    dims, stage = _dims(role), _stage(role)
    first, other = layer_shares(role.shape, dims)
    expert = other.experts * dims.expert / (role.shape.experts or 1)
    leading = first.dense * any(dense for dense, _ in stage.chunks)
    return 0.0 if role.lora_rank else 2 * (stage.head + leading + other.dense + expert) / MIB


def _fp8_mib(role: Role, *, freed: bool) -> float:
    """The copies of the layers' weights: those that go when the weights are offloaded, or those that stay.

    Transformer Engine caches each by rows, and by columns too for a backward pass (`_fp8_workspaces`).
    """
    dims = _dims(role)
    if not dims.fp8 or freed != role.frees_fp8_copies:
        return 0.0
    first, other = layer_shares(role.shape, dims)
    elements = sum(
        leading * first.dense + rest * (other.dense + other.experts) for leading, rest in _stage(role).chunks
    )
    return elements * _FP8_BYTES * (1 + role.trained) / MIB


def backward_moments(role: Role, batch: Batch, head_mib: float) -> list[Terms]:
    """What the update adds to the model states: at the head, and in a layer's backward pass."""
    dims, stage, tokens = _dims(role), _stage(role), batch.tokens / MIB
    kinds, stream = layer_shares(role.shape, dims), stream_bytes(role.shape, dims)
    saved, routed, whole_layers, again = [], [], [], 0.0
    for counts in stage.chunks:
        layers = sum(counts)
        if not role.gradient_checkpointing:
            boundaries, plain = 0.0, 1.0
            sizes = [(kind.kept, kind.routed_kept) for kind in kinds]
            again = max(kind.saved - kind.kept for kind in kinds)
        else:
            together = min(dims.recompute_layers, layers)
            boundaries = together if dims.recompute_block else math.ceil(layers / dims.recompute_layers)
            plain = 1 - together / layers if dims.recompute_block and layers else 0
            sizes = [(kind.saved, kind.routed) for kind in kinds]
            again = max(again, (1 if dims.recompute_block else together) * max(kind.saved for kind in kinds))
        whole, its_routed = (
            plain * (counts[0] * first + counts[1] * other) for first, other in zip(*sizes, strict=True)
        )
        saved.append(boundaries * stream + whole)
        routed.append(its_routed)
        whole_layers.append(plain * layers)
    total, experts = (
        tokens * in_flight(each, role.pipeline_stage, dims.pipeline, batch.micro_batches)
        for each in (saved, routed)
    )
    held: Terms = [("saved_activations", total - experts, EXACT), ("routed_activations", experts, EXACT)]
    rounding: Terms = []
    if rounded := _rounded_mib(role):
        flying = in_flight(whole_layers, role.pipeline_stage, dims.pipeline, batch.micro_batches)
        held.append(("saved_activations", rounded * flying, EXACT))
        # The recomputed layers' copies, and a layer's gradients, which pass through the rounding.
        recomputed = role.gradient_checkpointing * (1 if dims.recompute_block else dims.recompute_layers)
        rounding = [("layer_activations", rounded * (recomputed + 1), EXACT)]
    widest = max(kinds, key=lambda kind: kind.passing)
    working = again + widest.passing
    arrived = min(working, max(kind.routed for kind in kinds) * (2 + role.gradient_checkpointing))
    return [
        [
            *held,
            ("logits", head_mib, EXACT),
            ("layer_activations", tokens * 2 * (stream + role.shape.hidden_size), EXACT),
        ],
        [
            *held,
            *rounding,
            ("layer_activations", tokens * (working - arrived), "update_layers"),
            ("routed_activations", tokens * arrived, "update_layers"),
        ],
    ]


def _rounded_mib(role: Role) -> float:
    dims = _dims(role)
    return rounded_mib(role, dims.tensor, dims.expert * (dims.expert_tensor or dims.tensor))


def _tower_pass(job: Job, trainer: Trainer, role: Role, batch: Batch) -> TowerPass:
    """The tower lies on the first stage. Made of Megatron's layers, it is cut and recomputed as those are.

    The bridges take the others from transformers, and never turn their checkpointing on (`models/*_vl/`).
    """
    dims, kind = _dims(role), role.shape.model_type
    if role.pipeline_stage:
        return TowerPass()
    if kind.startswith("qwen3") or (kind == "qwen2_5_vl" and dims.mbridge):
        return tower_pass(job, trainer, role, batch, dims.tensor)
    return tower_pass(job, trainer, role._replace(gradient_checkpointing=False), batch)


def _gathered(role: Role, width: int) -> Terms:
    """Under Megatron's FSDP: two layers and what lies outside the layers, whole, at `width` bytes each."""
    dims, stage = _dims(role), _stage(role)
    if not (dims.sharded and role.trained):
        return []
    layer = max(kind.dense + kind.experts for kind in layer_shares(role.shape, dims))
    outer = vocabulary_share(role.shape, dims) * role.shape.hidden_size * (role.pipeline_stage == 0)
    return [("gathered_weights", width * (2 * layer + outer + stage.head) / MIB, "gathered_weights")]


def _dims(role: Role) -> Megatron:
    return role.megatron or _DEFAULT


def _stage(role: Role) -> StageShare:
    return stage_shares(role.shape, _dims(role), role.value_head)[role.pipeline_stage]


def _trained(role: Role) -> tuple[float, float]:
    """In Mi elements: those with gradients on this GPU, and those whose optimizer state it owns."""
    dims, stage = _dims(role), _stage(role)
    if not role.trained:
        return 0.0, 0.0
    dense, experts = (
        (role.lora_rank * stage.adapter_width, 0.0) if role.lora_rank else (stage.dense, stage.experts)
    )
    replicas = expert_replicas = 1.0
    if dims.distributed_optimizer:
        in_stage = role.group / dims.pipeline
        replicas = max(1.0, in_stage / dims.tensor)
        expert_replicas = max(1.0, in_stage / dims.expert / (dims.expert_tensor or dims.tensor))
    return (dense + experts) / MIB, (dense / replicas + experts / expert_replicas) / MIB


def _head_mib(
    job: Job, trainer: Trainer, role: Role, tokens: float, *, training: bool, entropy: bool
) -> float:
    """The last stage's logits, cut by tensor parallelism (`utils/megatron/tensor_parallel.py`)."""
    if not _stage(role).head:
        return 0.0
    rows, hidden = vocabulary_share(role.shape, _dims(role)), role.shape.hidden_size
    drafts = _dims(role).draft_layers
    if (behaviour := behaviour_of(job)).own_parallel_head:
        batch = Batch(tokens, tokens, 1)
        whole = behaviour.head.size_bytes(job, trainer, role, batch, training=training, entropy=entropy)
        return (whole / role.shape.vocab_size + 4 * drafts * training * tokens) * rows / MIB
    if trainer.fused_head and trainer.remove_padding and not (drafts or trainer.topk_distillation):
        # The gathered hidden states; then their gradient and a slab of the logits', or three sums a split.
        each = 2 * hidden + (
            4 * hidden + 2 * min(rows, _FUSED_COLUMNS) if training else 12 * rows / _FUSED_SPLIT
        )
        return tokens * each / MIB
    # They come in 16 bits and are upcast. The backward pass of the temperature copies them in fp32.
    width, chunk = 8 if training else 6, 0.0
    if entropy and trainer.chunked_entropy and not training:
        width, chunk = 8, 4 * min(tokens, _ENTROPY_CHUNK_TOKENS)
    elif entropy:
        # A clone for the log-probabilities, and the softmax. A chunk's gradient is padded to the whole.
        width = 16 if trainer.chunked_entropy else 12
    if training and trainer.topk_distillation:
        width += 12  # `vocab_parallel_log_softmax` holds the shifted logits, their exponent and its result
    width += 4 * drafts * training  # each draft layer's loss saves a softmax
    return (tokens * width + chunk) * rows / MIB


TRAINERS.register("megatron", MegatronBackend())
