"""A trainer, an engine or a framework is added from outside, and the layers above the seams name none."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vrambench
from tests import toy_plugin
from vrambench.logs import LogScanner
from vrambench.memory.behaviour import FRAMEWORKS
from vrambench.memory.engines import ENGINES
from vrambench.memory.trainers import TRAINERS

PACKAGE = Path(vrambench.__file__).parent
MODEL = "Qwen/Qwen2.5-3B-Instruct"
YAML = f"model: {MODEL}\ntoy:\n  share: 0.8\n  rows: 8\n"
SCRIPT = f"#!/bin/bash\nROWS=8\npython -m toy.train model={MODEL} toy.share=0.8 toy.rows=$ROWS\n"
TOYS = (
    (TRAINERS, "toy_sgd", "TRAINER"),
    (ENGINES, "toy_engine", "ENGINE"),
    (FRAMEWORKS, "toy", "FRAMEWORK"),
)
GPU = "A100-40GB"


@pytest.fixture
def toys():
    for registry, name, attribute in TOYS:
        registry.register(name, getattr(toy_plugin, attribute))
    yield
    for registry, name, _ in TOYS:
        registry.unregister(name)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "job.yaml").write_text(YAML)
    return path


@pytest.mark.parametrize("text", [YAML, SCRIPT], ids=["yaml", "script"])
def test_a_toy_file_is_forecast_by_the_toy_backends(toys, text):
    result = vrambench.predict(text=text, gpu=GPU)
    job, terms = result.job, result.to_dict()["stages"]["actor_update"]["terms"]
    assert (job.framework, job.versions.of("toy"), job.trainer.micro_batch) == ("toy", "1.0", 8)
    assert terms["toy_engine_pool"] == pytest.approx(0.8 * job.device.capacity_mib, abs=1)
    assert terms["gradients"] >= job.model.parameters * 2 / 2**20 - 1
    assert not terms.get("optimizer_state")
    assert (result.state, result.evidence) == ("memory_failure", "extrapolated")


def test_a_plan_is_in_the_toy_s_spelling_and_each_option_holds(toys, file):
    options = vrambench.plan(file, gpu=GPU).options
    assert options
    for option in options:
        assert {override.partition("=")[0] for override in option.overrides} <= toy_plugin.Toy.defaults.keys()
        again = vrambench.predict(file, option.overrides, gpu=GPU)
        assert again.safe and again.peak_mib == option.forecast.peak_mib


def test_the_commands_take_the_toy(toys, file, cli, tmp_path):
    forecast = cli("predict", file, "--gpu", GPU, "--framework-version", "0.5", "--json")
    (saved := tmp_path / "forecast.json").write_text(forecast.out)
    assert vrambench.predict(saved).job.to_dict() == forecast.json["job"]
    assert "Toy 0.5" in cli("predict", saved).out
    assert "toy.share=" in cli("plan", file, "--gpu", GPU).out
    bare = cli("predict", "--framework", "toy", "--model", MODEL, "--gpu", GPU, "--json")
    assert bare.json["job"]["rollout"]["engine"] == "toy_engine"
    assert "the settings are Toy's" in cli("predict", file, "--framework", "trl", "--gpu", GPU).err


def test_an_option_that_the_toy_does_not_read_is_never_safe(toys, file):
    assert vrambench.predict(file, ["toy.share=0.1", "toy.rows=1"], gpu=GPU).safe
    result = vrambench.predict(file, ["toy.share=0.1", "toy.rows=1", "toy.teacher=big"], gpu=GPU)
    assert not result.safe and result.job.unmodelled[0].startswith("toy.teacher=big: ")


def test_a_toy_s_crash_gets_advice_in_its_own_words(toys):
    scanner = LogScanner()
    scanner.feed(
        'Traceback (most recent call last):\n  File "/lib/toy/loop.py", line 3, in step\n'
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
    )
    (advice,) = scanner.diagnosis().advice
    assert advice.endswith("lower toy.rows.")


def test_an_installed_plugin_is_found_by_its_entry_points(file, tmp_path):
    (info := tmp_path / "toy-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    groups = (f"[vrambench.{each.kind}s]\n{name} = toy_plugin:{item}\n" for each, name, item in TOYS)
    (info / "entry_points.txt").write_text("".join(groups))
    (tmp_path / "toy_plugin.py").write_text(Path(toy_plugin.__file__).read_text())
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(PACKAGE.parent)])}
    command = [sys.executable, "-m", "vrambench", "plan", str(file), "--gpu", GPU, "--json"]
    plan = json.loads(subprocess.check_output(command, env=env))
    assert plan["options"][0]["overrides"][0].startswith("toy.")
    assert "Toy 1.0, as installed here" in " ".join(plan["forecast"]["assumptions"])


@pytest.mark.parametrize("framework", ["verl", "trl"])
@pytest.mark.parametrize("path", ["trainer.strategy", "rollout.engine", "framework"])
def test_an_unknown_name_is_refused(framework, path):
    job = vrambench.predict(model=MODEL, gpu=GPU, gpus=2, framework=framework).job.changed({path: "colossal"})
    for ask in (
        vrambench.predict,
        vrambench.plan,
        lambda job: vrambench.predict(text=json.dumps(job.to_dict())),
    ):
        with pytest.raises(vrambench.InputError, match=r"'colossal' is not modelled.*known ones"):
            ask(job)


LIBRARY = re.compile(r"(?<![a-z])(?:verl|trl|vllm|sglang|fsdp2?|deepspeed|zero[123]|ddp|megatron)(?![a-z])")
ABOVE_THE_SEAMS = ["memory/timeline.py", "advice", "measure", "report"]


def words_of(node):
    """The names and the text in a piece of code, without docstrings."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    for _, value in ast.iter_fields(node):
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str):
                yield node.lineno, item
            elif isinstance(item, ast.AST):
                yield from words_of(item)


@pytest.mark.parametrize("part", ABOVE_THE_SEAMS)
def test_the_code_above_the_seams_names_no_library(part):
    paths = [PACKAGE / part] if part.endswith(".py") else sorted((PACKAGE / part).rglob("*.py"))
    named = [
        f"{path.relative_to(PACKAGE)}:{line}: {text:.60}"
        for path in paths
        for line, text in words_of(ast.parse(path.read_text()))
        if LIBRARY.search(text.lower())
    ]
    assert paths and not named
