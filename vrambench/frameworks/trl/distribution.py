"""How accelerate spreads a TRL job over GPUs."""

from typing import Any

from vrambench.config.values import count, flag, optional, whole, word
from vrambench.frameworks.fields import nodes_for
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.trl.config import TrlConfig

HYBRID = "option.hybrid_shard"  # on one node it is full sharding
# Older accelerate files give FSDP's `ShardingStrategy` by its number.
_BY_NUMBER = {"2": "shard_grad_op", "3": "no_shard", "4": "hybrid_shard", "5": "hybrid_shard_zero2"}


def read_cluster(config: TrlConfig, inputs: Inputs) -> tuple[int, int]:
    """The GPUs and the nodes. `--gpus` wins over the file; an override of the processes wins over both."""
    options, total = config.options, config.key("num_processes")
    options.spelling |= {"gpus": total, "nodes": config.key("num_machines")}
    if inputs.gpus is not None and (total in config.filed or not options.overridden(total)):
        nodes = options.peek(config.key("num_machines"), count, 1)
        return inputs.gpus, nodes if nodes > 1 and inputs.gpus % nodes == 0 else nodes_for(inputs.gpus, None)
    nodes = options.get(config.key("num_machines"), count)
    if total in config.filed and _kind(config) in ("no", "false"):
        return 1, 1
    if config.has("num_processes"):
        return options.get(total, count), nodes
    if config.has("nproc_per_node") and options.given[config.key("nproc_per_node")].value != "gpu":
        return options.get(config.key("nproc_per_node"), count) * nodes, nodes
    visible = inputs.source.environment.get("CUDA_VISIBLE_DEVICES", "").strip(", ")
    if visible:
        per_node, why = len(visible.split(",")), "as in CUDA_VISIBLE_DEVICES"
    else:
        per_node, why = (
            inputs.local_gpus or 1,
            "as on this machine" if inputs.local_gpus else "as none is named",
        )
    options.assumed["gpus"] = f"{per_node * nodes} GPU(s), {why}; give another number with --gpus."
    return per_node * nodes, nodes


def _kind(config: TrlConfig) -> str:
    """accelerate's `distributed_type`; YAML reads an unquoted `NO` as false."""
    return config.options.get(config.key("distributed_type"), str).lower()


def read_sharding(config: TrlConfig) -> dict[str, Any]:
    """The trainer's strategy and offloads."""
    options = config.options
    options.spelling["trainer.strategy"] = config.key("accelerate_config")
    kind = _kind(config)
    if kind not in ("none", "no", "false", "multi_gpu", "deepspeed", "fsdp"):
        raise options.error(config.key("distributed_type"), "is not modelled; DDP, DeepSpeed and FSDP are.")
    stated = config.has("zero_stage") and (kind == "none" or config.has("deepspeed"))
    if kind == "deepspeed" or stated or options.get(config.key("use_deepspeed"), flag):
        return _deepspeed(config)
    argument = options.get(config.key("fsdp"), lambda value: str(value).lower().strip("[]'\""))
    if kind == "fsdp" or argument not in ("none", "false", "") or options.get(config.key("use_fsdp"), flag):
        return _fsdp(config, argument)
    if kind == "none":
        options.assumed["trainer.strategy"] = (
            "No DeepSpeed or FSDP configuration is given, so each GPU holds the whole model (DDP)."
        )
    return {"strategy": "ddp"}


def _deepspeed(config: TrlConfig) -> dict[str, Any]:
    options = config.options
    stage = options.get(config.key("zero_stage"), optional(whole))
    if stage is None:
        stage = 2
        options.assumed["trainer.strategy"] = "No ZeRO stage is given; accelerate takes 2."
    if stage not in range(4):
        raise options.error(config.key("zero_stage"), f"is {stage}, but must be 0, 1, 2 or 3.")
    optimizer, parameters = (
        options.take(f"trainer.{path}", config.key(name), optional(word)) is not None
        for path, name in (
            ("optimizer_offload", "offload_optimizer_device"),
            ("cpu_offload", "offload_param_device"),
        )
    )
    return {
        "strategy": f"zero{stage}" if stage else "ddp",
        "optimizer_offload": optimizer and stage > 0,
        "cpu_offload": parameters and optimizer and stage == 3,
    }


def _fsdp(config: TrlConfig, argument: str) -> dict[str, Any]:
    """`argument` is `TrainingArguments.fsdp`: true, or words such as `full_shard offload`."""
    options = config.options
    version = options.get(config.key("fsdp_version"), optional(whole))
    if version is None and argument not in ("none", "false", "") and config.release >= (1,):
        version = 2
        options.assumed["trainer.strategy"] = "No FSDP version is given; today's transformers takes 2."
    reshard = options.take("trainer.reshard_after_forward", config.key("fsdp_reshard_after_forward"), str)
    sharding = options.get(config.key("fsdp_sharding_strategy"), str)
    words = f"{argument} {reshard} {_BY_NUMBER.get(sharding, sharding)}".lower()
    if "no_shard" in words:
        return {"strategy": "ddp"}
    if "shard" in argument and "auto_wrap" not in argument and config.release < (1,):
        options.leave_out(config.key("fsdp"), "without auto_wrap the whole model is gathered at once.")
    if "hybrid" in words:
        options.assumed[HYBRID] = "Hybrid sharding: the model is counted as sharded over all the GPUs."
    offload = options.take("trainer.cpu_offload", config.key("fsdp_offload_params"), flag)
    return {
        "strategy": "fsdp2" if version == 2 else "fsdp",
        "reshard_after_forward": reshard.lower() != "false"
        and "grad_op" not in words
        and "zero2" not in words,
        "cpu_offload": offload or "offload" in argument,
    }
