"""What one token costs in a model, whatever runs it."""

from functools import lru_cache
from typing import NamedTuple

from vrambench.catalog.versions import release_of
from vrambench.spec import Job, ModelShape
from vrambench.spec.layers import Attention, LatentAttention
from vrambench.timing.constants import TimeConstants

# Small matmuls leave part of the card idle, as if they had about this many more rows.
IDLE_TOKENS = 128


class ModelWork(NamedTuple):
    """Over all layers. FLOP are those of a forward pass."""

    layer_flops: float
    head_flops: float
    pair_flops: float  # of one token attending to another, in the layers without a window
    window_pair_flops: float
    window: int
    elements: float  # of the activations that pass between the matmuls
    routed_elements: float  # of the copies that are sent to experts
    linears: int  # the modules that can take an adapter
    tensors: int  # as checkpoints and engines name them, each expert apart
    tower_flops: float  # for each of an image's tokens

    def attention_flops(self, context: float) -> float:
        """Of a token that follows `context` others."""
        return self.pair_flops * context + self.window_pair_flops * min(context, self.window)


@lru_cache(maxsize=256)
def work_of(shape: ModelShape) -> ModelWork:
    """A multiplication and an addition for each weight that a token meets."""
    groups, tower = shape.layer_groups, shape.tower
    idle = shape.expert_parameters * (1 - shape.experts_per_token / shape.experts) if shape.experts else 0
    attending = sum(each.number for each in groups if isinstance(each.mixer, Attention | LatentAttention))
    sliding = min(shape.sliding_layers, attending)
    pair = 2 * shape.heads * (shape.head_dim + (shape.value_head_dim or shape.head_dim))
    # A chunked scan attends within its chunk, and reads and writes its state.
    scanned = shape.delta_layers * shape.delta_value_size + shape.mamba_layers * shape.mamba_size
    linears = sum(each.number * (len(each.mixer.linears) + len(each.mlp.linears)) for each in groups)
    widths = 4 * shape.hidden_size + shape.query_size + shape.key_size
    return ModelWork(
        layer_flops=2 * (shape.all_layer_parameters - idle)
        + scanned * (6 * shape.state_size + 4 * shape.scan_chunk),
        head_flops=2 * shape.embedding_parameters,
        pair_flops=pair * (attending - sliding),
        window_pair_flops=pair * sliding,
        window=shape.sliding_window,
        elements=sum(each.number * (widths + each.mlp.active_width) for each in groups) + 8 * scanned,
        routed_elements=shape.expert_layers
        * shape.experts_per_token
        * (shape.expert_latent_size or shape.hidden_size),
        linears=linears,
        tensors=linears + 2 * shape.layers + 3 * shape.expert_layers * shape.experts,
        tower_flops=2 * tower.parameters * tower.patches_per_token if tower else 0,
    )


def expert_s(job: Job, known: TimeConstants) -> float:
    """The host's work for one expert, in a model of transformers'.

    Its release 4 loops over them, and vLLM takes 5 only from 0.20. Under LoRA each has an adapter to apply.
    """
    adapted = job.trainer and job.trainer.lora_rank and job.model.adaptable_experts
    apart = job.model.experts and (adapted or release_of(job.versions.vllm) < (0, 20))
    return known.expert_loop_s if apart else known.expert_launch_s
