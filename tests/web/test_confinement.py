"""No file is read because a request or a script names it. Each of these is read by the command line."""

import json
import sys

import pytest

from vrambench.catalog import hub, registry
from vrambench.fitting.profiles import LocalProfile, save_profile
from vrambench.memory.constants import shipped
from vrambench.web.calls import Answerer
from vrambench.web.calls.confine import confined

VERL = "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B"
TRL = "trl grpo --model_name_or_path Qwen/Qwen2.5-1.5B --num_generations 4"
SHAPE = json.dumps(registry.entries()["Qwen/Qwen2.5-0.5B"] | {"num_hidden_layers": 7})
# A file's name and content, and the script and flags that name it, in the folder DIR.
CASES = {
    "source": ("env.sh", "N=4", f"source DIR/env.sh\n{VERL} trainer.n_gpus_per_node=${{N:-2}}", {}),
    "from above": (
        "env.sh",
        "N=4",
        f". {'../' * 20}DIR/env.sh\n{VERL} trainer.n_gpus_per_node=${{N:-2}}",
        {},
    ),
    "after cd": ("env.sh", "N=4", f"cd DIR; . env.sh\n{VERL} trainer.n_gpus_per_node=${{N:-2}}", {}),
    "another script": ("inner.sh", VERL, "#!/bin/bash\nbash DIR/inner.sh", {}),
    "Hydra": ("mine.yaml", "trainer: {nnodes: 3}", f"{VERL} --config-path DIR --config-name mine", {}),
    "DeepSpeed": ("ds.json", '{"zero_optimization": {"stage": 3}}', f"{TRL} --deepspeed DIR/ds.json", {}),
    "accelerate": (
        "a.yaml",
        "distributed_type: FSDP\nnum_processes: 4",
        f"{TRL} --accelerate_config DIR/a.yaml",
        {},
    ),
    "TRL's file": ("c.yaml", "per_device_train_batch_size: 4", f"{TRL} --config DIR/c.yaml", {}),
    "Python": (
        "train.py",
        "from trl import GRPOConfig, GRPOTrainer\n"
        "GRPOTrainer('Qwen/Qwen2.5-1.5B', args=GRPOConfig()).train()",
        "#!/bin/bash\npython DIR/train.py",
        {},
    ),
    "Ray": (
        "e.yaml",
        "env_vars: {VLLM_USE_V1: '0'}",
        f"ray job submit --runtime-env DIR/e.yaml -- {VERL}",
        {},
    ),
    "a script's model": ("config.json", SHAPE, f"{VERL} actor_rollout_ref.model.path=DIR", {}),
    "--model": ("config.json", SHAPE, VERL, {"model": "DIR/config.json"}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_answer_is_the_same_with_the_file_there_or_not(case, call, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (private := tmp_path / "private").mkdir()
    name, content, script, flags = CASES[case]
    script = script.replace("DIR", str(private))
    flags = {flag: value.replace("DIR", str(private)) for flag, value in flags.items()} | {"gpu": "H100"}
    (tmp_path / "job.sh").write_text(script)

    def answers(padding):
        result = cli("predict", tmp_path / "job.sh", *(f"--{k}={v}" for k, v in flags.items()), "--json")
        return call("forecast", {"job.sh": script + padding}, flags=flags), (result.out, result.err)

    page_without, line_without = answers("\n")
    (private / name).write_text(content)
    page_with, line_with = answers("\n\n")
    assert line_with != line_without
    assert page_with == page_without


@pytest.mark.parametrize("field", ["source", "script", "lengths"])
@pytest.mark.parametrize("name", ["-", "FILE"])
def test_a_request_names_only_its_own_files(field, name, call, tmp_path, healthy_log):
    (tmp_path / "run.log").write_text(healthy_log)
    name = name.replace("FILE", str(tmp_path / "run.log"))
    assert call("forecast", {"a.sh": VERL}, **{field: name})["error"]["message"] == f"{name}: no such file."


def test_a_request_cannot_choose_a_profile_but_the_users_default_holds(call, tmp_path, make_request):
    path = str(save_profile("default", LocalProfile(shipped(), ())))
    assert "unknown field" in call("forecast", {"a.sh": VERL}, profile=path)["error"]["message"]
    assert "no flag" in call("forecast", {"a.sh": VERL}, flags={"profile": path})["error"]["message"]
    (tmp_path / "own").mkdir()
    answer = Answerer(str(tmp_path / "own"), list).call(json.dumps(make_request("forecast", {"a.sh": VERL})))
    assert json.loads(answer)["forecast"]["json"]["constants"] == "default"


@pytest.mark.parametrize("name", ["../out.sh", "..", "a\\b", "-", "a\0b", "x" * 300, ""])
def test_a_files_name_stays_in_its_folder(name, call):
    assert "cannot be a file's name" in call("forecast", {name: VERL})["error"]["message"]


def test_no_hub_is_asked_and_no_cache_of_one_is_read(call, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(hub, "_request", lambda name: pytest.fail("the Hub was asked"))
    monkeypatch.setenv("VRAMBENCH_HOME", str(tmp_path))
    (tmp_path / "cache/models").mkdir(parents=True)
    (tmp_path / "cache/models/me--mine.json").write_text(SHAPE)
    assert hub.hub_config("me/mine")[0] == json.loads(SHAPE)
    assert call("forecast", flags={"model": "me/mine"})["error"]["missing"] == ["model"]


def test_dropped_files_take_the_place_of_those_that_a_script_names(call):
    script = f"source $ROOT/conf/env.sh\n{VERL} trainer.n_gpus_per_node=$N"
    files = {"job.sh": script, "env.sh": "N=4", "config.json": SHAPE}
    job = call("forecast", files, flags={"model": "config.json"})["forecast"]["json"]["job"]
    assert (job["gpus"], job["model"]["layers"], job["unmodelled"]) == (4, 7, [])


def test_a_dropped_module_is_not_imported_and_the_limits_are_lifted_afterwards(tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/dropped.py").write_text("raise SystemExit")
    (tmp_path / "other").write_text("x")
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    with confined(tmp_path / "own"):
        with pytest.raises(ModuleNotFoundError):
            __import__("dropped")
        for attempt in ((tmp_path / "other").read_text, lambda: list(tmp_path.iterdir())):
            with pytest.raises(FileNotFoundError):
                attempt()
    assert (tmp_path / "other").read_text() == "x"
