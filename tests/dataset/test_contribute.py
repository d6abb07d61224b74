import json
import socket
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vrambench.cli.main import main
from vrambench.dataset.contribute import record_of
from vrambench.dataset.field import load_field, records_text
from vrambench.dataset.field_jobs import job_of
from vrambench.errors import InputError
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.frameworks.runs import read_run
from vrambench.spec import Lengths

SETTINGS = (
    "algorithm.adv_estimator=grpo",
    "actor_rollout_ref.model.path=/home/ada/models/Qwen2.5-3B-Instruct",
    "data.train_batch_size=64",
    "data.max_prompt_length=512",
    "data.max_response_length=1024",
    "actor_rollout_ref.actor.ppo_mini_batch_size=64",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4",
    "actor_rollout_ref.actor.strategy=fsdp2",
    "actor_rollout_ref.model.lora_rank=8",
    "actor_rollout_ref.model.target_modules=[q_proj,v_proj]",
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4",
    "trainer.n_gpus_per_node=4",
)
STEP = (
    "step:{} - perf/max_memory_allocated_gb:31.5 - prompt_length/mean:104.0 - prompt_length/max:171.0 - "
    "response_length/mean:480.5 - response_length/max:1012.0\n"
)
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 21.04 GiB.\n"


def log(folder, *more, end="", steps=2):
    path = folder / "ada.log"
    command = "+ python3 -m verl.trainer.main_ppo " + " ".join(f"'{each}'" for each in (*SETTINGS, *more))
    path.write_text(command + "\n" + "".join(STEP.format(n + 1) for n in range(steps)) + end)
    return path


def test_the_record_is_the_logs_job_with_its_figures(tmp_path):
    run = read_run(log(tmp_path))
    record = record_of(run, gpu="H100")
    own = read_job(JobRequest(run=run, gpu="H100")).job
    job = job_of(record)
    assert (job.model, job.trainer, job.rollout, job.gpus) == (own.model, own.trainer, own.rollout, 4)
    assert replace(job.lengths, profile=None) == Lengths(512, 1024)
    assert (record.outcome, record.steps, record.trainer, record.gpu_basis) == ("ran", 2, "fsdp2", "stated")
    assert record.measured["max_memory_allocated_gib"] == 31.5
    assert record.lengths["response_mean_max"] == 480.5
    assert "ada" not in records_text([record]).replace("adapt", "")


PLACES = (
    "trainer.project_name={}",
    "trainer.experiment_name={}",
    "trainer.default_local_dir=/scratch/{}/out",
    "data.train_files=[/data/{}.parquet]",
    "custom_reward_function.path={}.py",
    "custom_reward_function.name={}",
    "reward_model.reward_manager={}",
    "actor_rollout_ref.model.lora_adapter_path={}",
    "actor_rollout_ref.model.external_lib={}",
    "actor_rollout_ref.ref.model.path=/{}/ref",
    "actor_rollout_ref.rollout.multi_turn.tool_config_path=/{}/tools.yaml",
    "critic.model.path={}/critic",
    "+ray_kwargs.ray_init.runtime_env.env_vars.WANDB_API_KEY={}",
    "+ray_kwargs.ray_init.address=ray://{}:10001",
    "+actor_rollout_ref.rollout.engine_kwargs.vllm.hf_token={}",
    "+trainer.note={}",
)


@settings(max_examples=6, deadline=None)
@given(st.from_regex(r"zq[a-z0-9_]{4,12}", fullmatch=True), st.sets(st.sampled_from(PLACES), min_size=4))
def test_nothing_private_is_kept(tmp_path_factory, secret, places):
    more = [place.format(secret) for place in sorted(places)]
    path = log(tmp_path_factory.mktemp("log"), *more, end=f"wandb: Currently logged in as: {secret}\n")
    assert secret not in records_text([record_of(read_run(path), gpu="H100")])


def test_a_credential_of_digits_is_left_out(tmp_path):
    path = log(tmp_path, "+ray_kwargs.ray_init.runtime_env.env_vars.PIN=90210733")
    assert "90210733" not in records_text([record_of(read_run(path), gpu="H100")])


def test_a_private_model_keeps_its_dimensions_alone(tmp_path):
    config = {"_name_or_path": "/home/zq/secret", "architectures": ["Qwen2ForCausalLM"], "hidden_size": 896}
    config |= {"intermediate_size": 4864, "model_type": "qwen2", "num_attention_heads": 14}
    config |= {"num_hidden_layers": 20, "num_key_value_heads": 2, "vocab_size": 151936}
    printed = f"Model config after override: Qwen2Config {json.dumps(config, indent=2)}\n"
    path = log(
        tmp_path, "actor_rollout_ref.model.path=/home/zq/secret", end=printed + STEP.format(1), steps=0
    )
    record = record_of(read_run(path), gpu="H100")
    assert (record.model, job_of(record).model.layers) == ("hidden", 20)
    assert "zq" not in records_text([record])


def test_what_is_no_evidence_is_refused(tmp_path):
    with pytest.raises(InputError, match="no evidence"):
        record_of(read_run(log(tmp_path, steps=0, end="Traceback (most recent call last):\nKeyError: 'x'\n")))
    with pytest.raises(InputError, match="--model"):
        record_of(read_run(log(tmp_path, "actor_rollout_ref.model.path=/home/zq/secret")))
    with pytest.raises(InputError, match="flags"):
        record_of(read_run(log(tmp_path)), flags=["forked"])


def test_the_command_adds_each_run_once_and_opens_no_socket(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    out = tmp_path / "mine.jsonl"
    for end, code in (("", 0), (OOM, 0), (OOM, 2)):
        arguments = [str(log(tmp_path, end=end)), "--gpu", "H100", "--flag", "fork", "-o", str(out)]
        assert main(["contribute", *arguments]) == code
    assert "already holds" in capsys.readouterr().err
    records = load_field(out)
    assert {each.outcome for each in records} == {"ran", "memory_failure"}
    assert not any(each.stock for each in records)
    assert main(["contribute", str(log(tmp_path))]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["source"] == "anonymous"
    assert "--gpu" in printed.err
