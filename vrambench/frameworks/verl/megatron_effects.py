"""Megatron's options that bear on memory and that a job has no field for, with the effect of each."""

import re

from vrambench.config.options import Options
from vrambench.config.values import count, is_set, optional, word
from vrambench.frameworks.unsupported import SAVING, Effect, above, near_miss
from vrambench.frameworks.verl.config import VerlConfig
from vrambench.frameworks.verl.defaults import ACTOR, ENGINE_WORKERS, MEGATRON, MEGATRON_OPTIONS, MODEL, REF
from vrambench.frameworks.verl.megatron import CONTEXT, LORA_RANK, PLAIN
from vrambench.memory.trainers.layouts import CUTS
from vrambench.spec import Trainer

_OWN = re.compile(
    r"(?:actor_rollout_ref\.(?:actor|ref)|critic)\.(?:megatron|optim(?=\.override_optimizer_config))\.(.+)"
)
_FSDPS = re.compile(
    r"(?:actor_rollout_ref|critic)\.(?:.*\.)?(?:fsdp(?:_config)?\..+|use_liger|tiled_mlp\..+|lora_adapter_path)"
)
_HARMLESS = Effect("nothing", "", lambda _: False)
# Fused kernels, the choice among them, and settings of the loss, the router and the checkpoints.
_NO_MORE = re.compile(
    r".*_fusion|use_fused_\w+|use_flash_attn|use_naive_l2norm|persist_layer_norm|deallocate_pipeline_outputs|seed"
    r"|moe_(?:\w+_coeff|router_(?!padding)\w+|grouped_gemm|shared_expert_overlap)|mtp_\w+|.*(?:dropout|_p2p_comm)"
    r"|normalization|swiglu|sequence_parallel|use_distributed_optimizer|context_parallel_(?:size|algo)|cp_comm_type"
    r"|calculate_per_token_loss|variable_seq_lengths|dist\w*_(?:ckpt|checkpointing|optim)_\w+|use_dist_checkpointing"
    r"|(?:use|vanilla)_mbridge|grad_offload|use_remove_padding|forward_only|_target_|strategy|pad_\w+_(?:max|bucket)"
    r"|max_seqlen_per_dp_cp_rank|overlap_\w+|\w+_weight_decay|adam_\w+|use_torch_optimizer_for_cpu_offload|pin_cpu_\w+"
    r"|exp_avg(?:_sq)?_dtype|main_grads_dtype|grad_reduce_in_fp32|bucket_size|average_in_collective|check_for_\w+"
    r"|ddp_bucket_size|offload_fraction|moe_\w+_num_sms"
)
# The actor's and the critic's are read; the reference's copies are compared with those, or idle.
_READ = {key.rpartition(".")[2] for key in MEGATRON_OPTIONS}
_FLEX = "DeepEP's buffers, which lie outside PyTorch, are left to the interval."
_EFFECTS = {
    "attention_backend": Effect(
        "gpu", "the attention matrices are not counted.", lambda name: word(name) in ("unfused", "local")
    ),
    "moe_token_dispatcher_type": Effect(
        "gpu",
        "tokens are counted as sent all-to-all, and not gathered.",
        lambda name: word(name) == "allgather",
    ),
    "moe_enable_deepep": Effect("nothing", _FLEX),
    "moe_flex_dispatcher_backend": Effect("nothing", _FLEX),
    "entropy_from_logits_chunk_size": Effect("gpu", "chunks are counted as 2,048 rows.", above(2048)),
    "data_parallel_sharding_strategy": Effect(
        "gpu", "Megatron's FSDP is counted as cutting everything.", lambda name: name != "optim_grads_params"
    ),
    "dynamic_context_parallel": Effect("gpu", "context parallelism is counted at its fixed size."),
    "pad_to_length": Effect("gpu", "the padding of packed micro-batches is not counted."),
    "fp8_recipe": _HARMLESS,
    "cpu_offloading": SAVING,
    "fine_grained_activation_offloading": SAVING,
    "offload_modules": _HARMLESS,
    "distribute_saved_activations": SAVING,
}
_LORA = {
    "type": Effect("gpu", "plain adapters are counted.", lambda kind: kind not in ("lora", "vlm_lora")),
    "exclude_modules": Effect("less", "adapters are counted on the excluded modules too."),
    "target_modules": Effect("nothing", "adapters are counted on every linear module."),
}


def megatron_effect(key: str, options: Options) -> Effect | None:
    """For a job that Megatron trains. None leaves the option to the rules for all of verl's jobs."""
    if _FSDPS.fullmatch(key):
        return _HARMLESS
    if key.startswith(MODEL + "lora."):
        adapted = options.peek(LORA_RANK, is_set, True)
        return _LORA.get(key.removeprefix(MODEL + "lora."), _HARMLESS) if adapted else _HARMLESS
    if key.endswith((".override_config.model_config", ".moe_config.freeze_moe_router")):
        return _HARMLESS
    if key.endswith("gradient_checkpointing_kwargs.activations_checkpoint_granularity"):  # of 0.4
        return SAVING
    if key == MODEL + "mtp.enable_rollout":
        return Effect("gpu", "the engine's draft layers and their cache are not counted.")
    if not (found := _OWN.fullmatch(key)):
        return None
    section, _, name = found[1].rpartition(".")
    if section.endswith("router_replay"):
        return _HARMLESS
    if section == "qat":
        return (
            Effect("gpu", "quantisation-aware training is not modelled.") if name == "enable" else _HARMLESS
        )
    if name.startswith("override_") and f"{ACTOR}{MEGATRON}{name}" in str(options.given[key].value):
        return _HARMLESS  # a whole section that refers to the actor's
    if name in _EFFECTS or name in _READ or _NO_MORE.fullmatch(name):
        return _EFFECTS.get(name, _HARMLESS)
    if meant := near_miss(key, options.defaults):
        raise options.error(key, f"is not an option of verl or Megatron. Did you mean {meant}?")
    return Effect("gpu", "this setting of Megatron's is not modelled.")


def note_megatron(trainer: Trainer, config: VerlConfig) -> None:
    """Options of FSDP's that look as if they worked, and roles that ask for a layout of their own."""
    options = config.options
    for key, instead in (
        (MODEL + "enable_gradient_checkpointing", "override_transformer_config.recompute_granularity"),
        (MODEL + "lora_rank", LORA_RANK),
    ):
        idle = not (trainer.lora_rank if "lora" in key else trainer.gradient_checkpointing)
        if idle and options.has(key) and options.peek(key, is_set, False):
            options.assume(key, f"this has no effect on Megatron, which reads {instead}.")
    others = [REF] * (trainer.reference and not trainer.lora_rank) + ["critic."] * bool(trainer.critic)
    for section in others:
        for key in (*(PLAIN[name][0] for name in CUTS), CONTEXT):
            own, actors = (options.peek(each + key, optional(count), None) or 1 for each in (section, ACTOR))
            if own == actors or (section == REF and not options.has(section + key)):
                continue
            # A process has one set of groups. The older workers make the actor's; an engine, its own.
            if config.release < ENGINE_WORKERS:
                options.assume(section + key, "this model shares the actor's parallel groups.")
            else:
                what = f"the first model built fixes all parallel groups, and the actor asks for {actors}."
                options.leave_out(section + key, what)
