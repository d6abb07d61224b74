"""verl's options for Megatron, read into a trainer and written from one."""

import re
from dataclasses import replace
from typing import Any, TypeVar

from vrambench.config.options import Options
from vrambench.config.values import DTYPE_NAMES, count, dtype, flag, is_set, optional, whole, word
from vrambench.frameworks import megatron
from vrambench.frameworks.base import Values, Written
from vrambench.frameworks.verl.actor import read_passes
from vrambench.frameworks.verl.config import VerlConfig
from vrambench.frameworks.verl.defaults import (
    ACTOR,
    ENGINE_WORKERS,
    MEGATRON,
    MODEL,
    OPTIMIZER,
    REF,
    TRANSFORMER,
)
from vrambench.memory.trainers.layouts import CUTS
from vrambench.spec import Critic, Trainer
from vrambench.spec.parallel import Megatron

Part = TypeVar("Part", Trainer, Critic)

CONTEXT = MEGATRON + "context_parallel_size"
LORA_RANK = MODEL + "lora.rank"
_DRAFTS, _DRAFT_LAYERS = MODEL + "mtp.enable", ACTOR + TRANSFORMER + "mtp_num_layers"
_ENTROPY = ACTOR + MEGATRON + "entropy_from_logits_with_chunking"
_GRANULARITY, _METHOD = TRANSFORMER + "recompute_granularity", TRANSFORMER + "recompute_method"
_LAYERS, _MODULES = TRANSFORMER + "recompute_num_layers", TRANSFORMER + "recompute_modules"
_LAYOUT, _FP8 = TRANSFORMER + "pipeline_model_parallel_layout", TRANSFORMER + "fp8"
_CPU, _FRACTION = OPTIMIZER + "optimizer_cpu_offload", OPTIMIZER + "optimizer_offload_fraction"
_FP32_GRADIENTS = MEGATRON + "override_ddp_config.grad_reduce_in_fp32"
FSDP_ONLY = re.compile(
    r"fsdp|ulysses|enable_(?:gradient_ch|activation_o)|model\.(?:lora_rank|target_m)|attn_impl|optim\."
)
# The fields that are one option each, within a role's section, and how to read them.
PLAIN: dict[str, tuple[str, Any]] = {
    "tensor": (MEGATRON + "tensor_model_parallel_size", count),
    "pipeline": (MEGATRON + "pipeline_model_parallel_size", count),
    "virtual": (MEGATRON + "virtual_pipeline_model_parallel_size", lambda value: optional(count)(value) or 1),
    "expert": (MEGATRON + "expert_model_parallel_size", count),
    "expert_tensor": (MEGATRON + "expert_tensor_parallel_size", optional(count)),
    "split_sequence": (MEGATRON + "sequence_parallel", flag),
    "distributed_optimizer": (MEGATRON + "use_distributed_optimizer", flag),
    "sharded": (MEGATRON + "use_megatron_fsdp", flag),
    "first_layers": (TRANSFORMER + "num_layers_in_first_pipeline_stage", optional(count)),
    "last_layers": (TRANSFORMER + "num_layers_in_last_pipeline_stage", optional(count)),
    "counts_embedding": (TRANSFORMER + "account_for_embedding_in_pipeline_split", flag),
    "counts_loss": (TRANSFORMER + "account_for_loss_in_pipeline_split", flag),
}
_DTYPES = {
    "gradient_dtype": "main_grads_dtype",
    "first_moment_dtype": "exp_avg_dtype",
    "second_moment_dtype": "exp_avg_sq_dtype",
}
_UNMEASURED = (
    "No peak of verl with Megatron on NVIDIA's or AMD's cards has been measured: its terms come from the "
    "libraries' source, and the interval is wider for that."
)


def with_megatron(config: VerlConfig, trainer: Trainer, gpus: int) -> Trainer:
    """A trainer that was read as FSDP's, with Megatron's options in the place of those."""
    options = config.options
    for path, key in list(options.spelling.items()):
        if FSDP_ONLY.search(key) or path == "trainer.strategy":
            options.assumed.pop(path, None)
    options.assumed["trainer.megatron"] = _UNMEASURED
    trainer = _with_role(options, trainer, ACTOR, "trainer.")
    dims, critic = (
        replace(trainer.megatron or Megatron(), draft_layers=_draft_layers(options)),
        trainer.critic,
    )
    if critic:
        critic = _with_role(options, critic, "critic.", "trainer.critic.")
        if config.release < ENGINE_WORKERS:  # The actor's worker comes first, and makes the groups.
            cuts = {name: getattr(dims, name) for name in CUTS}
            critic = replace(
                critic,
                megatron=replace(critic.megatron or dims, **cuts),
                sequence_parallel=trainer.sequence_parallel,
            )
        critic = replace(
            critic, lora_rank=options.take("trainer.critic.lora_rank", "critic.model.lora.rank", whole)
        )
    return replace(
        trainer,
        strategy="megatron",
        megatron=dims,
        critic=critic,
        lora_rank=options.take("trainer.lora_rank", LORA_RANK, whole),
        lora_targets=None,
        master_dtype="bf16",
        compute_dtype=options.take("trainer.compute_dtype", ACTOR + MEGATRON + "dtype", dtype),
        reference_param_offload=trainer.reference
        and options.take("trainer.reference_param_offload", REF + MEGATRON + "param_offload", flag),
        remove_padding=options.take("trainer.remove_padding", _padding_key(config), flag),
        chunked_entropy=options.take("trainer.chunked_entropy", _ENTROPY, flag) and config.release >= (0, 9),
        entropy_checkpointing=False,
        activation_offload=False,
        shard_group_size=None,
        reshard_after_forward=True,
        flash_attention=True,
        **read_passes(config, max(1, gpus // (dims.tensor * dims.pipeline * trainer.sequence_parallel))),
    )


def _draft_layers(options: Options) -> int:
    """Without `mtp.enable`, verl leaves a model's draft layers out (`check_mtp_config`)."""
    path = "trainer.megatron.draft_layers"
    if not options.take(path, _DRAFTS, flag):
        return 0
    if not options.has(_DRAFT_LAYERS):
        options.assumed[path] = "The model is taken to have one layer for multi-token prediction."
    return options.value(_DRAFT_LAYERS, count, 1)


def _padding_key(config: VerlConfig) -> str:
    """The engine workers overwrite Megatron's own option with the model's (`engine_workers.py`)."""
    return (MODEL if config.release >= ENGINE_WORKERS else ACTOR + MEGATRON) + "use_remove_padding"


def _with_role(options: Options, part: Part, section: str, path: str) -> Part:
    own = path + "megatron."
    values = {name: options.take(own + name, section + key, how) for name, (key, how) in PLAIN.items()}
    values["split_sequence"] = options.value(
        section + TRANSFORMER + "sequence_parallel", flag, values["split_sequence"]
    )
    values["fp8"] = options.take(own + "fp8", section + _FP8, is_set)
    if chunks := options.take(own + "chunk_layers", section + _LAYOUT, optional(megatron.chunk_layers)):
        values |= {"chunk_layers": chunks, "virtual": max(1, len(chunks) // values["pipeline"])}
    granularity = options.take(
        path + "gradient_checkpointing", section + _GRANULARITY, optional(megatron.granularity)
    )
    if granularity == "full":
        values["recompute_block"] = options.get(section + _METHOD, optional(word)) == "block"
        values["recompute_layers"] = options.get(section + _LAYERS, optional(count)) or 1
    elif granularity:
        values["recompute_modules"] = options.get(section + _MODULES, megatron.recomputed_modules)
    return replace(
        part,
        megatron=Megatron(**values, **_optimizer(options, section)),
        sequence_parallel=options.take(path + "sequence_parallel", section + CONTEXT, count),
        gradient_checkpointing=granularity == "full",
        param_offload=options.take(path + "param_offload", section + MEGATRON + "param_offload", flag),
        optimizer_offload=options.take(
            path + "optimizer_offload", section + MEGATRON + "optimizer_offload", flag
        ),
        optimizer="adamw",
        cpu_offload=False,
    )


def _optimizer(options: Options, section: str) -> dict[str, Any]:
    """`override_optimizer_config` wins over verl's own options (`utils/megatron/optimizer.py`)."""
    own, name = section + "optim.", "use_precision_aware_optimizer"
    asked = options.get(own + name, flag)
    values: dict[str, Any] = {
        field: options.get(own + option, megatron.state_dtype) if asked else "fp32"
        for field, option in _DTYPES.items()
    }
    for field in ("first_moment_dtype", "second_moment_dtype"):
        if options.has(key := section + OPTIMIZER + _DTYPES[field]):
            values[field] = options.get(key, megatron.state_dtype)
    if options.has(section + _FP32_GRADIENTS):
        values["gradient_dtype"] = "fp32" if options.get(section + _FP32_GRADIENTS, flag) else "bf16"
    share = options.get(section + _FRACTION, megatron.fraction) if options.get(section + _CPU, flag) else 0.0
    aware = options.value(section + OPTIMIZER + name, flag, asked)
    # In fp16 the master weights are whole, as without it.
    whole_masters = options.value(section + MEGATRON + "dtype", dtype, "bf16") == "fp16" and not share
    return values | {"precision_aware": aware and not whole_masters, "cpu_optimizer_share": share}


def written_for_megatron(written: Written, trainer: Trainer, config: VerlConfig) -> Written:
    """The options of a job, with Megatron's in the place of FSDP's."""
    written = {
        path: {key: value for key, value in values.items() if not FSDP_ONLY.search(key)}
        for path, values in written.items()
    }
    engine = {"model_engine": "megatron"} if config.release >= ENGINE_WORKERS else {}
    drafts = trainer.megatron.draft_layers if trainer.megatron else 0
    own: Written = {
        "strategy": engine | {ACTOR + "strategy": "megatron"},
        "lora_rank": {LORA_RANK: trainer.lora_rank},
        "compute_dtype": {ACTOR + MEGATRON + "dtype": DTYPE_NAMES[trainer.compute_dtype]},
        "reference_param_offload": {REF + MEGATRON + "param_offload": trainer.reference_param_offload},
        "remove_padding": {_padding_key(config): trainer.remove_padding},
        "chunked_entropy": {_ENTROPY: trainer.chunked_entropy},
        "entropy_checkpointing": {},
        "megatron.draft_layers": {_DRAFTS: drafts > 0} | ({_DRAFT_LAYERS: drafts} if drafts > 1 else {}),
        **_role_options(trainer, ACTOR, config),
    }
    if trainer.reference:
        for path, (key, _) in [
            *((f"megatron.{name}", PLAIN[name]) for name in CUTS),
            ("sequence_parallel", (CONTEXT, 0)),
        ]:
            # The reference shares the actor's groups. Its unset options follow the actor's from 0.7.
            if config.release < (0, 7) or config.options.has(REF + key):
                own[path][REF + key] = own[path][ACTOR + key]
    if critic := trainer.critic:
        own |= {f"critic.{path}": values for path, values in _role_options(critic, "critic.", config).items()}
        own["critic.lora_rank"] = {"critic.model.lora.rank": critic.lora_rank}
    return written | {f"trainer.{path}": values for path, values in own.items()}


def _role_options(part: Trainer | Critic, section: str, config: VerlConfig) -> Written:
    dims = part.megatron or Megatron()
    own: Written = {name: {key: getattr(dims, name)} for name, (key, _) in PLAIN.items()}
    own["virtual"] = {PLAIN["virtual"][0]: dims.virtual if dims.virtual > 1 else None}
    if config.options.has(section + (key := TRANSFORMER + "sequence_parallel")):
        own["split_sequence"][key] = dims.split_sequence
    layout = dims.chunk_layers and "E" + "|".join(f"t*{layers}" for layers in dims.chunk_layers) + "L"
    recompute: Values = {
        _GRANULARITY: "selective" if dims.recompute_modules else None,
        _METHOD: None,
        _LAYERS: None,
    }
    if part.gradient_checkpointing:
        method = "block" if dims.recompute_block else "uniform"
        recompute = {_GRANULARITY: "full", _METHOD: method, _LAYERS: dims.recompute_layers}
    elif dims.recompute_modules:
        recompute[_MODULES] = dims.recompute_modules
    narrow = {
        "optim." + option: getattr(dims, field)
        for field, option in _DTYPES.items()
        if getattr(dims, field) != "fp32"
    }
    own |= dict.fromkeys(("recompute_block", "recompute_layers", "recompute_modules"), recompute)
    own |= dict.fromkeys(_DTYPES, narrow and narrow | {"optim.use_precision_aware_optimizer": True})
    own |= {
        "chunk_layers": {_LAYOUT: layout},
        "fp8": {_FP8: "e4m3" if dims.fp8 else None},
        "gradient_dtype": {_FP32_GRADIENTS: dims.gradient_dtype == "fp32"},
        "precision_aware": {OPTIMIZER + "use_precision_aware_optimizer": dims.precision_aware},
        "cpu_optimizer_share": {_CPU: dims.cpu_optimizer_share > 0, _FRACTION: dims.cpu_optimizer_share},
    }
    written = {f"megatron.{name}": values for name, values in own.items()} | {
        "sequence_parallel": {CONTEXT: part.sequence_parallel},
        "gradient_checkpointing": recompute,
        "param_offload": {MEGATRON + "param_offload": part.param_offload},
        "optimizer_offload": {MEGATRON + "optimizer_offload": part.optimizer_offload},
    }
    return {path: {section + key: value for key, value in values.items()} for path, values in written.items()}
