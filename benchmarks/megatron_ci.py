"""Score Megatron's terms on the allocated bytes that Megatron-LM's own tests publish for their last rank.

Where a record lacks its number of GPUs, the power of two that suits its model states best is taken, so only
the records marked `given` test those. The terms were written with these records in view.
Usage: python benchmarks/megatron_ci.py FILE, with the records as they were collected (trainers.jsonl).
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from vrambench.frameworks.megatron import chunk_layers
from vrambench.memory.roles import Batch, Role
from vrambench.memory.terms import MIB
from vrambench.memory.trainers import TRAINERS
from vrambench.memory.trainers.megatron import backward_moments, master_mib, placeholder_mib
from vrambench.memory.trainers.pipeline import in_flight, stream_bytes, vocabulary_share
from vrambench.spec import ModelShape
from vrambench.spec.parallel import Megatron


def shape_of(config: dict[str, Any], flags: dict[str, Any]) -> ModelShape:
    hidden, heads, experts = (
        config["hidden_size"],
        config["num_attention_heads"],
        config.get("num_experts", 0),
    )
    inner, rope = config.get("ffn_hidden_size", 4 * hidden), config.get("qk_pos_emb_head_dim", 0)
    leading = re.match(r"\(\[0\]\*(\d+)", config.get("moe_layer_freq", ""))
    pattern, mamba_heads = (
        config.get("hybrid_layer_pattern", "").partition("/")[0],
        flags.get("--mamba-num-heads", 0),
    )
    return ModelShape(
        name="gpt",
        model_type="llama",
        hidden_size=hidden,
        intermediate_size=inner,
        layers=config["num_layers"],
        heads=heads,
        kv_heads=config.get("num_query_groups", heads),
        head_dim=config.get("kv_channels", hidden // heads) + rope,
        vocab_size=config["vocab_size"],
        tied_embeddings=not config.get("untie_embeddings_and_output_weights"),
        max_positions=config["max_position_embeddings"],
        outer_parameters=None
        if "position_embedding_type" in config
        else config["max_position_embeddings"] * hidden,
        gated_mlp=bool(config.get("swiglu")),
        experts=experts,
        experts_per_token=config.get("moe_router_topk", 0),
        expert_intermediate_size=config.get("moe_ffn_hidden_size", inner) if experts else 0,
        shared_expert_size=config.get("moe_shared_expert_intermediate_size", 0),
        dense_layers=int(leading[1]) if leading else 0,
        mlp_layers=pattern.count("E"),
        mamba_layers=pattern.count("M"),
        mamba_heads=mamba_heads,
        mamba_size=mamba_heads * flags.get("--mamba-head-dim", 0),
        mamba_groups=flags.get("--mamba-num-groups", 0),
        state_size=flags.get("--mamba-state-dim", 0),
        kv_lora_rank=config.get("kv_lora_rank", 0),
        q_lora_rank=config.get("q_lora_rank", 0),
        rope_head_dim=rope,
        value_head_dim=config.get("v_head_dim", 0),
    )


def dims_of(flags: dict[str, Any], shape: ModelShape) -> Megatron:
    pipeline, layout = flags["--pipeline-model-parallel-size"], flags.get("--pipeline-model-parallel-layout")
    return Megatron(
        tensor=flags["--tensor-model-parallel-size"],
        pipeline=pipeline,
        virtual=shape.layers // pipeline // flags.get("--num-layers-per-virtual-pipeline-stage", shape.layers)
        or 1,
        expert=flags.get("--expert-model-parallel-size", 1),
        expert_tensor=flags.get("--expert-tensor-parallel-size"),
        split_sequence="--sequence-parallel" in flags,
        chunk_layers=chunk_layers(layout) if layout else None,
        gradient_dtype="bf16" if "--grad-reduce-in-bf16" in flags else "fp32",
        draft_layers=flags.get("--mtp-num-layers", 0),
    )


def states_gib(role: Role) -> float:
    size = TRAINERS["megatron"].footprint(role)
    return (
        size.weights_mib + size.gradients_mib + size.optimizer_mib + master_mib(role) + placeholder_mib(role)
    ) / 1024


def forecast_gib(record: dict[str, Any]) -> tuple[int, float, float]:
    """The GPUs, the model states and the peak."""
    flags, shape = record["settings"], shape_of(record["model_config"], record["settings"])
    dims, logged = dims_of(flags, shape), record["measured"]["torch_allocated_between_steps_gib"]
    least = dims.pipeline * max(dims.tensor, dims.expert * (dims.expert_tensor or dims.tensor))
    counts = [record["gpu_count"]] if record.get("gpu_count") else [least << power for power in range(8)]
    last = Role(shape, 1, 2, 2, gradient_checkpointing=False, megatron=dims, pipeline_stage=dims.pipeline - 1)
    role = min(
        (last._replace(group=gpus) for gpus in counts), key=lambda each: abs(states_gib(each) - logged)
    )
    tokens = flags["--micro-batch-size"] * flags["--seq-length"]
    # Pretraining has losses of its own. Transformer Engine's works in the 16-bit logits; the others copy them
    # in fp32, and the compiled one does so twice.
    loss = flags.get("--cross-entropy-fusion-impl")
    width = (2 if loss == "te" else 6) * (1 + dims.draft_layers) + 4 * (loss == "native")
    head = tokens * vocabulary_share(shape, dims) * width / MIB
    if flags.get("--hidden-dropout", 0.1):  # and two dropout masks in each layer
        layers = in_flight([shape.layers / dims.chunks] * dims.virtual, dims.pipeline - 1, dims.pipeline, 64)
        head += tokens * layers * stream_bytes(shape, dims) / MIB
    moments = backward_moments(role, Batch(tokens, tokens, 64), head)
    peak = states_gib(role) + max(sum(mib for _, mib, _ in terms) for terms in moments) / 1024
    # It logs between the step and `zero_grad`, so the step's copy of 16-bit gradients is still there.
    return role.group, states_gib(role) + TRAINERS["megatron"].footprint(role).step_scratch_mib / 1024, peak


def main() -> None:
    for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines():
        record = json.loads(line)
        if record.get("kind") != "megatron-ci" or "toy" in record["remark"]:
            continue
        if any(flag in record["settings"] for flag in ("--fp8-format", "--fp4-format")):
            print(f"{record['id']:70} not scored: fp8 and fp4 training are not modelled")
            continue
        gpus, states, peak = forecast_gib(record)
        logged = record["measured"]
        basis = "given" if record.get("gpu_count") else "taken"
        print(
            f"{record['id']:70} {gpus:4} GPUs {basis}  "
            f"states {states / logged['torch_allocated_between_steps_gib'] - 1:+.1%}  "
            f"peak {peak / logged['torch_allocated_peak_gib'] - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
