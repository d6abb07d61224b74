"""On grids small enough to try whole, each search finds what trying everything does."""

from itertools import product
from math import inf

import pytest

import vrambench
from vrambench.advice import choices, levers, setups
from vrambench.advice.choices import WORTH_A_CHANGE, WORTH_A_PLAN
from vrambench.advice.options import refusal_keys
from vrambench.advice.search import SAFE, Overshoot
from vrambench.memory.constants import shipped
from vrambench.memory.engines import base
from vrambench.spec import Profile
from vrambench.timing import step_time

A, R = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
SHARES, BUDGETS = (0.3, 0.5, 0.8), (8192, 32768)
OVERSHOOT = Overshoot(shipped(), {})
SETTINGS = {
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 128,
    "data.max_prompt_length": 1024,
    "data.max_response_length": 3072,
    f"{A}.ppo_mini_batch_size": 32,
    f"{A}.use_dynamic_bsz": True,
    f"{A}.ppo_max_token_len_per_gpu": 4096,
    f"{R}.name": "vllm",
    f"{R}.n": 8,
    f"{R}.max_model_len": 4096,
    f"{R}.tensor_model_parallel_size": 1,
}
SIZES = {"rollout.utilization": SHARES, "trainer.token_budget": (4096, *BUDGETS)}
BOTH = (False, True)


def job_of(model, gpu, gpus, more=None):
    job = vrambench.predict(None, SETTINGS | (more or {}), model=f"Qwen/{model}", gpu=gpu, gpus=gpus).job
    return job.changed({"lengths.profile": Profile(300, 1500)})


@pytest.fixture
def only(monkeypatch):
    """Shrink every search to the levers that set nothing but these fields."""

    def shrink(*paths):
        def fewer(job, savers):
            return [each for each in levers.speed_levers(job, savers) if next(iter(each.steps[0])) in paths]

        monkeypatch.setattr(choices, "speed_levers", fewer)
        monkeypatch.setattr(base, "_UTILIZATIONS", SHARES)
        monkeypatch.setattr(levers, "_BUDGETS", BUDGETS)

    return shrink


def safe_jobs(job, grid):
    for values in product(*grid.values()):
        changed = job.changed(dict(zip(grid, values, strict=True)))
        if OVERSHOOT.pressure(changed) == SAFE:
            yield changed


def least_s(job, grid):
    return min((step_time(each).step_s for each in safe_jobs(job, grid)), default=inf)


def near(found_s, best_s, changes):
    """A change is left out if it gains under 2%, and all of them if they gain under 5%."""
    return best_s * 0.999 <= found_s <= best_s * max(1 + WORTH_A_CHANGE * changes, 1 / (1 - WORTH_A_PLAN))


@pytest.mark.parametrize(
    ("job", "grid"),
    [
        (
            ("Qwen3-8B", "H100", 4, {f"{R}.enforce_eager": True}),
            {
                "rollout.tensor_parallel": (1, 2, 4),
                "rollout.enforce_eager": BOTH,
                "trainer.optimizer_offload": BOTH,
            },
        ),
        (
            ("Qwen3-4B", "A100-40GB", 4),
            {
                "rollout.tensor_parallel": (1, 2, 4),
                "trainer.param_offload": BOTH,
                "trainer.optimizer_offload": BOTH,
            },
        ),
        (
            ("Qwen3-1.7B", "H100", 2),
            {"rollout.sleep": BOTH, "trainer.gradient_checkpointing": BOTH, "trainer.fused_head": BOTH},
        ),
    ],
    ids=["eager", "too large as it is", "room to spend"],
)
def test_the_fastest_settings(only, job, grid):
    only(*grid)
    job = job_of(*job)
    (fastest, *_) = vrambench.plan(job, objective="time").options
    assert near(fastest.step_s, least_s(job, grid | SIZES), 3)


def test_the_fastest_layout(only):
    only("trainer.megatron.tensor", "trainer.gradient_checkpointing")
    cut = {f"{A}.megatron.{name}_model_parallel_size": 2 for name in ("tensor", "pipeline")}
    job = job_of(
        "Qwen3-4B", "H100", 4, {"model_engine": "megatron", f"{R}.gpu_memory_utilization": 0.5} | cut
    )
    grid = {f"trainer.{name}": (1, 2, 4) for name in ("megatron.tensor", "megatron.pipeline")}
    grid |= {"trainer.sequence_parallel": (1, 2), "trainer.gradient_checkpointing": BOTH}
    sizes = {"rollout.utilization": SHARES[1:], "trainer.token_budget": (2048, 4096, *BUDGETS)}
    (fastest, *_) = vrambench.plan(job, objective="time").options
    assert fastest.forecast.job.trainer.megatron != job.trainer.megatron
    assert near(fastest.step_s, least_s(job, grid | sizes), 3)


def test_the_table_by_cost(only, monkeypatch):
    grid = {"trainer.optimizer_offload": BOTH, "rollout.tensor_parallel": (1, 2)}
    only(*grid)
    monkeypatch.setattr("vrambench.memory.alternatives.wider", lambda job, _: [1, 2])
    monkeypatch.setattr(setups, "clusters_of", lambda *_: [{"gpus": 2}, {}, {"gpus": 8}])
    prices, jobs = {"A100-80GB": 1.0, "H100-80GB": 2.2}, {}
    for gpu, gpus in product(prices, (2, 4, 8)):
        jobs[gpu, gpus] = job_of("Qwen3-4B", gpu, gpus)
    seconds = {setup: least_s(job, grid | SIZES) for setup, job in jobs.items()}
    rows = vrambench.plan(jobs["H100-80GB", 4], objective="cost", prices=prices).options
    for row in rows:
        assert near(row.step_s, seconds[row.forecast.job.device.name, row.forecast.job.gpus], 2)
    slack = 1 + WORTH_A_PLAN * 1.1
    for (gpu, gpus), step_s in seconds.items():
        dollars = step_s * gpus * prices[gpu] / 3600
        assert any(row.step_s <= slack * step_s and row.cost.per_step <= slack * dollars for row in rows)
    assert len(rows) > 2 and len({row.forecast.job.device for row in rows}) == 2


def test_the_largest_micro_batch(only):
    grid = {"trainer.optimizer_offload": BOTH, "trainer.fused_head": BOTH, "rollout.utilization": SHARES}
    only(*grid)
    fixed = {f"{A}.use_dynamic_bsz": False, f"{A}.ppo_mini_batch_size": 24, "data.train_batch_size": 96}
    sizes = {f"{A}.ppo_micro_batch_size_per_gpu": 1, f"{R}.log_prob_micro_batch_size_per_gpu": 1}
    job = job_of("Qwen3-1.7B", "A100-40GB", 2, fixed | sizes)
    each = {size: job.changed({"trainer.micro_batch": size}) for size in range(1, 129)}
    each = {size: changed for size, changed in each.items() if not refusal_keys(changed)}
    found = vrambench.plan(job, maximize="ppo_micro_batch_size_per_gpu").maximum
    assert found.unchanged.value == max(size for size, changed in each.items() if OVERSHOOT.safe(changed))
    assert found.with_changes.value == max(
        size for size, changed in each.items() if any(safe_jobs(changed, grid))
    )
    assert found.unchanged.value < found.with_changes.value


def test_the_longest_response(only):
    grid = {"trainer.sequence_parallel": (1, 2, 4), "rollout.utilization": SHARES}
    only(*grid)
    fixed = {f"{A}.use_dynamic_bsz": False, f"{R}.max_model_len": 32768}
    sizes = {f"{A}.ppo_micro_batch_size_per_gpu": 1, f"{R}.log_prob_micro_batch_size_per_gpu": 1}
    fixed["actor_rollout_ref.model.enable_gradient_checkpointing"] = False
    job = job_of("Qwen2.5-3B-Instruct", "A100-40GB", 4, fixed | sizes)
    found = vrambench.plan(job, maximize="max_response_length").maximum
    caps = range(14336, 0, -256)
    at = {cap: job.changed({"lengths.max_response": cap, "lengths.profile": None}) for cap in caps}
    assert abs(next(cap for cap in caps if OVERSHOOT.safe(at[cap])) - found.unchanged.value) < 256
    assert abs(next(cap for cap in caps if any(safe_jobs(at[cap], grid))) - found.with_changes.value) < 256
    assert found.at_caps and found.unchanged.value < found.with_changes.value
