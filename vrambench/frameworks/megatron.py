"""Megatron under any framework: its options' values, and its checks of a layout.

From megatron-core's `parallel_state.py` and `transformer_config.py`.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vrambench.config.values import dtype, number, word
from vrambench.frameworks.refusals import Fault, Rules, Setup
from vrambench.memory.levers import trained_parts
from vrambench.memory.trainers.layouts import layout_changes, nearest_layout
from vrambench.spec import ModelShape
from vrambench.spec.parallel import Megatron, StateDtype

LAYOUT = "trainer.megatron"
_MOST_CHUNKS = 4096
_RULES = Rules("megatron")


def state_dtype(value: Any) -> StateDtype:
    name = word(value).removeprefix("torch.")
    return "fp8" if name in ("fp8", "uint8") else dtype(name)


def fraction(value: Any) -> float:
    if not 0 <= (share := float(number(value))) <= 1:
        raise ValueError("a number from 0 to 1")
    return share


def granularity(value: Any) -> str:
    if (name := word(value)) not in ("full", "selective"):
        raise ValueError("full, selective or null")
    return name


def recomputed_modules(value: Any) -> tuple[str, ...]:
    return tuple(sorted(set(re.findall(r"\w+", str(value or "core_attn")))))


def chunk_layers(value: Any) -> tuple[int, ...]:
    """Megatron's layout, such as `Et*3|(tt|)*29,m|L`: a `t` for each layer, and a bar between chunks."""
    if isinstance(value, list | tuple) and all(isinstance(chunk, list | tuple) for chunk in value):
        return tuple(list(chunk).count("decoder") for chunk in value)
    text = re.sub(r"""[,\s'"\\]""", "", str(value))
    for repeated in (r"\(([^()]{0,200})\)\*(\d{1,3})", r"([EtmL|])\*(\d{1,3})"):
        text = re.sub(repeated, lambda found: found[1] * int(found[2]), text[: 16 * _MOST_CHUNKS])
    if not re.fullmatch(r"[EtmL|]+", text) or text.count("|") >= _MOST_CHUNKS:
        raise ValueError("a layout such as 'Et*3|(tt|)*5,L'")
    return tuple(chunk.count("t") for chunk in text.split("|"))


def rules_for(framework: str) -> Rules:
    """A framework's rules, which begin with Megatron's."""
    return Rules(framework, [replace(rule, library=framework) for rule in _RULES.listed])


def roles(case: Setup) -> Iterator[tuple[str, Megatron, int, ModelShape]]:
    """Each trained role's path, settings, context parallelism and model."""
    job = case.job
    for _, path, part in trained_parts(job.trainer) if job.trainer else ():
        if part.megatron:
            yield path, part.megatron, part.sequence_parallel, job.at(path + "model") or job.model


def _relaid(case: Setup, reason: str) -> Fault:
    trainer = case.job.trainer
    layout = trainer and nearest_layout(case.job, trainer)
    return Fault(LAYOUT, reason, layout_changes(case.job, trainer, layout) if trainer and layout else {})


@_RULES.add(
    fix="Make tensor x pipeline x context, and expert x expert-tensor x pipeline, divide the GPUs.",
    prints=r"""world_size \(\d+\) is not divisible by (?:\d|expert_tensor)
    n_gpus \(\d+\) must be divisible by model_parallel_size""",
)
def layout_among_gpus(case: Setup) -> Iterator[Fault]:
    gpus = case.job.gpus
    for _, dims, context, _ in roles(case):
        for name, ways in (
            ("tensor x pipeline x context", dims.tensor * context),
            ("expert x expert-tensor x pipeline", dims.expert * (dims.expert_tensor or dims.tensor)),
        ):
            if gpus % (size := ways * dims.pipeline):
                yield _relaid(case, f"{name} parallelism is {size}, which does not divide {gpus} GPUs")


@_RULES.add(
    fix="Choose parallel sizes that divide the model's attention heads, key-value heads and experts.",
    prints=r"""num_(?:attention_heads|query_groups) \(\d+\) must be a multiple
    num_moe_experts must be non none to use expert-parallel
    num_moe_experts \(\d+\) should be divisible by""",
)
def layout_of_model(case: Setup) -> Iterator[Fault]:
    for _, dims, _, shape in roles(case):
        if shape.heads % dims.tensor or (shape.kv_heads % dims.tensor and dims.tensor % shape.kv_heads):
            heads = f"{shape.heads} attention heads and {shape.kv_heads} key-value heads"
            yield _relaid(case, f"{heads} cannot be split {dims.tensor} ways")
        elif (shape.experts or 1) % dims.expert:
            yield _relaid(case, f"{shape.experts or 'no'} experts cannot be split {dims.expert} ways")


@_RULES.add(
    fix="Make the pipeline's stages, times the virtual ones, a divisor of the layers, or set "
    "{pipeline_ends}.",
    prints=r"""should be divisible by (?:config.pipeline_model_parallel_size|vp_size)
    must be divisible by virtual pipeline
    number of (?:middle layers|layers at middle stage): \d+ must be divisible by
    account_for_loss_in_pipeline_split\) must be divisible by
    left over layers must be divisible by left over stages
    pipeline-model-parallel size should be greater than 1 with interleaved""",
)
def layers_among_stages(case: Setup) -> Iterator[Fault]:
    for _, dims, _, shape in roles(case):
        shares = dims.shares(shape.layers)
        if dims.virtual > 1 and dims.pipeline == 1:
            yield _relaid(case, "there are virtual pipeline stages, and no pipeline")
        elif (
            any(share % 1 or share < 0 for share in shares)
            or sum(shares) != shape.layers
            or len(shares) % dims.pipeline
        ):
            chunks = f"{dims.pipeline} pipeline stages" + f" of {dims.virtual} chunks" * (dims.virtual > 1)
            yield _relaid(case, f"{shape.layers} layers do not divide among {chunks} as they are shared out")


@_RULES.add(
    fix="Set {split_sequence}.",
    prints="are enabled without also enabling sequence parallelism",
)
def experts_without_sequence_parallel(case: Setup) -> Iterator[Fault]:
    for path, dims, _, shape in roles(case):
        if shape.experts and dims.tensor > 1 and not dims.split_sequence:
            path += "megatron.split_sequence"
            yield Fault(path, "experts under tensor parallelism need sequence parallelism", {path: True})
