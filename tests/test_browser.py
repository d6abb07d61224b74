"""`predict` and `plan` in a Python that has what a browser's has: PyYAML's source, and no threads."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import vrambench
from vrambench.fitting.profiles import LocalProfile, save_profile
from vrambench.memory.constants import shipped

ROOT = Path(__file__).resolve().parent.parent
BARE = """
import _thread, json, sys, time

def no_thread(*arguments, **options):
    raise RuntimeError("can't start new thread")

_thread.start_new_thread = _thread.start_joinable_thread = no_thread
del time.thread_time
sys.modules.update(dict.fromkeys(["yaml._yaml", "_hashlib", "_multiprocessing", "_ssl"]))
sys.path += sys.argv[1:]
import vrambench

answers = {}
for name, (function, options) in json.load(sys.stdin).items():
    try:
        result = getattr(vrambench, function)(**options)
        answers[name] = [result.to_dict(), function == "predict" and result.job.id]
    except vrambench.VrambenchError as error:
        answers[name] = f"{type(error).__name__}: {error}"
print(json.dumps(answers))
"""
# Named, since only one of the two interpreters has these libraries installed.
VERL = {"gpu": "A100-80GB", "verl_version": "0.9.1", "vllm_version": "0.24.0"}
TRL = {"gpu": "H100", "gpus": 1, "trl_version": "1.20.0", "vllm_version": "0.24.0"}
TRAIN = VERL | {"job": str(ROOT / "examples/train.sh")}
SCRIPT = """M=/m/Qwen2.5-7B; [[ $M =~ ([0-9]+)B$ ]] && case ${M##*/} in Qwen*) N=8;; esac
python -m verl.trainer.main_ppo actor_rollout_ref.model.path=$M "trainer.n_gpus_per_node=int($N.0)"
"""
SAME = {
    "script": ("predict", TRAIN),
    "patterns and Hydra's functions": ("predict", VERL | {"text": SCRIPT}),
    "a tuned copy of a bundled model": ("predict", TRAIN | {"model": "me/Qwen2.5-7B-Instruct-sft"}),
    "configuration": ("predict", TRL | {"job": str(ROOT / "examples/grpo.yaml")}),
    "log": ("predict", VERL | {"job": str(ROOT / "examples/crash.log")}),
    "lengths": ("predict", TRAIN | {"lengths": "lengths.log"}),
    "profile": ("predict", TRAIN | {"profile": "current.json"}),
    "plan": ("plan", VERL | {"job": str(ROOT / "examples/too_big.sh")}),
    "plan for TRL": ("plan", TRL | {"job": str(ROOT / "examples/grpo.yaml")}),
}
REFUSED = {
    "pyarrow": ("predict", TRAIN | {"lengths": "prompts.parquet"}),
    "huggingface_hub": ("predict", TRAIN | {"model": "nobody/nothing"}),
    "jsonschema": ("predict", TRAIN | {"profile": "old.json"}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    (folder / "yaml").symlink_to(Path(yaml.__file__).parent)
    (folder / "lengths.log").write_text("step:1 - response_length/mean:200.0 - response_length/max:400.0\n")
    pq.write_table(pa.table({"prompt_length": [10]}), folder / "prompts.parquet")
    current = save_profile(str(folder / "current.json"), LocalProfile(shipped(), ()))
    (folder / "old.json").write_text(json.dumps(json.loads(current.read_text()) | {"base": "0.0.1"}))
    return folder


@pytest.fixture(scope="module")
def bare(folder):
    """Without `site`, no installed package can be found."""
    done = subprocess.run(
        [sys.executable, "-I", "-S", "-c", BARE, str(ROOT), str(folder)],
        input=json.dumps(SAME | REFUSED),
        cwd=folder,
        env={"HOME": str(folder)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", SAME)
def test_the_answer_is_the_same(name, bare, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    function, options = SAME[name]
    result = getattr(vrambench, function)(**options)
    assert bare[name] == json.loads(json.dumps([result.to_dict(), function == "predict" and result.job.id]))


@pytest.mark.parametrize("library", REFUSED)
def test_a_heavier_input_names_the_library_that_it_needs(library, bare):
    assert bare[library].startswith("MissingRequirementError")
    assert f"needs {library}" in bare[library]
