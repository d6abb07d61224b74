from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vrambench
from tests.jobs import level
from tests.needs import need_modules
from vrambench.advice.plan import plan
from vrambench.fitting.fit import fit_constants
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.spec import Reading, Stage, State

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
GRPO = (
    "algorithm.adv_estimator=grpo",
    "data.train_batch_size=256",
    "data.max_response_length=4096",
    f"{ACTOR}.ppo_mini_batch_size=64",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu=8",
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=16",
    f"{ROLLOUT}.name=vllm",
    f"{ROLLOUT}.n=4",
)
PPO = (*GRPO[1:], "critic.ppo_micro_batch_size_per_gpu=8", "critic.model.path=Qwen/Qwen2.5-3B-Instruct")
DYNAMIC = (*GRPO, f"{ACTOR}.use_dynamic_bsz=True", f"{ACTOR}.ppo_max_token_len_per_gpu=65536")
TRL = (
    "use_vllm=true",
    "per_device_train_batch_size=16",
    "max_completion_length=4096",
    "vllm_gpu_memory_utilization=0.6",
)


def check_options(result, overrides, **flags):
    for option in result.options:
        again = vrambench.predict(None, [*overrides, *option.overrides], **flags)
        assert again.safe and again.peak_mib == pytest.approx(option.forecast.peak_mib)
        assert option.costs
    kinds = [option.changes_training for option in result.options]
    assert kinds == sorted(kinds)


@settings(max_examples=15)
@given(
    st.sampled_from([GRPO, PPO, DYNAMIC, TRL]),
    st.sampled_from(["Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen3-14B"]),
    st.sampled_from(["4090", "H100", "MI250X"]),
    st.sampled_from([2, 8]),
)
def test_every_option_fits_when_pasted(overrides, model, gpu, gpus):
    flags = {"model": model, "gpu": gpu, "gpus": gpus}
    result = vrambench.plan(None, overrides, **flags)
    check_options(result, overrides, **flags)
    assert result.fits or result.options or result.min_gpus


def test_the_smallest_change_comes_first():
    first = vrambench.plan(config="c5").options[0]
    assert first.overrides == (f"{ROLLOUT}.gpu_memory_utilization=0.7",)
    assert not first.changes_training


def test_the_utilization_can_go_up_to_make_room_for_the_cache():
    result = vrambench.plan(None, {f"{ROLLOUT}.gpu_memory_utilization": 0.1}, config="c2")
    assert result.forecast.state is State.MEMORY_FAILURE
    assert result.options[0].changes["rollout.utilization"] > 0.1


def test_a_job_that_fits_learns_how_far_it_can_rise():
    result = vrambench.plan(config="c2")
    assert result.fits
    both = result.options[0].changes
    assert both["trainer.micro_batch"] > 8 and both["rollout.utilization"] > 0.6
    beyond = {f"{ROLLOUT}.gpu_memory_utilization": round(both["rollout.utilization"] + 0.05, 2)}
    assert not vrambench.predict(None, beyond, config="c2").safe
    check_options(result, (), config="c2")


def test_when_nothing_fits_it_names_the_fewest_gpus():
    flags = {"model": "Qwen/Qwen2.5-32B-Instruct", "gpu": "A100-40GB", "host_memory": "512GB"}
    result = vrambench.plan(None, GRPO, gpus=2, **flags)
    assert all(option.changes_training for option in result.options)
    fewest = result.min_gpus.option
    assert fewest.forecast.job.gpus > 2
    assert vrambench.predict(None, [*GRPO, *fewest.overrides], **flags).safe


def test_offloading_is_not_recommended_to_a_host_without_room():
    flags = {"model": "Qwen/Qwen2.5-7B-Instruct", "gpu": "A100-80GB", "gpus": 2}
    assert any(
        "offload" in " ".join(option.overrides) for option in vrambench.plan(None, GRPO, **flags).options
    )
    for option in vrambench.plan(None, GRPO, host_memory="80GB", **flags).options:
        assert option.forecast.host_mib <= 80 * 1024


def test_a_host_of_unknown_size_is_not_taken_to_be_boundless():
    fewest = vrambench.plan(
        None, GRPO, model="Qwen/Qwen2.5-32B-Instruct", gpu="H100", min_gpus=True
    ).min_gpus.option
    assert fewest.forecast.host_mib <= (256 << 10) * fewest.forecast.job.gpus


def test_larger_gpus_never_need_more_of_them():
    table = vrambench.plan(
        None, GRPO, model="Qwen/Qwen3-14B", gpu="H100", gpus=8, compare=["4090", "H100", "H200"]
    )
    counts = [sizing.option.forecast.job.gpus for sizing in table.gpu_table]
    assert counts == sorted(counts, reverse=True) and counts[0] > counts[-1]


def test_a_crash_that_the_forecast_missed_still_gets_a_cut():
    result = plan(read_job(JobRequest(config="c2")), failed_stage=Stage.ACTOR_UPDATE)
    assert not result.fits and result.notes
    before = result.forecast.stages[Stage.ACTOR_UPDATE].peak_mib
    assert result.options[0].forecast.stages[Stage.ACTOR_UPDATE].peak_mib < 0.9 * before


def test_a_job_from_python_is_planned_too():
    assert vrambench.plan(level("c5")).options[0].forecast.safe


@pytest.mark.slow
def test_on_the_measured_grids_the_first_option_really_ran_within_the_margin():
    """The constants are fitted without the model in question."""
    dataset, grids = vrambench.load_dataset(), defaultdict(list)
    for each in dataset.labelled:
        job = each.job
        grids[job.model, job.device, job.gpus, job.lengths, job.schedule].append(each)
    blind = {
        model: fit_constants(run for run in dataset.runs if run.job.model != model)
        for model in {key[0] for key in grids}
    }
    planned = possible = 0
    for (model, *_), grid in grids.items():
        for start in (each for each in grid if each.state is State.MEMORY_FAILURE):
            result = plan(Reading(start.job), blind[model], among=[each.job for each in grid])
            if result.options:
                chosen = start.job.changed(result.options[0].changes)
                assert {each.state for each in grid if each.job == chosen} == {State.WITHIN_MARGIN}
                planned += 1
            same_training = (each for each in grid if each.job.trainer.critic == start.job.trainer.critic)
            possible += any(each.state is State.WITHIN_MARGIN for each in same_training)
    assert planned >= 0.95 * possible > 50


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [GRPO, PPO, DYNAMIC], ids=["grpo", "ppo", "dynamic"])
def test_every_option_composes_in_the_real_verl(overrides):
    need_modules("verl")
    import hydra
    from omegaconf import OmegaConf

    folder = Path(find_spec("verl").origin).parent / "trainer/config"
    flags = {"model": "Qwen/Qwen2.5-7B-Instruct", "gpu": "A100-40GB"}
    result = vrambench.plan(None, overrides, min_gpus=True, **flags)
    assert result.options
    with hydra.initialize_config_dir(str(folder), version_base=None):
        for option in [*result.options, result.min_gpus.option]:
            composed = OmegaConf.to_yaml(
                hydra.compose("ppo_trainer", [*overrides, *option.overrides]), resolve=True
            )
            assert vrambench.predict(text=composed, **flags).peak_mib == pytest.approx(
                option.forecast.peak_mib
            )
