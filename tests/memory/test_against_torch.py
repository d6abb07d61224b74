import pytest

from tests.needs import need_modules

need_modules("torch", "transformers", "peft", "verl", "trl")

from benchmarks.tracing import traced_peak_mib  # noqa: E402
from benchmarks.trainer_terms import CASES, modelled_peak_mib  # noqa: E402


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize(
    "name", ["3b-full", "4b-sequence-parallel", "7b-lora-long", "30b-experts", "trl-3b-lora"]
)
def test_the_update_agrees_with_pytorchs_count(name):
    job = CASES[name].changed({"model.layers": 6})
    assert modelled_peak_mib(job) == pytest.approx(traced_peak_mib(job), rel=0.05)
