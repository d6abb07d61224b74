"""Plans by time and by cost, and for the largest value of an option, as their users meet them."""

import re
from dataclasses import replace
from functools import cache
from itertools import permutations
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vrambench
from tests.jobs import jobs
from vrambench.advice import largest, setups
from vrambench.advice import plan as planning
from vrambench.advice.options import Cost, Option, refusal_keys
from vrambench.advice.search import SAFE, Overshoot
from vrambench.advice.trials import trial_of
from vrambench.cli.forecast_options import prices_of
from vrambench.errors import InputError
from vrambench.files.schema import check
from vrambench.memory.constants import shipped
from vrambench.report.plan_words import sections

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
DENSE, EXPERTS, TRL = (str(EXAMPLES / name) for name in ("qwen3_8b.sh", "qwen3_30b_a3b.sh", "grpo.yaml"))
TOO_BIG = str(EXAMPLES / "too_big.sh")
ROLLOUT = "actor_rollout_ref.rollout"
TRAINING = (
    "lengths",
    "model",
    "rollout.samples",
    "rollout.dtype",
    "rollout.quantization",
    "rollout.kv_cache_dtype",
)
TRAINING += tuple(
    f"trainer.{name}" for name in ("batch_size", "mini_batch_size", "lora_rank", "master_dtype", "optimizer")
)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """What is asserted here holds however far a search looks."""
    monkeypatch.setattr(planning, "_PATIENCE", 30)
    monkeypatch.setattr(setups, "_MOST_PATIENCE", 4)
    monkeypatch.setattr(largest, "_PATIENCE_TO_FIT", 5)
    monkeypatch.setattr(largest, "_PATIENCE_FOR_SPEED", 5)


def pasted(script, option, *more):
    again = vrambench.predict(script, [*more, *option.overrides], gpu=option.forecast.job.device.name)
    assert again.safe and again.job.id == option.forecast.job.id
    assert again.time.step_s == pytest.approx(option.step_s)
    return again.job


@cache
def by_cost():
    prices = {"H100": 2.5, "H200": 3.1}
    return vrambench.plan(DENSE, gpu="H100", objective="cost", prices=prices, compare=["B200"], steps=200)


@pytest.mark.parametrize("script", [EXPERTS, TRL, TOO_BIG], ids=lambda script: Path(script).name)
def test_the_fastest_settings_read_back_and_leave_the_training_alone(script):
    result = vrambench.plan(script, gpu="H100", objective="time")
    check(result.to_dict(), "plan", "the plan")
    own, steps = result.forecast, [option.step_s for option in result.options]
    assert steps and steps == sorted(steps)
    for option in result.options:
        job = pasted(script, option)
        assert [job.at(path) for path in ("gpus", *TRAINING)] == [own.job.at(p) for p in ("gpus", *TRAINING)]
        assert option.time_ratio == pytest.approx(option.step_s / own.time.step_s)
        assert option.time_ratio < 0.95 or not result.fits


def test_eager_mode_is_undone_and_its_cost_is_stated():
    (fastest, *_) = vrambench.plan(
        DENSE, [f"{ROLLOUT}.enforce_eager=True"], gpu="H100", objective="time"
    ).options
    assert f"{ROLLOUT}.enforce_eager=False" in fastest.overrides
    assert any(re.search(r"CUDA graphs.*without it the step is \d+% longer", cost) for cost in fastest.costs)


def test_the_fastest_settings_get_no_further_advice():
    fastest = vrambench.plan(TRL, gpu="H100", objective="time").options[0]
    again = vrambench.plan(TRL, fastest.overrides, gpu="H100", objective="time")
    assert again.fits and not again.options
    assert "No safe change" in next(sections(again)).title


def test_nothing_is_recommended_by_time_while_memory_is_not_counted():
    job = vrambench.predict(TRL, gpu="H100").job.changed({"unmodelled": ("x=1: it takes memory.",)})
    result = vrambench.plan(job, objective="time")
    assert not result.options and result.withheld and result.blocked_by


@settings(max_examples=25)
@given(jobs())
def test_a_trial_agrees_with_the_judgement_of_the_whole_job(job):
    overshoot = Overshoot(shipped(), {}, refused=refusal_keys(job))
    assert (trial_of(job, overshoot).pressure == 0) == (overshoot.pressure(job) == SAFE)


def test_every_option_has_its_step_and_of_as_many_overrides_the_faster_is_first():
    result = vrambench.plan(TOO_BIG, gpu="A100-80GB", min_gpus=True, compare=["H200"])
    document = result.to_dict()
    check(document, "plan", "the plan")
    row = document["gpu_table"][0]
    for option in (*document["options"], document["min_gpus"], row, row["unchanged"]):
        ratio = option["time"]["step_s"] / document["time"]["step_s"]
        assert option["time_ratio"] == pytest.approx(ratio, rel=0.01)
    order = [(each.changes_training, len(each.overrides), each.step_s) for each in result.options]
    assert order == sorted(order) and document["min_gpus"]["time_ratio"] > 2


def test_no_row_by_cost_is_beaten_and_each_reads_back():
    result = by_cost()
    check(result.to_dict(), "plan", "the plan")
    assert len(result.options) > 3
    for one, other in permutations(result.options, 2):
        assert one.step_s < other.step_s or one.cost.per_step < other.cost.per_step
    for option in (*result.options, *result.other_gpus):
        job, own = pasted(DENSE, option), result.forecast.job
        assert [job.at(path) for path in TRAINING] == [own.at(path) for path in TRAINING]


def test_the_figures_of_a_row():
    assert Cost(90, 8, steps=200, price=2.5).to_dict() == {
        "price": 2.5,
        "steps": 200,
        "hours": 5,
        "gpu_hours": 40,
        "dollars": 100,
        "gpu_hours_per_step": 0.2,
        "dollars_per_step": 0.5,
        "break_even": None,
        "best_value": False,
    }
    unknown = Cost(90, 8).to_dict()
    assert [unknown[key] for key in ("hours", "gpu_hours", "dollars", "dollars_per_step")] == [None] * 4


def test_the_best_value_and_the_break_even():
    result = by_cost()
    least, (best,) = (
        result.options[0].cost.per_step,
        [each for each in result.options if each.cost.best_value],
    )
    assert best.step_s == min(each.step_s for each in result.options if each.cost.per_step <= 1.15 * least)
    (other,) = result.other_gpus
    assert other.forecast.job.device.name == "B200" and other.cost.steps == 200
    assert replace(other.cost, price=other.cost.break_even).per_step == pytest.approx(least)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 6))))
def test_the_frontier_is_all_that_is_not_beaten(setups_):
    costs = {Cost(step_s, gpus) for step_s, gpus in setups_}
    kept = [
        each.cost for each in setups.frontier(Option((), {}, None, (), False, cost=cost) for cost in costs)
    ]
    assert set(kept) == {
        cost
        for cost in costs
        if not any(o != cost and o.step_s <= cost.step_s and o.per_step <= cost.per_step for o in costs)
    }
    assert kept == sorted(kept, key=lambda cost: cost.per_step)


def test_without_prices_only_one_card_competes(cli):
    shown = cli("plan", TRL, "--gpu", "H100", "--objective", "cost", "--compare", "H200").out
    table, others = shown.split("The cheapest setup of other cards")
    assert "H200" not in table and "Dollars" not in shown and "for 500 steps" in table
    assert "x H200" in others and "multiple of the price of the H100-80GB" in others


def test_a_notebook_shows_the_table_and_every_rows_overrides():
    shown = by_cost()._repr_html_()
    assert "Dollars" in shown and "best value" in shown
    assert all(override in shown for option in by_cost().options for override in option.overrides)


def test_the_longest_response_with_and_without_changes():
    result = vrambench.plan(DENSE, gpu="H100", maximize="data.max_response_length")
    check(result.to_dict(), "plan", "the plan")
    plain, changed = result.maximum.unchanged, result.maximum.with_changes
    assert (
        plain.option.overrides == ("data.max_response_length=11264",)
        and "budget of 12,288" in plain.limited_by
    )
    assert changed.value == 40960 - 1024 and "40,960 positions" in changed.limited_by
    assert result.options == (changed.option, plain.option)
    for each in (plain, changed, *result.maximum.on_the_way):
        assert pasted(DENSE, each.option).lengths.max_response == each.value and each.option.changes_training
    assert [each.value for each in result.maximum.on_the_way] == [16384, 32768]


def test_a_longer_response_needs_a_longer_context():
    found = vrambench.plan(TRL, gpu="H100", maximize="max_completion_length").maximum
    assert found.unchanged.value == found.present and "context" in found.unchanged.limited_by
    job = pasted(TRL, found.with_changes.option)
    assert job.rollout.max_model_len >= job.lengths.max_prompt + job.lengths.max_response > 10_000


@pytest.mark.parametrize("share", [0.05, 0.95])
def test_the_highest_share_from_wherever_the_job_starts(share):
    key = f"{ROLLOUT}.gpu_memory_utilization"
    plain = vrambench.plan(
        None, {key: share}, config="c2", maximize="gpu_memory_utilization"
    ).maximum.unchanged
    assert not plain.option.changes_training
    safe = [
        vrambench.predict(None, {key: round(plain.value + more, 2)}, config="c2").safe for more in (0, 0.01)
    ]
    assert safe == [True, False]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--objective speed", "changes, time or cost"),
        ("--price H100=2", "Add --objective cost"),
        ("--objective cost --price H100", "like H100=2.5"),
        ("--objective cost --price H100=2,5", "like H100=2.5"),
        ("--objective cost --price H100=0", "above 0"),
        ("--objective cost --price H100=2 --price H100-80GB=3", "two prices"),
        ("--objective cost --price Q7=2", "unknown GPU"),
        ("--objective cost --steps 0", "1 or more"),
        ("--objective cost --maximize rollout.n", "Give one"),
        ("--objective time --gpu Q7 --gpu-memory 80GB", "speed of Q7 is not known"),
        ("--maximize data.max_respons_length", "Did you mean data.max_response_length"),
        ("--maximize enforce_eager", "is a number"),
        ("--maximize trainer.nnodes", "counts GPUs"),
        ("--maximize param_offload", "Give the whole name"),
        ("actor_rollout_ref.actor.optim.lr=1e-6 --maximize optim.lr", "changes nothing that is forecast"),
    ],
)
def test_bad_requests_say_what_to_do(cli, arguments, message):
    result = cli("plan", DENSE, "--gpu", "H100", *arguments.split())
    assert result.code == 2 and message in " ".join(result.err.split())


def test_an_option_that_is_unset_has_a_largest_value_too():
    found = vrambench.plan(DENSE, gpu="H100", maximize="max_model_len").maximum
    assert found.unchanged.value == 40960 and not found.unchanged.option.changes_training


def test_a_card_of_unknown_speed_still_has_a_largest_value():
    found = vrambench.plan(TRL, gpu_memory="80GB", maximize="max_completion_length").maximum
    assert found.with_changes.option.forecast.safe and found.with_changes.option.time_ratio is None


@given(
    st.dictionaries(st.sampled_from(["H100", "RTX 4090", "A100-80GB"]), st.integers(1, 9999)),
    st.text("H10=$.,- e"),
)
def test_prices_are_read_as_written_or_refused(cents, junk):
    prices = {name: amount / 100 for name, amount in cents.items()}
    written = [f"{name}=${price}" for name, price in prices.items()]
    assert prices_of(written) == prices_of([", ".join(written)] * bool(written)) == prices
    try:
        assert all(price >= 0 for price in prices_of([junk]).values())
    except InputError as error:
        assert "price" in str(error)


def test_where_no_value_is_safe_the_reason_is_not_that_of_a_tiny_one():
    cell = """
from unsloth import FastLanguageModel
model, _ = FastLanguageModel.from_pretrained("Qwen/Qwen3-32B", 1024, load_in_4bit=False, fast_inference=True)
args = GRPOConfig(use_vllm=True, max_prompt_length=256, max_completion_length=256)
GRPOTrainer(model=FastLanguageModel.get_peft_model(model, r=16), args=args)
"""
    found = vrambench.plan(text=cell, gpu="4090", maximize="max_seq_length").maximum.unchanged
    assert found.value is None and "exceed its budget" in found.limited_by
