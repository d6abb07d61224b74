"""From Unsloth's arguments to a job."""

from dataclasses import replace
from typing import Any

from vrambench.catalog.registry import folder_name
from vrambench.catalog.unsloth import as_loaded, four_bit_format
from vrambench.catalog.versions import Release, release_of
from vrambench.config.options import Options
from vrambench.config.values import count, dtype, flag, is_set, module_names, number, optional, word
from vrambench.errors import InputError
from vrambench.frameworks.fields import length_cap, lora_targets, nodes_for
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.trl.reader import (
    USUAL_PROMPT,
    BatchSizes,
    read_batch,
    read_optimizer,
    read_schedule,
)
from vrambench.frameworks.trl.residents import with_residents
from vrambench.frameworks.unsloth.config import (
    GRPO,
    KEEPS_UTILIZATION,
    LOAD,
    LOADER,
    PEFT,
    STANDBY,
    SUPERVISED,
    VARIABLE,
    WHOLE_LENGTH,
    UnslothConfig,
    config_of,
)
from vrambench.memory.engines.unsloth import OFFLOADS_FROM_TOKENS, before_ampere, sizing, standby_utilization
from vrambench.memory.trainers.unsloth import HAND_WRITTEN
from vrambench.spec import Job, Lengths, ModelShape, Rollout, Trainer
from vrambench.spec.job import Dtype
from vrambench.spec.quantization import BaseFormat

ANY_MICRO_BATCH: Release = (2025, 11, 4)
_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
_OVERFLOW_FP16 = ("gemma3", "gemma4", "gpt_oss", "qwen3_5", "qwen3_moe", "glm4_moe")  # `FORCE_FLOAT32`
_PROMPT_SHARE = 16  # responses cost more than prompts, so a sum that is not split is nearly all response


def read(inputs: Inputs) -> tuple[Job, UnslothConfig]:
    """The job, and the configuration with its record of how it was read."""
    if inputs.generation_only:
        raise InputError("Unsloth has no job that only generates; use verl for that.")
    trl = release_of(inputs.versions.trl)
    config = config_of(inputs.settings, inputs.versions.of("unsloth"), inputs.versions.trl)
    options = config.options
    gpus, nodes = _cluster(options, inputs)
    name = inputs.named_model or options.peek(config.model_key, str, "").strip("'\"") or inputs.model.name
    stored = inputs.model.quantization
    keeps_format = stored and stored.method not in ("bitsandbytes", "fp8", "mxfp4")
    model = replace(as_loaded(inputs.model, name), quantization=stored if keeps_format else None)
    # From 2026.2 the MLP's names stand for the experts too, where PEFT alone would pass them over.
    model = replace(model, adaptable_experts=True) if model.experts and config.release >= (2026, 2) else model
    batch, lengths = _batch(config, gpus, trl), _lengths(config, inputs, trl)
    job = replace(inputs, model=model).job(
        gpus, nodes, lengths=lengths, rollout=Rollout(), schedule=read_schedule(config)
    )
    rank, weights = _lora_rank(options, inputs), _dtype(options, job)
    fp8 = options.get(LOAD + "load_in_fp8", is_set) or bool(stored and stored.method == "fp8")
    rollout = replace(_rollout(config, model, batch), dtype="fp16" if weights == "fp16" else "bf16")
    trainer = replace(
        _trainer(config, model, batch, gpus, rank),
        base_format=_base_format(options, name) if rank and not (fp8 or keeps_format) else None,
        **_precision(options, model, weights, rank),
    )
    rollout = replace(rollout, quantization="fp8") if fp8 and rank else rollout
    earlier = inputs.source.stored.at("trainer.supervised_tokens") if inputs.source.stored else None
    if options.has(SUPERVISED):
        earlier = options.get(SUPERVISED, count) * options.get(LOAD + "max_seq_length", count)
    job = replace(job, trainer=replace(trainer, supervised_tokens=earlier), rollout=rollout)
    if rollout.engine == "vllm":
        _note_sizing(job, options)
    return _with_rewards(job, options, inputs.source.stored), config


def _with_rewards(job: Job, options: Options, stored: Job | None) -> Job:
    """Unsloth does not load them, so they are in float32 unless the script gives each another dtype."""
    job = with_residents(job, options, stored)
    if stored or not job.residents:
        return job
    stated = [options.value(key, dtype, "fp32") for key in options.given if key.endswith(".reward_dtype")]
    own: Dtype = "fp16" if len(stated) == len(job.residents) and "fp32" not in stated else "fp32"
    return replace(job, residents=tuple(replace(each, dtype=own) for each in job.residents))


def _cluster(options: Options, inputs: Inputs) -> tuple[int, int]:
    """One GPU unless a launcher starts more processes, however many the machine has."""
    options.spelling |= {"gpus": "num_processes", "nodes": "num_machines"}
    if inputs.gpus is not None and not options.overridden("num_processes"):
        return inputs.gpus, nodes_for(inputs.gpus, None)
    nodes = options.get("num_machines", count)
    if options.has("num_processes"):
        return options.get("num_processes", count), nodes
    return options.get("nproc_per_node", count) * nodes, nodes


def _batch(config: UnslothConfig, gpus: int, trl: Release) -> BatchSizes:
    """Where the batch holds no whole groups, Unsloth makes the micro-batch one group."""
    batch, options = read_batch(config, gpus), config.options
    key = config.key("per_device_train_batch_size")
    stated = config.has("steps_per_generation") or config.has("generation_batch_size")
    if config.release >= ANY_MICRO_BATCH and trl >= (0, 18):
        fits = stated or batch.micro_batch * batch.accumulation * gpus % batch.samples == 0
    else:
        fits = batch.micro_batch % batch.samples == 0
    if fits:
        return batch
    options.assumed["trainer.micro_batch"] = (
        f"Unsloth changes per_device_train_batch_size from {batch.micro_batch} to num_generations, "
        f"{batch.samples}, so that a batch holds whole groups."
    )
    options.spelling["trainer.micro_batch"] = key
    if config.has("generation_batch_size"):
        batch = batch._replace(steps=-(-batch.micro_batch * batch.steps // batch.samples))
    return batch._replace(micro_batch=batch.samples)


def _lengths(config: UnslothConfig, inputs: Inputs, trl: Release) -> Lengths:
    options, workload = config.options, inputs.workload
    keys = prompt_key, response_key = config.key("max_prompt_length"), config.key("max_completion_length")
    unknown = [key for key in keys if key in options.given and options.given[key].unknown]
    options.spelling |= {"lengths.max_prompt": prompt_key, "lengths.max_response": response_key}
    name = workload.name if workload else None
    if options.has(WHOLE_LENGTH) and unknown:
        total = options.get(WHOLE_LENGTH, count)
        prompt = options.value(prompt_key, count, 0) if options.has(prompt_key) else 0
        response = options.value(response_key, count, 0)
        prompt = prompt or (max(1, total - response) if response else -(-total // _PROMPT_SHARE))
        # A prompt cap that the code states is not what it subtracts.
        apart = options.has(prompt_key) and prompt_key not in unknown and not options.overridden(prompt_key)
        response = response or max(1, total - prompt * (not apart))
        options.assumed["lengths.max_response"] = (
            f"The length caps depend on the data ({options.given[unknown[-1]].place}) and are cut from "
            f"{total:,} tokens. They are taken as {prompt:,} and {response:,}; give max_prompt_length=N for "
            "another split."
        )
        return Lengths(prompt, response, name)
    if response_key in options.given and not options.has(response_key):
        raise options.error(response_key, "is None, so nothing caps a completion; give it a number.")
    response = length_cap(options, "lengths.max_response", response_key, workload)
    if workload or options.has(prompt_key):
        return Lengths(length_cap(options, "lengths.max_prompt", prompt_key, workload), response, name)
    # By the file alone: an override of either length does not change the data.
    filed = config_of(inputs.source, None, inputs.versions.trl).options
    room = filed.value(LOAD + "max_seq_length", count, 0) - filed.value(response_key, count, response)
    capped = trl < (0, 26) and prompt_key not in options.given
    prompt = min(room, USUAL_PROMPT) if capped and room > 0 else room if room > 0 else USUAL_PROMPT
    why = "what max_seq_length leaves beside a completion" if prompt == room else "TRL's usual cap"
    options.assumed["lengths.max_prompt"] = (
        f"Prompts are at most {prompt:,} tokens, {why}; give max_prompt_length=N or --lengths."
    )
    return Lengths(prompt, response, name)


def _lora_rank(options: Options, inputs: Inputs) -> int:
    options.spelling["trainer.lora_rank"] = PEFT + "r"
    if options.get(LOAD + "full_finetuning", flag):
        return 0
    if inputs.source.from_code and not any(key.startswith(PEFT) for key in options.given):
        raise InputError(
            f"{inputs.source.name} does not call get_peft_model, so what is trained is not known. Give "
            f"{PEFT}r=RANK for adapters, or {LOAD}full_finetuning=True."
        )
    return options.take("trainer.lora_rank", PEFT + "r", count)


def _dtype(options: Options, job: Job) -> Dtype:
    """That of the weights as they are loaded. A card without bfloat16 gets float16 in its place."""
    asked = options.get(LOAD + "dtype", optional(dtype)) or "bf16"
    return "fp16" if asked == "bf16" and before_ampere(job) else asked


def _precision(options: Options, model: ModelShape, weights: Dtype, rank: int) -> dict[str, Any]:
    """Full fine-tuning keeps float32 weights, except in bfloat16. Some models overflow float16."""
    upcast = not rank and (weights == "fp16" or options.get(LOAD + "float32_mixed_precision", flag))
    overflows = weights == "fp16" and model.model_type.startswith(_OVERFLOW_FP16)
    if overflows:
        note = f"{model.model_type} overflows float16, so Unsloth computes in float32."
        options.assumed["trainer.compute_dtype"] = note
    return {"master_dtype": "fp32" if upcast else weights, "compute_dtype": "fp32" if overflows else weights}


def _base_format(options: Options, name: str) -> BaseFormat | None:
    def is_on(argument: str) -> bool:
        return options.get(LOAD + argument, flag) or options.value(
            f"{LOAD}quantization_config.{argument}", flag, False
        )

    if is_on("load_in_16bit") or folder_name(name).lower().endswith("-bf16"):
        return None
    if is_on("load_in_8bit"):
        return "8bit"
    if not (options.take("trainer.base_format", LOAD + "load_in_4bit", flag) or is_on("load_in_4bit")):
        return None
    exact = options.get(LOAD + "use_exact_model_name", flag) and not name.lower().endswith("-bnb-4bit")
    if exact or four_bit_format(name) == "4bit_nested":
        return "4bit_nested"
    options.assumed["model.checkpoint"] = (
        "Unsloth loads the -unsloth-bnb-4bit copy, which keeps some modules in 16 bits; its layers are "
        "counted at 5 bits a weight."
    )
    return "4bit_dynamic"


def _rollout(config: UnslothConfig, model: ModelShape, batch: BatchSizes) -> Rollout:
    options, text_only = config.options, config.options.get(LOADER, str) == "FastLanguageModel"
    temperature = options.take("rollout.temperature", config.key("temperature"), number)
    common = Rollout(samples=batch.samples, temperature=temperature, load_format="auto", sleep=False)
    served = options.take("rollout.engine", LOAD + "fast_inference", flag)
    if served and config.release < (2025, 9) and not _is_hand_written(model):
        served = False
        options.assumed["rollout.engine"] = f"{options.owner} ignores fast_inference for {model.model_type}."
    if not served:
        limit = 0 if text_only and model.tower else None
        sequences = batch.micro_batch * batch.steps
        return replace(
            common, engine="transformers", max_num_seqs=sequences, image_limit=limit, video_limit=limit
        )
    standby = options.take("rollout.sleep", STANDBY, is_set) and config.release >= (2025, 6)
    keeps = options.get(KEEPS_UTILIZATION, is_set) and config.release >= (2025, 11, 6)
    forced = options.value(f"{VARIABLE}UNSLOTH_VLLM_STANDBY_VISION", is_set, False)
    if standby and model.tower and config.release >= (2026, 6) and not forced:
        standby = False
        options.assumed["rollout.sleep"] = "Unsloth turns standby off for a model with a vision tower."
    return replace(
        common,
        utilization=options.take("rollout.utilization", LOAD + "gpu_memory_utilization", number),
        max_model_len=options.take("rollout.max_model_len", LOAD + "max_seq_length", count),
        max_lora_rank=options.take("rollout.max_lora_rank", LOAD + "max_lora_rank", count),
        max_num_seqs=options.get(LOAD + "max_num_seqs", count),
        enforce_eager=options.take("rollout.enforce_eager", LOAD + "enforce_eager", flag),
        kv_cache_dtype="fp8" if options.get(LOAD + "float8_kv_cache", flag) else "auto",
        sleep=standby,
        keeps_utilization=standby and keeps,
        image_limit=1 if model.tower else None,
        video_limit=0 if model.tower else None,
    )


def _note_sizing(job: Job, options: Options) -> None:
    size, rollout = sizing(job), job.rollout
    share = f"{standby_utilization(job):.3g} of what is free"
    if standby_utilization(job) != rollout.utilization:
        share += f", which standby puts in the place of gpu_memory_utilization={rollout.utilization:g}"
    options.assumed["rollout.sizing"] = (
        f"Unsloth gives vLLM {size.utilization:.1%} of the card ({share}) and "
        f"{size.sequences} sequence(s) at once."
    )
    if size.context < (rollout.max_model_len or 0):
        options.assumed["rollout.context"] = (
            f"By its own estimate of the KV cache, Unsloth cuts vLLM's context from "
            f"{rollout.max_model_len:,} to {size.context:,} tokens, and responses end there."
        )


def _is_hand_written(model: ModelShape) -> bool:
    as_llama = model.model_type == "phi3" and not model.fused_projections
    return (model.model_type in HAND_WRITTEN or as_llama) and not model.tower


def _checkpointing(value: Any) -> str | bool:
    return "unsloth" if str(value).strip().lower() == "unsloth" else flag(value)


def checkpointing_key(rank: int) -> str:
    """`get_peft_model` has the last word, where it is called."""
    return (PEFT if rank else LOAD) + "use_gradient_checkpointing"


def _trainer(config: UnslothConfig, model: ModelShape, batch: BatchSizes, gpus: int, rank: int) -> Trainer:
    options, release, step = config.options, config.release, batch.micro_batch * gpus
    saving = options.take("trainer.gradient_checkpointing", checkpointing_key(rank), _checkpointing)
    if config.has("gradient_checkpointing") and not options.get(GRPO + "gradient_checkpointing", flag):
        saving = False
    short = release >= (2026, 2) and options.peek(LOAD + "max_seq_length", count, 2048) < OFFLOADS_FROM_TOKENS
    optimizer, name = read_optimizer(config), options.get(GRPO + "optim", word)
    reference = options.take("trainer.reference", GRPO + "beta", optional(number)) != 0
    if release >= (2026, 9, 14) and not config.has("beta"):
        reference = options.get(GRPO + "loss_type", word) not in ("dapo", "dr_grpo")
    # From 2025.7 a pass without gradients takes a GPU's whole generation batch at once.
    at_once = batch.micro_batch * batch.steps if release >= (2025, 7) else None
    epochs = options.get(GRPO + "num_iterations", count)
    off_policy = batch.accumulation % (batch.steps * epochs)
    corrected = options.value(GRPO + "vllm_importance_sampling_correction", flag, False)
    own_layers = options.get(LOADER, str) == "FastLanguageModel" and _is_hand_written(model)
    own_layers = own_layers and not options.get(LOAD + "load_in_8bit", flag)
    targets = _targets(options, model) if rank else None
    fuses = rank and not options.peek(PEFT + "lora_dropout", number, 1.0) and {*_MLP} <= {*(targets or _MLP)}
    offloads = options.peek(LOAD + "offload_embedding", flag, False) and release >= (2025, 9)
    return Trainer(
        batch_size=-(-step * batch.steps // batch.samples),
        mini_batch_size=-(-step * batch.accumulation // batch.samples)
        if batch.accumulation < batch.steps
        else None,
        micro_batch=batch.micro_batch,
        logprob_micro_batch=at_once if off_policy or corrected else None,
        reference=reference,
        reference_micro_batch=at_once if reference else None,
        lora_rank=rank,
        lora_targets=targets,
        strategy="unsloth",
        optimizer=optimizer,
        paged_optimizer=name.startswith("paged_adamw"),
        fused_optimizer=False if name in ("adamw_torch", "adamw_hf") else None,
        gradient_checkpointing=bool(saving),
        activation_offload=saving == "unsloth" and not short,
        remove_padding=False,
        epochs=epochs if epochs > 1 else None,
        frozen_tower=bool(rank and model.tower) and not options.get(PEFT + "finetune_vision_layers", flag),
        fused_layers=bool(own_layers and fuses),
        embedding_offload=bool(offloads and rank and not own_layers and not model.tied_embeddings)
        and not options.get(LOAD + "fast_inference", flag),
    )


def _targets(options: Options, model: ModelShape) -> tuple[str, ...] | None:
    """Unsloth's usual seven are named for every model, and those that it lacks are passed over."""
    key = PEFT + "target_modules"
    named = options.take("trainer.lora_targets", key, optional(module_names))
    if named is None:
        parts = [options.get(f"{PEFT}finetune_{part}_modules", flag) for part in ("attention", "mlp")]
        if all(parts):
            return None
        named = _ATTENTION * parts[0] + _MLP * parts[1]
    elif not {*named} <= {*_ATTENTION, *_MLP}:
        return lora_targets(options, key, model)
    if model.model_type == "gpt_oss":  # one adapter serves its fused gate and up
        named = tuple(dict.fromkeys(name.replace("up_", "gate_") for name in named))
    return tuple(name for name in named if model.lora_parameters(1, (name,))) or None
