"""verl's options for a rollout's experts, read and written back."""

import json

import pytest

from tests.frameworks.readers.inputs import ACTOR, FIXED, MODEL, ROLLOUT, read, script
from vrambench.catalog import registry
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.memory.engines import ENGINES
from vrambench.memory.forecast import forecast_reading

DENSE = script(*FIXED, "trainer.n_gpus_per_node=8")
MOE = script(*FIXED, "trainer.n_gpus_per_node=8", f"{MODEL}path=Qwen/Qwen3-30B-A3B")
TENSOR, DATA, EXPERT = (f"{ROLLOUT}{name}_parallel_size" for name in ("tensor_model", "data", "expert"))
SPLIT = f"{TENSOR}=2", f"{DATA}=2", f"{EXPERT}=4"


def test_the_split_is_read():
    reading = read(MOE, *SPLIT)
    rollout = reading.job.rollout
    assert (rollout.data_parallel, rollout.expert_parallel, reading.unmodelled) == (2, True, ())


@pytest.mark.parametrize(
    ("overrides", "version"),
    [(SPLIT, "0.6.1"), ((f"{DATA}=2",), "0.7.1"), ((*SPLIT, f"{ROLLOUT}name=sglang"), "0.9.1")],
)
def test_data_ranks_that_are_not_modelled_are_named(overrides, version):
    reading = read(MOE, *overrides, verl_version=version)
    assert any(sentence.startswith(DATA) for sentence in reading.unmodelled)


def test_the_experts_follow_a_change_of_tensor_parallelism():
    assert overrides_for(read(MOE, *SPLIT), {"rollout.tensor_parallel": 4}) == [f"{TENSOR}=4", f"{EXPERT}=8"]


def test_each_step_of_the_plans_lever_can_be_written():
    reading = read(MOE, f"{TENSOR}=2")
    (lever,) = (each for each in ENGINES["vllm"].levers(reading.job) if "experts" in each.name)
    assert [step["rollout.data_parallel"] for step in lever.steps] == [2, 4]
    for step in lever.steps:
        assert job_with(reading, overrides_for(reading, step)) == reading.job.changed(step)


@pytest.mark.parametrize(
    "option", [f"{ROLLOUT}enable_rollout_routing_replay=True", f"{ACTOR}router_replay.mode=R2"]
)
def test_replay_matters_to_experts_alone(option):
    assert read(MOE, option).job.rollout.routing_replay
    assert read(DENSE, option).job.id == read(DENSE).job.id


def test_prefix_caching_matters_to_recurrent_layers_alone():
    off = f"{ROLLOUT}enable_prefix_caching=False"
    assert not read(DENSE, f"{MODEL}path=Qwen/Qwen3-Next-80B-A3B-Instruct", off).job.rollout.prefix_caching
    assert read(DENSE, off).job.id == read(DENSE).job.id


@pytest.mark.parametrize("model", ["Qwen/Qwen3-Next-80B-A3B-Instruct", "Qwen/Qwen3-30B-A3B"])
def test_adapters_may_be_on_any_kind_of_layer(model):
    targets = f"{MODEL}target_modules=[q_proj,up_proj]"
    reading = read(DENSE, f"{MODEL}path={model}", f"{MODEL}lora_rank=8", targets)
    assert (reading.job.trainer.lora_targets, reading.unmodelled) == (("q_proj", "up_proj"), ())


def test_an_unknown_architecture_is_never_safe(tmp_path):
    def safe(model_type):
        config = registry.entries()["Qwen/Qwen3-0.6B"] | {"model_type": model_type}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return forecast_reading(read(DENSE, f"{MODEL}path={tmp_path}"), None).safe

    assert (safe("qwen3"), safe("novel"), safe(None)) == (True, False, False)
