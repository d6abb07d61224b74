"""The options of `megatron rlhf` that lay the model out, read and written."""

from collections.abc import Callable
from typing import Any

from vrambench.config.options import Options
from vrambench.config.values import count, dtype, flag, module_names, number, optional, whole, word
from vrambench.frameworks.base import Values, Written
from vrambench.spec import ModelShape, Trainer
from vrambench.spec.parallel import Megatron

_PATH = "trainer.megatron."


def _state_dtype(value: Any) -> str:
    return "fp8" if str(value) in ("fp8", "torch.uint8") else dtype(value)


_PLAIN: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "tensor": ("tensor_model_parallel_size", count),
    "pipeline": ("pipeline_model_parallel_size", count),
    "expert": ("expert_model_parallel_size", count),
    "first_layers": ("decoder_first_pipeline_num_layers", optional(whole)),
    "last_layers": ("decoder_last_pipeline_num_layers", optional(whole)),
    "counts_embedding": ("account_for_embedding_in_pipeline_split", flag),
    "counts_loss": ("account_for_loss_in_pipeline_split", flag),
    "split_sequence": ("sequence_parallel", flag),
    "distributed_optimizer": ("use_distributed_optimizer", flag),
    "precision_aware": ("use_precision_aware_optimizer", flag),
    "gradient_dtype": ("main_grads_dtype", _state_dtype),
    "first_moment_dtype": ("exp_avg_dtype", _state_dtype),
    "second_moment_dtype": ("exp_avg_sq_dtype", _state_dtype),
}


def read_megatron(options: Options, model: ModelShape) -> dict[str, Any]:
    """The trainer's fields that are Megatron's."""
    granularity = options.take("trainer.gradient_checkpointing", "recompute_granularity", str).lower()
    whole_layers, on_host = granularity == "full", options.get("optimizer_cpu_offload", flag)
    modules = options.get("recompute_modules", module_names) if granularity == "selective" else None
    dims = Megatron(
        virtual=options.get("virtual_pipeline_model_parallel_size", optional(count)) or 1,
        expert_tensor=options.get("expert_tensor_parallel_size", count) if model.experts else None,
        recompute_block=whole_layers and options.get("recompute_method", optional(word)) == "block",
        recompute_layers=(whole_layers and options.get("recompute_num_layers", optional(count))) or 1,
        # Flash attention recomputes `core_attn` by itself.
        recompute_modules=tuple(sorted(set(modules or ()) - {"core_attn"})),
        cpu_optimizer_share=options.get("optimizer_offload_fraction", number) if on_host else 0.0,
        fp8=options.take(_PATH + "fp8", "fp8_format", optional(word)) is not None,
        draft_layers=max(0, options.get("mtp_num_layers", optional(whole)) or 0),
        **{name: options.take(_PATH + name, key, how) for name, (key, how) in _PLAIN.items()},
    )
    return {
        "strategy": "megatron",
        "megatron": dims,
        "gradient_checkpointing": whole_layers,
        "sequence_parallel": options.take("trainer.sequence_parallel", "context_parallel_size", count),
    }


def megatron_options(trainer: Trainer, dims: Megatron) -> Written:
    """For each of those fields, the options that set it."""
    recomputed: Values = {
        "recompute_granularity": "selective",
        "recompute_modules": ["core_attn", *dims.recompute_modules],
    }
    if trainer.gradient_checkpointing:
        recomputed = {
            "recompute_granularity": "full",
            "recompute_method": "block" if dims.recompute_block else "uniform",
            "recompute_num_layers": dims.recompute_layers,
        }
    share = dims.cpu_optimizer_share
    own: Written = {name: {key: getattr(dims, name)} for name, (key, _) in _PLAIN.items()} | {
        "virtual": {"virtual_pipeline_model_parallel_size": dims.virtual if dims.virtual > 1 else None},
        "expert_tensor": {"expert_tensor_parallel_size": dims.expert_tensor or 1},
        "cpu_optimizer_share": {
            "optimizer_cpu_offload": share > 0,
            "optimizer_offload_fraction": share or 1.0,
        },
        "fp8": {"fp8_format": "e4m3" if dims.fp8 else None},
        "draft_layers": {"mtp_num_layers": dims.draft_layers or None},
    }
    return {_PATH + name: values for name, values in own.items()} | {
        "trainer.gradient_checkpointing": recomputed,
        "trainer.sequence_parallel": {"context_parallel_size": trainer.sequence_parallel},
    }
