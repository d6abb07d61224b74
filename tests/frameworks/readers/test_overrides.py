import json

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.frameworks.readers.inputs import (
    ACTOR,
    DYNAMIC,
    ENGINE_CHANGES,
    EXAMPLES,
    FIXED,
    FSDP,
    GLOBAL,
    PPO,
    QWEN,
    REF,
    ROLLOUT,
    job_of,
    read,
    script,
    verl_changes,
)
from tests.jobs import jobs, level
from vrambench.dataset.load import load_dataset
from vrambench.frameworks.fields import explicit, option_fields
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.frameworks.trl import launch_config, launch_shape
from vrambench.frameworks.trl.writer import DERIVED
from vrambench.frameworks.verl import entry_point, launch_arguments
from vrambench.spec import Profile, Reading

SCRIPTS = [script(*settings) for settings in (FIXED, GLOBAL, DYNAMIC, PPO, (*PPO, *DYNAMIC[-2:]))]
TRL = (EXAMPLES / "grpo.yaml").read_text()
FLAT = {"model_id": QWEN, "num_prompts": 16, "per_device_batch_size": 4, "lora_rank": 8, "use_vllm": True}
TRL_TEXTS = [
    TRL,
    TRL.replace("use_peft: true", "accelerate_config: zero2"),
    TRL + "generation_batch_size: 128",
    json.dumps(FLAT),
]
TRL_CHANGES = [
    *ENGINE_CHANGES,
    {"trainer.micro_batch": 2},
    {"trainer.strategy": "zero3"},
    {"rollout.sleep": True},
]


def some_of(data, changes):
    chosen = data.draw(st.lists(st.sampled_from(changes), min_size=1, max_size=4))
    return {path: value for change in chosen for path, value in change.items()}


def without_derived(job):
    return {path: value for path, value in option_fields(job).items() if path not in DERIVED}


@settings(max_examples=300)
@given(st.sampled_from(SCRIPTS), st.sampled_from(["0.4.1", "0.6.1", "0.7.1", "0.8.0", "0.9.1"]), st.data())
def test_verl_s_overrides_give_the_changed_job(text, version, data):
    flags = {"verl_version": version, "gpus": data.draw(st.sampled_from([None, 4]))}
    reading = read(text, **flags)
    changes = some_of(data, verl_changes(reading.job))
    overrides = overrides_for(reading, changes)
    assume(overrides is not None)
    job = job_of(text, *overrides, **flags)
    assert explicit(job) == explicit(reading.job.changed(changes))
    assert job_with(reading, overrides) == job


@settings(max_examples=150)
@given(st.sampled_from(TRL_TEXTS), st.data())
def test_trl_s_overrides_give_the_changed_job(text, data):
    reading = read(text, gpus=4)
    changes = some_of(data, TRL_CHANGES)
    overrides = overrides_for(reading, changes)
    assume(overrides is not None)
    job = job_of(text, *overrides, gpus=4)
    assert without_derived(job) == without_derived(reading.job.changed(changes))
    assert job_with(reading, overrides) == job


@pytest.mark.parametrize("text", SCRIPTS, ids=range(len(SCRIPTS)))
def test_today_s_verl_expresses_every_change_exactly(text):
    reading = read(text)
    for changes in verl_changes(reading.job):
        overrides = overrides_for(reading, changes)
        assert overrides is not None, changes
        job, target = job_of(text, *overrides), reading.job.changed(changes)
        # A reference that followed the log-probabilities' budget now has the same one in so many words.
        assert job == target or (
            explicit(job) == explicit(target) and "trainer.logprob_token_budget" in changes
        )


def test_trl_expresses_every_change():
    reading = read(TRL, gpus=4)
    assert [changes for changes in TRL_CHANGES if overrides_for(reading, changes) is None] == []


@pytest.mark.parametrize(
    ("settings_", "version", "changes", "expected"),
    [
        (FIXED, "0.9.1", {}, []),
        (GLOBAL, "0.4.1", {"trainer.micro_batch": 2}, [f"{ACTOR}ppo_micro_batch_size=8"]),
        (
            GLOBAL,
            "0.4.1",
            {"trainer.micro_batch": 16},
            [f"{ACTOR}ppo_micro_batch_size=null", f"{ACTOR}ppo_micro_batch_size_per_gpu=16"],
        ),
        (DYNAMIC, "0.9.1", {"trainer.token_budget": 4096}, [f"{ACTOR}ppo_max_token_len_per_gpu=4096"]),
        (FIXED, "0.4.1", {"trainer.master_dtype": "bf16"}, [f"+{FSDP}model_dtype=bf16"]),
        (FIXED, "0.9.1", {"trainer.master_dtype": "bf16"}, [f"{FSDP}model_dtype=bf16"]),
        (
            (*FIXED, f"+{FSDP}model_dtype=fp32"),
            "0.4.1",
            {"trainer.master_dtype": "bf16"},
            [f"++{FSDP}model_dtype=bf16"],
        ),
        (
            FIXED,
            "0.4.1",
            {"rollout.enforce_eager": False},
            [f"{ROLLOUT}enforce_eager=False", f"{ROLLOUT}free_cache_engine=False"],
        ),
        (
            (*FIXED, f"{FSDP}ulysses_sequence_parallel_size=2"),
            "0.9.1",
            {"trainer.sequence_parallel": 4},
            [f"{FSDP}ulysses_sequence_parallel_size=4", f"{REF}fsdp_config.ulysses_sequence_parallel_size=4"],
        ),
        (
            PPO,
            "0.6.1",
            {"trainer.critic.param_offload": True},
            ["critic.model.fsdp_config.param_offload=True"],
        ),
        (PPO, "0.9.1", {"trainer.critic.param_offload": True}, ["critic.fsdp.param_offload=True"]),
        (
            PPO,
            "0.9.1",
            {"trainer.critic.token_budget": 4096},
            ["+critic.ppo_infer_max_token_len_per_gpu=4096"],
        ),
        (FIXED, "0.4.1", {"trainer.optimizer": "adamw_8bit"}, None),
        (FIXED, "0.6.1", {"rollout.bucket_mib": 512}, None),
        (FIXED, "0.9.1", {"trainer.strategy": "zero3"}, None),
        (FIXED, "0.9.1", {"trainer.cpu_offload": True}, None),
        (FIXED, "0.9.1", {"trainer.micro_batch": 3}, None),
        (FIXED, "0.9.1", {"trainer.sequence_parallel": 2, "trainer.remove_padding": False}, None),
        (FIXED, "0.9.1", {"margin_mib": 0}, None),
        (DYNAMIC, "0.9.1", {"trainer.token_budget": 512}, None),
    ],
)
def test_verl_s_spelling(settings_, version, changes, expected):
    assert overrides_for(read(script(*settings_), verl_version=version), changes) == expected


def test_trl_keeps_the_batch_and_the_user_s_names():
    smaller = ["per_device_train_batch_size=1", "gradient_accumulation_steps=64"]
    assert overrides_for(read(TRL), {"trainer.micro_batch": 1}) == smaller
    changes = {"trainer.micro_batch": 1, "trainer.lora_rank": 4}
    assert overrides_for(read(json.dumps(FLAT)), changes) == ["per_device_batch_size=1", "lora_rank=4"]
    for impossible in (
        {"trainer.micro_batch": 3},
        {"rollout.max_num_seqs": 8},
        {"trainer.param_offload": True},
    ):
        assert overrides_for(read(TRL), impossible) is None


def test_a_job_from_elsewhere_can_be_changed_too():
    reading = Reading(level(changes={"lengths.profile": Profile(10, 20)}))
    overrides = overrides_for(reading, {"rollout.utilization": 0.4})
    assert overrides == [f"{ROLLOUT}gpu_memory_utilization=0.4"]
    assert job_with(reading, overrides) == reading.job.changed({"rollout.utilization": 0.4})


def relaunched(job):
    arguments = " ".join(f'"{argument}"' for argument in launch_arguments(job))
    return read(f"python -m {entry_point(job)} {arguments}", verl_version=job.versions.verl)


@settings(max_examples=150)
@given(jobs())
def test_verl_s_launch_arguments_read_back(job):
    assume(job.framework == "verl" and job.versions.verl >= "0.7")
    if job.trainer is None:
        job = job.changed({"schedule": level().schedule, "schedule.steps": None})
    elif not job.rollout.colocated:  # a launch always gives the pool a size
        job = job.changed({"rollout.pool_gpus": job.rollout.pool_gpus or 8})
    assert option_fields(explicit(relaunched(job).job)) == option_fields(explicit(job))


def test_every_measured_job_reads_back_and_none_that_ran_is_refused():
    ran = {run.job.id: run.job for run in load_dataset().runs if run.completed}
    for job in ran.values():
        reading = relaunched(job)
        assert option_fields(explicit(reading.job)) == option_fields(explicit(job))
        assert [path for path in reading.assumed if path.startswith("refused")] == []
    assert len(ran) > 100


@settings(max_examples=100)
@given(st.sampled_from(TRL_TEXTS), st.data())
def test_trl_s_launch_config_reads_back(text, data):
    reading = read(text, "generation_kwargs={ignore_eos:true}", gpus=4)
    job = job_with(reading, overrides_for(reading, some_of(data, TRL_CHANGES)) or [])
    assert job_of(json.dumps(launch_config(job) | launch_shape(job))) == job
