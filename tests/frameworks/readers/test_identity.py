"""What a job's fields cannot express is in its id, and outlives saving."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vrambench
from tests.frameworks.readers.inputs import EXAMPLES, FIXED, MODEL, QWEN, REF, ROLLOUT, job_of, read, script
from vrambench.config.values import canonical

PLAIN = script(*FIXED)
TRL = f"model_name_or_path: {QWEN}\nnum_generations: 8\nuse_peft: true\n"
COSTLY = [
    f"{ROLLOUT}name=trtllm",
    f"{ROLLOUT}quantization=torchao",
    f"{ROLLOUT}agent.default_agent_loop=my_agent",
]
SAVINGS = [(PLAIN, f"{MODEL}use_liger=True"), (TRL, "optim=paged_adamw_8bit"), (TRL, "optim=sgd")]


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("grpo.yaml", "job1-f9e7c6ed4bac5e35"),
        ("too_big.sh", "job1-f5a35612849a7b83"),
        ("train.sh", "job1-6b3c023cffda222d"),
    ],
)
def test_an_ordinary_job_keeps_the_id_of_the_first_release(name, released):
    assert job_of((EXAMPLES / name).read_text()).id == released


def test_each_option_gives_an_id_of_its_own():
    cases = [(PLAIN,), (TRL,), *((PLAIN, option) for option in COSTLY), *SAVINGS]
    assert len({job_of(*case).id for case in cases}) == len(cases)


@pytest.mark.parametrize("option", COSTLY)
def test_a_warning_outlives_saving(option):
    first = vrambench.predict(
        text=PLAIN, overrides=[option, f"{ROLLOUT}gpu_memory_utilization=0.3"], gpu="H200"
    )
    (warning,) = first.unmodelled
    for again in (vrambench.predict(first.job), vrambench.predict(text=json.dumps(first.to_dict()))):
        assert (again.job.id, again.unmodelled, again.safe) == (first.job.id, (warning,), False)
    plan = vrambench.plan(first.job)
    assert not plan.options and option in plan.blocked_by[0]


@pytest.mark.parametrize(("text", "option"), SAVINGS, ids=[option for _, option in SAVINGS])
def test_a_saving_outlives_saving(text, option):
    job = job_of(text, option)
    (note,) = job.uncounted_savings
    again = read(json.dumps(job.to_dict()))
    assert note.startswith(f"{option}: ") and note in again.assumed.values()
    assert again.job.id == job.id and not again.unmodelled
    assert note in vrambench.predict(job).assumptions


def test_a_forecast_of_the_first_release_keeps_the_warning_beside_its_job():
    warning = f"{ROLLOUT}name=sglang: it is not modelled."
    saved = {"job": job_of(PLAIN).to_dict(), "unmodelled": [warning]}
    del saved["job"]["unmodelled"], saved["job"]["uncounted_savings"]
    assert read(json.dumps(saved)).unmodelled == (warning,)


def test_an_override_takes_an_option_out_of_a_saved_job():
    saved = json.dumps(job_of(PLAIN, f"{ROLLOUT}name=sglang").to_dict())
    assert job_of(saved, f"{ROLLOUT}name=vllm") == job_of(PLAIN)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (f"{ROLLOUT}multi_turn.enable=true", f"++{ROLLOUT}multi_turn.enable=TRUE"),
        (f"{ROLLOUT}name=sglang", f"{ROLLOUT}name=\"'sglang'\""),
        (f"+{REF}model.path=/home/ann/models/big/", f"+{REF}model.path=../big"),
        (f"+{ROLLOUT}engine_kwargs.vllm.api_key=hunter2", f"+{ROLLOUT}engine_kwargs.vllm.api_key=swordfish"),
        ("$EXTRA=1", "data.shuffle=False $EXTRA=1"),
    ],
)
def test_the_id_holds_no_spelling_path_secret_or_line(one, other):
    first, second = job_of(script(*FIXED, one)), job_of("\n\n" + script(*FIXED, other))
    assert first.id == second.id != job_of(PLAIN).id
    assert "hunter2" not in json.dumps(first.to_dict())


@given(st.recursive(st.text() | st.integers() | st.booleans() | st.none(), st.lists, max_leaves=4))
def test_no_value_can_end_the_option_early(value):
    assert ": " not in canonical("key", value)
