"""Each rule at settings that break it, in a release that has it and in one that does not."""

import random
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vrambench
from tests.jobs import jobs, level
from tests.needs import need_modules
from vrambench.advice.options import repaired
from vrambench.catalog.versions import installed_version
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.overrides import refusals_in
from vrambench.frameworks.refusals import find_refusals, refusals_of
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.logs.refused import printed_refusals, refusal_message
from vrambench.spec import Reading

A, R, M = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "actor_rollout_ref.model"
MICRO, LOGPROB = f"{A}.ppo_micro_batch_size", f"{R}.log_prob_micro_batch_size"
REFERENCE = "actor_rollout_ref.ref.log_prob_micro_batch_size"
VERL = {
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 64,
    f"{M}.path": "Qwen/Qwen2.5-3B-Instruct",
    f"{M}.use_remove_padding": True,
    f"{A}.ppo_mini_batch_size": 32,
    f"{MICRO}_per_gpu": 2,
    f"{LOGPROB}_per_gpu": 2,
    f"{REFERENCE}_per_gpu": 2,
    f"{R}.name": "vllm",
    f"{R}.n": 4,
}
TRL = {
    "model_name_or_path": "Qwen/Qwen2.5-1.5B-Instruct",
    "per_device_train_batch_size": 8,
    "use_vllm": True,
    "vllm_mode": "colocate",
}
DYNAMIC = f"{A}.use_dynamic_bsz=True"
PPO = "algorithm.adv_estimator=gae critic.ppo_micro_batch_size_per_gpu=2"
LORA = f"{M}.lora_rank=32"
POLICY = f"{A}.strategy=fsdp2 {A}.fsdp_config.offload_policy=True"
MEGATRON = f"{A}.megatron"
SEGMENTS = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
XFORMERS = "VLLM_ATTENTION_BACKEND=XFORMERS"
SGLANG = f"{R}.name=sglang"

# The rule, what is added to a script that runs (`~key` takes out), and versions that stop and that do not.
VERL_CASES = [
    ("layout_among_gpus", f"{MEGATRON}.pipeline_model_parallel_size=3", "0.9.1", None),
    ("layout_of_model", f"{MEGATRON}.expert_model_parallel_size=2", "0.9.1", None),
    ("layers_among_stages", f"{MEGATRON}.pipeline_model_parallel_size=8", "0.9.1", None),
    (
        "experts_without_sequence_parallel",
        f"{M}.path=Qwen/Qwen3-30B-A3B {MEGATRON}.tensor_model_parallel_size=2 "
        f"{MEGATRON}.sequence_parallel=False",
        "0.9.1",
        None,
    ),
    (
        "precision_aware_optimizer",
        f"{MEGATRON}.use_distributed_optimizer=False {A}.optim.use_precision_aware_optimizer=True",
        "0.9.1",
        None,
    ),
    (
        "incomplete_recomputation",
        f"{MEGATRON}.override_transformer_config.recompute_granularity=full",
        "0.9.1",
        None,
    ),
    ("megatron_option_absent", f"{MEGATRON}.grad_offload=True", "0.9.1", "0.9.0"),
    ("micro_batch_unset", f"~{LOGPROB}_per_gpu", "0.9.1", "0.1"),
    ("micro_batch_unset", "algorithm.adv_estimator=gae", "0.9.1", None),
    ("micro_batch_twice", f"{MICRO}=16", "0.2.0", "0.1"),
    ("micro_batch_twice", "algorithm.adv_estimator=gae critic.ppo_micro_batch_size=16", "0.5.0", "0.4.1"),
    ("legacy_micro_batch", f"~{MICRO}_per_gpu {MICRO}=16", "0.8.0", "0.7.1"),
    ("legacy_micro_batch", f"~{LOGPROB}_per_gpu {LOGPROB}=16", "0.9.1", "0.6.1"),
    ("overall_micro_batch", f"~{MICRO}_per_gpu {MICRO}=4", "0.6.1", "0.1"),
    ("batch_among_gpus", f"{DYNAMIC} data.train_batch_size=33", "0.5.0", "0.9.1"),
    ("mini_batch_above_batch", f"{A}.ppo_mini_batch_size=128", "0.3.0", "0.1"),
    ("mini_batch_among_gpus", f"{DYNAMIC} {A}.ppo_mini_batch_size=5 {MICRO}_per_gpu=1", "0.9.1", "0.7.1"),
    ("mini_batch_among_gpus", f"{DYNAMIC} {A}.ppo_mini_batch_size=1", "0.4.1", None),
    ("mini_batch_among_gpus", f"{PPO} critic.ppo_mini_batch_size=1", "0.9.1", None),
    ("whole_mini_batches", f"{A}.ppo_mini_batch_size=24", "0.8.0", "0.9.1"),
    ("whole_micro_batches", f"{DYNAMIC} {MICRO}_per_gpu=3", "0.4.0", "0.8.0"),
    ("whole_micro_batches", f"{LOGPROB}_per_gpu=5", "0.8.0", "0.7.1"),
    ("token_budget", f"{DYNAMIC} {A}.ppo_max_token_len_per_gpu=900", "0.9.1", None),
    ("token_budget", f"{DYNAMIC} {A}.ppo_max_token_len_per_gpu=900 {R}.max_model_len=800", "0.6.1", "0.9.1"),
    ("dynamic_batching_differs", f"{DYNAMIC} {R}.log_prob_use_dynamic_bsz=False", "0.8.0", "0.7.1"),
    ("option_too_new", f"{M}.use_fused_kernels=True", "0.3.0", "0.4.0"),
    ("vllm_version", "", "0.9.0/0.12.0", "0.8.0/0.12.0"),
    ("vllm_version", LORA, "0.9.1/0.29.0", "0.9.1/0.28.0"),
    ("vllm_version", "trainer.v1.trainer_mode=colocate_async", "0.9.1/0.35.0", "0.9.1/0.31.0"),
    ("rollout_name", f"~{R}.name", "0.6.0", "0.5.0"),
    ("sync_mode", f"{R}.mode=sync", "0.7.0", "0.6.1"),
    ("hybrid_engine", "actor_rollout_ref.hybrid_engine=False", "0.8.0", None),
    ("engines_among_gpus", "trainer.n_gpus_per_node=1", "0.9.1", None),
    ("routing_replay", f"{R}.enable_rollout_routing_replay=True", "0.9.1/0.20.0", "0.9.1/0.24.0"),
    ("expert_slices", f"+{R}.moe_tensor_parallel_size=2", "0.7.1", None),
    ("rollout_parallelism", f"{R}.expert_parallel_size=4", "0.9.1", None),
    ("graphs_with_free_cache", f"{R}.enforce_eager=False", "0.4.1", "0.5.0"),
    (
        "caps_above_positions",
        f"data.max_response_length=32768 {R}.max_num_batched_tokens=40000",
        "0.6.1",
        "0.7.1",
    ),
    ("chunked_prefill", "data.max_response_length=8192", "0.3.0", "0.7.0"),
    ("greedy_validation", f"{R}.temperature=0 {R}.val_kwargs.do_sample=True", "0.9.1", None),
    (
        "sequence_parallel_padding",
        f"{A}.ulysses_sequence_parallel_size=2 {M}.use_remove_padding=False",
        "0.9.1",
        None,
    ),
    ("sequence_parallel_padding", f"{PPO} critic.ulysses_sequence_parallel_size=2", "0.6.1", None),
    (
        "sequence_parallel_heads",
        f"{M}.path=Qwen/Qwen2.5-1.5B-Instruct trainer.n_gpus_per_node=6 {A}.ulysses_sequence_parallel_size=3 "
        f"{R}.n=6",
        "0.9.1",
        None,
    ),
    ("no_fsdp2", f"{A}.strategy=fsdp2", "0.3.0", "0.4.0"),
    ("hybrid_sharding", f"{A}.fsdp_config.fsdp_size=4", "0.2.0", "0.3.0"),
    ("tiled_mlp", f"{M}.tiled_mlp.enabled=True", "0.7.0", "0.8.0"),
    ("fused_kernels", f"{M}.use_fused_kernels=True {A}.calculate_sum_pi_squared=True", "0.9.1", None),
    ("offload_policy", f"{POLICY} trainer.save_freq=5", "0.8.0", "0.9.0"),
    ("offload_policy", f"{POLICY} trainer.use_legacy_worker_impl=disable", "0.7.1", "0.8.0"),
    ("lora_rank_limit", f"{M}.lora_rank=1024", "0.9.1", None),
    ("layered_summon", f"{LORA} {R}.layered_summon=True", "0.9.1", None),
    ("sync_bucket", f"{M}.path=Qwen/Qwen2.5-7B-Instruct", "0.7.1", "0.8.0"),
    ("expandable_segments", SEGMENTS, "0.9.0/0.20.0", "0.9.0/0.20.1"),
    ("expandable_segments", f"{SEGMENTS} {R}.free_cache_engine=False", "0.7.0", "0.6.1"),
    ("xformers_backend", f"{XFORMERS} VLLM_USE_V1=1", "0.4.1", "0.4.1/0.7.3"),
    ("xformers_backend", XFORMERS, "0.7.0", "0.4.1"),
    ("v0_engine", "VLLM_USE_V1=0", "0.6.1", "0.6.0"),
    ("context_above_positions", f"{R}.max_model_len=40000", "0.9.1", None),
    ("prompt_fills_context", f"{R}.max_model_len=512", "0.9.1", "0.7.0"),
    (
        "tokens_below_context",
        f"data.max_response_length=8192 {R}.enable_chunked_prefill=False",
        "0.3.0/0.6.3",
        "0.3.0/0.8.2",
    ),
    ("tokens_below_sequences", f"{R}.max_num_seqs=9000", "0.6.0", "0.5.0"),
    ("lora_rank", f"{M}.lora_rank=48", "0.6.0", "0.6.1"),
    ("rollout_dtype", f"{M}.path=google/gemma-2-2b-it {R}.dtype=float16", "0.6.0", "0.5.0"),
    ("saver_segments", f"{SGLANG} {SEGMENTS}", "0.6.1", "0.6.0"),
    ("context_below_caps", f"{SGLANG} {R}.max_model_len=800", "0.6.1", "0.7.1"),
    ("context_above_positions", f"{SGLANG} {R}.max_model_len=40000", "0.9.1", "0.7.0"),
    ("graphs_with_free_cache", f"{SGLANG} {R}.enforce_eager=False", "0.4.1", "0.5.0"),
    ("before_sglang", SGLANG, "0.2.0", "0.3.0"),
    ("attention_backend", f"{SGLANG} gpu=B200", "0.9.0", "0.9.1"),
]
TRL_CASES = [
    ("one_generation", "num_generations=1", "1.20.0", None),
    (
        "eight_bits_in_vllm",
        "use_peft=true load_in_8bit=true use_vllm=true vllm_mode=colocate",
        "1.20.0",
        "0.19.0",
    ),
    ("generation_batch_twice", "generation_batch_size=64 steps_per_generation=1", "1.20.0", "0.17.0"),
    ("generation_batch", "generation_batch_size=72", "1.20.0", None),
    ("generation_batch", "num_generations=6", "1.20.0", None),
    ("eval_batch", "eval_strategy=steps per_device_eval_batch_size=1 num_generations=16", "0.22.0", "0.21.0"),
    ("auto_batch_size", "auto_find_batch_size=true", "1.9.0", "1.8.0"),
    ("sync_ref_model", "sync_ref_model=true", "0.28.0", "0.27.0"),
    ("liger_loss", "use_liger_kernel=true top_entropy_quantile=0.2", "1.13.0", "1.14.0"),
    ("adapted_head", "use_peft=true lora_target_modules=[q_proj,lm_head]", "1.15.0", "1.14.0"),
    ("sampling_correction", "top_p=0.9", "1.20.0", "1.16.0"),
    ("expandable_segments", f"{SEGMENTS} vllm_enable_sleep_mode=true", "1.0.0", "1.20.0"),
    ("tokens_below_sequences", "steps_per_generation=1024", "1.20.0", "0.18.0"),
]
NO_OVERRIDE_HELPS = {
    "megatron_option_absent",
    "option_too_new",
    "vllm_version",
    "expandable_segments",
    "xformers_backend",
    "v0_engine",
}
NO_OVERRIDE_HELPS |= {"saver_segments", "before_sglang"}
CASES = [("verl", *case) for case in VERL_CASES] + [("trl", *case) for case in TRL_CASES]


def script(framework, added):
    options, exported = dict(VERL if framework == "verl" else TRL), []
    for word in added.split():
        key, _, value = word.partition("=")
        if key.isupper():
            exported.append(f"export {word}\n")
        elif key.startswith("~"):
            del options[key[1:]]
        else:
            options[key] = value
    if framework == "verl":
        words = ["python3 -m verl.trainer.main_ppo", *(f"{key}={value}" for key, value in options.items())]
    else:
        words = ["trl grpo --num_processes 8", *(f"--{key} {value}" for key, value in options.items())]
    return "".join(exported) + re.sub(r"\[(\w+),(\w+)\]", r"\1 \2", " ".join(words))


def read(framework, added, versions, *overrides):
    own, _, vllm = versions.partition("/")
    named = {f"{framework}_version": own, "vllm_version": vllm or None}
    added, _, gpu = added.partition(" gpu=")
    return read_job(
        JobRequest(text=script(framework, added), overrides=overrides, gpu=gpu or "H100", **named)
    )


def names(reading):
    return {refusal.rule.name for refusal in refusals_in(reading)}


@pytest.mark.parametrize(("framework", "name", "added", "stops", "runs"), CASES)
def test_a_rule_holds_in_its_releases_and_its_fix_clears_it(framework, name, added, stops, runs):
    reading = read(framework, added, stops)
    assert name in names(reading) and name not in names(read(framework, "", stops.partition("/")[0]))
    assert runs is None or not names(read(framework, added, runs)) - {"option_too_new"}
    assert reading.refusals == tuple(refusal.sentence for refusal in refusals_in(reading))
    overrides = repaired(reading)[1].overrides
    stays = name in NO_OVERRIDE_HELPS or (framework, name) == ("trl", "tokens_below_sequences")
    assert names(read(framework, added, stops, *overrides)) == ({name} if stays else set())


def test_every_rule_is_tested_and_documented():
    rules = {
        rule.name
        for framework in ("verl", "trl")
        for rule in framework_named(framework).rules
        if rule.name != "tensor_parallel_heads"
    }
    assert rules == {case[1] for case in CASES}
    page = (Path(__file__).parents[2] / "docs" / "refusals.md").read_text(encoding="utf-8")
    assert not {name for name in rules if f"| `{name}` |" not in page}


@pytest.mark.parametrize(
    ("added", "versions"),
    [
        (f"{DYNAMIC} ~{MICRO}_per_gpu ~{LOGPROB}_per_gpu", "0.9.1"),
        (f"{DYNAMIC} {MICRO}=16", "0.9.1"),
        (f"{LORA} {A}.use_kl_loss=True ~{REFERENCE}_per_gpu {REFERENCE}=16", "0.9.1"),
        (f"data.max_response_length=8192 {R}.mode=async", "0.6.0"),
        (f"{R}.max_model_len=65536 +{M}.override_config.max_position_embeddings=65536", "0.9.1"),
        (f"{SEGMENTS} {R}.name=trtllm", "0.7.0"),
        (f"{SGLANG} {XFORMERS} {M}.path=Qwen/Qwen2.5-7B-Instruct", "0.7.1"),
        (f"{SGLANG} data.max_response_length=8192", "0.4.1"),
        (f"{M}.path=Qwen/Qwen2.5-7B-Instruct {A}.fsdp_config.model_dtype=bf16", "0.7.1"),
        (
            f"{M}.path=Qwen/Qwen2.5-7B-Instruct {LORA} {R}.layered_summon=True {R}.load_format=safetensors",
            "0.7.1",
        ),
    ],
)
def test_what_only_resembles_a_refusal_is_accepted(added, versions):
    assert not read("verl", added, versions).refusals


def test_a_sketch_is_completed_where_a_script_is_refused():
    sketch = read_job(JobRequest(model="Qwen/Qwen2.5-3B-Instruct", gpu="H100", gpus=1, verl_version="0.9.1"))
    assert not sketch.refusals and "trainer.micro_batch" in sketch.assumed
    text = "python3 -m verl.trainer.main_ppo trainer.n_gpus_per_node=1"
    request = {"model": "Qwen/Qwen2.5-3B-Instruct", "gpu": "H100", "verl_version": "0.9.1"}
    expected = {"micro_batch_unset", "rollout_name", "engines_among_gpus"}
    assert names(read_job(JobRequest(text=text, **request))) == expected
    own_defaults = text.replace("verl.trainer.main_ppo", "recipe.dapo.main_dapo")
    assert not read_job(JobRequest(text=own_defaults, **request)).refusals


def test_a_job_without_settings_is_judged_by_the_defaults():
    uneven = level(changes={"trainer.batch_size": 48, "trainer.mini_batch_size": 32})
    assert not find_refusals(uneven.changed({"versions.verl": "0.9.1"}))
    assert find_refusals(uneven.changed({"versions.verl": "0.8.0"}))[0].rule.name == "whole_mini_batches"
    old = level(changes={"versions.verl": "0.6.1", "rollout.max_batched_tokens": 512})
    assert find_refusals(old)[0].rule.name == "chunked_prefill"


def test_bfloat16_is_refused_on_an_older_gpu():
    job = level()
    assert not refusals_of(job)
    assert "no bfloat16" in Reading(job, refusals_of(job.changed({"device.name": "T4"}))).refusals[0]


def test_no_bundled_run_is_refused():
    ran = {run.job for run in vrambench.load_dataset().runs if run.completed}
    assert len(ran) > 200 and not any(map(refusals_of, ran))


@given(jobs(), st.sampled_from(["0.1", "0.3.0", "0.6.1", "0.7.1", "0.8.0", "0.9.1"]))
def test_a_faults_own_changes_remove_it(job, version):
    job = job.changed({"versions.verl": version}) if job.framework == "verl" else job
    for refusal in find_refusals(job):
        if changes := refusal.fault.changes:
            assert refusal.sentence not in refusals_of(job.changed(changes)).values()


@pytest.mark.parametrize(
    ("name", "line"),
    [
        (
            "sync_bucket",
            "AssertionError: Weight w(torch.Size([9, 9]), torch.float32) is too large to fit in the bucket.",
        ),
        (
            "mini_batch_among_gpus",
            "AssertionError: Got mini_batch_size=4 and self.engine.get_data_parallel_size()=8",
        ),
        ("legacy_micro_batch", "    assert self.config.actor.ppo_micro_batch_size_per_gpu is not None"),
        (
            "micro_batch_unset",
            "ValueError: [critic] Please set at least one of 'critic.micro_batch_size' or ...",
        ),
        (
            "batch_among_gpus",
            "AssertionError: real_train_batch_size (36) must be divisible by total n_gpus (8).",
        ),
        ("lora_rank", "ValueError: max_lora_rank (48) must be one of (8, 16, 32, 64, 128, 256)."),
        ("expandable_segments", "AssertionError: Expandable segments are not compatible with memory pool."),
        (
            "graphs_with_free_cache",
            "AssertionError: disable CUDA graph (enforce_eager = False) if free cache engine",
        ),
        (
            "generation_batch",
            "ValueError: generation_batch_size (20) must be divisible by num_generations (8).",
        ),
        (
            "eval_batch",
            "ValueError: The global eval batch size (1 * 2) must be divisible by the number of ...",
        ),
    ],
)
def test_a_message_gets_the_fix_that_the_forecast_gives(name, line):
    framework, _, added, stops, _ = next(case for case in CASES if case[1] == name)
    kind = refusal_message(line).kind
    printed = next(each for each in printed_refusals(framework_named(framework)) if each.name == kind)
    assert printed.name == name and any(fragment in line.lower() for fragment in printed.fragments)
    assert any(sentence.endswith(printed.fix) for sentence in read(framework, added, stops).refusals)


@settings(max_examples=30)
@given(
    st.data(),
    st.sampled_from([*printed_refusals(framework_named("verl")), *printed_refusals(framework_named("trl"))]),
)
def test_whatever_matches_a_message_holds_one_of_its_fragments(data, printed):
    text = data.draw(st.from_regex(data.draw(st.sampled_from(printed.phrases.splitlines()))))
    assert any(len(fragment) > 8 and fragment in text for fragment in printed.fragments)


def test_an_ordinary_line_is_no_refusal():
    assert refusal_message("[validate_config] All configuration checks passed successfully!") is None


@pytest.mark.slow
def test_the_installed_verl_agrees_and_accepts_each_repair():
    """`validate_config` makes only some of verl's checks, so it may accept what a worker then refuses."""
    need_modules("verl")
    import hydra
    from verl.utils.config import validate_config

    def accepts(overrides):
        config = hydra.compose("ppo_trainer", overrides)
        try:
            validate_config(
                config, config.actor_rollout_ref.actor.use_kl_loss, config.algorithm.adv_estimator == "gae"
            )
        except (AssertionError, ValueError, hydra.errors.InstantiationException):
            return False
        return True

    in_workers = {"legacy_micro_batch", "mini_batch_among_gpus", "whole_micro_batches"}
    choices = [
        DYNAMIC,
        f"{A}.use_kl_loss=True",
        f"{A}.ppo_mini_batch_size=128",
        "data.train_batch_size=33",
        f"{A}.ulysses_sequence_parallel_size=2",
        f"{M}.use_remove_padding=False",
        *(f"{key}={size}" for key in (MICRO, LOGPROB, REFERENCE) for size in (4, 16)),
        *(f"{key}_per_gpu=null" for key in (MICRO, LOGPROB, REFERENCE)),
    ]
    draw, verdicts = random.Random(1), set()
    folder = Path(find_spec("verl").origin).parent / "trainer/config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        for _ in range(8):
            added = " ".join(draw.sample(choices, 3))
            reading = read("verl", added, installed_version("verl"))
            overrides = script("verl", added).split()[3:]
            verdicts.add(accepted := accepts(overrides))
            assert names(reading) <= in_workers if accepted else names(reading), added
            assert accepted or accepts([*overrides, *repaired(reading)[1].overrides]), added
    assert verdicts == {True, False}
