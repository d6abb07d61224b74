"""The settings that each backend lets a plan move."""

import pytest

from tests.memory.toy import TRL, toy
from vrambench.memory.engines import ENGINES
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import Critic


def offered(*changes):
    """Each field's values, from the mildest to the strongest."""
    values = {}
    for lever in ENGINES["vllm"].levers(toy(*changes)):
        for step in lever.steps:
            ((path, value),) = step.items()
            values.setdefault(path.removeprefix("rollout."), []).append(value)
    return values


def test_an_engines_levers():
    lower, higher = [0.2, 0.15, 0.1, 0.05], [percent / 100 for percent in range(30, 91, 5)]
    assert offered({"rollout.utilization": 0.25, "rollout.max_num_seqs": 200, "rollout.sleep": False}) == {
        "max_model_len": [1024],
        "utilization": lower + higher,
        "max_num_seqs": [100, 50],
        "tensor_parallel": [2, 4],
        "enforce_eager": [True],
        "sleep": [True],
    }


def test_what_is_as_lean_as_it_can_be_is_left_alone():
    lean = {"max_model_len": 1024, "kv_cache_bytes": 1 << 30, "tensor_parallel": 4, "enforce_eager": True}
    assert offered({f"rollout.{name}": value for name, value in lean.items()}) == {"max_num_seqs": [32]}


@pytest.mark.parametrize(
    ("changes", "ways"),
    [
        ({"gpus": 16}, [2, 4, 8]),
        ({"gpus": 16, "nodes": 4}, [2, 4]),
        ({"gpus": 12, "model.heads": 12, "model.kv_heads": 4}, [2, 4, 12]),
    ],
)
def test_tensor_parallelism_stays_in_a_node_and_divides_the_heads(changes, ways):
    assert offered(changes)["tensor_parallel"] == ways


FSDP2 = {"trainer.strategy": "fsdp2"}


@pytest.mark.parametrize(
    ("strategy", "changes", "steps"),
    [
        ("fsdp", {}, [FSDP2, FSDP2 | {"trainer.cpu_offload": True}]),
        (
            "fsdp2",
            {"trainer.cpu_offload": True, "trainer.critic": Critic()},
            [FSDP2 | {"trainer.critic.cpu_offload": True}],
        ),
        ("ddp", TRL | {"gpus": 2}, [FSDP2]),
        ("ddp", TRL | {"gpus": 1}, []),
        ("zero2", TRL, [{"trainer.strategy": "zero3"}]),
        ("zero3", TRL, []),
    ],
)
def test_a_trainers_levers(strategy, changes, steps):
    job = toy(changes, strategy=strategy)
    assert [step for lever in TRAINERS[strategy].levers(job, job.trainer) for step in lever.steps] == steps
