import json

import pytest
import yaml

from tests.frameworks.readers.inputs import QWEN, job_of, read, said
from vrambench.errors import InputError

SETTINGS = {
    "model_name_or_path": QWEN,
    "use_vllm": True,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 8,
    "max_completion_length": 1024,
    "vllm_max_model_length": 1280,
}
YAML = yaml.safe_dump(SETTINGS)
FLAGS = " ".join(f"--{key} {value}" for key, value in SETTINGS.items())
PYTHON = f"""from trl import GRPOConfig, GRPOTrainer
MODEL, COMPLETION = "ignored", 0
name = "{QWEN}"
length = 1024
args = GRPOConfig(output_dir=os.getcwd(), use_vllm=True, per_device_train_batch_size=4,
    gradient_accumulation_steps=8, max_completion_length=length, vllm_max_model_length=length + 256)
GRPOTrainer(model=name, args=args, reward_funcs=score).train()
"""
FORMS = {
    "json": json.dumps(SETTINGS),
    "sections": yaml.safe_dump({"trainer": SETTINGS, "reward": {"model": "other", "temperature": 0}}),
    "command": f"trl grpo {FLAGS}",
    "flags alone": FLAGS,
    "dashes": "python grpo.py "
    + FLAGS.replace("--use_vllm True", "--use-vllm").replace("length ", "length="),
    "beside a server": f"trl vllm-serve --model {QWEN} --max_model_len 9 &\ntrl grpo {FLAGS}",
    "assignments": "\n".join(f"{key}={value}" for key, value in SETTINGS.items()),
    "python": PYTHON,
    "printed": "args GRPOConfig(\nhub_token=<HUB_TOKEN>,\nfsdp=[],\neval_strategy=IntervalStrategy.NO,\n"
    + "".join(f"{key}={value},\n" for key, value in SETTINGS.items())
    + ")\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_job(form):
    assert job_of(FORMS[form]).changed({"unmodelled": ()}) == job_of(YAML)


def test_defaults_and_what_trl_hands_to_vllm():
    reading = read(YAML, "vllm_tensor_parallel_size=2", gpus=4)
    trainer, rollout = reading.job.trainer, reading.job.rollout
    assert (trainer.strategy, trainer.master_dtype, trainer.compute_dtype) == ("ddp", "fp32", "bf16")
    assert (trainer.batch_size, trainer.reference, trainer.remove_padding) == (4 * 8 * 4 // 8, False, False)
    assert (rollout.max_num_seqs, rollout.max_batched_tokens, rollout.sleep) == (4 * 2 * 8, 4096, False)
    assert reading.job.lengths.max_prompt == 256
    assert "float32" in said(reading)
    small = job_of(
        YAML, "per_device_train_batch_size=1", "gradient_accumulation_steps=2", "num_generations=2"
    )
    assert small.rollout.max_batched_tokens == 2 * 1280


def test_where_the_rollout_runs():
    assert job_of(YAML, "use_vllm=false").rollout.engine == "transformers"
    assert not job_of(YAML, "vllm_mode=server").rollout.colocated
    assert not job_of(YAML, trl_version="0.25.1").rollout.colocated


def test_a_generation_may_span_several_optimizer_steps():
    trainer = job_of(YAML, "generation_batch_size=128").trainer
    assert (trainer.batch_size, trainer.mini_batch_size) == (16, 4)
    assert "would stop" in said(read(YAML, "generation_batch_size=30"))


def test_lora():
    assert job_of(YAML, "lora_r=64").trainer.lora_rank == 0
    trainer = job_of(YAML, "use_peft=true").trainer
    assert (trainer.lora_rank, trainer.lora_targets) == (16, ("q_proj", "v_proj"))
    command = f"trl grpo {FLAGS} --use_peft --lora_target_modules q_proj up_proj --no_gradient_checkpointing"
    trainer = job_of(command).trainer
    assert (trainer.lora_targets, trainer.gradient_checkpointing) == (("q_proj", "up_proj"), False)
    assert (
        job_of(PYTHON.replace("args=args", "args=args, peft_config=LoraConfig(r=4)")).trainer.lora_rank == 4
    )


def test_the_loader_s_own_dtype_wins():
    assert (
        job_of(YAML + "model_init_kwargs: {dtype: bfloat16}\ndtype: float32").trainer.master_dtype == "bf16"
    )


@pytest.mark.parametrize(
    ("launch", "gpus", "strategy", "offloads"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1,2 accelerate launch grpo.py", 3, "ddp", False),
        ("torchrun --nproc_per_node 4 --nnodes 2 grpo.py --fsdp 'full_shard auto_wrap'", 8, "fsdp2", False),
        ("trl grpo --accelerate_config zero2 --num_processes 2", 2, "zero2", False),
        ("trl grpo --accelerate_config fsdp1", 8, "fsdp", False),
        ("accelerate launch --config_file mine.yaml grpo.py", 4, "zero3", True),
        ("accelerate launch --config_file mine.yaml --num_processes=2 grpo.py", 2, "zero3", True),
        ("accelerate launch --config_file absent/deepspeed_zero3.yaml grpo.py", 1, "zero3", False),
        ("deepspeed --num_gpus 2 grpo.py --deepspeed ds.json", 2, "zero2", True),
    ],
)
def test_the_launcher_gives_the_gpus_and_the_strategy(tmp_path, launch, gpus, strategy, offloads):
    deepspeed = {"zero_stage": 3, "offload_optimizer_device": "cpu"}
    accelerate = {"distributed_type": "DEEPSPEED", "num_processes": 4, "deepspeed_config": deepspeed}
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(accelerate))
    (tmp_path / "ds.json").write_text(
        json.dumps({"zero_optimization": zero, "gradient_accumulation_steps": "auto"})
    )
    (tmp_path / "grpo.yaml").write_text(YAML)
    (tmp_path / "run.sh").write_text(f"{launch} --config grpo.yaml --beta 0.1")
    job = job_of(source=tmp_path / "run.sh")
    assert (job.gpus, job.trainer.strategy, job.trainer.optimizer_offload) == (gpus, strategy, offloads)
    assert (job.trainer.micro_batch, job.trainer.reference) == (4, True)


@pytest.mark.parametrize(
    "override",
    [
        "max_completion_length=null",
        "reward_funcs=org/judge",
        "use_dora=true",
        "optim=ademamix",
        "deepspeed=absent.json",
        "attn_implementation=eager",
    ],
)
def test_what_is_not_modelled_is_named(override):
    (sentence,) = read(YAML, override).unmodelled
    assert sentence.startswith(override.replace("true", "True"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML + "vllm_gpu_memory_utilisation: 0.5", "line 7: .* Did you mean vllm_gpu_memory_utilization"),
        (YAML + "gpu_memory_utilisation: 0.5", "Did you mean gpu_memory_utilization"),
        (YAML + "vllm_mode: both", "colocate or server"),
        ("trl grpo --config absent.yaml", "not here"),
        (f"trl grpo {FLAGS} --num_generations $N", "--env N=VALUE"),
        (PYTHON.replace("size=4", "size=pick()"), "line 5: .* not known without running"),
    ],
)
def test_what_cannot_be_read_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        read(text)
