"""From verl's options to a job: its GPUs, lengths, rollout and schedule."""

from typing import Any

from vrambench.config.options import Options
from vrambench.config.values import count, counts, dtype, flag, number, optional, whole, word
from vrambench.frameworks.cluster import read_cluster
from vrambench.frameworks.fields import length_cap
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.verl import sglang
from vrambench.frameworks.verl.actor import read_trainer
from vrambench.frameworks.verl.config import VerlConfig, config_of, is_streamed
from vrambench.frameworks.verl.defaults import MODEL, VLLM
from vrambench.frameworks.verl.megatron import with_megatron
from vrambench.frameworks.verl.multimodal import with_inputs
from vrambench.frameworks.verl.qat import with_qat
from vrambench.frameworks.verl.residents import with_residents
from vrambench.frameworks.verl.routing import read_routing
from vrambench.frameworks.verl.turns import with_turns
from vrambench.frameworks.vllm import with_engine_choice
from vrambench.memory.behaviour import behaviour_of
from vrambench.spec import Job, Lengths, Rollout, Schedule

# The rollout's fields that are one option each: verl's name, vLLM's where it differs, and how to read it.
PLAIN: dict[str, tuple[str, str | None, Any]] = {
    "utilization": ("gpu_memory_utilization", None, number),
    "tensor_parallel": ("tensor_model_parallel_size", "tensor_parallel_size", count),
    "max_model_len": ("max_model_len", None, optional(count)),
    "max_num_seqs": ("max_num_seqs", None, count),
    "max_batched_tokens": ("max_num_batched_tokens", None, count),
    "enforce_eager": ("enforce_eager", None, flag),
    "graph_sizes": (
        "cudagraph_capture_sizes",
        "compilation_config.cudagraph_capture_sizes",
        optional(counts),
    ),
    "sleep": ("free_cache_engine", None, flag),
    "load_format": ("load_format", None, word),
    "layered_summon": ("layered_summon", None, flag),
    "bucket_mib": ("checkpoint_engine.update_weights_bucket_megabytes", None, count),
    "dtype": ("dtype", None, dtype),
    "kv_cache_dtype": (VLLM + "kv_cache_dtype", None, word),
    "kv_cache_bytes": (VLLM + "kv_cache_memory_bytes", None, optional(count)),
    "temperature": ("temperature", None, number),
}
# Megatron's workers nest it.
POSITIONS = tuple(f"{MODEL}override_config.{part}max_position_embeddings" for part in ("", "model_config."))
_SEPARATE_ENTRIES = ("fully_async", "one_step_off")


def read(inputs: Inputs) -> tuple[Job, VerlConfig]:
    """The job, and the configuration with its record of how it was read."""
    config = config_of(inputs.settings, inputs.versions.verl)
    gpus, nodes = read_cluster(config.options, inputs)
    lengths = _read_lengths(config, inputs)
    trains = not (
        inputs.generation_only or config.generation_file or "main_generation" in inputs.source.entry
    )
    job = inputs.job(
        gpus,
        nodes,
        lengths=lengths,
        rollout=_read_rollout(config, inputs, lengths, gpus),
        trainer=read_trainer(config, inputs.model, gpus) if trains else None,
        schedule=_schedule(config.options) if trains else Schedule(),
    )
    if job.rollout.engine == "sglang":
        job = sglang.as_launched(job, config)
    if config.megatron and job.trainer:
        job = job.changed({"trainer": with_megatron(config, job.trainer, job.gpus)})
    job = with_qat(with_inputs(job, config), config)
    _note_deferred_sync(job, config)
    job = with_residents(with_turns(job, config), config, inputs.source.entry)
    return with_engine_choice(job, config.options.environment, inputs.source.stored), config


def _note_deferred_sync(job: Job, config: VerlConfig) -> None:
    """No option of 0.9.0 turns it off, so no plan can."""
    trainer, defers = job.trainer, job.gpus > 1 and behaviour_of(job).defers_gradient_sync
    if trainer and not (trainer.megatron or trainer.lora_rank) and defers:
        config.options.assumed["option.deferred_sync"] = (
            f"Between micro-batches, {config.options.owner} keeps every gradient whole on each GPU: "
            f"up to {4 * job.model.parameters / 2**30:,.0f} GiB. verl 0.9.1 does not."
        )


def _schedule(options: Options) -> Schedule:
    """What cannot be known is taken to happen."""
    steps = options.peek("trainer.total_training_steps", optional(whole), None)
    return Schedule(
        steps=steps if steps and steps > 0 else None,
        validation=options.peek("trainer.val_before_train", flag, True)
        or options.peek("trainer.test_freq", whole, 1) > 0,
        checkpoint=options.peek("trainer.save_freq", whole, 1) > 0,
    )


def _read_lengths(config: VerlConfig, inputs: Inputs) -> Lengths:
    """The caps. With `ignore_eos`, every response runs to the rollout's own length."""
    options, workload = config.options, inputs.workload
    prompt = length_cap(options, "lengths.max_prompt", config.rollout + "prompt_length", workload)
    response = length_cap(options, "lengths.max_response", config.rollout + "response_length", workload)
    forced = response if options.get(config.rollout + "ignore_eos", flag) else None
    if forced and options.has("data.max_response_length"):
        response = max(forced, options.take("lengths.max_response", "data.max_response_length", count))
    return Lengths(prompt, response, workload.name if workload else None, forced_response=forced)


def rollout_keys(config: VerlConfig, engine: str) -> sglang.Keys:
    """For each of the rollout's plain fields, the option that decides it and how to read that."""
    if engine == "sglang":
        own = {name: (config.rollout + option, convert) for name, (option, _, convert) in PLAIN.items()}
        return sglang.keys_of(config, own)
    return {name: (config.engine_key(key, in_vllm), read) for name, (key, in_vllm, read) in PLAIN.items()}


def _read_rollout(config: VerlConfig, inputs: Inputs, lengths: Lengths, gpus: int) -> Rollout:
    """The rollout that the options describe."""
    options, section = config.options, config.rollout
    engine = _engine_name(config)
    values = {
        name: options.take(f"rollout.{name}", key, convert)
        for name, (key, convert) in rollout_keys(config, engine).items()
    }
    values["graph_sizes"] = values.get("graph_sizes") or None
    values["kv_cache_dtype"] = "fp8" if values.get("kv_cache_dtype", "").startswith("fp8") else "auto"
    if values["load_format"].startswith("dummy"):
        values["load_format"] = "dummy"
    # Before 0.5 the engine slept whatever `free_cache_engine` said (`sharding_manager/fsdp_vllm.py`).
    values["sleep"] = config.release < (0, 5) or (
        values["sleep"] and (engine == "sglang" or options.get(section + "enable_sleep_mode", flag))
    )
    if "rollout.tensor_parallel" in options.assumed and gpus % values["tensor_parallel"]:
        values["tensor_parallel"] = 1
        options.assumed["rollout.tensor_parallel"] = (
            f"Tensor parallelism 1: verl's default of 2 does not divide the GPUs, so the job needs "
            f"{section}tensor_model_parallel_size=1."
        )
    values["max_model_len"] = _max_model_len(config, inputs, lengths, values["max_model_len"])
    if engine == "sglang" and values["max_model_len"] is None:  # it needs no room for a whole context
        del options.assumed["rollout.max_model_len"]
    if engine != "sglang" and not options.get(key := config.engine_key("enable_chunked_prefill"), flag):
        whole_context = values["max_model_len"] or inputs.model.max_positions
        if config.drops_false_flags:
            options.assume(key, f"{options.owner} does not pass this on, so vLLM chunks all the same.")
        elif values["max_batched_tokens"] < whole_context:
            values["max_batched_tokens"] = whole_context
            options.assumed["rollout.max_batched_tokens"] = (
                f"Without chunked prefill, vLLM batches a whole context of {whole_context:,} tokens."
            )
    return Rollout(
        engine={"hf": "transformers", "sglang": "sglang"}.get(engine, "vllm"),
        colocated=_colocated(config, inputs.source.entry),
        samples=options.take("rollout.samples", config.samples_key, count),
        **values,
        **read_routing(config, inputs.model, engine),
    )


def _engine_name(config: VerlConfig) -> str:
    options, key = config.options, config.rollout + "name"
    name = options.take("rollout.engine", key, optional(word))
    if name is None:
        options.assumed["rollout.engine"] = f"{key} is not set; vllm is assumed."
    elif name not in ("vllm", "sglang", "hf"):
        options.leave_out(key, "this engine is not modelled; the rollout is forecast as vLLM's.")
    return name or "vllm"


def _max_model_len(config: VerlConfig, inputs: Inputs, lengths: Lengths, given: int | None) -> int | None:
    """`vllm_rollout_spmd.py` fitted it to the caps. The server of 0.7.0 ignores the option."""
    options, key = config.options, config.rollout + "max_model_len"
    if given is not None and (*config.release, 0)[:3] != (0, 7, 0):
        return given
    caps = lengths.max_prompt + lengths.max_response
    if inputs.study and key not in options.given:
        return caps
    if config.release < (0, 7) or config.generation_file:
        options.assumed["rollout.max_model_len"] = (
            f"{key} is not set, so it is the sum of the caps, {caps:,}."
        )
        return caps
    stated = options.get(positions, count) if (positions := options.latest(*POSITIONS)) else None
    options.assumed["rollout.max_model_len"] = (
        f"{key} is {'not set' if given is None else 'ignored'}, so {options.owner} needs KV cache for the "
        f"model's full {stated or inputs.model.max_positions:,} positions."
    )
    return stated


def _colocated(config: VerlConfig, entry: str) -> bool:
    if config.generation_file:
        return True
    options = config.options
    hybrid = options.get("actor_rollout_ref.hybrid_engine", flag)
    separate = options.get("trainer.v1.trainer_mode", word) == "separate_async"
    separate |= is_streamed(options.given) or any(name in entry for name in _SEPARATE_ENTRIES)
    return hybrid and not separate
