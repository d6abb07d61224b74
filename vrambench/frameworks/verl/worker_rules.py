"""verl's checks of the trainer, the rollout and the weight sync."""

import math
from collections.abc import Iterator

from vrambench.catalog.versions import Release
from vrambench.config.settings import COMMAND_LINE, Unparsed
from vrambench.config.values import count
from vrambench.frameworks.refusals import Fault, Rules, Setup
from vrambench.frameworks.verl.batch_rules import has_engine_workers
from vrambench.frameworks.verl.config import ULYSSES
from vrambench.frameworks.verl.defaults import ACTOR, FSDP, MODEL, NEVER, OPTIONS, ROLLOUT
from vrambench.frameworks.vllm import extends_context
from vrambench.memory.weights import largest_sent

RULES = Rules("verl")

_MIB = 1 << 20
_BUCKET = ROLLOUT + "checkpoint_engine.update_weights_bucket_megabytes"
_TENSOR_PARALLEL = ROLLOUT + "tensor_model_parallel_size"
_TRAINER_MODE = "trainer.v1.trainer_mode"
_LARGEST_RANK = 512
# The oldest vLLM that each release imports (`third_party/vllm/__init__.py`).
_OLDEST_VLLM: tuple[tuple[Release, Release], ...] = (((0, 9), (0, 18)), ((0, 5), (0, 7)))


def _on_vllm(case: Setup) -> bool:
    return case.engine_runs and case.job.rollout.engine == "vllm"


def _has_adapters(case: Setup) -> bool:
    """Whether the engine is sent adapters, and not merged weights."""
    trainer = case.job.trainer
    return trainer is not None and trainer.lora_rank > 0 and not trainer.lora_merge and case.engine_runs


def _roles(case: Setup) -> Iterator[tuple[str, str]]:
    for role, stem in (("actor", "trainer"), ("critic", "trainer.critic")):
        if case.job.at(stem):
            yield role, f"{stem}."


def _in_worker(case: Setup) -> bool:
    return case.use is not None and not case.use.serves


@RULES.add(fix="Remove the option, or use a release of verl that has it.", prints="could not override '")
def option_too_new(case: Setup) -> Iterator[Fault]:
    for key, setting in case.options.given.items() if case.whole else ():
        typed = isinstance(setting.value, Unparsed) and not setting.prefix and setting.place != COMMAND_LINE
        if typed and key in OPTIONS and case.release < OPTIONS[key].listed < NEVER:
            yield Fault(key, f"{case.options.owner} has no option {key}")


@RULES.add(
    fix="Install the vLLM that this release of verl asks for.",
    prints=r"""vllm version \S+ not supported
    vllm version \S+ support has been removed
    ppo lora is not supported before vllm
    no attribute 'get_unstacked_mapper
    unexpected keyword argument 'wait_for_inflight_requests""",
)
def vllm_version(case: Setup) -> Iterator[Fault]:
    release, vllm, versions = case.release, case.engine_release, case.job.versions
    oldest = next((first for since, first in _OLDEST_VLLM if release >= since), ())
    pair = f"verl {versions.verl} with vLLM {versions.vllm}"
    if not _on_vllm(case):
        return
    if vllm < oldest or (release < (0, 2) and vllm > (0, 6, 3)):
        yield Fault("versions.vllm", f"{pair} does not start")
    # 0.9.1's `utils/vllm/utils.py` loads adapters through a method that vLLM later dropped.
    elif _has_adapters(case) and (vllm < (0, 7, 3) or (release == (0, 9, 1) and vllm >= (0, 29))):
        yield Fault("versions.vllm", f"{pair} cannot load LoRA adapters")
    elif release == (0, 9, 1) and vllm >= (0, 35) and "async" in case.word(_TRAINER_MODE):
        yield Fault("versions.vllm", f"{pair} cannot pause generation, as the asynchronous trainers do")


@RULES.add(
    (0, 6),
    fix=f"Set {ROLLOUT}name=vllm.",
    prints=r"""missing mandatory value: (?:\S*rollout\.)?name
    rollout \S+ with mode \w+ not found
    unknown rollout mode: """,
)
def rollout_name(case: Setup) -> Iterator[Fault]:
    key = ROLLOUT + "name"
    if case.job.trainer and case.job.rollout.engine == "transformers":
        yield Fault(key, "there is no hf rollout for training", {"rollout.engine": "vllm"})
    elif case.whole and not case.options.has(key):
        yield Fault(key, f"{key} is not set", settings={key: "vllm"})


@RULES.add((0, 7), fix=f"Set {ROLLOUT}mode=async.", prints="rollout mode 'sync' has been removed")
def sync_mode(case: Setup) -> Iterator[Fault]:
    if case.word(key := ROLLOUT + "mode") == "sync":
        yield Fault(key, "the sync rollout was removed in 0.7", settings={key: "async"})


@RULES.add(
    before=(0, 9),
    fix="Leave actor_rollout_ref.hybrid_engine on, or start one of verl's asynchronous trainers.",
    prints="currently, only support hybrid engine",
)
def hybrid_engine(case: Setup) -> Iterator[Fault]:
    if case.whole and not case.is_on(key := "actor_rollout_ref.hybrid_engine", True):
        yield Fault(key, "main_ppo generates only on the trainer's GPUs", settings={key: True})


@RULES.add(
    fix=f"Make {_TENSOR_PARALLEL}, times data_parallel_size, a divisor of the number of GPUs.",
    prints=r"""rollout world_size: \d+ is not divisible by
    tensor parallel size should be less than or equal to the world size""",
)
def engines_among_gpus(case: Setup) -> Iterator[Fault]:
    options, gpus, ways = case.options, case.job.gpus, case.job.rollout.tensor_parallel
    default = case.options.value(_TENSOR_PARALLEL, count, 1) if _TENSOR_PARALLEL not in options.given else 1
    if case.whole and case.job.rollout.colocated and gpus % default:
        reason = f"the default tensor parallel size of {default} does not divide {gpus} GPU(s)"
        yield Fault(_TENSOR_PARALLEL, reason, settings={_TENSOR_PARALLEL: ways})
    copies = case.options.value(key := ROLLOUT + "data_parallel_size", count, 1)
    if copies > 1 and case.job.rollout.colocated and gpus % (ways * copies):
        yield Fault(key, f"engines of {ways * copies} GPUs do not divide {gpus}")


@RULES.add(
    (0, 6),
    fix="Leave the rollout's pipeline_model_parallel_size at 1, and make its expert_parallel_size 1 or "
    "tensor_model_parallel_size times data_parallel_size.",
    prints="""not implemented pipeline_model_parallel_size > 1
    expert_parallel_size must be equal to tensor_model_parallel_size""",
)
def rollout_parallelism(case: Setup) -> Iterator[Fault]:
    if case.options.value(key := ROLLOUT + "pipeline_model_parallel_size", count, 1) > 1:
        yield Fault(key, "the rollout has no pipeline parallelism", settings={key: 1})
    engine = case.job.rollout.tensor_parallel * case.options.value(ROLLOUT + "data_parallel_size", count, 1)
    experts = case.options.value(key := ROLLOUT + "expert_parallel_size", count, 1)
    if case.engine_runs and experts not in (1, engine):
        yield Fault(key, f"experts are split {experts} ways in an engine of {engine} GPUs", {}, {key: engine})


@RULES.add(
    (0, 7, 1),
    fix=f"Leave {ROLLOUT}moe_tensor_parallel_size at 1; it is TensorRT-LLM's.",
    prints="moe_tensor_parallel_size is only supported for trtllm",
)
def expert_slices(case: Setup) -> Iterator[Fault]:
    if case.engine_runs and case.options.value(key := ROLLOUT + "moe_tensor_parallel_size", count, 1) > 1:
        yield Fault(key, "only TensorRT-LLM takes moe_tensor_parallel_size", settings={key: 1})


@RULES.add(
    (0, 9),
    fix=f"Use vLLM 0.22 or later, or turn {ROLLOUT}enable_rollout_routing_replay off.",
    prints="enable_rollout_routing_replay=true requires vllm",
)
def routing_replay(case: Setup) -> Iterator[Fault]:
    old = case.job.rollout.engine == "vllm" and case.engine_release < (0, 22)
    if old and case.is_on(key := ROLLOUT + "enable_rollout_routing_replay", False):
        yield Fault(
            key,
            "it records routes only with vLLM 0.22 or later",
            settings={key: False},
            changes_training=True,
        )


@RULES.add(
    before=(0, 5),
    fix=f"Set {ROLLOUT}free_cache_engine=False, or enforce_eager=True.",
    prints=r"disable cuda graph \(enforce_eager = false\) if free cache engine",
)
def graphs_with_free_cache(case: Setup) -> Iterator[Fault]:
    key = ROLLOUT + "free_cache_engine"
    # SGLang captures them whatever the option says, but verl checks the option.
    eager = case.job.rollout.enforce_eager if _on_vllm(case) else case.is_on(ROLLOUT + "enforce_eager")
    if _in_worker(case) and not eager and case.is_on(key):
        yield Fault(key, "CUDA graphs are on beside free_cache_engine", settings={key: False})


@RULES.add(
    before=(0, 7),
    fix="Lower data.max_prompt_length or data.max_response_length, or extend the model's context.",
    prints="model context length should be greater than total sequence length",
)
def caps_above_positions(case: Setup) -> Iterator[Fault]:
    lengths, positions = case.job.lengths, case.job.model.max_positions
    caps, room = lengths.max_prompt + lengths.max_response, positions - lengths.max_prompt
    if caps > positions and _in_worker(case) and not extends_context(case):
        changes = {"lengths.max_response": room, "rollout.max_model_len": positions} if room > 0 else {}
        reason = f"the length caps add up to {caps:,}, and the model has {positions:,} positions"
        yield Fault("rollout.max_model_len", reason, changes, changes_training=True)


@RULES.add(
    (0, 3),
    (0, 7),
    fix=f"Raise {ROLLOUT}max_num_batched_tokens to max_model_len, which defaults to the sum of the caps.",
    prints="enable chunked prefill, max_num_batched_tokens is smaller than max_model_len",
)
def chunked_prefill(case: Setup) -> Iterator[Fault]:
    rollout, path = case.job.rollout, "rollout.max_batched_tokens"
    length = rollout.max_model_len or 0
    # verl compares its own option, whatever `engine_kwargs` then hands to vLLM.
    tokens = case.options.value(key := ROLLOUT + "max_num_batched_tokens", count, rollout.max_batched_tokens)
    if (
        tokens < length
        and _on_vllm(case)
        and _in_worker(case)
        and case.is_on(ROLLOUT + "enable_chunked_prefill", True)
    ):
        reason = f"max_num_batched_tokens={tokens} is below max_model_len={length}"
        yield Fault(path, reason, settings={key: length})


@RULES.add(
    (0, 3),
    fix=f"Give {ROLLOUT}temperature a positive value, or set val_kwargs.do_sample=False.",
    prints="validation gen temperature should be greater than 0",
)
def greedy_validation(case: Setup) -> Iterator[Fault]:
    if case.job.rollout.temperature <= 0 and case.is_on(key := ROLLOUT + "val_kwargs.do_sample"):
        yield Fault(key, "validation samples at a temperature of 0", settings={key: False})


@RULES.add(
    (0, 2), fix="Set the model's use_remove_padding=True.", prints="you must enable `use_remove_padding"
)
def sequence_parallel_padding(case: Setup) -> Iterator[Fault]:
    job, reason = case.job, "sequence parallelism needs padding removal"
    key = "critic.model.use_remove_padding"
    for role, stem in _roles(case):
        if job.at(stem + "sequence_parallel") == 1 or job.at(stem + "megatron"):
            continue
        if role == "critic" and case.options.given:
            if not case.is_on(key, True):
                yield Fault(key, f"the critic's {reason}", settings={key: True})
        elif not job.at("trainer.remove_padding"):
            yield Fault("trainer.remove_padding", reason, {"trainer.remove_padding": True})


@RULES.add(
    (0, 3),
    fix=f"Make {ULYSSES} a divisor of the attention heads, and a divisor or multiple of the key-value heads.",
    prints="must be divisible by ulysses_sp_size",
)
def sequence_parallel_heads(case: Setup) -> Iterator[Fault]:
    for role, stem in _roles(case):
        path = stem + "sequence_parallel"
        ways, heads = case.job.at(path), (case.job.at(stem + "model") or case.job.model).kv_heads
        if heads % ways and ways % heads and not case.job.at(stem + "megatron"):
            reason = f"the {role}'s {heads} key-value heads cannot be split {ways} ways"
            yield Fault(path, reason, {path: math.gcd(ways, heads)})


@RULES.add(before=(0, 4), fix=f"Set {ACTOR}strategy=fsdp.", prints="")
def no_fsdp2(case: Setup) -> Iterator[Fault]:
    """Loose settings may come from a build between 0.3 and 0.4, which had it."""
    if case.job.at(path := "trainer.strategy") == "fsdp2" and (case.whole or not case.options.given):
        yield Fault(path, "FSDP2 came in 0.4", {path: "fsdp", "trainer.cpu_offload": False})


@RULES.add((0, 2), (0, 3), fix=f"Set {FSDP}fsdp_size=-1.", prints="hsdp is not supported yet")
def hybrid_sharding(case: Setup) -> Iterator[Fault]:
    if (case.job.at(path := "trainer.shard_group_size") or case.job.gpus) < case.job.gpus:
        yield Fault(path, "fsdp_size is below the number of GPUs", {path: None})


@RULES.add((0, 7), (0, 8), fix=f"Set {ACTOR}strategy=fsdp2.", prints="tiledmlp requires fsdp2")
def tiled_mlp(case: Setup) -> Iterator[Fault]:
    on_fsdp1 = case.job.at("trainer.strategy") == "fsdp" and not has_engine_workers(case)
    if on_fsdp1 and case.is_on(MODEL + "tiled_mlp.enabled"):
        yield Fault("trainer.strategy", "the tiled MLP needs FSDP2", {"trainer.strategy": "fsdp2"})


@RULES.add(
    (0, 7, 1),
    fix=f"Set {MODEL}use_fused_kernels=False.",
    prints="calculate_sum_pi_squared(?:=true)? is not supported with",
)
def fused_kernels(case: Setup) -> Iterator[Fault]:
    if case.job.at(path := "trainer.fused_head") and case.is_on(ACTOR + "calculate_sum_pi_squared"):
        yield Fault(path, "calculate_sum_pi_squared needs the whole logits", {path: False})


@RULES.add(
    (0, 7),
    (0, 9),
    fix="Use param_offload and optimizer_offload in place of FSDP2's offload_policy, or verl 0.9.",
    prints='attempted to set the storage of a tensor on device "cpu',
)
def offload_policy(case: Setup) -> Iterator[Fault]:
    """The engine moves such a model to the GPU by hand: for the sync up to 0.8.0, to save it up to 0.9.0."""
    job = case.job
    in_sync = case.release < (0, 8) or "dev" in (job.versions.verl or "")
    for role, stem in _roles(case) if has_engine_workers(case) else ():
        where = "weight sync" if in_sync and role == "actor" else job.schedule.checkpoint and "checkpoint"
        if job.at(stem + "cpu_offload") and where:
            changes = {stem + "cpu_offload": False}
            changes |= {stem + name: True for name in ("param_offload", "optimizer_offload")}
            reason = f"the {role}'s offload_policy ends in a device mismatch at the first {where}"
            yield Fault(stem + "cpu_offload", reason, changes)


@RULES.add(
    (0, 6, 1),
    fix=f"Lower {MODEL}lora_rank to {_LARGEST_RANK} or less.",
    prints="""lora_rank must be less than or equal to
    lora rank in vllm must be less than or equal to""",
)
def lora_rank_limit(case: Setup) -> Iterator[Fault]:
    if (
        (rank := case.job.at(path := "trainer.lora_rank") or 0) > _LARGEST_RANK
        and _on_vllm(case)
        and _has_adapters(case)
    ):
        yield Fault(
            path, f"vLLM serves no adapter of rank {rank}", {path: _LARGEST_RANK}, changes_training=True
        )


@RULES.add(
    (0, 4),
    fix=f"Set {ROLLOUT}load_format=safetensors.",
    prints="to use layered_summon, you must make sure base-model is preloaded",
)
def layered_summon(case: Setup) -> Iterator[Fault]:
    rollout, path = case.job.rollout, "rollout.load_format"
    if rollout.layered_summon and rollout.load_format.startswith("dummy") and _has_adapters(case):
        yield Fault(path, "layered_summon never sends the engine the base model", {path: "safetensors"})


@RULES.add(
    (0, 7, 1),
    (0, 8),
    fix=f"Raise {_BUCKET} above the largest weight.",
    prints="is too large to fit in the bucket",
)
def sync_bucket(case: Setup) -> Iterator[Fault]:
    """Weights are sent as the trainer stores them, and none is split (`bucketed_weight_transfer.py`)."""
    job, rollout = case.job, case.job.rollout
    keeps_base = rollout.layered_summon or not (rollout.sleep or rollout.load_format.startswith("dummy"))
    if job.trainer is None or not _on_vllm(case) or (keeps_base and _has_adapters(case)):
        return
    width = 4 if job.trainer.master_dtype == "fp32" else 2
    largest_mib = math.ceil(max(job.model.embedding_parameters, largest_sent(job)) * width / _MIB)
    if largest_mib > rollout.bucket_mib:
        reason = f"a weight of {largest_mib:,} MiB does not fit the sync's bucket of {rollout.bucket_mib:,}"
        yield Fault("rollout.bucket_mib", reason, {"rollout.bucket_mib": -(-largest_mib // 128) * 128})
