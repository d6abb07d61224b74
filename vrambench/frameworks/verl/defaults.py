"""The options of verl on which memory depends, with each release's defaults (`trainer/config`)."""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from vrambench.catalog.versions import Release
from vrambench.config.settings import Setting
from vrambench.errors import InputError

ACTOR = "actor_rollout_ref.actor."
FSDP = "actor_rollout_ref.actor.fsdp_config."
MODEL = "actor_rollout_ref.model."
REF = "actor_rollout_ref.ref."
ROLLOUT = "actor_rollout_ref.rollout."
VLLM = "engine_kwargs.vllm."  # within the rollout's section
SGLANG = "engine_kwargs.sglang."
OLD_BUCKET = "update_weights_bucket_megabytes"  # before 0.7.1, for SGLang alone
OLD_CRITIC_FSDP = "critic.model.fsdp_config."
CRITIC_FSDP = "critic.fsdp."
MEGATRON = "megatron."  # within a role's section, as the next two are
TRANSFORMER = "megatron.override_transformer_config."
OPTIMIZER = "optim.override_optimizer_config."
ATTENTION = "override_config.attn_implementation"  # within a model's section

ENGINE_WORKERS: Release = (0, 8)  # the release in which one engine worker replaced the FSDP workers
NEVER: Release = (10_000,)
# verl's own files, whose values are the defaults that the reader knows for each release.
_VERL_TRAINER = re.compile(
    r"(?:_generated_|fully_async_|one_step_off_)?ppo_(?:megatron_)?trainer|dapo_(?:megatron_)?trainer|generation"
)
_VERL_PART = re.compile(
    r"model_engine/(?:dp|megatron)|legacy_reward_impl|reward_manager|(actor|ref|critic|reward_model)/(?:dp_|megatron_)?\1|data/legacy_data"
    r"|reward_model/dp_reward_loop|(rollout|reward|distillation|transfer_queue|profiler|npu_profile)/\2"
    r"|model/hf_model|(?:engine|optim)/(?:fsdp|megatron)|algorithm/rollout_correction"
)
VERL_ENTRY = re.compile(r"(?:^|/)verl[./](?:trainer|experimental)[./]")
_OTHER_ENGINE = re.compile(r"veomni|torchtitan|mindspeed|automodel")


@dataclass(frozen=True, slots=True)
class Default:
    """Outside `listed` to `unlisted`, verl's configuration lacks the key and Hydra needs a `+` for it."""

    default: Any
    listed: Release = ()
    unlisted: Release = NEVER
    earlier: tuple[Release, Any] | None = None  # the default before a release
    works_since: Release | None = None  # None: since it was listed


def _follows(key: str) -> str:
    return f"${{{key}}}"


def _added(default: Any = None, works_since: Release = ()) -> Default:
    return Default(default, NEVER, works_since=works_since)


def _section(prefix: str, **options: Any) -> dict[str, Default]:
    """`__` in a name stands for a dot."""
    return {
        prefix + name.replace("__", "."): option if isinstance(option, Default) else Default(option)
        for name, option in options.items()
    }


_LOG_PROB = {
    "log_prob_micro_batch_size": None,
    "log_prob_micro_batch_size_per_gpu": None,
    "log_prob_use_dynamic_bsz": _follows(ACTOR + "use_dynamic_bsz"),
    "log_prob_max_token_len_per_gpu": _follows(ACTOR + "ppo_max_token_len_per_gpu"),
}
_OPTIMIZER = {
    "optim__optimizer": Default("AdamW", (0, 6, 1)),
    "optim__optimizer_impl": Default("torch.optim", (0, 6, 1)),
}
_ENGINE = {
    "gpu_memory_utilization": 0.5,
    "tensor_model_parallel_size": 2,
    "max_model_len": Default(None, (0, 3)),
    "max_num_seqs": Default(256, earlier=((0, 9), 1024)),
    "max_num_batched_tokens": 8192,
    "enable_chunked_prefill": True,
    "enforce_eager": Default(False, earlier=((0, 6), True)),
    "free_cache_engine": True,
    "enable_sleep_mode": _added(True),
    "cudagraph_capture_sizes": Default(None, (0, 6)),
    "load_format": Default("dummy", earlier=((0, 6), "dummy_dtensor")),
    "layered_summon": Default(False, (0, 4)),
    "checkpoint_engine__update_weights_bucket_megabytes": Default(2048, (0, 7, 1)),
    "dtype": "bfloat16",
    "name": Default("???", earlier=((0, 6), "vllm")),
    "n": 1,
    "temperature": 1.0,
    "ignore_eos": False,
    "quantization": Default(None, (0, 7)),
    "limit_images": _added(),
    "engine_kwargs__vllm__limit_mm_per_prompt__image": _added(),
    "engine_kwargs__vllm__limit_mm_per_prompt__video": _added(),
    "engine_kwargs__vllm__mm_processor_kwargs__max_pixels": _added(),
    "engine_kwargs__vllm__kv_cache_dtype": _added("auto"),
    "engine_kwargs__vllm__kv_cache_memory_bytes": _added(),
    OLD_BUCKET: Default(512, (0, 5), (0, 7, 1)),
    SGLANG + "attention_backend": _added(None, (0, 6)),
    SGLANG + "kv_cache_dtype": _added("auto", (0, 6, 1)),
    **{
        SGLANG + name: _added(False, (0, 6, 1))
        for name in ("disable_piecewise_cuda_graph", "disable_radix_cache", "enable_dp_attention")
    },
    **{
        SGLANG + name: _added(None, (0, 6, 1))
        for name in ("max_total_tokens", "cuda_graph_bs", "cuda_graph_max_bs", "chunked_prefill_size")
    },
}
_CLUSTER = _section("trainer.", n_gpus_per_node=8, nnodes=1)

OPTIONS: dict[str, Default] = {
    **_CLUSTER,
    **_section(
        "trainer.",
        total_training_steps=None,
        val_before_train=Default(True, (0, 4), works_since=()),
        test_freq=-1,
        save_freq=-1,
        use_v1=Default(True, (0, 9), earlier=((0, 9), False)),
        v1__trainer_mode=Default("sync", (0, 9)),
    ),
    **_section("data.", train_batch_size=1024, max_prompt_length=512, max_response_length=512),
    **_section("algorithm.", adv_estimator="gae", use_kl_in_reward=Default(False, (0, 4))),
    "actor_rollout_ref.hybrid_engine": Default(True),
    **_section(
        MODEL,
        path="~/models/deepseek-llm-7b-chat",
        enable_gradient_checkpointing=True,
        enable_activation_offload=Default(False, (0, 4)),
        use_remove_padding=Default(True, earlier=((0, 7), False)),
        use_fused_kernels=Default(False, (0, 4)),
        lora_rank=Default(0, (0, 4)),
        target_modules=Default("all-linear", (0, 4)),
        lora__merge=Default(False, (0, 8), works_since=(0, 7, 1)),
        override_config__attn_implementation=_added("flash_attention_2", (0, 6, 1)),
    ),
    **_section(
        ACTOR,
        strategy="fsdp",
        ppo_mini_batch_size=256,
        ppo_micro_batch_size=None,
        ppo_micro_batch_size_per_gpu=None,
        use_dynamic_bsz=False,
        ppo_max_token_len_per_gpu=16384,
        ulysses_sequence_parallel_size=1,
        use_kl_loss=False,
        freeze_vision_tower=Default(False, (0, 6)),
        entropy_coeff=Default(0, earlier=((0, 4), 0.001)),
        calculate_entropy=Default(False, (0, 7)),
        entropy_from_logits_with_chunking=Default(False, (0, 4, 1)),
        entropy_checkpointing=Default(False, (0, 4, 1)),
        **_OPTIMIZER,
    ),
    **_section(
        FSDP,
        param_offload=False,
        optimizer_offload=False,
        offload_policy=Default(False, (0, 4)),
        fsdp_size=-1,
        reshard_after_forward=Default(True, (0, 4)),
        model_dtype=Default("fp32", (0, 6), works_since=()),
        mixed_precision__param_dtype=_added("bf16"),
        ulysses_sequence_parallel_size=Default(1, (0, 6)),
        entropy_from_logits_with_chunking=Default(
            _follows(ACTOR + "entropy_from_logits_with_chunking"), (0, 6), earlier=((0, 9), False)
        ),
        entropy_checkpointing=Default(
            _follows(ACTOR + "entropy_checkpointing"), (0, 6), earlier=((0, 9), False)
        ),
    ),
    **_section(
        REF,
        strategy=Default(_follows(ACTOR + "strategy"), (0, 4)),
        ulysses_sequence_parallel_size=_follows(ACTOR + "ulysses_sequence_parallel_size"),
        fsdp_config__ulysses_sequence_parallel_size=Default(1, (0, 6)),
        fsdp_config__param_offload=False,
        **_LOG_PROB,
    ),
    **_section(
        ROLLOUT,
        prompt_length=_follows("data.max_prompt_length"),
        response_length=_follows("data.max_response_length"),
        **_ENGINE,
        **_LOG_PROB,
    ),
    **_section(
        "critic.",
        enable=Default(None, (0, 6)),
        model__path="~/models/deepseek-llm-7b-chat",
        model__lora_rank=Default(0, (0, 4)),
        model__enable_gradient_checkpointing=True,
        model__override_config__attn_implementation=_added("flash_attention_2", (0, 6, 1)),
        model__use_remove_padding=Default(True, earlier=(ENGINE_WORKERS, False)),
        ppo_micro_batch_size=None,
        ppo_micro_batch_size_per_gpu=None,
        forward_micro_batch_size=_follows("critic.ppo_micro_batch_size"),
        forward_micro_batch_size_per_gpu=_follows("critic.ppo_micro_batch_size_per_gpu"),
        use_dynamic_bsz=_follows(ACTOR + "use_dynamic_bsz"),
        ppo_max_token_len_per_gpu=32768,
        forward_max_token_len_per_gpu=_follows("critic.ppo_max_token_len_per_gpu"),
        ppo_infer_max_token_len_per_gpu=_added(32768, ENGINE_WORKERS),
        ulysses_sequence_parallel_size=1,
        **_OPTIMIZER,
    ),
    **_section(
        OLD_CRITIC_FSDP,
        param_offload=Default(False, unlisted=ENGINE_WORKERS),
        optimizer_offload=Default(False, unlisted=ENGINE_WORKERS),
        offload_policy=Default(False, (0, 4), ENGINE_WORKERS),
        model_dtype=Default("fp32", (0, 6), ENGINE_WORKERS, works_since=()),
    ),
    **_section(
        CRITIC_FSDP,
        param_offload=Default(False, ENGINE_WORKERS),
        optimizer_offload=Default(False, ENGINE_WORKERS),
        offload_policy=Default(False, ENGINE_WORKERS),
        model_dtype=Default("fp32", ENGINE_WORKERS),
        ulysses_sequence_parallel_size=Default(1, ENGINE_WORKERS),
        use_dynamic_bsz=_added(True, ENGINE_WORKERS),
        micro_batch_size_per_gpu=_added(None, ENGINE_WORKERS),
        infer_micro_batch_size_per_gpu=_added(None, ENGINE_WORKERS),
    ),
}


def _megatron(role: str) -> dict[str, Default]:
    """A trained role's options (`engine/megatron.yaml`, `optim/megatron.yaml`)."""
    narrow = Default("fp32", (0, 9))
    return {
        **_section(
            role + MEGATRON,
            param_offload=False,
            grad_offload=Default(False, unlisted=(0, 9, 1)),
            optimizer_offload=False,
            tensor_model_parallel_size=1,
            pipeline_model_parallel_size=1,
            virtual_pipeline_model_parallel_size=None,
            context_parallel_size=1,
            expert_model_parallel_size=1,
            expert_tensor_parallel_size=None,
            sequence_parallel=True,
            use_distributed_optimizer=True,
            use_megatron_fsdp=Default(False, ENGINE_WORKERS),
            use_remove_padding=Default(True, (0, 7)),
            dtype=Default("bfloat16", (0, 7)),
            entropy_from_logits_with_chunking=Default(
                _follows(ACTOR + "entropy_from_logits_with_chunking"), (0, 9)
            ),
            use_dynamic_bsz=_added(True, ENGINE_WORKERS),
            micro_batch_size_per_gpu=_added(None, ENGINE_WORKERS),
            infer_micro_batch_size_per_gpu=_added(None, ENGINE_WORKERS),
            override_ddp_config__grad_reduce_in_fp32=_added(True),
        ),
        **_section(
            role + TRANSFORMER,
            **dict.fromkeys(
                ("recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_modules"),
                Default(None, (0, 5), works_since=()),
            ),
            num_layers_in_first_pipeline_stage=_added(),
            num_layers_in_last_pipeline_stage=_added(),
            account_for_embedding_in_pipeline_split=_added(False),
            account_for_loss_in_pipeline_split=_added(False),
            pipeline_model_parallel_layout=_added(),
            fp8=_added(),
        ),
        **_section(
            role + "optim.",
            use_precision_aware_optimizer=Default(False, (0, 9)),
            main_grads_dtype=narrow,
            exp_avg_dtype=narrow,
            exp_avg_sq_dtype=narrow,
        ),
        **_section(
            role + OPTIMIZER,
            use_precision_aware_optimizer=_added(None, (0, 5)),
            optimizer_cpu_offload=_added(False, (0, 5)),
            optimizer_offload_fraction=_added(0.0, (0, 5)),
        ),
    }


# Over `OPTIONS`, for a job that Megatron trains.
MEGATRON_OPTIONS: dict[str, Default] = {
    **_megatron(ACTOR),
    **_megatron("critic."),
    **{  # Before 0.6 the critic took the actor's.
        "critic." + key.removeprefix(ACTOR): replace(option, earlier=((0, 6), _follows(key)))
        for key, option in _megatron(ACTOR).items()
        if TRANSFORMER in key
    },
    **_section(
        REF + MEGATRON,
        param_offload=Default(_follows(ACTOR + MEGATRON + "param_offload"), earlier=((0, 7), False)),
    ),
    ACTOR + MEGATRON + "vanilla_mbridge": Default(False, (0, 7), earlier=((0, 9), True)),
    MODEL + "mtp.enable": Default(False, (0, 7, 1)),
    ACTOR + TRANSFORMER + "mtp_num_layers": _added(),
    MODEL + "lora.rank": Default(0, (0, 7)),
    "critic.model.lora.rank": Default(0, (0, 7)),
}

# Where `ppo_megatron_trainer.yaml` has other defaults: from a release, and before another.
_MEGATRON_SPELLS: tuple[tuple[Release, Release, dict[str, Any]], ...] = (
    ((), (0, 4), {role + MEGATRON + "tensor_model_parallel_size": 4 for role in (ACTOR, "critic.")}),
    ((), (0, 6), {ROLLOUT + "enable_chunked_prefill": False, ROLLOUT + "load_format": "dummy_megatron"}),
    ((), NEVER, {ACTOR + "strategy": "megatron"}),
    ((0, 4), (0, 6), {ROLLOUT + "tensor_model_parallel_size": 1}),
    ((0, 6), (0, 6, 1), {role + MEGATRON + "expert_tensor_parallel_size": 1 for role in (ACTOR, "critic.")}),
)

# `main_generation`, which verl had until 0.6, takes its own configuration (`generation.yaml`).
GENERATION_OPTIONS: dict[str, Default] = {
    **_CLUSTER,
    "model.path": Default("~/models/Qwen2-7B-Instruct"),
    "data.n_samples": Default(5),
    **_section(
        "rollout.",
        **_ENGINE
        | {
            "prompt_length": 1536,
            "response_length": 512,
            "tensor_model_parallel_size": 1,
            "max_num_seqs": 1024,
            "enforce_eager": True,
            "load_format": "auto",
            "name": "vllm",
        },
    ),
}


@cache
def defaults_of(release: Release, generation_file: bool = False, megatron: bool = False) -> dict[str, Any]:
    """Each option's default in a release."""
    trained = OPTIONS | MEGATRON_OPTIONS if megatron else OPTIONS
    defaults = {
        key: option.earlier[1] if option.earlier and release < option.earlier[0] else option.default
        for key, option in (GENERATION_OPTIONS if generation_file else trained).items()
    }
    for since, before, values in _MEGATRON_SPELLS if megatron else ():
        defaults |= values if since <= release < before else {}
    return defaults


def is_listed(key: str, release: Release) -> bool:
    """Whether Hydra takes the key without a `+`."""
    option = OPTIONS.get(key) or GENERATION_OPTIONS.get(key) or MEGATRON_OPTIONS.get(key)
    return option is None or option.listed <= release < option.unlisted


def has_effect(key: str, release: Release) -> bool:
    """Whether the release reads the key at all."""
    option = OPTIONS.get(key) or MEGATRON_OPTIONS.get(key)
    if option is None:
        return True
    return (option.listed if option.works_since is None else option.works_since) <= release < option.unlisted


def implied_by(name: str, place: str) -> list[Setting]:
    """What one of verl's own files sets otherwise than the defaults."""
    return [Setting(ACTOR + "strategy", "megatron", place)] if "megatron" in name else []


def is_verls_own(name: str, place: str) -> bool:
    """Whether verl ships a file of this name. Those of its other training engines are refused."""
    name = name.removesuffix(".yaml")
    if engine := _OTHER_ENGINE.search(name):
        raise InputError(
            f"{place}: {name:.80} trains with {engine[0].capitalize()}; only FSDP and Megatron are modelled."
        )
    return bool(_VERL_TRAINER.fullmatch(name) or _VERL_PART.fullmatch(name))
