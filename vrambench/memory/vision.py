"""What a vision tower takes as it works: in a trainer's passes, in vLLM's profile, and while generating."""

from typing import NamedTuple

from vrambench.catalog.versions import release_of
from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.roles import Batch, Role
from vrambench.memory.terms import ELEMENT_BYTES, EXACT, MIB, Terms
from vrambench.memory.weights import accepts_images
from vrambench.spec import Job, Trainer
from vrambench.spec.tower import Tower

_PIXEL_BYTES = 4  # processors return fp32


class TowerPass(NamedTuple):
    """MiB for the images of one micro-batch."""

    inputs: float = 0  # the pixels and the tower's output, which last through the pass
    saved: float = 0  # for the backward pass
    forward: float = 0  # a layer, when no gradient is recorded
    backward: float = 0  # a layer's backward pass, which comes after the decoder's

    def held(self, working_mib: float) -> Terms:
        """The inputs and what is at work beside them; nothing without images."""
        return [("vision_activations", self.inputs + working_mib, EXACT)] if self.inputs else []


class Encoding(NamedTuple):
    """MiB while an engine encodes images, and what it keeps of them as the decoder runs."""

    peak: float = 0
    kept: float = 0

    def beside(self, prefill_mib: float) -> Terms:
        """What it adds to the decoder's prefill, which follows it."""
        return (
            [("vision_activations", self.kept + max(0.0, self.peak - prefill_mib), EXACT)]
            if self.kept
            else []
        )


def has_images(job: Job) -> bool:
    """Prompts are taken to be all image tokens, unless they are a workload's, all of which are text."""
    return accepts_images(job) and (job.lengths.workload is None or job.rollout.turn_images)


def tower_pass(job: Job, trainer: Trainer, role: Role, batch: Batch, ways: int = 1) -> TowerPass:
    """Counted from transformers' vision blocks, as `layers.py` counts the decoder's.

    Tensor parallelism of `ways` cuts a block's attention and MLP, and not its residual stream.
    """
    tower = role.shape.tower
    if tower is None or not has_images(job):
        return TowerPass()
    # Sequence parallelism cuts the sequence after the tower, so each rank encodes every image of its group.
    text = 0 if job.rollout.turn_images else batch.response_tokens
    tokens = max(0.0, batch.tokens - text) * trainer.sequence_parallel
    patches, hidden, inner = (
        tokens * tower.patches_per_token,
        tower.hidden_size,
        tower.intermediate_size / ways,
    )
    element, stream = role.compute_bytes, role.stream_bytes
    pixel = _PIXEL_BYTES * (batch.micro_batches if behaviour_of(job).keeps_images_on_gpu else 1) + element
    inputs = patches * tower.patch_elements * pixel + tokens * tower.output_size * stream
    mask = tower.square_mask * patches**2 * element
    forward = patches * _layer_bytes(tower, element, ways, stream) + mask
    if role.frozen_tower:
        return TowerPass(inputs / MIB, 0, forward / MIB, 0)
    # Two norms with their inputs in fp32; queries, keys, values and the output; the MLP.
    layer = (2 * (4 + 2 * stream) + 4 * element / ways) * hidden + (2 + 2 * tower.gated_mlp) * element * inner
    checkpointing = role.gradient_checkpointing
    merger = (4 + 3 * element) * hidden * tower.output_size / role.shape.hidden_size
    saved = patches * (tower.layers * (stream * hidden if checkpointing else layer) + merger) + mask
    backward = patches * (layer * checkpointing + 2 * element * inner + 2 * stream * hidden)
    return TowerPass(inputs / MIB, saved / MIB, forward / MIB, backward / MIB)


def _layer_bytes(tower: Tower, element: int, ways: int, stream: int) -> float:
    return (2 + tower.gated_mlp) * element * tower.intermediate_size / ways + 4 * stream * tower.hidden_size


def _encoding(job: Job, tower: Tower, tokens: float) -> Encoding:
    element = ELEMENT_BYTES[job.rollout.dtype]
    layer = _layer_bytes(tower, element, job.rollout.tensor_parallel, element)
    patch = tower.patch_elements * (_PIXEL_BYTES + element) + layer
    return Encoding(
        tokens * tower.patches_per_token * patch / MIB, tokens * tower.output_size * element / MIB
    )


def prefill_encoding(job: Job, tokens: float) -> Encoding:
    """An engine encodes the images among the tokens that it prefills, and each image whole."""
    tower = job.model.tower
    if tower is None or not has_images(job):
        return Encoding()
    return _encoding(
        job, tower, max(tokens, job.lengths.max_prompt + job.rollout.turn_images * job.lengths.max_response)
    )


def profile_encoding(job: Job, context: int) -> Encoding:
    """vLLM encodes as many of its largest items as its batched tokens hold, and at least one.

    It does so whatever the data. `context` is the length to which it fits its video. From
    `multimodal/encoder_budget.py` and `models/qwen2_vl.py`.
    """
    tower, rollout = job.model.tower, job.rollout
    if tower is None or not accepts_images(job):
        return Encoding()
    image, video = tower.image_tokens, tower.video_tokens
    if rollout.max_pixels and tower.token_pixels:
        image = max(1, rollout.max_pixels // tower.token_pixels)
    if tower.long_videos:
        # Frames go in pairs: 16 frames beside one image before 0.11, and since then 14.
        early = release_of(job.versions.vllm) < (0, 11)
        steps = context // image - (early and rollout.image_limit != 0)
        video = image * max(1, min(steps, 8 if early else 7))
    limits = (image, rollout.image_limit), (video, rollout.video_limit)
    item, limit = max((pair for pair in limits if pair[1] != 0), key=lambda pair: pair[0])
    limit = limit or release_of(job.versions.vllm) < (0, 8, 5)  # the default was 1
    items = max(1, rollout.max_batched_tokens // item)
    return _encoding(job, tower, item * (min(items, limit * rollout.max_num_seqs) if limit else items))
