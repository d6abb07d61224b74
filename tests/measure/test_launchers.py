"""Launching as a seam: a plugin's framework, one that is read-only, and what is unmodelled in a run."""

import json
import subprocess
import sys

import pytest

from tests.measure.evidence import study_job, write_run
from tests.needs import need_modules
from vrambench.measure.store import load_run
from vrambench.report.run import print_run

PLUGIN = """
import sys
from vrambench.frameworks.base import Framework, Match
from vrambench.frameworks.launching.launcher import Launch, FrameworkLauncher, Problem
from vrambench.memory.behaviour import Behaviour
from vrambench.memory.heads import ResponseLogits
from vrambench.spec import Lengths, Rollout, Trainer

class Toy(Framework):
    name, title, current = "toy", "Toy", "1.0"
    defaults = {"toy_batch": 2}

    def detect(self, source):
        return Match.SURE if any(it.key == f"{self.name}_batch" for it in source.settings) else Match.NO

    def read(self, inputs):
        config = self.configure(inputs.settings, self.current)
        batch = config.options.get(f"{self.name}_batch", int)
        trainer = Trainer(batch_size=batch, micro_batch=1, strategy="ddp")
        rollout = Rollout(engine="transformers", samples=2, sleep=False)
        return inputs.job(1, 1, lengths=Lengths(16, 16), rollout=rollout, trainer=trainer), config

    def options_for(self, job, config):
        return {"trainer.batch_size": {f"{self.name}_batch": job.trainer.batch_size}}

    def behaviour(self, versions):
        return Behaviour(head=ResponseLogits(tiled=False))

class ToyLauncher(FrameworkLauncher):
    def launch(self, context):
        return Launch((sys.executable, "toy_train.py", str(context.job.schedule.steps), str(context.prompts)))

    def checks(self, context, launch):
        return {"wind_up": [Problem("the toy is not wound up.")] if "UNWOUND" in context.variables else []}

    def needs_checkpoint(self, job):
        return False

    def prompt_columns(self, index):
        return {"mib": 1000 * (index + 1)}

class Relic(Toy):
    name, title, defaults = "relic", "Relic", {"relic_batch": 2}

toy, relic = Toy(), Relic()
toy.launcher = ToyLauncher()
"""
TRAINER = """
import sys, time
import pyarrow.parquet as pq
from board import Board
from vrambench.frameworks.marks import stage, step_done
for step in range(1, int(sys.argv[1]) + 1):
    with stage("actor_update"):
        Board().use(max(pq.read_table(sys.argv[2])["mib"].to_pylist())); time.sleep(0.3); Board().use(0)
    step_done(step, {})
"""
MODEL = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
MODEL |= {"num_attention_heads": 4, "vocab_size": 512, "max_position_embeddings": 64}


@pytest.fixture
def toys(bench):
    """Two frameworks, installed as a plugin is."""
    files = {
        "toys.py": PLUGIN,
        "toys-1.0.dist-info/METADATA": "Name: toys\nVersion: 1.0\n",
        "toys-1.0.dist-info/entry_points.txt": "[vrambench.frameworks]\ntoy = toys:toy\nrelic = toys:relic\n",
        "toy_train.py": TRAINER,
        "tiny/config.json": json.dumps(MODEL),
        "toy.yaml": "model: ./tiny\ntoy_batch: 3\nturbo: 9\nhub_token: 0badc0ffee12\n",
        "relic.yaml": "model: ./tiny\nrelic_batch: 3\n",
    }
    for name, text in files.items():
        (bench.folder / name).parent.mkdir(exist_ok=True)
        (bench.folder / name).write_text(text)
    bench.variables["PYTHONPATH"] += f":{bench.folder}"
    return bench


def test_a_plugins_framework_is_measured_and_keeps_what_is_unmodelled(toys):
    need_modules("tokenizers")
    refused = toys.run(None, "toy.yaml", "--random-weights", UNWOUND="1")
    assert (refused.returncode, toys.output.exists()) == (2, False)
    assert "not wound up" in refused.stderr and "VRAMBENCH_SKIP_CHECKS=wind_up" in refused.stderr

    done = toys.run(
        None, "toy.yaml", "--random-weights", UNWOUND="1", VRAMBENCH_SKIP_CHECKS="wind_up,flash_attn"
    )
    assert done.returncode == 0, done.stderr
    (path,) = toys.output.rglob("run.json")
    record = json.loads(path.read_text())
    assert (record["state"], record["last_step"], record["job"]["framework"]) == ("within_margin", 2, "toy")
    assert record["stages"]["actor_update"]["peak_mib"] == 3 * 2 * 1000 + 500  # the last prompt's, and idle
    assert any(line.startswith("turbo=9") for line in record["job"]["unmodelled"])
    assert "Left out of this run: turbo=9" in done.stdout
    assert "0badc0ffee12" not in path.read_text() + done.stdout


def test_a_read_only_framework_points_to_the_plain_command(toys):
    for flags in (("relic.yaml",), ("relic.yaml", "--dry-run"), ("--framework", "relic")):
        done = toys.run(None, *flags)
        assert (done.returncode, toys.output.exists()) == (2, False)
        assert "Relic jobs can be forecast, but vrambench cannot launch them" in done.stderr
        assert "vrambench measure --output DIR -- COMMAND" in done.stderr


def test_an_option_of_a_users_own_command_runs_and_is_called_unmodelled(bench):
    option = "actor_rollout_ref.rollout.agent.default_agent_loop=my_agent"
    (bench.folder / "verl_stand_in.py").write_text(
        "from vrambench.frameworks.marks import *\nstep_done(2, {})"
    )
    (bench.folder / "train.sh").write_text(
        "python verl_stand_in.py algorithm.adv_estimator=grpo data.train_files=a.parquet "
        f"actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct trainer.n_gpus_per_node=2 {option}"
    )
    done = bench.run(None, "train.sh", VRAMBENCH_SKIP_CHECKS="all")
    (path,) = bench.output.rglob("run.json")
    record = json.loads(path.read_text())
    assert option in record["command"]
    (line,) = (line for line in record["job"]["unmodelled"] if "agent_loop" in line)
    assert f"Warning: Not modelled: {line}" in done.stdout


@pytest.mark.parametrize(
    ("framework", "provenance", "words"),
    [
        ("verl", {}, "Not modelled"),
        ("verl", {"rebuilt": True}, "Left out of this run"),
        ("gone", {}, "Not modelled"),
    ],
)
def test_an_older_run_has_what_is_unmodelled_in_its_provenance(
    tmp_path, capsys, framework, provenance, words
):
    write_run(
        tmp_path, job=study_job(framework=framework), provenance=provenance | {"unmodelled": ["a=1: why"]}
    )
    document = json.loads((tmp_path / "run.json").read_text())
    del document["job"]["unmodelled"], document["job"]["uncounted_savings"]
    (tmp_path / "run.json").write_text(json.dumps(document))
    print_run(stored := load_run(tmp_path))
    assert (stored.record.unmodelled, stored.record.job.id) == (("a=1: why",), document["job_id"])
    assert f"{words}: a=1: why" in capsys.readouterr().out


def test_forecasting_imports_no_launcher():
    script = """
import sys, vrambench
from vrambench.memory.behaviour import FRAMEWORKS
vrambench.predict(config="c2"), FRAMEWORKS.names()
print(*(name for name in sys.modules if name.endswith((".launcher", ".measure")) or ".launching." in name))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
