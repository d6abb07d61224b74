"""What every trainer backend answers, with the answers of data-parallel PyTorch as the defaults."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from vrambench.memory.behaviour import UNMEASURED, ExtrapolationError, behaviour_of
from vrambench.memory.layers import TokenBytes, token_bytes
from vrambench.memory.levers import Lever
from vrambench.memory.roles import Batch, Role
from vrambench.memory.terms import CACHE, EXACT, MIB, PINNED_ROUNDING, Term, Terms, as_cache
from vrambench.memory.vision import tower_pass
from vrambench.memory.weights import loaded_bytes, quantizing, rounded_layer
from vrambench.registry import Registry
from vrambench.spec import Job, Trainer

ADAM_8BIT_BYTES = 2 * (1 + 4 / 256)  # two states, and one fp32 scale for each block of 256
_LAYERS_NOT_OFFLOADED = 2  # activation offloading works one layer behind the computation


@dataclass(frozen=True, slots=True)
class Footprint:
    """A role's model states, in MiB on one GPU."""

    weights_mib: float
    gradients_mib: float
    optimizer_mib: float
    step_scratch_mib: float = 0  # the optimizer's temporary
    fragmentation_mib: float = 0  # reserved beside the weights, and not returned by `empty_cache`


class TrainerBackend(ABC):
    """How a library lays a network out over the GPUs, and what each pass adds to that."""

    title: str
    extrapolation_error: ExtrapolationError | None = UNMEASURED  # None: the constants were made for it
    sharded = False  # weights are cut into shards, and gathered for each use
    loads_whole_model = True  # on the host, and not tensor by tensor
    splits_by_heads = True  # as Ulysses does with sequences; else the backend offers its own levers for them
    layers_gathered_at_head = 1  # prefetched, as the backward pass begins

    @abstractmethod
    def footprint(self, role: Role) -> Footprint:
        """The weights, gradients and optimizer state, wherever they are kept."""

    def prepare(self, job: Job, role: Role) -> Role:
        """The role in the dtypes that the library gives it."""
        return role

    def levers(self, job: Job, trainer: Trainer) -> Iterable[Lever]:
        """The backend's own settings that a plan may move."""
        return ()

    def describe(self, trainer: Trainer) -> str:
        """What a job's one-line description says of its layout, from the comma on."""
        return ""

    def pipeline_layers(self, job: Job, trainer: Trainer) -> list[float]:
        """The layers of each pipeline stage."""
        return [job.model.layers]

    def fullest_stages(self, job: Job, trainer: Trainer) -> list[int]:
        """The pipeline stages among which the fullest is, at every moment."""
        return [0]

    def reference_on_host(self, job: Job, trainer: Trainer) -> bool:
        """Whether a separate reference waits there between its passes."""
        where = {"always": True, "by_option": trainer.reference_param_offload}
        return where.get(behaviour_of(job).reference_on_host, trainer.cpu_offload)

    def kept(self, role: Role) -> Terms:
        """What a trained role holds from the start beside its weights, wherever those are."""
        return []

    def per_token(self, role: Role) -> TokenBytes:
        """What one token takes in the layers, as the library computes them."""
        return token_bytes(role)

    def between_updates(self, role: Role) -> Terms:
        """The buffers of the update that stay when it ends, beside those that are `kept`."""
        return []

    def earlier_training(self, job: Job, trainer: Trainer, role: Role) -> list[Terms]:
        """The fullest moments of what is trained before the first rollout."""
        return []

    def loading(self, role: Role) -> Terms:
        """What building a role takes beside its resident or offloaded shards."""
        return []

    def forward(
        self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, entropy: bool = False
    ) -> Terms:
        """A pass without gradients: a layer or the head, whichever takes more."""
        head = _head_mib(job, trainer, role, batch, training=False, entropy=entropy)
        layer = batch.tokens * self.per_token(role).layer_forward / MIB + _mask_mib(trainer, batch)
        tower = tower_pass(job, trainer, role, batch)
        layer = max(layer + _dequantizing_mib(role, batch) + rounded_mib(role), tower.forward)
        return [
            *tower.held(0),
            self._gathered(role, 2),
            ("gathered_weights", max(0.0, self.gather_buffer_mib(role) - max(head, layer)), EXACT),
            ("logits", head, "forward_activations"),
            ("layer_activations", max(0.0, layer - head), "forward_activations"),
        ]

    def update(self, job: Job, trainer: Trainer, role: Role, batch: Batch, *, warm: bool) -> list[Terms]:
        """The backward pass at the head, in the last layer and at the embedding; then the optimizer's step.

        `warm`: the optimizer's state exists before the update begins.
        """
        size, per_token, tokens = self.on_gpu_in_update(role), self.per_token(role), batch.tokens / MIB
        checkpointing, layers = role.gradient_checkpointing, role.shape.layers
        layers = min(layers, _LAYERS_NOT_OFFLOADED) if trainer.activation_offload else layers
        saved = tokens * layers * (per_token.boundary if checkpointing else per_token.layer_saved)
        layer = tokens * (per_token.layer_saved * checkpointing + per_token.layer_backward)
        layer += (
            _mask_mib(trainer, batch) + _dequantizing_mib(role, batch) + rounded_mib(role) * checkpointing
        )
        saved += rounded_mib(role) * role.shape.layers * (not checkpointing)
        tower = tower_pass(job, trainer, role, batch)
        head = _head_mib(job, trainer, role, batch, training=True, entropy=trainer.entropy_in_update)
        at_head, in_layers, at_embedding = self._gradients_in_flight_mib(role)
        cast_at_head, cast_in_layers = _autocast_mib(role)

        gradients = ("gradients", size.gradients_mib, EXACT)
        state = ("optimizer_state", size.optimizer_mib, EXACT)
        whole = _unsharded_gradients(job, role, batch)
        held = [state, *whole] if warm else whole
        backward: Terms = [*held, ("saved_activations", saved, EXACT), *self.reduction_buffers(role)]
        backward += tower.held(tower.saved)
        if batch.micro_batches > 1:
            backward.append(gradients)
        if size.fragmentation_mib and not role.param_offload:
            # Checkpoints are small enough to settle in the gaps.
            backward.append(("allocator_holes", -min(size.fragmentation_mib, saved), "holes"))
        gathered = self._gathered(role, 2)
        in_tower = tower.held(tower.saved + max(tower.backward, tower.forward))
        return [
            [
                *backward,
                self._gathered(role, self.layers_gathered_at_head),
                ("gathered_weights", cast_at_head, EXACT),
                ("logits", head, EXACT),
                ("layer_activations", tokens * per_token.head_input, EXACT),
                ("gradients", at_head, EXACT),
                # The layers' blocks are too small for the logits, and stay cached beside them.
                (CACHE, min(layer, head), "update_cache"),
            ],
            [
                *backward,
                gathered,
                ("gathered_weights", cast_in_layers, EXACT),
                ("layer_activations", layer, "update_layers"),
                ("gradients", in_layers, EXACT),
            ],
            [*held, gradients, self._gathered(role, 0), ("gradients", at_embedding, EXACT)],
            *([[*held, gradients, gathered, ("gradients", in_layers, EXACT), *in_tower]] if in_tower else []),
            [
                state,
                gradients,
                ("optimizer_step", size.step_scratch_mib, EXACT),
                *as_cache([*whole, gathered]),
            ],
        ]

    def export(self, job: Job, trainer: Trainer, role: Role, *, first: bool) -> list[Terms]:
        """The fullest moments of sending weights to the engine: one tensor at a time, or a merged layer."""
        shape = role.shape
        size = (
            shape.largest_tensor_parameters if self.sharded else shape.layer_parameters * bool(role.lora_rank)
        )
        return [[*sync_bucket(job), ("sync_gather", size * role.master_bytes / MIB, EXACT)]]

    def stages_for_sync(self, job: Job, role: Role) -> bool:
        """Whether offloaded shards all return to the GPU for the weight sync."""
        return True

    def copies_adapted_model(self, job: Job) -> bool:
        """Whether sending adapters copies the whole model to every rank's host."""
        return False

    def host_mib(self, role: Role) -> float:
        """What one rank keeps on the host."""
        size = self.footprint(role)
        if role.cpu_offload:
            return (size.weights_mib + size.gradients_mib) * PINNED_ROUNDING + size.optimizer_mib
        offloaded = size.weights_mib * role.param_offload + size.optimizer_mib * role.optimizer_offload
        return offloaded * PINNED_ROUNDING

    def on_gpu_in_update(self, role: Role) -> Footprint:
        """Offloaded optimizer state returns for the whole update, unless everything stays on the host."""
        size = self.footprint(role)
        return Footprint(0, 0, 0, 0, size.fragmentation_mib) if role.cpu_offload else size

    def reduction_buffers(self, role: Role) -> Terms:
        """What the backward pass holds for reducing gradients, whatever the layer."""
        return []

    def root_mib(self, role: Role) -> float:
        """The outermost unit, the embedding and the head, gathered in the compute dtype."""
        return self.sharded * role.root_parameters * role.compute_bytes / MIB

    def layer_mib(self, role: Role) -> float:
        """One layer, likewise."""
        parameters = role.shape.layer_parameters + role.adapters / role.shape.layers
        return self.sharded * parameters * role.compute_bytes / MIB

    def cast_shard_mib(self, role: Role) -> float:
        """What is kept beside the gathered root."""
        return 0.0

    def gather_buffer_mib(self, role: Role) -> float:
        """What gathering the root takes for a moment, beside the root."""
        return 0.0

    def left_gathered_mib(self, job: Job, trainer: Trainer, role: Role) -> float:
        """What stays gathered after a pass without gradients."""
        return 0.0

    def _gathered(self, role: Role, layers: int) -> Term:
        """The root stays gathered for a whole pass."""
        count = layers if role.reshards or not layers else role.shape.layers
        mib = self.root_mib(role) + self.cast_shard_mib(role) + count * self.layer_mib(role)
        return "gathered_weights", mib, "gathered_weights"

    def _gradients_in_flight_mib(self, role: Role) -> tuple[float, float, float]:
        """Whole gradients on their way to being reduced: at the head, in the layers, at the embedding."""
        if role.lora_rank:
            return 0, 0, 0
        shape, element = role.shape, role.stream_bytes / MIB
        head = 0 if role.value_head else shape.embedding_parameters * element
        layer, tied = shape.layer_parameters * element / 3, shape.tied_embeddings
        if not self.sharded:
            # A tied weight gets one gradient from the head and one from the embedding, and they are summed.
            last = max(3 * head if tied else head, head * tied + shape.layer_embedding_parameters * element)
            return head, head * tied + layer, last
        # The previous layer's gradient is still being reduced, in fp32, when a third of this one's exists.
        reducing = shape.layer_parameters * 4 / MIB
        return head, head + reducing + layer, (3 if tied else 2) * role.root_parameters * element + reducing


TRAINERS: Registry[TrainerBackend] = Registry("trainer", "vrambench.memory.trainers")


def adam_footprint(role: Role, shards: int, trained_bytes: int) -> Footprint:
    """PyTorch's AdamW, whose states have their parameter's dtype. Its `foreach` step needs a temporary."""
    frozen, trained = role.parameters - role.trainable, role.trainable / shards / MIB
    eight_bit, gradients = role.optimizer == "adamw_8bit", trained * trained_bytes
    stored = base_bytes(role, role.master_bytes) if role.base else frozen * role.master_bytes
    states = 8 * trained if role.paged_optimizer else 2 * gradients
    if role.kahan_optimizer:  # it steps one tensor at a time, with a root, its quotient and a clone
        unit = min(trained, max(role.root_parameters, role.shape.layer_parameters) / shards / MIB)
        return Footprint(
            stored / shards / MIB + gradients, gradients, 6 * trained, (4 + trained_bytes) * unit
        )
    return Footprint(
        weights_mib=stored / shards / MIB + gradients,
        gradients_mib=gradients,
        optimizer_mib=trained * ADAM_8BIT_BYTES if eight_bit else states,
        step_scratch_mib=0 if eight_bit or role.fused_optimizer or role.paged_optimizer else gradients,
    )


def base_bytes(role: Role, element: int) -> float:
    """A quantised base, without its adapters."""
    return sum(loaded_bytes(role.shape, element, role.base))


def _dequantizing_mib(role: Role, batch: Batch) -> float:
    """Each product unpacks its whole weight, and casts it. In 8 bits it yields 32-bit integers first."""
    if role.base is None:
        return 0.0
    largest = max(linear.inputs * linear.outputs for linear in role.shape.linears)
    products = 4 * batch.tokens * role.shape.active_intermediate_size * (role.base.bits >= 8)
    return (largest * (role.master_bytes + role.compute_bytes) + products) / MIB


def rounded_mib(role: Role, tensor: int = 1, expert_ways: int = 1) -> float:
    """A layer's weights as quantisation-aware training rounds them: copies, which the backward pass needs."""
    if not (role.fake_quantized and role.trained):
        return 0.0
    dense, experts = rounded_layer(role.shape, role.fake_quantized)
    return (dense / tensor + experts / expert_ways) * role.compute_bytes / MIB


def sync_bucket(job: Job) -> Terms:
    """The buffer through which weights travel to an engine in another process, and quantising them there."""
    behaviour, size = behaviour_of(job), job.rollout.bucket_mib
    mib = min(2 * size, job.model.parameters * 4 / MIB) if behaviour.lists_bucket else size
    bucket = [("sync_bucket", mib, "sync_bucket")] if behaviour.sync_bucket else []
    return [*bucket, *quantizing(job)]


def _head_mib(
    job: Job, trainer: Trainer, role: Role, batch: Batch, *, training: bool, entropy: bool
) -> float:
    if role.value_head:
        return 0.0
    return (
        behaviour_of(job).head.size_bytes(job, trainer, role, batch, training=training, entropy=entropy) / MIB
    )


def _mask_mib(trainer: Trainer, batch: Batch) -> float:
    """Without flash-attn, packed sequences are kept apart by a square mask, and its additive form in bf16."""
    return 0.0 if trainer.flash_attention or not trainer.remove_padding else 3 * batch.tokens**2 / MIB


def _unsharded_gradients(job: Job, role: Role, batch: Batch) -> Terms:
    """Until the last micro-batch, deferred synchronisation keeps every gradient whole."""
    asked = not role.value_head and job.at("trainer.deferred_sync")
    deferred = (
        batch.micro_batches > 1 and role.group > 1 and (asked or behaviour_of(job).defers_gradient_sync)
    )
    return [("unsharded_gradients", role.trainable * 4 / MIB, "unsharded_gradients")] if deferred else []


def _autocast_mib(role: Role) -> tuple[float, float]:
    """Half-precision casts of the layers' weights, at the head and in the last layer.

    Autocast caches those of trained weights until the forward pass ends; autograd saves the others.
    """
    if role.stream_bytes == role.compute_bytes:
        return 0.0, 0.0
    to_mib = role.compute_bytes / MIB
    if role.base and not role.shape.experts:
        return role.trainable * to_mib, role.trainable * to_mib  # autograd saves the packed weights
    every_layer = (role.parameters - role.root_parameters) * to_mib
    if not role.gradient_checkpointing:
        return every_layer, every_layer
    return role.trainable * to_mib if role.lora_rank else every_layer, role.shape.layer_parameters * to_mib
