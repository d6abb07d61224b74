"""A plan recommends only what will run."""

from hypothesis import given, settings
from hypothesis import strategies as st

import vrambench
from tests.frameworks.test_refusals import (
    DYNAMIC,
    MICRO,
    NO_OVERRIDE_HELPS,
    POLICY,
    SEGMENTS,
    VERL_CASES,
    A,
    M,
    script,
)
from tests.jobs import level
from vrambench.advice.levers import saving_levers
from vrambench.advice.options import PlanContext
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.memory.constants import shipped
from vrambench.report.plans import print_plan

SEVEN_B = f"{M}.path=Qwen/Qwen2.5-7B-Instruct"
LEGACY = f"~{MICRO}_per_gpu {MICRO}=16"
REWARD_MODEL = "reward_model.enable=True"


def flags(added, version="0.9.1", gpu="H100"):
    own, _, vllm = version.partition("/")
    named = {"vllm_version": vllm} if vllm else {}
    return {"text": script("verl", added), "gpu": gpu, "verl_version": own, **named}


@settings(max_examples=12)
@given(
    st.sampled_from([case for case in VERL_CASES if case[0] not in NO_OVERRIDE_HELPS]),
    st.sampled_from(["4090", "A100-40GB", "H100"]),
    st.sampled_from(["", SEVEN_B]),
)
def test_every_option_appended_to_a_refused_script_is_safe(case, gpu, model):
    given_flags = flags(f"{model} {case[1]}", case[2], gpu)
    result = vrambench.plan(**given_flags, allow_unmodelled=True)
    options = [*result.options, *filter(None, [result.min_gpus and result.min_gpus.option])]
    assert options and not result.fits and not result.withheld
    for option in options:
        again = vrambench.predict(None, option.overrides, **given_flags, allow_unmodelled=True)
        assert again.safe and not again.refusals and again.peak_mib == option.forecast.peak_mib


def test_a_job_with_room_gets_only_the_fix():
    (option,) = vrambench.plan(**flags(LEGACY)).options
    assert set(option.overrides) == {f"{MICRO}_per_gpu=2", f"{MICRO}=null"} and not option.changes_training
    (option,) = vrambench.plan(**flags(SEVEN_B, "0.7.1")).options
    assert option.changes == {"rollout.bucket_mib": 2176}
    (option,) = vrambench.plan(**flags(f"{DYNAMIC} {A}.ppo_mini_batch_size=1")).options
    assert option.changes == {"trainer.mini_batch_size": 2} and option.changes_training


def test_a_job_from_python_is_refused_and_repaired_too():
    result = vrambench.plan(level("c1", changes={"trainer.token_budget": 64}))
    assert result.forecast.refusals and not result.fits
    assert result.options[0].forecast.job.trainer.token_budget > 64


def levers(added, version):
    context = PlanContext(read_job(JobRequest(**flags(added, version))), shipped(), False)
    return {lever.name for lever in context.expressible(saving_levers(context.job))}


def test_no_lever_is_one_that_the_versions_crash_on():
    ppo = "algorithm.adv_estimator=gae critic.ppo_micro_batch_size_per_gpu=2"
    assert {"offload policy", "critic offload policy", "bucket", "LoRA"} <= levers(ppo, "0.9.1")
    assert not {"offload policy", "critic offload policy"} & levers(ppo, "0.8.0")
    assert "bucket" not in levers("", "0.7.1")
    assert "LoRA" not in levers("", "0.9.1/0.31.0")
    assert not {"FSDP2", "offload policy", "fused head", "LoRA"} & levers("", "0.3.0")


def test_the_offload_policy_is_taken_out_where_it_crashes():
    result = vrambench.plan(**flags(f"{POLICY} trainer.save_freq=5", "0.8.0"))
    assert f"{A}.fsdp_config.offload_policy=False" in result.options[0].overrides


def test_nothing_is_recommended_while_memory_is_not_counted(capsys):
    too_large = flags(f"{SEVEN_B} {REWARD_MODEL} actor_rollout_ref.rollout.gpu_memory_utilization=0.95")
    blocked = vrambench.plan(**too_large, min_gpus=True, compare=["H200"])
    assert not blocked.options and "--allow-unmodelled" in blocked.blocked_by[0]
    for sizing in (blocked.min_gpus, *blocked.gpu_table):
        assert sizing.option is sizing.gpus_unchanged is None and not sizing.withheld.forecast.safe
    allowed = vrambench.plan(**too_large, allow_unmodelled=True)
    assert not allowed.blocked_by and allowed.options
    assert [each.overrides for each in allowed.options] == [each.overrides for each in blocked.withheld]
    assert not any(each["safe"] for each in blocked.to_dict()["withheld"])
    print_plan(blocked)
    shown = capsys.readouterr().out
    assert "Nothing is recommended as safe" in shown and blocked.withheld[0].overrides[0] in shown


def test_a_refusal_that_no_override_clears_is_named():
    result = vrambench.plan(**flags(f"{SEGMENTS} {LEGACY}", "0.8.0"), allow_unmodelled=True)
    assert not result.options and result.has_room and result.withheld
    (reason,) = result.blocked_by
    assert "Remove expandable_segments:True" in reason


def test_the_fewest_gpus_run_as_they_are_given():
    given_flags = flags(
        f"{LEGACY} actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=32", gpu="4090"
    )
    sizing = vrambench.plan(**given_flags, min_gpus=True).min_gpus
    assert sizing.gpus_unchanged is None
    assert vrambench.predict(None, sizing.option.overrides, **given_flags).safe
