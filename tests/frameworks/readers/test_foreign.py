"""Another trainer's file is refused by name, and never read as one of ours."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vrambench
from vrambench import InputError

MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
NEMO = "grpo:\n  num_prompts_per_step: 8\npolicy:\n  generation:\n    temperature: 1.0\n    vllm_cfg: {}\n"
GRPO = f"trl grpo --model_name_or_path {MODEL} --num_generations 4 --per_device_train_batch_size 4\n"
COMMANDS = [
    ("uv run examples/run_grpo.py --config my.yaml policy.dtensor_cfg.enabled=true", "NeMo-RL"),
    ("python -m skyrl_train.entrypoints.main_base trainer.train_batch_size=8", "SkyRL"),
    ("python -m my.main trainer.placement.colocate_all=true data.train_batch_size=8", "SkyRL"),
    ("python -m areal.launcher.local my_grpo.py --config my.yaml", "AReaL"),
    ("python open_instruct/grpo_fast.py --per_device_train_batch_size 1", "Open Instruct"),
    ("llamafactory-cli train my.yaml", "LLaMA-Factory"),
    ("accelerate launch -m axolotl.cli.train my.yml", "Axolotl"),
    ("tune run lora_finetune_single_device --config my", "torchtune"),
    ("swift sft --per_device_train_batch_size 1", "supervised"),
    ("trl sft --per_device_train_batch_size 1", "supervised"),
    ("deepspeed --module openrlhf.cli.train_sft --max_len 64", "supervised"),
    ("torchrun -m verl.trainer.fsdp_sft_trainer data.train_batch_size=8", "supervised"),
    ("swift rlhf --rlhf_type dpo --per_device_train_batch_size 1", "preference"),
    ("trl dpo --per_device_train_batch_size 1", "preference"),
]
FILES = [
    (NEMO, "NeMo-RL"),
    ("defaults: ../base.yaml\ncluster:\n  gpus_per_node: 8\n", "NeMo-RL"),
    ("gconfig:\n  n_samples: 4\nvllm:\n  max_model_len: 512\n", "AReaL"),
    ("defaults:\n  - base\nactor_train:\n  training_args:\n    per_device_train_batch_size: 1\n", "ROLL"),
    ("stage: ppo\nfinetuning_type: lora\nper_device_train_batch_size: 1\n", "LLaMA-Factory"),
    ("rl: grpo\ntrl:\n  num_generations: 4\n", "Axolotl"),
    ("per_device_train_batch_size: 2\nmax_length: 512\n", "supervised"),
    ("python train.py --per_device_train_batch_size 2 --generation_max_length 64\n", "supervised"),
]


def predict(text, **options):
    return vrambench.predict(text=text, gpu="H100", model=MODEL, **options)


@pytest.mark.parametrize(("text", "title"), COMMANDS + FILES)
def test_it_is_refused_by_name(text, title):
    with pytest.raises(InputError, match=f"{title}.*not modelled"):
        predict(text)


@given(st.lists(st.sampled_from(COMMANDS), min_size=1, max_size=3), st.integers(0, 3))
def test_the_rl_job_is_found_among_other_trainers(others, place):
    lines = [f"{command}\n" for command, _ in others]
    lines.insert(place, GRPO)
    assert predict("".join(lines)).job == predict(GRPO).job


def test_naming_the_framework_settles_a_file_that_does_not_tell():
    assert predict("per_device_train_batch_size: 8\n", framework="trl").job.trainer.micro_batch == 8
