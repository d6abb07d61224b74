"""What a job's log would print, and what public logs add to the evidence."""

from dataclasses import replace

import pytest
from hypothesis import given

from tests.jobs import QWEN_7B, jobs, level
from vrambench.dataset.field import ALLOCATED, load_field
from vrambench.fitting.field import fit_to_field
from vrambench.memory.constants import Constants, FieldFit, shipped
from vrambench.memory.forecast import forecast
from vrambench.memory.timeline import timeline
from vrambench.memory.tokens import fullest_batch
from vrambench.report.words import headline
from vrambench.spec import Evidence, Profile, Stage, State, Versions

GIB = 1 << 30
P7 = 7_615_616_512


def server(vllm, ways=1, **changes):
    rollout = {"utilization": 0.95, "max_num_seqs": 1024, "tensor_parallel": ways} | changes
    own = {"trainer": None, "versions": Versions("0.9.1", None, vllm)}
    return level(
        model=QWEN_7B, gpu="H100-80GB", changes=own | {f"rollout.{k}": v for k, v in rollout.items()}
    )


def trainer(verl, vllm, **changes):
    own = {"versions": Versions(verl, None, vllm), "trainer.lora_rank": 0, "lengths.workload": None}
    return level(model=QWEN_7B, gpus=8, gpu="H100-80GB", changes=own | changes)


@pytest.mark.parametrize(
    ("vllm", "ways", "bytes_per_logit", "outside_mib"),
    [
        ("0.19.0", 1, 14.8, 255),
        ("0.19.0", 2, 14.8, 255 + 1900),
        ("0.17.0", 1, 14.8, 135),
        ("0.16.0", 1, 38.4, 135),
        ("0.11.0", 2, 38.4, 135 + 400),
        ("0.10.1", 1, 10, 135),
    ],
)
def test_the_kv_cache_is_the_budget_less_the_profile(vllm, ways, bytes_per_logit, outside_mib):
    job = server(vllm, ways)
    profile = 8192 * 3584 * 2 + 1024 * 152064 * bytes_per_logit
    room = (0.95 * job.device.usable_mib - outside_mib) / 1024 - (2 * P7 / ways + profile) / GIB
    logged = forecast(job).logged
    assert logged.kv_cache_gib == pytest.approx(room)
    assert logged.kv_cache_tokens == int(room * GIB / (2 * 28 * 512 * 2 / ways)) // 16 * 16
    assert logged.max_memory_allocated_gib is logged.max_memory_reserved_gib is None


def test_tensor_parallelisms_communicators_stay_while_the_engine_sleeps():
    one, two = (
        forecast(trainer("0.9.1", "0.24.0", **{"rollout.tensor_parallel": ways}), Constants())
        for ways in (1, 2)
    )
    held = [each.stages[Stage.ACTOR_UPDATE].terms["vllm_workspace"] for each in (one, two)]
    assert held[1] - held[0] == pytest.approx(1900 + 500)


def test_the_counter_holds_the_sleeping_pool_only_where_the_engine_shares_the_process():
    inside, apart = (forecast(trainer(verl, "0.12.0"), Constants()) for verl in ("0.7.0", "0.7.1"))
    update = apart.stages[Stage.ACTOR_UPDATE].terms
    tensors = ("weights", "optimizer_state", "gradients", "gathered_weights", "logits")
    tensors += ("saved_activations", "layer_activations")
    assert apart.logged.max_memory_allocated_gib == pytest.approx(
        sum(update.get(name, 0) for name in tensors) / 1024
    )
    pool = 2 * P7 / GIB + inside.logged.kv_cache_gib
    assert inside.logged.max_memory_allocated_gib == pytest.approx(
        apart.logged.max_memory_allocated_gib + pool
    )
    assert inside.logged.max_memory_allocated_gib > 80


def test_a_bundled_engine_really_frees_its_memory():
    freed, unmapped = (forecast(trainer("0.3.0", vllm)).logged for vllm in ("0.6.3", "0.8.2"))
    assert freed.max_memory_allocated_gib < 65 < 75 < unmapped.max_memory_allocated_gib


@given(jobs())
def test_the_figures_agree_with_each_other(job):
    result = forecast(job)
    logged = result.logged
    assert result.peak_mib <= result.long_run_peak_mib <= max(result.peak_mib, job.device.capacity_mib)
    assert (logged.max_memory_allocated_gib is None) == (job.trainer is None)
    if job.trainer:
        assert logged.max_memory_allocated_gib <= logged.max_memory_reserved_gib
    for name, (low, high) in logged.interval_gib.items():
        assert low <= getattr(logged, name) <= high


def test_the_cache_can_fill_the_card_only_without_expandable_segments():
    small = {"trainer.batch_size": 1024, "trainer.micro_batch": 4, "rollout.utilization": 0.4}
    small |= {"schedule.steps": None}
    old, new = (forecast(trainer(verl, "0.10.0", **small)) for verl in ("0.5.0", "0.6.0"))
    assert old.peak_mib == pytest.approx(new.peak_mib, rel=0.05)
    assert new.long_run_peak_mib < old.long_run_peak_mib == 81559


@pytest.mark.parametrize(("verl", "excess"), [("0.6.0", 2000), ("0.9.0", 2000 + 350), ("0.9.1", 0)])
def test_real_lengths_overfill_a_token_budget(verl, excess):
    # A mean of 4,000 and a deviation of 2,000: half a sequence, and 20,000 x (2,000^2 / 4,000) / 28,576 / 2.
    lengths = {"lengths.max_response": 16000, "lengths.profile": Profile(1, 3999, 1, 2000)}
    job = trainer(verl, "0.24.0", **lengths)
    assert fullest_batch(job, 1024, 1, 20000, 1).tokens == pytest.approx(20000 + excess, abs=1)


def test_public_logs_bring_a_job_inside_the_evidence_and_are_cited():
    job = trainer("0.4.1", "0.8.5", **{"rollout.tensor_parallel": 2})
    known, unknown = forecast(job), forecast(job, replace(shipped(), logs=FieldFit()))
    assert (known.evidence, unknown.evidence) == (Evidence.INTERPOLATED, Evidence.EXTRAPOLATED)
    nearest = known.evidence_runs[0]
    assert nearest.url.startswith("https://") and (nearest.parameters, nearest.gpus) == (P7, 8)
    assert known.peak_mib == unknown.peak_mib and not unknown.evidence_runs
    assert forecast(job.changed({"trainer.activation_offload": True})).evidence is Evidence.EXTRAPOLATED


def test_the_fitted_width_follows_the_errors_of_stock_runs_alone():
    records = [each for each in load_field() if each.id == "qwen2-7b-instruct-8xa100-grpo-a01"]

    def share(factor, flags=()):
        scaled = (
            replace(
                each, measured={ALLOCATED: each.measured[ALLOCATED] * factor}, flags=(*each.flags, *flags)
            )
            for each in records
        )
        return fit_to_field(scaled, shipped()).logs.error_share

    assert share(1) < share(1.3) < share(1.5)
    assert share(1.5, ["fork"]) == FieldFit().error_share


@pytest.mark.parametrize(
    ("verl", "vllm", "gpu", "sequences"),
    [
        ("0.6.0", "0.9.1", "H100-80GB", 64),
        ("0.5.0", "0.9.1", "H100-80GB", 1024),
        ("0.5.0", "0.9.1", "A100-80GB", 256),
        ("0.4.1", "0.8.5", "A100-80GB", 1024),
        ("0.4.1", "0.8.5", "A100-40GB", 256),
        ("0.3.0", "0.7.3", "H100-80GB", 256),
    ],
)
def test_old_verl_leaves_max_num_seqs_to_vllm(verl, vllm, gpu, sequences):
    job = level(gpu=gpu, changes={"versions": Versions(verl, None, vllm)})
    warm_up = timeline(job).engine.warm_up[0]
    assert warm_up[1] == sequences * 151936 * 4 / (1 << 20)


def test_a_job_that_is_never_safe_still_says_where_it_stops_failing():
    offloaded = {"trainer.param_offload": True, "trainer.optimizer_offload": True, "trainer.micro_batch": 16}
    result = forecast(trainer("0.4.1", "0.8.5", gpus=2, **offloaded))
    assert result.state is State.MEMORY_FAILURE and not result.fits_while.safely
    assert headline(result)[0].startswith("It barely fits while responses average under")
