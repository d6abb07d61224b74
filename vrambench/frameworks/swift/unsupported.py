"""The options of ms-swift that a job has no field for, with the effect of each."""

import re

from vrambench.config.settings import COMMAND_LINE
from vrambench.config.values import count, is_set, module_names, word
from vrambench.frameworks.swift.batches import visible_gpus
from vrambench.frameworks.swift.config import COLOCATES, OPTIONS, PER_NODE, REMOVED, SwiftConfig
from vrambench.frameworks.swift.passed_on import KEYS
from vrambench.frameworks.trl.residents import REWARD_KEY, SERVER, reward_models
from vrambench.frameworks.unsupported import (
    EAGER,
    REWARD_MODEL,
    SAVING,
    UNKNOWN,
    Effect,
    above,
    is_off,
    near_miss,
    record,
)
from vrambench.spec import Job, Trainer

_FOR_TURNS = "vllm_server_pass_dataset"
_NOTHING = Effect("nothing", "", lambda _: False)
_IN_FULL = Effect("gpu", "these parameters are trained in full, which is not counted.")
_ADAPTERS = Effect("gpu", "adapters are counted at one rank, on the linear modules alone.")
_ENGINE = Effect(
    "gpu", "this argument of vLLM's is not modelled.", lambda value: value not in (False, "auto")
)
# By regular expression; the first that matches counts.
_EFFECTS = {
    r".*engine_kwargs\.(?:max_num_batched_tokens|kv_cache_dtype|load_format|seed)": _NOTHING,
    r".*engine_kwargs\..*|vllm_server\.(?:speculative_config.*|quantization)": _ENGINE,
    r"vllm_server\.enable_expert_parallel": Effect("gpu", _ENGINE.what),
    r"vllm_server\..*": _NOTHING,
    r"teacher\.gpus": Effect("gpu", "the teacher's own GPUs are not counted."),
    "attn_impl": EAGER,
    "attention_backend": EAGER._replace(when=lambda name: word(name) in ("unfused", "local")),
    "use_dora": Effect("gpu", "DoRA's extra activations are not counted."),
    "modules_to_save|trainable_parameters(?:_regex)?|new_special_tokens": _IN_FULL,
    "target_regex|target_parameters": _ADAPTERS,
    "adapters|ref_adapters|mcore_(?:ref_)?adapters?": Effect(
        "gpu", "a saved adapter is not read; one of lora_rank and target_modules is counted."
    ),
    "freeze_(?:llm|parameters(?:_regex|_ratio)?)|offload_(?:teacher_model|bridge)": SAVING,
    "moe_expert_capacity_factor|moe_layer_recompute|mlp_padding_free|use_megatron_fsdp": SAVING,
    "vit_gradient_checkpointing": Effect(
        "nothing", "the tower is taken to recompute if the layers do.", is_off
    ),
    "use_lmdeploy": Effect("gpu", "LMDeploy is not modelled; the trainer is taken to generate by itself."),
    "packing": Effect("gpu", "packing is not modelled for GRPO."),
    "chord_sft_dataset": Effect("gpu", "the supervised batch, held beside the policy's, is not counted."),
    "reward_model_plugin": Effect(
        "gpu",
        "a plugin's reward model is counted as one forward pass.",
        lambda names: bool(set(module_names(names) or ()) - {"default"}),
    ),
    "device_map|max_memory": Effect("gpu", "each process is taken to keep its model on one GPU."),
    "zero_hpz_partition_size": Effect("gpu", "the second copy of the weights is not counted.", above(1)),
    "deepspeed_autotp_size": Effect("gpu", "DeepSpeed's tensor parallelism is not modelled.", above(1)),
    "use_galore|lisa_activated_layers": Effect("gpu", "the optimizer is counted as AdamW on all parameters."),
    "optimizer": Effect(
        "gpu",
        "its state is counted as AdamW's.",
        lambda name: word(name) not in ("adam", "default", "multimodal"),
    ),
    "num_beams": Effect("gpu", "one beam is counted.", above(1)),
    "fp4_format|fp8_param_gather": Effect(
        "gpu", "training in fp4, or with weights stored in fp8, is not modelled."
    ),
    "pipeline_model_parallel_layout|num_(?:layers_per_virtual|virtual_stages)\\w+": Effect(
        "gpu", "the layers are counted as shared out evenly, without virtual stages."
    ),
    "moe_enable_deepep|tp_comm_overlap|megatron_extra_kwargs.*": Effect(
        "gpu", "its buffers are not counted."
    ),
    "advantage_reweight|sdar_loss_coef": Effect(
        "gpu", "the pass over the teacher's longer prompts is not counted."
    ),
}
_ABOUT_MEMORY = re.compile(r"offload|batch_size|token_len|gpu_memory|parallel_size|fp8|max_num_|max_seq_len")
# Its own options that resemble those, and change nothing that is forecast.
_GENUINE = re.compile(
    r"(?:sglang|lmdeploy|hub|fp8|vit|lora|chord|galore|eval|recompute|reward|ref_model|teacher|soft|model)_\w+"
    r"|vllm_(?:server_\w+|max_lora_rank|(?:data|pipeline)_parallel_size|limit_mm_per_prompt.*)"
    r"|num_(?:generations_eval|processes|iterations)|max_(?:batch_size|new_tokens|epochs)|response_length"
    r"|local_rollout_forward_batch_size|(?:bf|fp)16_\w+|generation_\w+|use_liger|global_world_size|models"
    r"|auto_find_batch_size|q_lora_rank"
)


def note_unsupported(job: Job, config: SwiftConfig, ran: bool) -> None:
    """Complete the configuration's record. `ran`: ms-swift accepted these names, so none is misspelt."""
    options = config.options
    ran = ran or "swift_version" in options.given
    for key, setting in options.given.items():
        typed = setting.place == COMMAND_LINE
        if REWARD_KEY.fullmatch(key) and not key.startswith(SERVER):
            if reward_models(options, key) is None:
                options.leave_out(
                    key, f"{REWARD_MODEL.what} Name a known model, or a folder with its config.json."
                )
        elif effect := next((each for names, each in _EFFECTS.items() if re.fullmatch(names, key)), None):
            record(job, options, key, effect)
        elif key in options.defaults or key in REMOVED or KEYS.fullmatch(key) or _GENUINE.fullmatch(key):
            continue
        elif typed and key.startswith(("actor_rollout_ref.", "data.", "trainer.")):
            raise options.error(key, "is an option of verl, but this job is ms-swift's.")
        elif (typed or not ran) and key not in OPTIONS and (meant := near_miss(key, options.defaults)):
            raise options.error(key, f"is not an option of ms-swift. Did you mean {meant}?")
        elif (typed or not ran) and _ABOUT_MEMORY.search(key) and options.peek(key, is_set, True):
            options.leave_out(key, UNKNOWN)
    if job.trainer:
        _combinations(job, job.trainer, config)


def _spares_gpus(job: Job, config: SwiftConfig) -> bool:
    """Whether a launch leaves vLLM the last GPUs of its node, as only those before 3.5 do."""
    options, per_node = config.options, job.gpus // job.nodes
    if options.has("vllm_mode") or not job.rollout.colocated:
        return False
    workers = options.peek("num_infer_workers", count, 1)
    if visible := visible_gpus(options):
        return visible == options.peek(PER_NODE, count, 1) + workers
    return workers != per_node and (options.has("num_infer_workers") or options.has("vllm_device"))


def _combinations(job: Job, trainer: Trainer, config: SwiftConfig) -> None:
    """What is modelled by itself, and not beside another option or in an early release."""
    options, with_vllm = config.options, job.rollout.engine == "vllm"
    if options.value("use_ray", is_set, False) and not config.on_ray:
        options.leave_out("use_ray", "of Ray's launches, only Megatron's with train.gpus are modelled.")
    shown = any(key.startswith(SERVER) for key in options.given)
    if not (job.rollout.colocated or job.rollout.multi_turn or shown) and options.value(
        _FOR_TURNS, is_set, False
    ):
        options.leave_out(
            _FOR_TURNS,
            "a server that is sent the data set runs a scheduler, whose turns are not counted. Give "
            f"{SERVER}multi_turn_scheduler and {SERVER}max_model_len.",
        )
    elif not (job.rollout.colocated or job.rollout.multi_turn or shown):
        options.assumed["rollout.multi_turn"] = (
            f"The server is taken to generate one turn; else give {SERVER}multi_turn_scheduler=NAME."
        )
    if with_vllm and (config.release < COLOCATES or _spares_gpus(job, config)):
        options.leave_out(
            "use_vllm",
            "before 3.5, vLLM is placed by num_infer_workers, which is not modelled. For a later release, "
            "give vllm_mode.",
        )
    if with_vllm and trainer.base_format and (config.release < (4, 1) or trainer.base_format == "8bit"):
        options.leave_out("quant_method", "sending this quantised base to vLLM is not modelled.")
    if trainer.strategy == "zero3" and options.value("sync_ref_model", is_set, False):
        options.leave_out(
            "sync_ref_model", "it gathers the policy and the reference whole, which is not counted."
        )
    if trainer.megatron and trainer.entropy_in_update:
        key = "log_entropy" if options.has("log_entropy") else "top_entropy_quantile"
        options.leave_out(key, "the entropy is counted as verl computes it, with fewer copies of the logits.")
    size = options.value("per_device_eval_batch_size", count, 1)
    if job.schedule.validation and size > trainer.micro_batch:
        options.leave_out(
            "per_device_eval_batch_size", "evaluation is counted at the training's smaller batch."
        )
    if not with_vllm and trainer.strategy == "ddp" and visible_gpus(options) >= 2 * job.gpus // job.nodes:
        options.assumed["device_map"] = (
            "There are more visible GPUs than processes, so ms-swift may spread the layers over them; "
            "each process is counted on one."
        )
