"""ms-swift's PPO, and its training in fp8."""

import json

import pytest

import vrambench
from vrambench import InputError
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.memory import joint

PPO = (
    "NPROC_PER_NODE=2 swift rlhf --rlhf_type ppo --model Qwen/Qwen2.5-1.5B --reward_model Qwen/Qwen2.5-0.5B "
    "--max_length 256 --response_length 128 --per_device_train_batch_size 2 --gradient_accumulation_steps 4"
)


@pytest.fixture
def read(tmp_path):
    def reading(text):
        (path := tmp_path / "train.sh").write_text(text + "\n")
        return read_job(JobRequest(path, gpu="H100"))

    return reading


def test_the_value_model_is_an_adapted_copy_of_the_reward_model(read):
    reading = read(PPO)
    job, trainer = reading.job, reading.job.trainer
    assert (reading.unmodelled, reading.refusals) == ((), ())
    assert (trainer.critic.model, trainer.critic.lora_rank) == (job.residents[0].model, 8)
    assert (trainer.batch_size, job.rollout.samples, trainer.gradient_checkpointing) == (16, 1, False)
    assert joint.scores(job, 1) == [("logits", 8 * 128 * 151936 * 4 / 2**20, "")]


@pytest.mark.parametrize(
    "change", [{"trainer.micro_batch": 1}, {"trainer.logprob_micro_batch": 2}, {"trainer.lora_rank": 4}]
)
def test_a_change_is_written(read, change):
    reading = read(PPO)
    job = job_with(reading, overrides_for(reading, change))
    assert {path: job.at(path) for path in change} == change


def test_a_saved_job_reads_back(read, tmp_path):
    job = read(PPO).job
    (path := tmp_path / "forecast.json").write_text(json.dumps(vrambench.predict(job).to_dict()))
    assert vrambench.predict(path).job == job


def test_what_it_lacks_is_said(read):
    (part,) = read(f"{PPO} --num_mini_batches 2").unmodelled
    assert part.startswith("num_mini_batches=2")
    with pytest.raises(InputError, match="reward_model is not given"):
        read(PPO.replace("--reward_model Qwen/Qwen2.5-0.5B", ""))


def test_megatron_multiplies_in_fp8(read):
    reading = read("megatron rlhf --rlhf_type grpo --model Qwen/Qwen2.5-1.5B --fp8_format e4m3")
    assert (reading.job.trainer.megatron.fp8, reading.unmodelled) == (True, ())
