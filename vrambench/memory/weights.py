"""What a model's weights take once they are loaded, quantised or not."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from vrambench.catalog.versions import release_of
from vrambench.memory.behaviour import behaviour_of
from vrambench.memory.routing import engine_part
from vrambench.memory.terms import ELEMENT_BYTES, EXACT, MIB, Terms
from vrambench.spec import Job, ModelShape
from vrambench.spec.layers import Experts
from vrambench.spec.quantization import BITSANDBYTES, FP8, Part, Quantization

_TRAINED_DEQUANTIZED = ("fp8", "mxfp4")
_WHOLE_ON_EACH_GPU = ("ddp", "zero1", "zero2", "unsloth")


class Loaded(NamedTuple):
    """Bytes of the whole model, by the parts that engines divide in different ways."""

    outer: float  # the embedding, the last norm and the head
    layers: float
    experts: float  # the routed ones
    tower: float


@lru_cache(maxsize=256)
def loaded_bytes(shape: ModelShape, element: int, quantization: Quantization | None) -> Loaded:
    """`element` is the width of what is not quantised."""

    def saved(part: Part, elements: int) -> float:
        if quantization is None or part in quantization.kept:
            return 0
        return elements * (element - quantization.bits / 8)

    tower, experts = shape.tower, shape.expert_parameters
    dense: float = (shape.all_layer_parameters - experts) * element
    for number, mixer, mlp, _ in shape.layer_groups:
        matrices = sum(linear.inputs * linear.outputs for linear in mlp.linears)
        dense -= saved("attention", number * sum(mixer.tensors()))
        dense -= saved("shared_experts" if isinstance(mlp, Experts) else "mlp", number * matrices)
    return Loaded(
        shape.non_layer_parameters * element,
        dense,
        experts * element - saved("experts", experts),
        tower.parameters * element - saved("tower", tower.layers * tower.layer_parameters) if tower else 0,
    )


def engine_weights_mib(job: Job) -> float:
    """The fullest GPU's part of the model that an engine serves, without adapters."""
    rollout, element = job.rollout, ELEMENT_BYTES[job.rollout.dtype]
    stored = engine_quantization(job)
    size = loaded_bytes(job.model, element, stored)
    padding = _mxfp4_padding(job) if stored and stored.method == "mxfp4" and size.experts else 1
    held = engine_part(job, size.layers, size.experts * padding, element) + _repeated_bytes(job)
    # From 0.10.2 vLLM builds no tower if it accepts neither images nor videos.
    if accepts_images(job) or rollout.engine != "vllm" or release_of(job.versions.vllm) < (0, 10, 2):
        held += size.tower / rollout.tensor_parallel
    return held / MIB


def attention_bytes(job: Job) -> float:
    """An element of one matrix in each of the engine's attention layers."""
    quantized = engine_quantization(job)
    layers = sum(kind.layers for kind in job.model.caches() if kind.token_elements)
    packed = quantized and "attention" not in quantized.kept
    return layers * (quantized.bits / 8 if quantized and packed else ELEMENT_BYTES[job.rollout.dtype])


def _repeated_bytes(job: Job) -> float:
    """What a GPU holds beyond an even share (`models/deepseek_v2.py` and `layers/linear.py` of both engines).

    Routers and latent attention's down projections are whole on each GPU, as is at least one key-value head.
    """
    shape, rollout, ways = job.model, job.rollout, job.rollout.tensor_parallel
    if ways == 1:
        return 0.0
    if shape.kv_lora_rank:
        width = (shape.q_lora_rank + shape.kv_lora_rank + shape.rope_head_dim) * (1 - 1 / ways)
    else:
        width = 2 * shape.head_dim * max(0.0, 1 - shape.kv_heads / ways)
    routers = shape.expert_layers * shape.experts * (1 - 1 / ways) * ELEMENT_BYTES[rollout.dtype]
    return shape.hidden_size * (width * attention_bytes(job) + routers) / rollout.pipeline_parallel


def _mxfp4_padding(job: Job) -> float:
    """Marlin takes the hidden size in steps of 256, and a GPU's slice of an expert in steps of 128."""
    hidden, rollout = job.model.hidden_size, job.rollout
    ways = 1 if rollout.expert_parallel else rollout.tensor_parallel * rollout.data_parallel
    inner = job.model.expert_intermediate_size / ways
    return math.ceil(hidden / 256) * 256 / hidden * math.ceil(inner / 128) * 128 / inner


def accepts_images(job: Job) -> bool:
    """Whether the model has a tower, and the engine lets images or videos through to it."""
    tower, rollout = job.model.tower, job.rollout
    return bool(tower and (rollout.image_limit != 0 or (tower.video_tokens and rollout.video_limit != 0)))


def engine_quantization(job: Job) -> Quantization | None:
    """The engine's option, else the checkpoint's, wherever a trainer can send weights in that form."""
    stored, framework = job.model.quantization, behaviour_of(job)
    if job.trainer is None:
        return stored or (FP8 if job.rollout.quantization else None)
    if job.trainer.fake_quantized:
        return job.trainer.fake_quantized
    if job.rollout.quantization or (stored and stored.method == "fp8" and framework.syncs_fp8_checkpoint):
        return stored if stored and stored.method == "fp8" else FP8
    if framework.serves_checkpoint:
        return stored
    base = base_quantization(job)
    return base if base and base.method == "bitsandbytes" and framework.serves_4bit_base else None


def _asked_base(job: Job) -> Quantization | None:
    """Weights in fp8 or mxfp4 cannot be trained in place, and are dequantised as they load."""
    stored = job.model.quantization
    if stored and stored.method not in _TRAINED_DEQUANTIZED:
        return stored
    return BITSANDBYTES[job.trainer.base_format] if job.trainer and job.trainer.base_format else None


def base_quantization(job: Job) -> Quantization | None:
    """The frozen base under the adapters. FSDP and ZeRO-3 shard it only where it is stored as floats."""
    trainer = job.trainer
    whole = trainer and trainer.lora_rank and trainer.strategy in _WHOLE_ON_EACH_GPU
    return _asked_base(job) if whole else None


def quantization_left_out(job: Job) -> Iterator[str]:
    """Sentences for `unmodelled`."""
    if not job.trainer or not (asked := _asked_base(job)) or behaviour_of(job).serves_checkpoint:
        return
    if not base_quantization(job):
        yield (
            f"A quantised base ({asked.method}) is modelled only under LoRA, with DDP or ZeRO-1 or 2; here "
            "it is counted unquantised, and may take more."
        )
    elif asked.method != "bitsandbytes" and job.rollout.engine != "transformers":
        yield f"Sending weights from a quantised base ({asked.method}) to an engine is not modelled."


def largest_sent(job: Job) -> int:
    """Elements of the largest weight of a layer, as the trainer sends it.

    Megatron sends the checkpoint's tensors, and most checkpoints keep each expert apart.
    """
    shape = job.model
    stacked = shape.model_type.startswith(("gpt_oss", "llama4", "qwen3_5_moe", "qwen3_vl_moe"))
    if stacked or not job.at("trainer.megatron"):
        return max(max(group.tensors) for group in shape.layer_groups)
    linears = [
        linear for group in shape.layer_groups for linear in (*group.mixer.linears, *group.mlp.linears)
    ]
    return max(
        shape.expert_intermediate_size * shape.hidden_size, *(each.inputs * each.outputs for each in linears)
    )


def rounded_layer(shape: ModelShape, quantization: Quantization) -> tuple[int, int]:
    """The elements that are quantised in the largest layer: outside its routed experts, and in them."""
    dense = max(
        sum(mixer.tensors()) * ("attention" not in quantization.kept)
        + sum(linear.inputs * linear.outputs for linear in mlp.linears)
        * (("shared_experts" if isinstance(mlp, Experts) else "mlp") not in quantization.kept)
        for _, mixer, mlp, _ in shape.layer_groups
    )
    experts = shape.expert_parameters // max(1, shape.expert_layers)
    return dense, experts * ("experts" not in quantization.kept)


def _packing(job: Job, quantization: Quantization) -> Terms:
    """The trainer packs NVFP4 weights, and vLLM takes them into new tensors beside those of its kernels.

    From verl's `utils/qat/{quantizer,vllm_patch}.py` and `utils/modelopt/`. Under FSDP a whole layer is on
    the GPU, and compressed-tensors 0.13 holds each element's distances to 8 values, twice, in fp32.
    ModelOpt 0.41 takes one weight at a time, through an fp32 quotient and 32-bit indices.
    """
    shape, megatron = job.model, job.at("trainer.megatron")
    linears = [each for group in shape.layer_groups for each in (*group.mixer.linears, *group.mlp.linears)]
    largest = max(shape.expert_intermediate_size * shape.hidden_size, *(a * b for _, a, b in linears))
    packing = 12 * largest if megatron else 2 * sum(rounded_layer(shape, quantization)) + 72 * largest
    plain, packed = loaded_bytes(shape, 2, None), loaded_bytes(shape, 2, quantization)
    to_packed = quantization.bits / (16 - quantization.bits)  # of the bytes that are saved
    layers, experts = (plain.layers - packed.layers) * to_packed, (plain.experts - packed.experts) * to_packed
    again = engine_part(job, layers, experts, 0) * job.rollout.colocated
    return [("sync_copies", packing / MIB, EXACT), ("sync_copies", again / MIB, EXACT)]


def quantizing(job: Job) -> Terms:
    """The engine quantises each tensor as it arrives: a cast, an fp32 copy without Triton, and the result.

    From verl's `utils/kernel/fp8_kernel.py`.
    """
    if job.trainer and job.trainer.fake_quantized:
        return _packing(job, job.trainer.fake_quantized)
    if not job.rollout.colocated or engine_quantization(job) is None:
        return []
    return [("sync_copies", largest_sent(job) * (2 + 4 + 1) / MIB, EXACT)]
