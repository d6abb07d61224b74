"""Each setting moves the term that it should, by the amount that the libraries' source gives."""

from dataclasses import replace

import pytest

from tests.jobs import MISTRAL, PHI, QWEN_7B, level
from vrambench.memory.constants import FieldFit, shipped
from vrambench.memory.engines.vllm import graph_count
from vrambench.memory.forecast import forecast
from vrambench.spec import Critic, Evidence, Rollout, Stage, State, Versions

MIB = 1 << 20
PARAMETERS = level().model.parameters
FULL = {"trainer.lora_rank": 0, "schedule.steps": None, "versions.verl": "0.9.1"}
CAPS = {"lengths.workload": None}
TRL = {"framework": "trl", "versions": Versions(trl="1.20.0", vllm="0.35.0"), "trainer.strategy": "ddp"}


def terms(stage, changes, **where):
    return forecast(level(changes=changes, **{"gpu": "H200"} | where)).stages[stage].terms


def update(changes, **where):
    return terms(Stage.ACTOR_UPDATE, CAPS | changes, **where)


def test_the_admission_check_refuses_c5_and_says_why():
    result = forecast(level("c5"))
    assert (result.state, result.limiting_stage) == (State.MEMORY_FAILURE, Stage.INITIALIZING)
    (failed,) = [check for check in result.checks if not check.passed]
    assert failed.name == "vllm_admission" and "refuses to start" in failed.message
    assert failed.needed_mib == pytest.approx(0.85 * 40468)


@pytest.mark.parametrize(("vllm", "checked"), [("0.8.3", False), ("0.24.0", True), ("0.35.0", False)])
def test_admission_depends_on_the_version_of_vllm(vllm, checked):
    names = [check.name for check in forecast(level(changes={"versions.vllm": vllm})).checks]
    assert ("vllm_admission" in names) == checked


def test_the_wake_up_fails_once_adam_has_state_although_the_start_passed():
    result = forecast(level(changes=FULL | {"rollout.utilization": 0.55, "trainer.micro_batch": 1}))
    assert result.stages[Stage.INITIALIZING].peak_mib < 40960
    assert (result.state, result.limiting_stage) == (State.MEMORY_FAILURE, Stage.WEIGHT_SYNC)
    assert result.stages[Stage.WEIGHT_SYNC].terms["optimizer_state"] == pytest.approx(
        8 * PARAMETERS / 2 / MIB
    )


def test_the_first_wake_up_fails_before_the_second_update_can():
    job = level(changes=FULL | CAPS | {"rollout.utilization": 0.55, "trainer.micro_batch": 10})
    result, one_step = forecast(job), forecast(job.changed({"schedule.steps": 1}))
    assert one_step.stages[Stage.ACTOR_UPDATE].peak_mib <= 40960 < result.stages[Stage.ACTOR_UPDATE].peak_mib
    assert result.limiting_stage is one_step.limiting_stage is Stage.WEIGHT_SYNC
    two_mini_batches = job.changed({"trainer.mini_batch_size": 16})
    assert forecast(two_mini_batches).limiting_stage is Stage.ACTOR_UPDATE


def test_an_unset_context_length_is_the_models_limit_and_may_not_fit():
    job = level("c1", PHI, changes={"rollout.max_model_len": None})
    result = forecast(job)
    assert result.state is State.MEMORY_FAILURE and result.peak_mib < 40960
    assert result.checks[-1].needed_mib == 131072 * 2 * 32 * 8 * 128 * 2 / MIB
    assert "max_model_len is unset" in result.checks[-1].message
    assert forecast(job.changed({"rollout.kv_cache_dtype": "fp8"})).state is State.WITHIN_MARGIN


@pytest.mark.parametrize(
    ("changes", "bytes_per_parameter"),
    [
        ({}, 8 / 8),
        ({"trainer.shard_group_size": 2}, 8 / 2),
        ({"gpus": 16, "nodes": 2}, 8 / 16),
        ({"trainer.master_dtype": "bf16"}, 4 / 8),
        ({"trainer.optimizer": "adamw_8bit"}, 2.03125 / 8),
        ({"trainer.optimizer_offload": True}, 0),
        (TRL, 8),
        (TRL | {"trainer.strategy": "zero2"}, 12 / 8),
    ],
)
def test_the_optimizer_state_beside_the_awake_engine(changes, bytes_per_parameter):
    state = terms(Stage.ROLLOUT, FULL | changes, gpus=8).get("optimizer_state", 0)
    assert state == pytest.approx(bytes_per_parameter * PARAMETERS / MIB)


def test_offloaded_state_returns_for_the_update_and_weighs_on_the_host():
    offload = FULL | {"trainer.optimizer_offload": True, "trainer.param_offload": True}
    assert update(offload)["optimizer_state"] == update(FULL)["optimizer_state"]
    assert (
        forecast(level(changes=offload)).host_mib
        > forecast(level(changes=FULL)).host_mib + 12 * PARAMETERS / MIB
    )
    policy = update(FULL | {"trainer.strategy": "fsdp2", "trainer.cpu_offload": True})
    assert not policy.keys() & {"weights", "optimizer_state"}


def test_host_memory_separates_the_allocations_that_the_study_saw_fail_and_pass():
    small, large = (
        forecast(level("c1", QWEN_7B, 4, changes={"host_memory_mib": gib << 10})) for gib in (192, 384)
    )
    assert small.state is large.state is State.WITHIN_MARGIN
    assert (small.safe, large.safe) == (False, True)


def test_logits_follow_tokens_temperature_parallelism_and_the_fused_head():
    tokens, new = 8 * 3072, {"versions.verl": "0.9.1"}
    one_copy = tokens * 151936 * 2 / MIB
    assert update(new | {"model.intermediate_size": 2048})["logits"] == pytest.approx(one_copy)
    assert update({})["logits"] == pytest.approx(2 * one_copy)
    assert update(new | {"rollout.temperature": 0.7})["logits"] == pytest.approx(2 * one_copy)
    assert update({"trainer.sequence_parallel": 2})["logits"] == pytest.approx(one_copy)
    assert update({"trainer.token_budget": 2 * tokens})["logits"] == pytest.approx(4.25 * one_copy)
    assert update({"trainer.entropy_in_update": True})["logits"] == pytest.approx(5 * one_copy)
    assert update({"trainer.fused_head": True}).get("logits", 0) < one_copy / 4


def test_checkpointing_saves_one_boundary_for_each_layer():
    saved = 8 * 3072 * 36 * 2048 * 2 / MIB
    assert update({})["saved_activations"] == pytest.approx(saved)
    assert update({"trainer.gradient_checkpointing": False})["saved_activations"] > 20 * saved


def test_old_versions_pad_to_the_caps():
    padded = {"trainer.remove_padding": False, "versions.verl": "0.5.0"}
    assert terms(Stage.ACTOR_UPDATE, padded)["saved_activations"] == update({})["saved_activations"]


def test_only_verl_0_9_0_keeps_whole_gradients():
    assert update(FULL | {"versions.verl": "0.9.0"})["unsharded_gradients"] > 3.5 * PARAMETERS / MIB
    assert "unsharded_gradients" not in update(FULL)


def test_tensor_parallelism_splits_the_engines_weights():
    whole, half = (terms(Stage.ROLLOUT, {"rollout.tensor_parallel": n})["vllm_weights"] for n in (1, 2))
    assert half == pytest.approx(whole / 2)


def test_an_engine_that_never_sleeps_stays_through_the_update():
    assert "kv_cache" in update({"rollout.sleep": False}) and "kv_cache" not in update({})


def test_graph_sizes_are_those_of_vllm():
    assert [graph_count(Rollout(max_num_seqs=n)) for n in (1, 64, 128, 256, 1024)] == [2, 19, 35, 51, 51]
    assert graph_count(Rollout(enforce_eager=True)) == 0


def test_wrapping_strands_memory_for_untied_models_under_fsdp1_unless_offloaded():
    def holes(model=MISTRAL, **changes):
        changed = {f"trainer.{name}": value for name, value in changes.items()}
        return terms(Stage.ROLLOUT, changed, model=model, gpus=4).get("allocator_holes", 0)

    assert holes() == pytest.approx(5882, rel=0.05)  # measured at vLLM's admission check
    assert holes(PHI) < 250
    assert holes(strategy="fsdp2") == holes(param_offload=True) == 0


def test_a_critic_adds_its_stages_and_stays_beside_the_engine():
    stages = forecast(level(gpu="H200", changes={"trainer.critic": Critic()})).stages
    assert {Stage.CRITIC_VALUES, Stage.CRITIC_UPDATE} <= stages.keys()
    assert stages[Stage.WEIGHT_SYNC].terms["critic_weights"] == pytest.approx(4 * PARAMETERS / 2 / MIB)


def test_trl_keeps_the_reference_on_the_gpu_and_verl_does_not():
    assert update(FULL | TRL)["reference_weights"] > 0
    assert "reference_weights" not in update(FULL)


def test_generation_alone_and_a_remote_rollout_are_valid_jobs():
    alone = forecast(level(changes={"trainer": None}))
    assert list(alone.stages) == [Stage.INITIALIZING, Stage.ROLLOUT]
    assert 0.6 * 40468 < alone.peak_mib < 0.6 * 40468 + 3000
    remote = forecast(level(changes={"rollout.colocated": False}))
    assert Stage.ROLLOUT not in remote.stages and not remote.checks
    assert not any("vllm_weights" in stage.terms for stage in remote.stages.values())


def test_validation_and_checkpoints_appear_when_scheduled():
    extra = {Stage.VALIDATION, Stage.CHECKPOINT}
    assert not extra & forecast(level()).stages.keys()
    assert (
        extra
        <= forecast(level(changes={"schedule.validation": True, "schedule.checkpoint": True})).stages.keys()
    )


def test_both_verdicts_are_given_when_they_differ():
    typical, worst = forecast(level("c3")), forecast(level("c3"), worst_case=True)
    assert (typical.state, typical.other_verdict.state) == (State.WITHIN_MARGIN, State.MEMORY_FAILURE)
    assert (worst.state, worst.other_verdict.state) == (State.MEMORY_FAILURE, State.WITHIN_MARGIN)
    assert forecast(level("c0")).other_verdict is None


@pytest.mark.parametrize(
    "job",
    [
        level(changes={"rollout.tensor_parallel": 2}),
        level(changes={"trainer.sequence_parallel": 2}),
        level(changes={"trainer.optimizer_offload": True}),
        level(gpu="L40S"),
        level("c1", "Qwen/Qwen3-8B", 4),
    ],
)
def test_beyond_the_evidence_the_forecast_says_so_and_is_wider(job):
    known, beyond = forecast(level()), forecast(job, replace(shipped(), logs=FieldFit()))
    assert (known.evidence, beyond.evidence) == (Evidence.MEASURED, Evidence.EXTRAPOLATED)
    assert len(beyond.evidence_notes) == 1
    assert beyond.interval_mib[1] - beyond.interval_mib[0] > known.interval_mib[1] - known.interval_mib[0]


def test_an_unmeasured_model_of_a_measured_size_is_interpolated():
    assert forecast(level(model="Qwen/Qwen3-4B")).evidence is Evidence.INTERPOLATED
