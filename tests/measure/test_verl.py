"""The real verl: its configuration, its plugin hook, and its trainer on the CPU."""

import json
import os
import re
import subprocess
import sys
from dataclasses import asdict

import pytest

from tests.needs import need_modules
from tests.standins.offline import CHECKOUT, HERE, isolated, ray_variables
from vrambench.catalog.study import LEVELS
from vrambench.measure.stages import read_marks
from vrambench.measure.store import find_runs, gpu_runs

need_modules("verl", "ray", "torch", "transfer_queue")

ON_THE_CPU = {
    "VERL_USE_EXTERNAL_MODULES": "verl_on_cpu",
    "VERL_ENGINE_DEVICE": "cuda",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}
TINY_QWEN = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
# Fewer helper processes only save time: the number of CPUs that Ray is told of is left to the runner.
SCRIPT = """#!/bin/bash
export TOKENIZERS_PARALLELISM=false
A=actor_rollout_ref
python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
    data.train_files=$(cat where-my-data-is) data.train_batch_size=2 \\
    data.max_prompt_length=24 data.max_response_length=8 \\
    $A.model.path=./tiny $A.model.lora_rank=8 \\
    $A.actor.strategy=fsdp2 $A.ref.strategy=fsdp2 $A.actor.use_kl_loss=True \\
    $A.actor.ppo_mini_batch_size=2 $A.actor.ppo_micro_batch_size_per_gpu=2 \\
    $A.rollout.name=vllm $A.rollout.n=2 $A.rollout.tensor_model_parallel_size=1 \\
    $A.rollout.log_prob_micro_batch_size_per_gpu=2 $A.ref.log_prob_micro_batch_size_per_gpu=2 \\
    $A.rollout.agent.num_workers=1 reward.num_workers=1 \\
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1 \\
    +ray_kwargs.ray_init.num_gpus=1 \\
    +ray_kwargs.ray_init.object_store_memory=100000000 \\
    trainer.n_gpus_per_node=1 trainer.device=cpu trainer.logger='[console,wandb]' \\
    trainer.experiment_name=run-$(date +%s) trainer.total_epochs=15 \\
    trainer.default_local_dir=my-checkpoints trainer.save_freq=50 trainer.val_before_train=True
"""


@pytest.mark.slow
def test_the_real_trainer_marks_its_stages_in_order(bench):
    (bench.folder / "tiny").mkdir()
    (bench.folder / "tiny" / "config.json").write_text(json.dumps(TINY_QWEN))
    (bench.folder / "train.sh").write_text(SCRIPT)
    command = bench.command(None, "train.sh", "--random-weights", "--seed", 151, "--timeout", 800)
    # flash-attn cannot run on a CPU. The run is refused, and then takes the way out that the message gives.
    refused = bench.finish(bench.spawn(command, PYTHONPATH=f"{HERE / 'packages'}:{CHECKOUT}"))
    assert (refused.returncode, bench.output.exists()) == (2, False)
    without = re.search("run without it.* by adding: (.+)", refused.stderr)[1].split()
    done = bench.finish(
        bench.spawn(isolated(*command, *without), **ray_variables(), **ON_THE_CPU), timeout=900
    )
    assert done.returncode == 0, done.stderr

    (stored,) = find_runs([bench.output])
    record, log = stored.record, (stored.folder / "log.txt").read_text()
    assert (record.state, record.last_step) == ("within_margin", 2), log[-6000:]
    step = ["rollout", "old_logprob", "reference_logprob", "actor_update"]
    stages = [stage for _, stage in read_marks(stored.folder).stages]
    assert stages == ["initializing", "validation", *step, "weight_sync", *step, "checkpoint", "weight_sync"]
    assert list(asdict(record.lengths).values()) == [24, 8, 24, 8]
    assert "stand-in rollout received" in log
    assert not record.job.trainer.flash_attention
    assert record.job.versions.verl == record.environment.libraries["verl"]
    assert not (bench.folder / "my-checkpoints").exists()
    (run,) = gpu_runs([stored])
    assert (run.seed, run.job.lengths.forced_response, run.job.schedule.steps) == (151, 8, 2)


VALIDATE = """
import json, sys
from codetiming import Timer
start = Timer.start
import verl
assert "vrambench.frameworks.verl.plugin" in sys.modules, "the entry point is not installed"
assert Timer.start is start, "the plugin acted outside a measurement"

from hydra import compose, initialize_config_module
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import omega_conf_to_dataclass, validate_config

for arguments in json.load(sys.stdin):
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", arguments)
    validate_config(config, need_reference_policy(config), need_critic(config))
    own = config.actor_rollout_ref
    rollout = omega_conf_to_dataclass(own.rollout)
    found = [own.actor.ppo_micro_batch_size_per_gpu, rollout.gpu_memory_utilization]
    found += [own.actor.fsdp_config.param_offload, rollout.seed, config.trainer.total_training_steps]
    print("level", json.dumps(found))

import os
from ray.runtime_context import RuntimeContext
from vrambench.frameworks.verl.marks import install
os.environ["VRAMBENCH_RUN"] = "run-1"
RuntimeContext.get_job_id = lambda context: "01000000"
install()
for caller in ("verl.workers.rollout.vllm_rollout.vllm_rollout", "ray.util"):
    print("id", eval("Context.get_job_id(None)", {"__name__": caller, "Context": RuntimeContext}))
"""


@pytest.mark.slow
def test_every_level_validates_and_the_plugin_acts_only_when_asked(cli):
    previews = cli("measure", "--config", *LEVELS, "--seed", 151, "--gpus", 2, "--dry-run", "--json").json
    done = subprocess.run(
        [sys.executable, "-c", VALIDATE],
        input=json.dumps([preview["command"][3:] for preview in previews["runs"]]),
        env=os.environ | ON_THE_CPU | {"PYTHONPATH": f"{HERE / 'packages'}:{CHECKOUT}"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    lines = [line.split(" ", 1) for line in done.stdout.splitlines()]
    assert [json.loads(line[1]) for line in lines if line[0] == "level"] == [
        [level.micro_batch, level.utilization, level.param_offload, 151, 2] for level in LEVELS.values()
    ]
    assert [line[1] for line in lines if line[0] == "id"] == ["01000000-run-1", "01000000"]
