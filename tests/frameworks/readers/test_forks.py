"""verl's forks and recipes, and options whose meaning depends on the release."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.frameworks.readers.inputs import (
    ACTOR,
    FIXED,
    FSDP,
    MODEL,
    PPO,
    ROLLOUT,
    job_of,
    read,
    said,
    script,
)
from tests.memory.toy import moments, toy
from vrambench.errors import InputError
from vrambench.frameworks.overrides import overrides_for
from vrambench.frameworks.verl import launch_arguments
from vrambench.spec import Stage

MEGATRON = f"{ACTOR}strategy=megatron"
VISION = f"{MODEL}path=Qwen/Qwen2.5-VL-3B-Instruct"
LOOP = f"{ROLLOUT}agent.agent_loop_config_path=loops.yaml"


def fork(folder, *settings, rollout=None, **sections):
    """A script beside a copy of verl 0.5 whose rollout has a file of its own."""
    files = {
        ".git/HEAD": "",
        "verl/version/version": "0.5.0",
        "verl/trainer/config/ppo_trainer.yaml": yaml.safe_dump(
            {"defaults": [{"rollout@actor_rollout_ref.rollout": "rollout"}, "_self_"], **sections}
        ),
        "verl/trainer/config/rollout/rollout.yaml": yaml.safe_dump(rollout or {}),
        "scripts/run.sh": script(*FIXED, *settings),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return {"source": folder / "scripts/run.sh", "verl_version": None, "vllm_version": None}


def test_a_forks_defaults_lie_under_the_script(tmp_path):
    request = fork(tmp_path, rollout={"gpu_memory_utilization": 0.9, "n": 16})
    reading = read(**request)
    assert (reading.job.rollout.utilization, reading.job.rollout.samples) == (0.9, 4)
    assert f"defaults of its own: {ROLLOUT}gpu_memory_utilization=0.9." in said(reading)
    assert not reading.unmodelled
    assert job_of(**request | {"verl_version": "0.9.1"}).rollout.utilization == 0.5


def test_a_copy_that_changes_nothing_is_verl(tmp_path):
    reading = read(**fork(tmp_path, rollout={"gpu_memory_utilization": 0.5, "top_k": -1}))
    assert reading.job == job_of(script(*FIXED), verl_version="0.5.0", vllm_version=None)
    assert "defaults" not in reading.assumed


@pytest.mark.parametrize(
    ("name", "value", "listed"),
    [
        ("max_tree_tokens", 4096, True),
        ("draft_model", "small", True),
        ("offload_cache", True, True),
        ("offload_cache", False, False),
        ("min_answer_length", 8, False),
        ("branching_bonus", 0.1, False),
    ],
)
def test_its_own_options_are_listed_if_they_sound_like_memory(tmp_path, name, value, listed):
    reading = read(**fork(tmp_path, rollout={name: value}))
    assert [part.partition("=")[0] for part in reading.unmodelled] == [ROLLOUT + name] * listed


def test_an_option_that_it_declares_is_no_misspelling(tmp_path):
    setting = "data.max_responses_length=9"
    with pytest.raises(InputError, match="Did you mean"):
        read(**fork(tmp_path, setting))
    (listed,) = read(**fork(tmp_path, setting, data={"max_responses_length": 0})).unmodelled
    assert listed.startswith(setting)


def test_it_may_borrow_an_option_of_a_later_release(tmp_path):
    setting = f"{ROLLOUT}cudagraph_capture_sizes=[8]"
    assert "has no option" in read(**fork(tmp_path, setting)).refusals[0]
    assert not read(**fork(tmp_path, setting, rollout={"cudagraph_capture_sizes": None})).refusals


def test_a_reward_model_that_it_turns_on_is_counted(tmp_path):
    judge = {"enable": True, "model": {"path": "Qwen/Qwen3-8B"}}
    (resident,) = job_of(**fork(tmp_path, reward_model=judge)).residents
    assert resident.model.name == "Qwen/Qwen3-8B"
    judge["model"]["optim"] = {"lr": 0.1}
    assert "counted as frozen" in read(**fork(tmp_path, reward_model=judge)).unmodelled[0]


@given(st.text("defaults: [-{}\n ab$", max_size=30))
def test_a_copy_that_cannot_be_read_leaves_verls_defaults(tmp_path_factory, text):
    request = fork(folder := tmp_path_factory.getbasetemp() / "fork")
    (folder / "verl/trainer/config/ppo_trainer.yaml").write_text(text)
    assert job_of(**request).rollout.utilization == 0.5


def test_a_recipe_declares_options_in_its_own_file(tmp_path):
    (tmp_path / "own.yaml").write_text("defaults: [ppo_trainer, _self_]\ndata:\n  min_response_length: 0\n")
    launch = script("--config-name=own", *FIXED, "data.min_response_length=8")
    (tmp_path / "run.sh").write_text(launch.replace("verl.trainer.main_ppo", "recipe.main"))
    assert not read(source=tmp_path / "run.sh").unmodelled


@pytest.mark.parametrize(
    ("version", "expert_tensor", "engine_gpus"), [("0.5.0", None, 1), ("0.6.0", 1, 2), ("0.6.1", None, 2)]
)
def test_megatrons_defaults_by_release(version, expert_tensor, engine_gpus):
    job = job_of(None, *FIXED, MEGATRON, verl_version=version)
    assert (job.trainer.megatron.expert_tensor, job.rollout.tensor_parallel) == (expert_tensor, engine_gpus)


def test_the_older_workers_give_the_critic_the_actors_groups():
    settings = (*PPO, MEGATRON, f"{ACTOR}megatron.tensor_model_parallel_size=2")
    old = read(None, *settings, verl_version="0.7.1")
    assert old.job.trainer.critic.megatron.tensor == 2 and not old.unmodelled
    assert read(None, *settings).unmodelled


@pytest.mark.parametrize("model", [(), (VISION,)])
@pytest.mark.parametrize(("version", "tokens"), [("0.7.0", 8192), ("0.9.0", 8192), ("0.9.1", 16384)])
def test_chunking_cannot_be_turned_off_from_0_7_to_0_9_0(model, version, tokens):
    settings = (*FIXED, *model, f"{ROLLOUT}enable_chunked_prefill=False", f"{ROLLOUT}max_model_len=16384")
    assert job_of(None, *settings, verl_version=version).rollout.max_batched_tokens == tokens


def test_more_positions_are_the_engines_context():
    reading = read(None, *FIXED, f"+{MODEL}override_config.max_position_embeddings=131072")
    assert reading.job.rollout.max_model_len == 131072 and not reading.unmodelled and not reading.refusals


def test_an_engine_argument_may_have_hyphens():
    key = f"{ROLLOUT}engine_kwargs.vllm.max-model-len"
    reading = read(script(*FIXED, f"+{key}=4096", f"{ROLLOUT}max_model_len=2048"))
    assert reading.job.rollout.max_model_len == 4096 and not reading.unmodelled
    assert list(overrides_for(reading, {"rollout.max_model_len": 1024})) == [f"++{key}=1024"]


@pytest.mark.parametrize(
    ("version", "added", "bounded"),
    [("0.8.0", (), True), ("0.9.1", ("trainer.use_v1=False",), True), ("0.9.1", (), False)],
)
def test_only_the_v1_trainer_takes_more_than_the_caps_from_a_loop(version, added, bounded):
    reading = read(None, *FIXED, LOOP, *added, verl_version=version)
    assert reading.job.rollout.multi_turn and bool(reading.unmodelled) != bounded


@pytest.mark.parametrize(("version", "ignored"), [("0.7.1", False), ("0.8.0", True)])
def test_an_adapter_without_a_rank_is_ignored_by_the_engine_workers(version, ignored):
    reading = read(None, *FIXED, f"{MODEL}lora_adapter_path=adapter", verl_version=version)
    assert bool(reading.unmodelled) != ignored


@pytest.mark.parametrize(("version", "told"), [("0.8.0", False), ("0.9.0", True), ("0.9.1", False)])
def test_the_release_that_keeps_whole_gradients_says_so(version, told):
    assert ("up to 11 GiB. verl 0.9.1 does not" in said(read(None, *FIXED, verl_version=version))) == told


def test_a_recipe_pins_its_release(tmp_path):
    (tmp_path / "run.sh").write_text(script(*FIXED))
    (tmp_path / "REQUIRED_VERL.txt").write_text(
        "OLD=pip install verl==0.4.0\nPIP_INSTALL=pip install verl==0.6.1\n"
    )
    assert job_of(source=tmp_path / "run.sh", verl_version=None).versions.verl == "0.6.1"


@pytest.mark.parametrize(
    ("variable", "before", "since"),
    [
        (
            "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:256",
            {"verl_version": "0.5.0"},
            {"verl_version": "0.6.0"},
        ),
        ("VLLM_ATTENTION_BACKEND=FLASHINFER", {"vllm_version": "0.14.0"}, {"vllm_version": "0.15.0"}),
    ],
)
def test_a_variable_may_lose_its_effect(variable, before, since):
    text = f"export {variable}\n{script(*FIXED)}"
    assert read(text, **before).unmodelled and not read(text, **since).unmodelled


def test_a_copy_in_16_bits_is_not_quantised():
    packed, plain = (job_of(None, *FIXED, f"{MODEL}path=/m/gpt-oss-20b{end}").model for end in ("", "-bf16"))
    assert packed.quantization and not plain.quantization and plain.parameters == packed.parameters


def test_from_0_9_1_whole_gradients_are_a_choice():
    key = f"{FSDP}use_no_sync_for_gradient_accumulation"
    reading = read(script(*FIXED, f"{key}=True"))
    assert reading.job.trainer.deferred_sync and not reading.unmodelled
    assert list(overrides_for(reading, {"trainer.deferred_sync": False})) == [f"{key}=False"]
    assert moments(toy(deferred_sync=True), Stage.ACTOR_UPDATE)[0]["unsharded_gradients"] == 4 * 248


def recipe(folder, config, code=""):
    folder /= "play"
    (folder / "config").mkdir(parents=True)
    (folder / "config/own.yaml").write_text(yaml.safe_dump(config))
    (folder / "main.py").write_text(f'{code}\n@hydra.main(config_path="config", config_name="own")\n')
    (folder / "run.sh").write_text(script(*FIXED[1:]).replace("verl.trainer.main_ppo", "recipe.play.main"))
    return read(source=folder / "run.sh", verl_version=None, vllm_version=None)


def test_a_recipe_with_an_estimator_and_workers_of_its_own(tmp_path):
    code = "from verl.workers import CriticWorker\nif fsdp:\n    from .workers import helper, SelfPlayWorker"
    reading = recipe(tmp_path, {"algorithm": {"adv_estimator": None}}, code)
    assert reading.job.trainer.critic is None
    assert "its own SelfPlayWorker, whose" in said(reading)


def test_a_recipe_that_streams_has_a_pool(tmp_path):
    config = {"async_training": {"require_batches": 1}, "rollout": {"nnodes": 1, "n_gpus_per_node": 2}}
    rollout = recipe(tmp_path, config).job.rollout
    assert (rollout.colocated, rollout.pool_gpus) == (False, 2)


def test_a_recipe_with_a_whole_configuration_shows_its_release(tmp_path):
    roles = {
        "hybrid_engine": True,
        "actor": {"ppo_epochs": 1, "shuffle": False},
        "model": {"external_lib": None, "trust_remote_code": False},
        "rollout": {"do_sample": True, "mode": "sync"},
    }
    assert recipe(tmp_path, {"actor_rollout_ref": roles}).job.versions.verl == "0.4.0"


def test_epochs_are_read_and_written():
    job = job_of(None, *FIXED, f"{ACTOR}ppo_epochs=3")
    assert job.trainer.epochs == 3 and f"{ACTOR}ppo_epochs=3" in launch_arguments(job)
    assert job_of(None, *FIXED, f"{ACTOR}ppo_epochs=1").trainer.epochs is None
