"""Each way of leaving the measured runs is named, and widens the interval."""

import pytest

from tests.memory.toy import toy
from vrambench.memory.constants import Constants
from vrambench.memory.evidence import extend_coverage
from vrambench.memory.forecast import forecast
from vrambench.spec import Critic, Evidence

MEASURED = toy({"rollout.layered_summon": True}, lora_rank=64)
CONSTANTS = Constants(coverage=extend_coverage({}, [MEASURED]))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"trainer": None}, "generation alone"),
        ({"rollout.colocated": False}, "a rollout on other GPUs"),
        ({"gpus": 1}, "a single GPU"),
        ({"nodes": 2}, "several nodes"),
        ({"rollout.tensor_parallel": 2}, "tensor parallelism"),
        ({"trainer.sequence_parallel": 2}, "sequence parallelism"),
        ({"trainer.optimizer_offload": True}, "optimizer offload"),
        ({"trainer.cpu_offload": True}, "model states kept on the host"),
        ({"trainer.activation_offload": True}, "activation offload"),
        ({"trainer.shard_group_size": 2}, "several shard groups"),
        ({"trainer.reshard_after_forward": False}, "weights kept gathered"),
        ({"trainer.lora_rank": 0}, "full fine-tuning"),
        ({"trainer.critic": Critic()}, "a critic"),
        ({"trainer.master_dtype": "bf16"}, "half-precision master weights"),
        ({"trainer.optimizer": "adamw_8bit"}, "8-bit Adam"),
        ({"trainer.token_budget": 2048}, "dynamic batching"),
        ({"trainer.gradient_checkpointing": False}, "saved activations"),
        ({"trainer.remove_padding": False}, "padded batches"),
        ({"trainer.fused_head": True}, "a fused head"),
        ({"trainer.entropy_in_update": True}, "entropy in the update"),
        ({"trainer.chunked_entropy": True}, "chunked entropy"),
        ({"trainer.lora_merge": True}, "a LoRA sync that gathers the whole model"),
        ({"rollout.layered_summon": False}, "a LoRA sync that gathers the whole model"),
        ({"rollout.enforce_eager": True}, "an engine without CUDA graphs"),
        ({"rollout.sleep": False}, "an engine that never sleeps"),
        ({"model.layers": 9}, "more than 260,046,848 parameters"),
        ({"gpus": 8}, "more than 4 GPUs"),
        ({"lengths.max_response": 1281}, "more than 1,024 tokens in a sequence"),
        ({"rollout.max_num_seqs": 65}, "more than 64 sequences at once"),
        ({"rollout.max_batched_tokens": 8193}, "more than 8,192 batched tokens"),
        ({"versions.vllm": "0.25.0"}, "verl 0.9 and vLLM 0.25"),
    ],
)
def test_a_setting_that_no_run_had(changes, words):
    job = MEASURED.changed(changes)
    beyond, known = forecast(job, CONSTANTS), forecast(job, Constants(coverage=extend_coverage({}, [job])))
    assert (beyond.evidence, known.evidence) == (Evidence.EXTRAPOLATED, Evidence.MEASURED)
    assert beyond.evidence_notes == (f"no run with {words}",)
    # One untried setting makes the top less sure, by hundreds of MiB and not by gigabytes.
    assert beyond.peak_mib == known.peak_mib
    assert 0 < beyond.interval_mib[1] - known.interval_mib[1] < 1000


@pytest.mark.parametrize(
    "changes", [{"gpus": 2}, {"lengths.max_response": 1280}, {"trainer.shard_group_size": 4}]
)
def test_settings_within_the_runs_need_no_note(changes):
    assert not forecast(MEASURED.changed(changes), CONSTANTS).evidence_notes


def test_another_vendors_gpu_is_far_less_sure_than_another_card():
    card, vendor = (
        forecast(MEASURED.changed({"device.name": "other", "device.vendor": name}), CONSTANTS)
        for name in ("nvidia", "amd")
    )
    assert card.evidence_notes == vendor.evidence_notes == ("no run on other",)
    assert vendor.interval_mib[1] - vendor.peak_mib > 3 * (card.interval_mib[1] - card.peak_mib)
