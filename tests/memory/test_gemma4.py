"""Gemma 4 against published totals, and against figures worked out by hand from E2B's dimensions."""

import pytest

from tests.memory.toy import toy
from vrambench.catalog import registry
from vrambench.catalog.model_config import shape_from_config
from vrambench.memory.engines.paging import pages_of
from vrambench.memory.forecast import unmodelled_of
from vrambench.memory.layers import token_bytes
from vrambench.memory.roles import Role
from vrambench.spec import Job
from vrambench.spec.layers import LayerCache
from vrambench.spec.parallel import Megatron

E2B = registry.bundled_shape("google/gemma-4-E2B-it")


@pytest.mark.parametrize(
    ("size", "total"),
    [
        ("E2B", 5_104_297_504),
        # Printed by a release that built keys, values and a norm in the 15 + 3 layers that share theirs.
        ("E4B", 7_996_156_448 - 15 * (2 * 512 * 2560 + 256) - 3 * (2 * 1024 * 2560 + 512)),
        ("26B-A4B", 25_805_933_872),
        ("31B", 31_273_086_512),
    ],
)
def test_totals_are_those_that_unsloths_notebooks_print(size, total):
    shape = registry.bundled_shape(f"google/gemma-4-{size}-it")
    assert (shape.parameters, shape.unmodelled) == (total, ())


def test_layers_that_share_keys_keep_no_cache():
    assert E2B.caches() == (LayerCache(12, 2 * 256, 512), LayerCache(3, 2 * 512))


def test_the_per_layer_embedding_is_the_largest_tensor():
    assert E2B.largest_tensor_parameters == 262144 * 35 * 256


def test_narrow_layers_have_longer_blocks_in_vllm():
    job = toy().changed({"model": E2B, "versions.vllm": "0.24.0", "rollout.max_batched_tokens": 513})
    pages = pages_of(job, 4096)
    # Groups of 3 layers: one of full attention in blocks of 16, four of 1,024 tokens in blocks of 32.
    assert pages.block_bytes == 3 * 16 * 1024 * 2
    assert pages.sequence_blocks == 4096 // 16 + 4 * (1024 // 32 + 1)


def test_what_every_layer_reads_is_held_through_a_pass():
    size = token_bytes(Role(E2B, 1, 2, 2))
    held = 35 * 256 * (2 + 8) + 2 * (512 + 1024)
    assert size.layer_forward == 3 * 2 * 12288 + 4 * 2 * 1536 + held
    assert size.layer_backward == 2 * 2 * 12288 + 2 * 2 * 1536 + held + 2 * 2 * 35 * 256
    attention = (4 * 2 + 8) * 8 * 512 + 12 * 512
    assert size.layer_saved == (5 * 8 + 2 * 2) * 1536 + attention + 4 * 2 * 12288 + 3 * 2 * 256


def test_dimensions_saved_by_layer_are_read():
    config = registry.entries()["google/gemma-4-31B-it"]
    saved = {key: value for key, value in config.items() if key != "num_global_key_value_heads"}
    saved["per_layer_config"] = {"05": {"head_dim": 512, "num_key_value_heads": 4}}
    assert shape_from_config(saved, "m", "f") == shape_from_config(config, "m", "f")


def test_a_job_reads_back_and_megatron_is_not_called_whole():
    job = toy().changed({"model": E2B})
    assert Job.from_dict(job.to_dict()) == job
    assert not unmodelled_of(job)
    assert unmodelled_of(job.changed({"trainer.strategy": "megatron", "trainer.megatron": Megatron()}))
