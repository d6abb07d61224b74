"""GRPO with LoRA on one GPU. vrambench reads this file, and does not run it."""

import argparse

from datasets import load_dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import accuracy_reward

parser = argparse.ArgumentParser()
parser.add_argument("--size", default="1.7B")
parser.add_argument("--group", type=int, default=8)
flags = parser.parse_args()

config = GRPOConfig(
    model_init_kwargs={"dtype": "bfloat16"},
    num_generations=flags.group,
    per_device_train_batch_size=flags.group,
    max_completion_length=1024,
    use_vllm=True,
    vllm_max_model_length=1536,
)
GRPOTrainer(
    f"Qwen/Qwen3-{flags.size}",
    accuracy_reward,
    config,
    train_dataset=load_dataset("trl-lib/DeepMath-103K", split="train"),
    peft_config=LoraConfig(r=16, target_modules="all-linear"),
).train()
