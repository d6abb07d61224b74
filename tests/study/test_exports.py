"""A design holds the values of only those variables that bear on memory."""

import json
from pathlib import Path

import pytest

from vrambench.study.design import read_protocol
from vrambench.study.exports import unset_variables

SCRIPT = """\
export WANDB_KEY=opensesame-1 OPENAI_KEY=opensesame-2 HF_AUTH=opensesame-3 JUDGE=opensesame-4
export NCCL_CUMEM_ENABLE=0 SAMPLES=4 CUDA_VISIBLE_DEVICES=0,1
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo trainer.n_gpus_per_node=2 \\
  actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct actor_rollout_ref.rollout.name=vllm \\
  'actor_rollout_ref.rollout.n=${oc.env:SAMPLES}' data.prompt_key=question \\
  +ray_kwargs.ray_init.runtime_env.env_vars.SEARCH=opensesame-5 \\
  +ray_kwargs.ray_init.runtime_env.env_vars.VLLM_USE_V1=1
"""
LEFT = ["HF_AUTH", "JUDGE", "OPENAI_KEY", "SEARCH", "WANDB_KEY"]


@pytest.fixture
def new(cli, tmp_path):
    (script := tmp_path / "train.sh").write_text(SCRIPT)
    flags = ("--gpu", "H100", "--predictor", "shipped")
    return lambda *overrides: cli("protocol", "new", tmp_path / "s", script, *overrides, *flags)


def test_the_others_are_named_and_come_from_the_shell(new, cli, tmp_path, monkeypatch):
    assert f"{', '.join(LEFT)} stay out of the design" in new().out
    assert cli("protocol", "seal", tmp_path / "s").code == 0
    stored = b"".join(map(Path.read_bytes, filter(Path.is_file, (tmp_path / "s").rglob("*"))))
    assert b"opensesame" not in stored and b"env_vars.VLLM_USE_V1=1" in stored
    design = read_protocol(tmp_path / "s/protocol.json")
    assert design.jobs[0].variables == {"NCCL_CUMEM_ENABLE": "0", "SAMPLES": "4"}
    for name in LEFT:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("JUDGE", "x")
    assert unset_variables(design) == [name for name in LEFT if name != "JUDGE"]


@pytest.mark.parametrize("option", ["+reward.openai_key=opensesame-6", "+reward.login=opensesame-1"])
def test_a_secret_option_is_refused_without_being_shown(new, tmp_path, option):
    result = new(option)
    assert result.code == 2 and "oc.env:NAME" in result.err and "opensesame" not in result.err
    assert not (tmp_path / "s").exists()


def test_an_earlier_design_opens_and_is_sealed_only_as_a_copy_without_them(new, cli, tmp_path):
    new()
    design = json.loads((path := tmp_path / "s/protocol.json").read_text())
    design["jobs"][0]["variables"]["JUDGE"] = "opensesame-4"
    path.write_text(json.dumps(design))
    assert cli("protocol", "status", path).code == 0
    assert "holds the value of JUDGE" in cli("protocol", "seal", path).err
    assert cli("protocol", "new", tmp_path / "t", "--from", path).code == 0
    assert "opensesame" not in (tmp_path / "t/protocol.json").read_text()
