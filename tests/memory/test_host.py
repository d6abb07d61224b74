"""The host's memory against figures worked out by hand. toy.py has the job's sizes."""

import pytest

from tests.memory.toy import TRL, toy
from vrambench.memory.host import host_mib
from vrambench.spec import Critic

VERL, PLAIN = 8000 + 4 * 8000, 1000 + 4 * 5000  # the processes of a node with four GPUs
WHOLE, SHARD, PINNED = 248 * 4, 248 * 4 / 4, 1.4
ASLEEP = 248 * 2 * PINNED  # an engine's weights, at sleep level 1
LORA = {"trainer.lora_rank": 64}
LOADED = {"rollout.load_format": "safetensors"}
LAYERED = {"rollout.layered_summon": True, "trainer.strategy": "fsdp"}


@pytest.mark.parametrize(
    ("changes", "mib"),
    [
        ({"trainer": None}, VERL),
        # Loading: one rank of each shard group reads an untied model, and every rank a tied one.
        ({}, VERL + WHOLE),
        ({"trainer.master_dtype": "bf16"}, VERL + WHOLE / 2),
        ({"trainer.shard_group_size": 2}, VERL + 2 * WHOLE),
        ({"model.tied_embeddings": True}, VERL + 4 * 184 * 4),
        (TRL, PLAIN + 4 * WHOLE),
        # Offloaded model states.
        ({"trainer.param_offload": True}, VERL + WHOLE + 4 * SHARD * PINNED),
        ({"trainer.param_offload": True, "gpus": 8, "nodes": 2}, VERL + WHOLE + 4 * SHARD / 2 * PINNED),
        ({"trainer.optimizer_offload": True}, VERL + WHOLE + 4 * 2 * SHARD * PINNED),
        ({"trainer.cpu_offload": True}, VERL + WHOLE + 4 * (2 * SHARD * PINNED + 2 * SHARD)),
        ({"trainer.reference": True}, VERL + WHOLE + 4 * SHARD * PINNED),
        (TRL | {"trainer.reference": True}, PLAIN + 4 * WHOLE),
        ({"trainer.critic": Critic(param_offload=True)}, VERL + WHOLE + 4 * 184 * PINNED),
        (TRL | {"trainer.strategy": "zero2"}, PLAIN + 4 * WHOLE),
        (
            TRL | {"trainer.strategy": "zero2", "trainer.optimizer_offload": True},
            PLAIN + 4 * WHOLE + 248 * 12 + 248 * 4 * PINNED,
        ),
        # What each rank adds while it trains, where that is more than loading.
        (
            {"trainer.activation_offload": True, "trainer.micro_batch": 8, "trainer.batch_size": 64},
            VERL + WHOLE,
        ),
        (
            {"trainer.activation_offload": True, "trainer.micro_batch": 32, "trainer.batch_size": 64},
            VERL + 4 * (32 * 8 * 2) * PINNED,
        ),
        ({"versions.verl": "0.5.0"}, VERL + 4 * ASLEEP),
        ({"rollout.sleep_level": 1, "rollout.tensor_parallel": 2}, VERL + 4 * ASLEEP / 2),
        (LORA | LOADED, VERL + 4 * ASLEEP),
        (LORA | LOADED | {"rollout.sleep": False}, VERL + WHOLE),
        (LORA, VERL + 4 * (ASLEEP + WHOLE)),
        (LORA | LOADED | LAYERED, VERL + 4 * (ASLEEP + WHOLE)),
        (LORA | LOADED | LAYERED | {"versions.verl": "0.8.0"}, VERL + 4 * ASLEEP),
        (LORA | {"trainer.lora_merge": True}, VERL + WHOLE),
        (LORA | {"rollout.colocated": False}, VERL + WHOLE),
    ],
)
def test_the_fullest_node(changes, mib):
    assert host_mib(toy(changes)) == pytest.approx(mib)
