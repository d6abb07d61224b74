"""`unmodelled` holds what could take more memory; an uncounted saving is an assumption."""

import json

import pytest

from tests.frameworks.readers.inputs import (
    ACTOR,
    FIXED,
    FSDP,
    MODEL,
    PPO,
    QWEN,
    REF,
    ROLLOUT,
    job_of,
    read,
    said,
)
from vrambench.frameworks.overrides import overrides_for

TRL = (f"model_name_or_path={QWEN}", "num_generations=8", "dtype=bfloat16")
LORA, FSDP2, ZERO2 = "use_peft=true", "accelerate_config=fsdp2", "accelerate_config=zero2"


@pytest.mark.parametrize(
    ("base", "overrides"),
    [
        (FIXED, "reward.reward_model.enable=True"),
        (FIXED, "reward_model.enable=true"),
        (FIXED, f"{REF}fsdp_config.reshard_after_forward=False"),
        (FIXED, f"{FSDP}use_torch_compile=False"),
        (FIXED, f"{ACTOR}entropy_from_logits_with_chunking=True {ACTOR}entropy_from_logits_chunk_size=8192"),
        (FIXED, f"+{ROLLOUT}engine_kwargs.vllm.max_logprobs=1000"),
        (PPO, "critic.fsdp.use_no_sync_for_gradient_accumulation=True"),
        (PPO, "+critic.model.override_config.num_hidden_layers=99"),
        (TRL, "reward_model=org/judge"),
        (TRL, "reward.model_name=org/judge"),
        (TRL, "activation_checkpointing_kwargs.every_n_layers=2"),
        (TRL, "generation_kwargs.max_new_tokens=4096"),
        (TRL, "pad_to_multiple_of=1024"),
        (TRL, "eval_strategy=steps per_device_eval_batch_size=16"),
        (TRL, f"{FSDP2} fsdp_auto_wrap_policy=NO_WRAP"),
        (TRL, f"{ZERO2} deepspeed.zero_optimization.reduce_bucket_size=2000000000"),
    ],
)
def test_what_could_take_more_is_unmodelled(base, overrides):
    (sentence,) = read(None, *base, *overrides.split()).unmodelled
    assert sentence.startswith(overrides.split()[-1].lstrip("+").replace("true", "True"))


@pytest.mark.parametrize(
    ("base", "overrides"),
    [
        (FIXED, f"{MODEL}use_liger=True"),
        (FIXED, f"{MODEL}lora_rank=8 {MODEL}exclude_modules=visual"),
        (FIXED, f"+{FSDP}mixed_precision.reduce_dtype=bf16"),
        (FIXED, f"{ROLLOUT}max_model_len=1024 +{MODEL}override_config.max_position_embeddings=131072"),
        (PPO, "critic.fsdp.model_dtype=bf16"),
        (TRL, "optim=paged_adamw_32bit"),
        (TRL, "activation_offloading=true"),
        (TRL, f"{FSDP2} fsdp_config.activation_checkpointing=true"),
    ],
)
def test_a_saving_is_an_assumption(base, overrides):
    reading = read(None, *base, *overrides.split())
    assert not reading.unmodelled
    assert overrides.split()[-1].lstrip("+").replace("true", "True") in said(reading)


@pytest.mark.parametrize("version", ["0.1", "0.3.0", "0.5.0", "0.6.1", "0.7.1", "0.9.1"])
def test_an_unnamed_reward_model_is_unmodelled_in_every_version(version):
    text = "python -m verl.trainer.main_ppo " + " ".join(FIXED)
    for spelling in (
        "reward_model.enable=$RM",
        "+reward_model='{enable:true}'",
        "reward.reward_model.enable=1",
    ):
        assert "reward model" in read(f"{text} {spelling}", verl_version=version).unmodelled[0]


def test_a_reward_model_in_python_is_unmodelled():
    start = f"args = GRPOConfig(num_generations=4)\nGRPOTrainer(model='{QWEN}', args=args, reward_funcs="
    assert not read(start + "[length])").unmodelled
    assert read(start + "[length, 'org/judge'])").unmodelled
    assert read(start + "rm)\nrm = AutoModelForSequenceClassification.from_pretrained(name)").unmodelled


def test_host_memory_matters_once_the_host_is_known():
    resampling = (*FIXED, "algorithm.filter_groups.enable=True")
    assert not read(None, *resampling).unmodelled
    assert read(None, *resampling, host_memory="512GB").unmodelled


def test_a_part_that_the_job_lacks_takes_nothing():
    assert not read(None, *FIXED, "critic.fsdp.reshard_after_forward=False").unmodelled


def test_hybrid_sharding_differs_only_across_nodes():
    hybrid = (*TRL, "accelerate_config=fsdp1", "fsdp_reshard_after_forward=HYBRID_SHARD")
    assert (bool(read(None, *hybrid, gpus=8).unmodelled), bool(read(None, *hybrid, gpus=16).unmodelled)) == (
        False,
        True,
    )


def test_a_trl_configuration_exports_its_env():
    assert "NCCL_BUFFSIZE" in read(None, *TRL, "env.NCCL_BUFFSIZE=33554432").unmodelled[0]


def test_launch_files_are_read_whole(tmp_path):
    zero = {"stage": 3, "stage3_max_live_parameters": 3e9, "reduce_bucket_size": "auto", "overlap_comm": True}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero, "activation_checkpointing": {}}))
    reading = read(None, *TRL, f"deepspeed={tmp_path}/ds.json")
    assert [sentence.partition("=")[0] for sentence in reading.unmodelled] == [
        "zero_optimization.stage3_max_live_parameters"
    ]
    assert reading.job.trainer.gradient_checkpointing
    (tmp_path / "old.yaml").write_text("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: 3}")
    assert job_of(None, *TRL, f"accelerate_config={tmp_path}/old.yaml").trainer.strategy == "ddp"
    assert read(None, *TRL, "deepspeed=absent/my_zero3.json").unmodelled


def test_checkpointing_under_its_new_name():
    reading = read(None, *TRL, "activation_checkpointing=false", "gradient_checkpointing=true")
    assert not reading.job.trainer.gradient_checkpointing
    assert overrides_for(reading, {"trainer.gradient_checkpointing": True}) == [
        "activation_checkpointing=True"
    ]
    assert job_of(None, *TRL, "fsdp_config.activation_checkpointing=false").trainer.gradient_checkpointing


def test_ligers_loss_had_an_option_of_its_own():
    reading = read(None, *TRL, "use_liger_kernel=true", trl_version="0.24.0")
    assert not reading.job.trainer.fused_head
    assert overrides_for(reading, {"trainer.fused_head": True}) == ["use_liger_loss=True"]
    assert job_of(None, *TRL, "use_liger_kernel=true", trl_version="0.25.0").trainer.fused_head


def test_gpus_win_over_a_bundled_accelerate_file():
    assert job_of(None, *TRL, ZERO2).gpus == 8
    assert job_of(None, *TRL, ZERO2, gpus=2).gpus == 2
    assert job_of(None, *TRL, ZERO2, "num_processes=4", gpus=2).gpus == 4


def test_a_context_that_cuts_responses_short_is_said():
    assert "room for 344 of their 768 tokens" in said(read(None, *FIXED, f"{ROLLOUT}max_model_len=600"))
    assert "cuts" not in said(read(None, *FIXED, f"{ROLLOUT}max_model_len=1024"))
    short = (*TRL, "use_vllm=true", "max_prompt_length=256", "vllm_max_model_length=512")
    assert "vllm_max_model_length=512 cuts responses short" in said(read(None, *short))


def test_the_fully_asynchronous_trainer_has_no_batch_of_its_own():
    streamed = ("data.train_batch_size=0", "async_training.require_batches=4")
    assert job_of(None, *FIXED, *streamed).trainer.batch_size == 128
