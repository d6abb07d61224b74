import re

import pytest

from vrambench.frameworks.base import framework_named
from vrambench.logs import LogScanner
from vrambench.logs.refused import printed_refusals

RULES = [
    (framework, rule)
    for framework in ("verl", "trl")
    for rule in printed_refusals(framework_named(framework))
]
LATER = "(Worker pid=3) shutting down\n" * 700
# How each rule's traceback ends in verl, vLLM, TRL, torch or Hydra, up to the words that tell it.
RAISED = {
    "adapted_head": "ValueError: Applying a PEFT adapter to `lm_head`",
    "auto_batch_size": "ValueError: auto_find_batch_size is not supported by GRPO,",
    "batch_among_gpus": "AssertionError: only support equal chunk.",
    "caps_above_positions": (
        "AssertionError: model context length should be greater than total sequence length"
    ),
    "chunked_prefill": (
        "ValueError: Enable chunked prefill, max_num_batched_tokens is smaller than max_model_len,"
    ),
    "context_above_positions": (
        "ValueError: max_model_len (8) should be less than or equal to max_position_embeddings"
    ),
    "dynamic_batching_differs": (
        "assert self.config.actor.use_dynamic_bsz == "
        "self.config.rollout.log_prob_use_dynamic_bsz\nAssertionError"
    ),
    "layout_among_gpus": "RuntimeError: world_size (8) is not divisible by 16",
    "incomplete_recomputation": "ValueError: When using recompute_granularity: full recompute_method must be",
    "engines_among_gpus": "AssertionError: rollout world_size: 8 is not divisible by",
    "eval_batch": "ValueError: The global eval batch size (8",
    "expandable_segments": "AssertionError: Expandable segments are not compatible with memory pool.",
    "fused_kernels": "AssertionError: calculate_sum_pi_squared is not supported with",
    "generation_batch": "ValueError: generation_batch_size (8) must be divisible by num_generations",
    "generation_batch_twice": (
        "ValueError: 'generation_batch_size' and 'steps_per_generation' can not be both configured"
    ),
    "graphs_with_free_cache": (
        "AssertionError: disable CUDA graph (enforce_eager = False) if free cache engine"
    ),
    "greedy_validation": "AssertionError: validation gen temperature should be greater than 0",
    "hybrid_engine": "AssertionError: Currently, only support hybrid engine",
    "hybrid_sharding": "ValueError: HSDP is not supported yet",
    "layered_summon": "ValueError: To use layered_summon, you must make sure base-model is preloaded",
    "legacy_micro_batch": "assert self.config.actor.ppo_micro_batch_size_per_gpu is not None\nAssertionError",
    "liger_loss": "ValueError: Liger loss does not support",
    "lora_rank": "ValueError: max_lora_rank (8) must be one of",
    "lora_rank_limit": "ValueError: lora_rank must be less than or equal to",
    "micro_batch_twice": "ValueError: [actor] You have set both 'actor.ppo_micro_batch_size' AND",
    "micro_batch_unset": "ValueError: [actor] Please set at least one of 'actor.ppo_micro_batch_size' or",
    "mini_batch_above_batch": "ValueError: train_batch_size (8) must be >= actor.ppo_mini_batch_size",
    "mini_batch_among_gpus": (
        "AssertionError: Got mini_batch_size=8 and self.engine.get_data_parallel_size()=8"
    ),
    "offload_policy": (
        'RuntimeError: Attempted to set the storage of a tensor on device "cpu" to a storage on'
    ),
    "eight_bits_in_vllm": "ValueError: vLLM does not support in-flight 8-bit quantization.",
    "one_generation": "ValueError: GRPO requires at least 2 generations",
    "option_too_new": "Could not override 'actor_rollout_ref.model.lora_rank'.",
    "overall_micro_batch": "assert config.critic.ppo_micro_batch_size * sp_size >= n_gpus\nAssertionError",
    "prompt_fills_context": "ValueError: Prompt length of 8 is longer than the maximum model length",
    "rollout_dtype": "ValueError: The model type 'gemma2' does not support float16. Reason:",
    "rollout_name": "AssertionError: Rollout hf with mode async not found",
    "routing_replay": "RuntimeError: rollout.enable_rollout_routing_replay=True requires vLLM >= 0.22.0",
    "expert_slices": "AssertionError: moe_tensor_parallel_size is only supported for trtllm",
    "rollout_parallelism": "AssertionError: expert_parallel_size must be equal to tensor_model_parallel_size",
    "sampling_correction": "ValueError: `top_p < 1.0`, `min_p > 0.0` or structured outputs need `top_k > 0`:",
    "sequence_parallel_heads": (
        "AssertionError: num_attention_heads 14 must be divisible by ulysses_sp_size 4"
    ),
    "sequence_parallel_padding": (
        "ValueError: When using sequence parallelism for critic, you must enable `use_remove_padding`."
    ),
    "sync_bucket": "AssertionError: Weight lm_head.weight is too large to fit in the bucket.",
    "sync_mode": "ValueError: Rollout mode 'sync' has been removed.",
    "sync_ref_model": "ValueError: You passed `sync_ref_model=True` while",
    "tensor_parallel_heads": "ValueError: vllm_tensor_parallel_size (8) must divide world size",
    "tiled_mlp": "ValueError: TiledMLP requires FSDP2.",
    "token_budget": "AssertionError: max_token_len must be greater than the sequence length.",
    "tokens_below_context": "ValueError: max_num_batched_tokens (8) is smaller than max_model_len",
    "tokens_below_sequences": (
        "ValueError: max_num_batched_tokens (8) must be greater than or equal to max_num_seqs"
    ),
    "v0_engine": "ValueError: Using V1 LLMEngine, but envs.VLLM_USE_V1=False.",
    "vllm_version": "NotImplementedError: PPO LoRA is not supported before vllm",
    "whole_micro_batches": "AssertionError: data size must be divisible by force_group_size",
    "whole_mini_batches": (
        "assert self.batch.batch_size[0] % mini_batch_size == 0\nAssertionError: 9 % 8 != 0"
    ),
    "xformers_backend": "ValueError: Attention backend 'XFORMERS' has been removed",
}


def diagnosis(framework, ending, later=LATER):
    scanner = LogScanner()
    scanner.feed(f'Traceback (most recent call last):\n  File "/code/{framework}/x.py", line 9, in f\n')
    scanner.feed(f"{ending}\n{later}")
    return scanner.diagnosis()


@pytest.mark.parametrize(("framework", "rule"), RULES, ids=[f"{name}-{rule.name}" for name, rule in RULES])
def test_each_rules_message_gets_its_fix(framework, rule):
    plain = [phrase for phrase in rule.phrases.splitlines() if re.fullmatch(r"[\w ,'`=-]+", phrase)]
    endings = [f"ValueError: {phrase}" for phrase in plain] + [RAISED.get(rule.name)] * (rule.name in RAISED)
    assert endings, "add the rule's message to RAISED"
    for ending in endings:
        found = diagnosis(framework, ending, LATER if "Error" in ending else "")
        assert (found.outcome, found.kind, found.advice) == ("other_failure", rule.name, (rule.fix,))


STATEMENT = "assert self.config.actor.ppo_micro_batch_size_per_gpu is not None"
BUDGET = "AssertionError: max_token_len must be greater than the sequence length."


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (f"    {STATEMENT}\n           ^^^^^^^^\nAssertionError", "legacy_micro_batch"),
        (f"--> 9     {STATEMENT}\n    10     go()\n\nAssertionError: ", "legacy_micro_batch"),
        (f"     8     {STATEMENT}\n--> 9     assert ready\n\nAssertionError: ", "exception"),
        (f'assert x\nAssertionError\n  File "y.py"\n{STATEMENT}\nAssertionError', "legacy_micro_batch"),
        (BUDGET.replace("greater ", "greater\n"), "token_budget"),
        (
            "pydantic_core._pydantic_core.ValidationError: 1 validation error for SchedulerConfig\n"
            "  Value error, max_num_batched_tokens (8) must be greater than or equal to max_num_seqs (9).",
            "tokens_below_sequences",
        ),
        (f"KeyError: 'x'\n\n\n\nmore\nand more\n{BUDGET}", "token_budget"),
        (f"{BUDGET}\nRuntimeError: CUDA error: out of memory", "cuda_oom"),
        (f"WARNING {BUDGET}", "unfinished"),
    ],
)
def test_the_forms_in_which_a_refusal_is_printed(ending, kind):
    assert diagnosis("verl", ending).kind == kind
