"""From TRL's options to a job, and how accelerate spreads it over GPUs."""

import re
from typing import Any, NamedTuple

from vrambench.config.values import count, dtype, flag, is_set, number, optional, whole, word
from vrambench.frameworks.fields import length_cap, lora_targets, nodes_for
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.trl.config import LOADED, TOOL_IMAGES, TrlConfig, config_of
from vrambench.frameworks.trl.ppo import as_ppo
from vrambench.frameworks.trl.residents import with_residents
from vrambench.frameworks.vllm import with_engine_choice
from vrambench.spec import Job, Lengths, ModelShape, Rollout, Schedule, Trainer
from vrambench.spec.job import Dtype, Optimizer
from vrambench.spec.quantization import BaseFormat

USUAL_PROMPT = 512
_BATCHED_TOKENS = 4096  # `generation/vllm_generation.py`
_FOREACH_OPTIMIZERS = ("adamw_torch", "adamw_hf")
# Optimizers that hold no more than AdamW does.
_NO_LARGER = re.compile(
    r"^(?!.*(?:galore|apollo|anyprecision|grok)).*(?:adamw|lion|sgd|adafactor|adagrad|rmsprop)"
)
_PEFT_TARGETS = ("q_proj", "v_proj")
TOOLS = ("tools", "environment_factory", "max_tool_calling_iterations")
HYBRID = "option.hybrid_shard"  # on one node it is full sharding
# Older accelerate files give FSDP's `ShardingStrategy` by its number.
_BY_NUMBER = {"2": "shard_grad_op", "3": "no_shard", "4": "hybrid_shard", "5": "hybrid_shard_zero2"}


class BatchSizes(NamedTuple):
    """One GPU's micro-batch, and how many of them make an optimizer step and a generation."""

    micro_batch: int
    accumulation: int
    steps: int
    samples: int


def read(inputs: Inputs) -> tuple[Job, TrlConfig]:
    """The job, and the configuration with its record of how it was read."""
    config = config_of(inputs.settings, inputs.versions.trl)
    gpus, nodes = _read_cluster(config, inputs)
    batch, lengths = read_batch(config, gpus), _lengths(config, inputs)
    job = inputs.job(
        gpus,
        nodes,
        lengths=lengths,
        rollout=_rollout(config, batch, lengths),
        trainer=None if inputs.generation_only else _trainer(config, inputs.model, batch, gpus),
        schedule=Schedule() if inputs.generation_only else read_schedule(config),
    )
    job = with_residents(job, config.options, inputs.source.stored)
    if inputs.model.tower and config.options.value(TOOL_IMAGES, flag, False):
        job = job.changed({"rollout.turn_images": True})
    if config.trainer == "ppo":
        return as_ppo(job, config), config
    return with_engine_choice(job, inputs.source.environment, inputs.source.stored), config


def read_batch(config: TrlConfig, gpus: int) -> BatchSizes:
    """As `GRPOConfig.__post_init__`. A run configuration's `num_prompts` are those of one step."""
    options, key = config.options, config.key
    micro_batch = options.take("trainer.micro_batch", key("per_device_train_batch_size"), count)
    if config.trainer == "ppo":
        steps = options.take("trainer.batch_size", key("gradient_accumulation_steps"), count)
        return BatchSizes(micro_batch, steps, steps, 1)
    samples = options.take("rollout.samples", key("num_generations"), count)
    sized_by = options.latest(key("num_prompts"), key("generation_batch_size"), key("steps_per_generation"))
    if sized_by is None:
        steps = options.take("trainer.batch_size", key("gradient_accumulation_steps"), count)
    else:
        steps = options.take("trainer.batch_size", sized_by, count)
        if sized_by != key("steps_per_generation"):
            sequences = steps * (samples if sized_by == key("num_prompts") else 1)
            steps = -(-sequences // (micro_batch * gpus))
    whole_batch = sized_by == key("num_prompts") and not config.has("gradient_accumulation_steps")
    accumulation = steps if whole_batch else options.get(key("gradient_accumulation_steps"), count)
    return BatchSizes(micro_batch, accumulation, steps, samples)


def _lengths(config: TrlConfig, inputs: Inputs) -> Lengths:
    options, workload, key = config.options, inputs.workload, config.key("max_prompt_length")
    response = length_cap(options, "lengths.max_response", config.key("max_completion_length"), workload)
    if workload or config.has("max_prompt_length"):
        prompt = length_cap(options, "lengths.max_prompt", key, workload)
    else:
        room = _prompt_room(config, inputs)
        prompt = room or USUAL_PROMPT
        why = "what vLLM's context leaves beside a completion" if room else "a guess"
        if not room and options.defaults[key]:
            why = f"the default of {options.owner}"
        options.assumed["lengths.max_prompt"] = (
            f"Prompts are at most {prompt:,} tokens, {why}; give max_prompt_length=N or --lengths."
        )
    least = options.peek("generation_kwargs.min_new_tokens", whole, 0) or options.peek(
        "generation_kwargs.min_tokens", whole, 0
    )
    forced = least >= response or options.peek("generation_kwargs.ignore_eos", flag, False)
    return Lengths(
        prompt, response, workload.name if workload else None, forced_response=response if forced else None
    )


def _prompt_room(config: TrlConfig, inputs: Inputs) -> int:
    """By the file alone: an override of either length does not change the data."""
    if config.options.defaults["max_prompt_length"]:
        return 0
    filed = config_of(inputs.source, inputs.versions.trl) if inputs.overrides else config
    context = filed.options.peek(filed.key("vllm_max_model_length"), count, 0)
    return max(0, context - filed.options.peek(filed.key("max_completion_length"), count, context))


def _rollout(config: TrlConfig, batch: BatchSizes, lengths: Lengths) -> Rollout:
    options, key = config.options, config.key
    common: dict[str, Any] = {
        "samples": batch.samples,
        "temperature": options.take("rollout.temperature", key("temperature"), number),
        "load_format": "auto",
        "multi_turn": any(options.peek(name, is_set, options.has(name)) for name in TOOLS),
    }
    if config.trainer == "ppo":
        return Rollout("transformers", **common)
    if not options.take("rollout.engine", key("use_vllm"), flag):
        if not config.has("use_vllm"):
            options.assumed["rollout.engine"] = "use_vllm is not set, so transformers generates, not vLLM."
        return Rollout("transformers", max_num_seqs=batch.micro_batch * batch.steps, sleep=False, **common)
    mode = options.take("rollout.colocated", key("vllm_mode"), word)
    if mode not in ("colocate", "server"):
        raise options.error(key("vllm_mode"), f"is {mode!r:.40}, but must be colocate or server.")
    if mode == "server":
        return Rollout(colocated=False, sleep=False, **common)
    ways = options.take("rollout.tensor_parallel", key("vllm_tensor_parallel_size"), count)
    sequences = batch.micro_batch * ways * batch.steps
    context = options.take("rollout.max_model_len", key("vllm_max_model_length"), optional(count))
    if context is None and config.release < (0, 26):
        context = lengths.max_prompt + lengths.max_response
    elif context is None:
        options.assumed["rollout.max_model_len"] = (
            "vllm_max_model_length is not set, so vLLM needs KV cache for the model's full context."
        )
    return Rollout(
        utilization=options.take("rollout.utilization", key("vllm_gpu_memory_utilization"), number),
        tensor_parallel=ways,
        max_model_len=context,
        max_num_seqs=sequences,
        max_batched_tokens=min(_BATCHED_TOKENS, sequences * (context or _BATCHED_TOKENS)),
        sleep=options.take("rollout.sleep", key("vllm_enable_sleep_mode"), flag),
        **common,
    )


def _trainer(config: TrlConfig, model: ModelShape, batch: BatchSizes, gpus: int) -> Trainer:
    options, key = config.options, config.key
    master = options.take("trainer.master_dtype", key("dtype"), dtype)
    if not config.has("dtype"):
        options.assumed["trainer.master_dtype"] = (
            "dtype is not set, so the model is counted in float32, as transformers 4 loads it; transformers "
            "5 keeps the checkpoint's own."
            if config.options.has(LOADED)
            else "dtype is not set, so TRL loads the model in float32."
        )
    rank = _lora_rank(config)
    step = batch.micro_batch * gpus
    epochs = options.value(config.epochs[0], count, config.epochs[1])
    return Trainer(
        epochs=epochs if epochs > 1 else None,
        algorithm=config.trainer if config.trainer in ("rloo", "ppo") else "grpo",
        batch_size=-(-step * batch.steps // batch.samples),
        mini_batch_size=-(-step * batch.accumulation // batch.samples)
        if batch.accumulation < batch.steps
        else None,
        micro_batch=batch.micro_batch,
        reference=config.trainer == "ppo" or options.take("trainer.reference", key("beta"), number) != 0,
        lora_rank=rank,
        lora_targets=_targets(config, model) if rank else None,
        master_dtype=master,
        compute_dtype=_autocast(config) or master,
        optimizer=read_optimizer(config),
        paged_optimizer=options.get(key("optim"), word).startswith("paged_adamw"),
        base_format=_base_format(config),
        fused_optimizer=False if options.get(key("optim"), word) in _FOREACH_OPTIMIZERS else None,
        gradient_checkpointing=options.take(
            "trainer.gradient_checkpointing",
            key("gradient_checkpointing"),
            lambda on: on == "unsloth" or flag(on),
        ),
        remove_padding=False,
        fused_head=config.trainer not in ("rloo", "ppo")  # where Liger leaves the loss as it is
        and options.take("trainer.fused_head", key("use_liger_kernel"), flag),
        entropy_in_update=options.get(key("entropy_coef"), number) != 0
        or options.get(key("use_adaptive_entropy"), flag),
        **_read_sharding(config),
    )


def _base_format(config: TrlConfig) -> BaseFormat | None:
    """As `get_quantization_config`, in which 4 bits win."""
    options, key = config.options, config.key
    if options.take("trainer.base_format", key("load_in_4bit"), flag):
        return "4bit_nested" if options.peek(key("use_bnb_nested_quant"), flag, False) else "4bit"
    return "8bit" if options.get(key("load_in_8bit"), flag) else None


def rank_implies_lora(config: TrlConfig) -> bool:
    """TRL's own `lora_r` waits for `use_peft`; a run configuration's rank stands by itself."""
    return not config.has("use_peft") and config.key("lora_r") != "lora_r"


def _lora_rank(config: TrlConfig) -> int:
    options, key = config.options, config.key
    if rank_implies_lora(config) or options.get(key("use_peft"), flag):
        return options.take("trainer.lora_rank", key("lora_r"), whole)
    options.spelling["trainer.lora_rank"] = key("lora_r")
    if not config.has("use_peft"):
        unused = ", and lora_r has no effect" if config.has("lora_r") else ""
        options.assumed["trainer.lora_rank"] = f"use_peft is not set, so the whole model is trained{unused}."
    return 0


def _targets(config: TrlConfig, model: ModelShape) -> tuple[str, ...] | None:
    if config.has("lora_target_modules"):
        return lora_targets(config.options, config.key("lora_target_modules"), model)
    peft_default = not rank_implies_lora(config) or config.key("lora_r") == "peft_config.r"
    usual = peft_default and model.lora_parameters(1, ("q_proj",)) > 0
    taken = "q_proj and v_proj, as PEFT chooses" if usual else "every linear module"
    config.options.assumed["trainer.lora_targets"] = f"No LoRA targets are given; adapters are on {taken}."
    return _PEFT_TARGETS if usual else None


def _autocast(config: TrlConfig) -> Dtype | None:
    options = config.options
    if options.get(config.key("fp16"), flag):
        return "fp16"
    return (
        None if options.take("trainer.compute_dtype", config.key("bf16"), optional(flag)) is False else "bf16"
    )


def read_optimizer(config: TrlConfig) -> Optimizer:
    name = config.options.take("trainer.optimizer", config.key("optim"), word)
    if name.startswith("paged_adamw"):
        what = "its state is counted on the GPU, where it lies until the driver needs the room."
        config.options.note_saving(config.key("optim"), what)
    elif not name.startswith("adamw") or "4bit" in name:
        counted = "8-bit AdamW's" if "8bit" in name else "AdamW's"
        note = config.options.note_saving if _NO_LARGER.search(name) else config.options.leave_out
        note(config.key("optim"), f"its state is counted as {counted}, on the GPU.")
    return "adamw_8bit" if "8bit" in name else "adamw"


def read_schedule(config: TrlConfig) -> Schedule:
    options, key = config.options, config.key
    steps = options.peek(key("max_steps"), whole, -1)
    evaluates, saves = (
        options.peek(key(name), str, "steps").lower() not in ("no", "false")  # YAML reads `no` as false
        for name in ("eval_strategy", "save_strategy")
    )
    return Schedule(steps if steps > 0 else None, evaluates, saves)


def _read_cluster(config: TrlConfig, inputs: Inputs) -> tuple[int, int]:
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
    if per_node * nodes == 1 and not (visible or inputs.source.command or config.has("accelerate_config")):
        options.assumed["launch"] = (
            "No launch command or accelerate file is given, so one GPU is assumed; give "
            "accelerate_config=FILE, or --gpus."
        )
    return per_node * nodes, nodes


def _kind(config: TrlConfig) -> str:
    """accelerate's `distributed_type`; YAML reads an unquoted `NO` as false."""
    return config.options.get(config.key("distributed_type"), str).lower()


def _read_sharding(config: TrlConfig) -> dict[str, Any]:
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
