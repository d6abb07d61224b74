# LoRA GRPO with TRL and a colocated vLLM, on one GPU: trl grpo --config grpo.yaml
model_name_or_path: Qwen/Qwen2.5-3B-Instruct
dtype: bfloat16
use_peft: true
lora_r: 32
lora_target_modules: all-linear

dataset_name: data/math
reward_funcs: [accuracy_reward]
output_dir: runs/qwen2.5-3b-grpo

learning_rate: 1.0e-5
num_generations: 8
per_device_train_batch_size: 4
gradient_accumulation_steps: 16
max_completion_length: 1024
max_steps: 500

use_vllm: true
vllm_mode: colocate
vllm_gpu_memory_utilization: 0.35
vllm_max_model_length: 1536
vllm_enable_sleep_mode: true
