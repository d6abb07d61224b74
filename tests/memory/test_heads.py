"""Each loss head against figures worked out by hand. toy.py has the job's sizes."""

import pytest

from tests.memory.toy import APART, TRL, moments, toy
from vrambench.spec import Stage

COPY = 256  # MiB: 2 Ki tokens, 64 Ki words, bf16
WARM = {"rollout.temperature": 0.7}
ENTROPY = {"trainer.entropy_in_update": True}
CHUNKED = {"trainer.chunked_entropy": True}
PADDED = {"trainer.remove_padding": False}


def logits(*changes, **trainer):
    """In the update, for the old log-probabilities (with the entropy), and for the reference's (without)."""
    job = toy(APART, *changes, reference=True, **trainer)
    stages = (Stage.ACTOR_UPDATE, Stage.OLD_LOGPROB, Stage.REFERENCE_LOGPROB)
    return tuple(moments(job, stage)[0]["logits"] for stage in stages)


@pytest.mark.parametrize(
    ("changes", "copies"),
    [
        ({}, (1, 2, 1)),
        (WARM, (2, 2, 2)),
        ({"rollout.temperature": 1.2}, (2, 2, 2)),
        ({"versions.verl": "0.9.0"}, (2, 2, 2)),
        (WARM | {"versions.verl": "0.8.0"}, (4, 2, 1)),
        ({"model.model_type": "granite"}, (2, 2, 2)),
        ({"model.model_type": "gemma2"}, (3, 3, 3)),
        (ENTROPY, (5, 2, 1)),
        # A chunk of 2 Ki tokens has three fp32 tensors, which are six bf16 copies.
        (ENTROPY | CHUNKED, (6, 1 + 6, 1)),
        (ENTROPY | CHUNKED | {"trainer.entropy_checkpointing": True}, (5, 1 + 6, 1)),
        (CHUNKED | {"trainer.logprob_micro_batch": 8}, (1, 4 + 6, 4)),
        ({"trainer.flash_attention": False}, (1 + 2, 2, 1)),
        (PADDED, (1 + 1, 1 + 6, 1 + 1)),
        (PADDED | ENTROPY, (5 + 6, 1 + 6, 1 + 1)),
        (PADDED | {"versions.verl": "0.7.1"}, (2 + 1, 2 + 6, 2 + 1)),
        ({"trainer.compute_dtype": "fp32"}, (2, 4, 2)),
    ],
)
def test_verls_whole_logits(changes, copies):
    assert logits(changes) == tuple(number * COPY for number in copies)


def test_verls_fused_head_holds_one_chunk():
    assert logits(ENTROPY, fused_head=True) == (512 * 64 * 18 / 1024,) * 3
    short = {"lengths.max_prompt": 32, "lengths.max_response": 96}
    assert logits(short, fused_head=True) == (256 * 64 * 18 / 1024,) * 3


@pytest.mark.parametrize("trl", ["0.19.0", "1.14.0"])
def test_old_trl_holds_the_responses_logits_in_fp32(trl):
    elements, cast_head = 2 * 768 * 64 / 1024, 64 * 2
    update, forward = elements * 4 * 4 + cast_head, elements * (2 + 4 + 4) + cast_head
    assert logits(TRL, {"versions.trl": trl}) == (update, forward, forward)


@pytest.mark.parametrize(
    ("changes", "rows"),
    [
        ({"versions.trl": "1.15.0"}, 2 * 768),
        ({"versions.trl": "0.29.0", "trainer.fused_head": True}, 2 * 768),
        ({"trainer.micro_batch": 8}, 4096),
    ],
)
def test_new_trl_holds_one_tile_and_two_slices_of_the_head(changes, rows):
    assert logits(TRL, changes) == ((rows + 2 * 1024) * 32 * 2 / 1024,) * 3


def test_under_deepspeed_old_trl_s_logits_stay_in_16_bits():
    elements, cast_head = 2 * 768 * 64 / 1024, 64 * 2
    update, forward = elements * 4 * 2 + cast_head, elements * 3 * 2 + cast_head
    assert logits(TRL, {"versions.trl": "0.19.0", "trainer.strategy": "zero2"}) == (update, forward, forward)
