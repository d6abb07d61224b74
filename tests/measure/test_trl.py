"""The real TRL on the CPU."""

import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.needs import need_modules
from vrambench.frameworks.trl.marks import mark_trainer
from vrambench.measure.stages import read_marks
from vrambench.measure.store import find_runs, gpu_runs

need_modules("torch", "trl", "peft")


@pytest.mark.slow
def test_a_rehearsal_runs_grpo_offline_and_is_no_gpu_data(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    record = cli(
        "measure", "--config", "c2", "--seed", 151, "--device", "cpu", "--output", tmp_path, "--json"
    ).json
    folder = Path(record["folder"])
    assert (record["state"], record["last_step"]) == ("within_margin", 2), (folder / "log.txt").read_text()
    step = ["rollout", "reference_logprob", "actor_update"]
    assert [stage for _, stage in read_marks(folder).stages] == ["initializing", *step, *step]
    assert record["lengths"] == {
        "mean_prompt": 256,
        "mean_response": 16,
        "longest_prompt": 256,
        "longest_response": 16,
    }
    assert record["observed_peak_mib"] > 100
    assert (record["rehearsal"], record["job"]["device"]["vendor"], record["seed"]) == (True, "cpu", 151)
    assert record["planned_job_id"] != record["job_id"]
    assert gpu_runs(find_runs([tmp_path])) == []


def test_with_vllm_the_syncs_are_marked_and_evaluation_is_one_stage(tmp_path, monkeypatch):
    """vLLM needs a GPU, so the trainer here only makes TRL's calls in TRL's order."""
    (tmp_path / "marks.jsonl").touch()
    monkeypatch.setenv("VRAMBENCH_MARKS", str(tmp_path / "marks.jsonl"))
    monkeypatch.setitem(sys.modules, "transformers", Mock(TrainerCallback=object))
    trainer = Mock()

    def generate(prompts):
        if trainer.model.training:
            trainer.vllm_generation.sync_weights()
        trainer.vllm_generation.generate(prompts=prompts)
        return prompts, prompts

    trainer._generate = generate
    mark_trainer(trainer)
    for trainer.state.global_step, trainer.model.training in ((0, True), (1, True), (2, False)):
        trainer._generate([[1, 2]])
        trainer.compute_loss(None, None)
    first = ["initializing", "rollout", "initializing", "rollout", "actor_update"]
    second = ["rollout", "weight_sync", "rollout", "actor_update"]
    assert [stage for _, stage in read_marks(tmp_path).stages] == [*first, *second, "validation"]
