"""verl's quantisation-aware training: its options, and its terms on the job of toy.py."""

import pytest

from tests.frameworks.readers.inputs import ACTOR, FIXED, MODEL, ROLLOUT, read, script
from tests.memory.toy import KI, MI, by_name, moments, toy
from vrambench.catalog import registry
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.memory.evidence import _traits
from vrambench.memory.weights import engine_weights_mib, quantizing
from vrambench.spec import Stage
from vrambench.spec.parallel import Megatron
from vrambench.spec.quantization import Quantization

NVFP4 = Quantization("nvfp4", 4.5)
MLPS_ALONE = Quantization("nvfp4", 4.5, ("attention", "tower"))
SCRIPT = script(*FIXED, "trainer.n_gpus_per_node=8")
FSDP, MEGATRON = f"{ACTOR}fsdp_config.qat.", f"{ACTOR}megatron.qat."
ON_MEGATRON = "model_engine=megatron", f"{MEGATRON}enable=True"
CAUSAL = f"+{ACTOR}megatron.override_transformer_config.use_arbitrary_attention_mask=False"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((f"{FSDP}enable=False",), None),
        ((f"{FSDP}enable=True",), NVFP4),
        ((f"{FSDP}enable=True", f"{FSDP}ignore_patterns=[lm_head,'re:.*self_attn.*']"), MLPS_ALONE),
        ((*ON_MEGATRON, CAUSAL, f"{MEGATRON}ignore_patterns=['*mlp.gate','*self_attn*']"), MLPS_ALONE),
    ],
)
def test_it_is_read_and_written(overrides, expected):
    reading = read(SCRIPT, *overrides)
    assert (reading.job.trainer.fake_quantized, reading.unmodelled) == (expected, ())
    for other in (NVFP4, MLPS_ALONE):
        written = overrides_for(reading, {"trainer.fake_quantized": other})
        assert job_with(reading, written).trainer.fake_quantized == other


@pytest.mark.parametrize(
    "other",
    [f"{FSDP}mode=w4a4", f"{MODEL}lora_rank=8", f"{ROLLOUT}name=sglang", f"{FSDP}ignore_patterns=[q_proj]"],
)
def test_other_forms_are_unmodelled(other):
    assert any(each.startswith(FSDP) for each in read(SCRIPT, f"{FSDP}enable=True", other).unmodelled)


def test_megatrons_masked_attention_is_unmodelled():
    (sentence,) = read(SCRIPT, *ON_MEGATRON).unmodelled
    assert "use_arbitrary_attention_mask=False" in sentence


def test_the_engine_loads_what_verls_recipe_reports():
    job = toy({"model": registry.bundled_shape("Qwen/Qwen3-30B-A3B")}, fake_quantized=NVFP4)
    assert engine_weights_mib(job) / KI == pytest.approx(16.89, abs=0.05)
    assert "fake_quantized" in _traits(job)


def added(name, stored=NVFP4, **trainer):
    """To the update's moment in the layers."""
    with_it, without = (
        moments(toy(fake_quantized=each, **trainer), Stage.ACTOR_UPDATE) for each in (stored, None)
    )
    return max(one.get(name, 0) - other.get(name, 0) for one, other in zip(with_it, without, strict=True))


def test_a_recomputed_layer_has_one_rounded_copy_and_otherwise_each_has():
    assert added("layer_activations") == pytest.approx(2 * 15)
    assert added("layer_activations", MLPS_ALONE) == pytest.approx(2 * 12)
    assert added("saved_activations", gradient_checkpointing=False) == pytest.approx(2 * 120)


def test_megatron_cuts_the_copies_and_has_their_gradients():
    cut = {"strategy": "megatron", "megatron": Megatron(tensor=2)}
    assert added("layer_activations", **cut) == pytest.approx(2 * 15)
    assert added("saved_activations", **cut, gradient_checkpointing=False) == pytest.approx(120)


def test_the_sync_packs_a_layer_beside_a_second_copy_of_the_engines_weights():
    job, again = toy(fake_quantized=NVFP4), 120 * 4.5 / 16 * 2
    assert job.model.layer_parameters == 15 * MI
    assert by_name(quantizing(job)) == {"sync_copies": 2 * 15 + 72 * 4 + again}
    assert by_name(quantizing(job.changed({"trainer.megatron": Megatron()}))) == {
        "sync_copies": 12 * 4 + again
    }
