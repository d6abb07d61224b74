"""From ms-swift's options to a job."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vrambench.config.options import Options
from vrambench.config.values import count, dtype, flag, number, optional, whole, word
from vrambench.errors import VrambenchError
from vrambench.frameworks.fields import length_cap, lora_targets, model_at
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.swift import ppo, ray
from vrambench.frameworks.swift.batches import Sequences, read_processes, sequences_of
from vrambench.frameworks.swift.config import SwiftConfig, config_of
from vrambench.frameworks.swift.megatron import read_megatron
from vrambench.frameworks.swift.passed_on import passed_on
from vrambench.frameworks.trl.reader import USUAL_PROMPT
from vrambench.frameworks.trl.residents import SERVER, with_residents
from vrambench.frameworks.vllm import with_engine_choice
from vrambench.spec import Job, Lengths, ModelShape, Rollout, Schedule, Trainer
from vrambench.spec.job import Dtype, Resident
from vrambench.spec.quantization import BaseFormat

BATCHED_TOKENS = 2048  # vLLM's default for an engine that is built directly, as ms-swift builds it
ENGINE = "vllm_engine_kwargs."
_BUCKET_MIB = 512  # SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE
_TURNS = ("multi_turn_scheduler", "multi_turn_func", "gym_env", "use_gym_env")


def read(inputs: Inputs) -> tuple[Job, SwiftConfig]:
    """The job, and the configuration with its record of how it was read."""
    config = config_of(inputs.settings, inputs.versions.of("swift"))
    options, stored = config.options, inputs.source.stored
    _check_kind(options, whole_launch=inputs.source.command is not None)
    gpus, nodes = read_processes(options, inputs)
    sequences = sequences_of(options, config.release, gpus)
    rollout = _rollout(config, inputs.model, sequences.generated // gpus)
    trainer = None if inputs.generation_only else _trainer(config, inputs, sequences, rollout.samples)
    job = inputs.job(
        gpus,
        nodes,
        lengths=_lengths(config, inputs, rollout),
        rollout=rollout if trainer else replace(rollout, offloads_model=False, offloads_optimizer=False),
        trainer=trainer,
        schedule=_schedule(config) if trainer else Schedule(),
    )
    job = with_residents(job, options, stored and replace(stored, residents=_of_role(stored, "reward")))
    if config.on_ray and not job.rollout.colocated and options.has(ray.ROLLOUT_GPUS):
        job = job.changed({"rollout.pool_gpus": options.get(ray.ROLLOUT_GPUS, count)})
    if trainer and (teachers := tuple(_teachers(options, job, trainer)) or _of_role(stored, "teacher")):
        job = replace(job, residents=(*(job.residents or ()), *teachers))
    job = (
        ppo.as_ppo(job, options)
        if ppo.is_ppo(options)
        else with_engine_choice(job, options.environment, stored)
    )
    return job, replace(config, accumulated=sequences.accumulated)


def _of_role(stored: Job | None, role: str) -> tuple[Resident, ...]:
    return tuple(each for each in (stored and stored.residents) or () if each.role == role)


def _check_kind(options: Options, whole_launch: bool) -> None:
    kind = options.get("rlhf_type", optional(word))
    if kind not in (None, "grpo", "ppo"):
        raise options.error(
            "rlhf_type", f"is {kind!r:.40}, which is not modelled; of ms-swift's, grpo and ppo are."
        )
    if kind is None:
        options.assumed["trainer.algorithm"] = "rlhf_type is not given, and is taken as grpo."
    if kind is None and whole_launch:
        raise options.error(
            "rlhf_type", "is not given, so ms-swift runs DPO, which is not modelled; grpo and ppo are."
        )


def _dtype(options: Options) -> Dtype:
    return options.take("trainer.master_dtype", "torch_dtype", optional(dtype)) or "bf16"


def _rollout(config: SwiftConfig, model: ModelShape, per_gpu: int) -> Rollout:
    options = config.options
    if ppo.is_ppo(options):
        temperature = options.take("rollout.temperature", "temperature", number)
        return Rollout("transformers", sleep=False, temperature=temperature)
    common: dict[str, Any] = {
        "samples": options.take("rollout.samples", "num_generations", count),
        "temperature": options.take("rollout.temperature", "temperature", number),
        "multi_turn": any(
            options.value(p + key, str, "false").lower() != "false" for key in _TURNS for p in ("", SERVER)
        ),
        "load_format": "auto",
    }
    if not options.take("rollout.engine", "use_vllm", flag):
        return Rollout("transformers", max_num_seqs=max(1, per_gpu), sleep=False, **common)
    mode = options.take("rollout.colocated", "vllm_mode", optional(word))
    if mode not in (None, "colocate", "server"):
        raise options.error("vllm_mode", f"is {mode!r:.40}, but must be colocate or server.")
    # Before 3.12, a server's address decided the mode.
    addressed = options.has("vllm_server_host") or options.has("vllm_server_base_url")
    served = mode == "server" or (addressed and (mode is None or config.release < (3, 12)))
    prefix = SERVER if served else "vllm_"
    extra = prefix + "engine_kwargs."
    groups = options.take("rollout.sync_groups", "move_model_batches", optional(count))
    common |= {
        "max_batched_tokens": options.value(extra + "max_num_batched_tokens", count, BATCHED_TOKENS),
        "kv_cache_dtype": "fp8"
        if options.value(extra + "kv_cache_dtype", str, "").startswith("fp8")
        else "auto",
        "dtype": _dtype(options),
        "prefix_caching": not model.recurrent_layers
        or options.value(prefix + "enable_prefix_caching", flag, True),
        "sync_groups": groups or 1,
        "routing_replay": bool(model.experts) and options.value("router_replay_mode", word, "") == "r3",
    }
    for kind in ("image", "video") if model.tower else ():
        if options.has(key := f"{prefix}limit_mm_per_prompt.{kind}"):
            common[f"{kind}_limit"] = max(0, options.get(key, whole))
    if served or config.on_ray:
        name = "SWIFT_RAY_WEIGHT_BUCKET_MB" if config.on_ray else "SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE"
        common |= {
            "own_process": config.on_ray,
            "bucket_mib": ray.BUCKET_MIB if config.on_ray else _BUCKET_MIB,
        }
        with suppress(ValueError):
            common["bucket_mib"] = count(options.environment.get(name))
    if served:
        limit = options.value(SERVER + "max_num_seqs", count, 256)
        overlapped = options.take("rollout.overlapped", "async_generate", flag)
        return Rollout(colocated=False, sleep=False, max_num_seqs=limit, overlapped=overlapped, **common)
    ways = options.take("rollout.tensor_parallel", config.key("vllm_tensor_parallel_size"), count)
    level = options.take("rollout.sleep", "sleep_level", _sleep_level)
    stated = options.get("vllm_max_num_seqs", optional(count)) if config.release >= (3, 11) else None
    limit = stated or max(1, per_gpu * ways)
    context = options.take("rollout.max_model_len", "vllm_max_model_len", optional(count))
    if context is None:
        options.assumed["rollout.max_model_len"] = (
            "vllm_max_model_len is not set, so vLLM needs KV cache for the model's full context."
        )
    return Rollout(
        utilization=options.take("rollout.utilization", "vllm_gpu_memory_utilization", number),
        tensor_parallel=ways,
        max_model_len=context,
        max_num_seqs=limit,
        enforce_eager=options.take("rollout.enforce_eager", "vllm_enforce_eager", flag),
        sleep=level > 0,
        sleep_level=2 if level == 2 else None,
        offloads_model=options.take("rollout.offloads_model", "offload_model", flag),
        offloads_optimizer=options.take("rollout.offloads_optimizer", "offload_optimizer", flag)
        or config.on_ray,
        **common,
    )


def _sleep_level(value: Any) -> int:
    if (level := whole(value)) not in range(3):
        raise ValueError("0, 1 or 2")
    return level


def _lengths(config: SwiftConfig, inputs: Inputs, rollout: Rollout) -> Lengths:
    """`max_length` truncates the prompt, and vLLM's context bounds the whole sequence."""
    options, workload = config.options, inputs.workload
    response = length_cap(options, "lengths.max_response", config.key("max_completion_length"), workload)
    context = rollout.max_model_len
    if not rollout.colocated and options.has(SERVER + "max_model_len"):
        context = options.get(SERVER + "max_model_len", count)
    cap = options.take("lengths.max_prompt", "max_length", optional(count))
    if (
        cap == inputs.model.max_positions and "swift_version" in options.given
    ):  # its default, as a run saves it
        cap = None
    room = context - response if context and context > response and not rollout.multi_turn else None
    prompt = min(filter(None, (cap, room)), default=0)
    if cap is None and workload:
        prompt = workload.max_prompt
    elif not prompt:
        prompt = USUAL_PROMPT + _image_tokens(options, inputs.model)
    if context and room is None and not inputs.source.stored:
        # The response may take all that the shortest prompt leaves.
        prompt = min(
            prompt, max(1, context // 2) if rollout.multi_turn else USUAL_PROMPT, max(1, context - 1)
        )
        response = max(1, context - prompt) if rollout.multi_turn else min(response, context)
    elif rollout.multi_turn and not inputs.source.stored:
        response *= options.get("max_turns", optional(count)) or options.value(SERVER + "max_turns", count, 1)
        context_key = "vllm_max_model_len" if rollout.colocated else SERVER + "max_model_len"
        options.unmodelled.append(
            "multi_turn_scheduler=unbounded: what the turns add besides their completions is not counted. "
            f"Give {context_key}, which bounds a whole conversation."
        )
    if prompt != cap and not (cap is None and workload):
        why = "what vLLM's context leaves beside a completion" if context else "a guess"
        options.assumed["lengths.max_prompt"] = (
            f"Prompts are at most {prompt:,} tokens, {why}; give max_length=N or --lengths."
        )
    return Lengths(prompt, response, workload.name if workload else None)


def _image_tokens(options: Options, model: ModelShape) -> int:
    """Those of one image, where an option or a variable of its templates bounds them."""
    if (tower := model.tower) is None:
        return 0
    bounds = [options.value("max_pixels", count, 0) // tower.token_pixels] if tower.token_pixels else []
    for name, area in (("MAX_PIXELS", tower.token_pixels), ("IMAGE_MAX_TOKEN_NUM", 1)):
        with suppress(ValueError):
            bounds += [count(options.environment.get(name)) // area] if area else []
    return min(tower.image_tokens, min(filter(None, bounds), default=0))


def _trainer(config: SwiftConfig, inputs: Inputs, sequences: Sequences, samples: int) -> Trainer:
    options, model, master = config.options, inputs.model, _dtype(config.options)
    tuner = options.take("trainer.lora_rank", key := config.key("tuner_type"), word)
    if tuner not in ("lora", "full"):
        options.leave_out(key, "it is counted as plain LoRA.")
    rank = 0 if tuner == "full" else options.get("lora_rank", count)
    bf16 = options.get("bf16", optional(flag))
    own = read_megatron(options, model) if config.megatron else _transformers(config, inputs)
    # Megatron builds the reference of a full fine-tuning whatever beta is.
    reference = options.take("trainer.reference", "beta", number) != 0 or (config.megatron and not rank)
    return Trainer(
        batch_size=-(-sequences.generated // samples),
        mini_batch_size=-(-sequences.accumulated // samples)
        if sequences.accumulated < sequences.generated
        else None,
        micro_batch=sequences.micro_batch,
        reference=reference,
        reference_model=_reference(config, inputs) if reference and not rank else None,
        lora_rank=rank,
        lora_targets=lora_targets(options, "target_modules", model) if rank else None,
        lora_merge=not options.take("trainer.lora_merge", "vllm_enable_lora", flag),
        master_dtype=master,
        compute_dtype="bf16" if bf16 or (master == "bf16" and not options.get("fp16", flag)) else "fp16",
        remove_padding=options.take("trainer.remove_padding", "padding_free", flag),
        entropy_in_update=options.get("log_entropy", flag) or options.get("top_entropy_quantile", number) < 1,
        frozen_tower=bool(model.tower)
        and all(options.get(each, flag) for each in ("freeze_vit", "freeze_aligner")),
        epochs=epochs if (epochs := options.value("num_iterations", count, 1)) > 1 else None,
        **own,
    )


def _transformers(config: SwiftConfig, inputs: Inputs) -> dict[str, Any]:
    options = config.options
    return passed_on(config, inputs) | {
        "gradient_checkpointing": options.take(
            "trainer.gradient_checkpointing", "gradient_checkpointing", flag
        ),
        "sequence_parallel": options.take("trainer.sequence_parallel", "sequence_parallel_size", count),
        "fused_head": options.take("trainer.fused_head", "use_liger_kernel", flag),
        "base_format": _base_format(options),
    }


def _base_format(options: Options) -> BaseFormat | None:
    method = options.take("trainer.base_format", "quant_method", optional(word))
    if method != "bnb":
        if method:
            options.leave_out(
                "quant_method", "of the ways to quantise a base, only bitsandbytes' are modelled."
            )
        return None
    if (bits := options.get("quant_bits", whole)) not in (4, 8):
        raise options.error("quant_bits", f"is {bits}, but must be 4 or 8 with bnb.")
    return (
        "8bit" if bits == 8 else "4bit_nested" if options.get("bnb_4bit_use_double_quant", flag) else "4bit"
    )


def _other_model(options: Options, key: str, what: str) -> ModelShape | None:
    """The model that an option names, unless that is the policy's or cannot be looked up."""
    if not options.has(key) or options.peek(key, str, key) == options.peek("model", str, ""):
        return None
    try:
        return model_at(options, key)[0]
    except VrambenchError:
        options.leave_out(key, f"{what} Name a known model, or a folder with its config.json.")
        return None


def _reference(config: SwiftConfig, inputs: Inputs) -> ModelShape | None:
    stored = inputs.source.stored
    kept: ModelShape | None = stored.at("trainer.reference_model") if stored else None
    return _other_model(config.options, "ref_model", "the reference is counted at the policy's size.") or kept


def _teachers(options: Options, job: Job, trainer: Trainer) -> Iterator[Resident]:
    """It scores the policy's micro-batches. Under LoRA, the policy's own base serves without a copy."""
    if not options.has("teacher_model"):
        return
    other = _other_model(options, "teacher_model", "a teacher's memory is not counted.")
    if other is None and (
        trainer.lora_rank or options.peek("teacher_model", str, "") != options.peek("model", str, "")
    ):
        return
    layout = options.value("teacher_deepspeed", str, "zero3")
    sharded = layout.startswith("zero3") and (options.has("teacher_deepspeed") or trainer.strategy == "zero3")
    if trainer.model_parallel > 1 or trainer.strategy.startswith("fsdp"):
        options.note_saving("teacher_model", "the teacher is counted whole on each GPU.")
    yield Resident(
        "teacher",
        other or job.model,
        placement="sharded" if sharded and not trainer.megatron else "whole",
        dtype=trainer.master_dtype,
        micro_batch=trainer.micro_batch,
        sequence_parallel=trainer.sequence_parallel,
    )


def _schedule(config: SwiftConfig) -> Schedule:
    """It evaluates as often as it saves, if it has data for that."""
    options = config.options
    steps = options.value("train_iters" if config.megatron else "max_steps", whole, -1)
    saves = options.peek("save_strategy", str, "steps").lower() not in ("no", "false")  # YAML's `no` is false
    evaluates = options.value("eval_strategy", str, str(saves)).lower() not in ("no", "false")
    has_data = options.has("val_dataset") or options.peek("split_dataset_ratio", number, 1.0) > 0
    return Schedule(steps if steps > 0 else None, evaluates and has_data, saves)
