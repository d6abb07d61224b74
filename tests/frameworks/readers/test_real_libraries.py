"""Our names, defaults and overrides against the installed verl and TRL."""

from dataclasses import fields
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.frameworks.readers.inputs import (
    DYNAMIC,
    EXAMPLES,
    FIXED,
    GLOBAL,
    MODEL,
    PPO,
    QWEN,
    job_of,
    read,
    script,
    verl_changes,
)
from tests.jobs import level
from tests.needs import need_modules
from vrambench.catalog.versions import release_of
from vrambench.config.hydra_syntax import format_value
from vrambench.config.options import Options
from vrambench.config.settings import flatten
from vrambench.frameworks.launching.user_command import launch_of
from vrambench.frameworks.overrides import overrides_for
from vrambench.frameworks.trl import launch_config
from vrambench.frameworks.trl.config import DEFAULTS, PRESETS
from vrambench.frameworks.verl import launch_arguments
from vrambench.frameworks.verl.defaults import OPTIONS, defaults_of, is_listed
from vrambench.spec import Critic

need_modules("verl", "trl", "peft")

VERL, TRL = version("verl"), version("trl")


def folder_of(package):
    return Path(find_spec(package).origin).parent


@pytest.fixture(scope="module")
def compose():
    import hydra

    with hydra.initialize_config_dir(str(folder_of("verl") / "trainer/config"), version_base=None):
        yield lambda overrides: hydra.compose("ppo_trainer", list(overrides))


def leaves(config):
    from omegaconf import OmegaConf

    return {item.key: item.value for item in flatten(OmegaConf.to_container(config, resolve=True), "verl")}


def validate(config):
    """verl's own checks. That of the LoRA rank imports vLLM."""
    from verl.trainer.ppo.utils import need_reference_policy
    from verl.utils.config import validate_config

    config.actor_rollout_ref.model.lora_rank = 0
    config.critic.model = None  # building it would download the model
    validate_config(config, need_reference_policy(config), config.algorithm.adv_estimator == "gae")


def test_our_names_and_defaults_are_verl_s(compose):
    real, release = leaves(compose([])), release_of(VERL)
    ours = Options({}, defaults_of(release), "verl")
    assert {key for key in OPTIONS if is_listed(key, release)} == OPTIONS.keys() & real.keys()
    assert {key: ours.get(key, lambda same: same) for key in OPTIONS if key in real} == {
        key: real[key] for key in OPTIONS if key in real
    }


def test_none_of_verl_s_own_options_is_taken_for_a_misspelling_or_left_out(compose):
    overrides = [f"{key}={format_value(value)}" for key, value in leaves(compose(PPO)).items()]
    reading = read(None, *overrides, verl_version=VERL)
    assert reading.unmodelled == ()
    assert reading.job.rollout == job_of(script(*PPO), verl_version=VERL).rollout


@pytest.mark.parametrize("resolve", [False, True])
def test_the_configuration_that_verl_writes_reads_as_its_overrides_do(compose, resolve):
    from omegaconf import OmegaConf

    text = OmegaConf.to_yaml(compose(DYNAMIC), resolve=resolve)
    assert job_of(text, verl_version=VERL) == job_of(script(*DYNAMIC), verl_version=VERL)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [FIXED, GLOBAL, DYNAMIC, PPO], ids=["fixed", "global", "dynamic", "ppo"])
def test_our_overrides_compose_and_pass_verl_s_checks(compose, settings):
    from omegaconf import OmegaConf

    reading = read(script(*settings), verl_version=VERL)
    changes = verl_changes(reading.job)
    for group in (changes[0::2], changes[1::2]):
        joined = {path: value for change in group for path, value in change.items()}
        overrides = overrides_for(reading, joined)
        config = compose([*settings, *overrides])
        composed = job_of(OmegaConf.to_yaml(config, resolve=True), verl_version=VERL)
        assert composed.rollout == reading.job.changed(joined).rollout
        assert composed.trainer.micro_batch == reading.job.changed(joined).trainer.micro_batch
        validate(config)


@pytest.mark.slow
def test_our_launches_compose_and_pass_verl_s_checks(compose):
    job = level(changes={"versions.verl": VERL})
    ppo = {
        "trainer.algorithm": "ppo",
        "trainer.critic": Critic(micro_batch=4),
        "rollout.kv_cache_dtype": "fp8",
    }
    launches = [launch_arguments(job.changed(changes)) for changes in ({}, ppo, {"rollout.colocated": False})]
    launches += [
        launch_of(read(source=EXAMPLES / name, model=QWEN)).arguments for name in ("train.sh", "too_big.sh")
    ]
    for arguments in launches:
        config = compose(arguments)
        assert leaves(config)[MODEL + "path"] == QWEN
        validate(config)


@pytest.mark.slow
def test_our_defaults_and_batch_are_trl_s(tmp_path):
    from trl import GRPOConfig, ModelConfig

    job = job_of(source=EXAMPLES / "grpo.yaml", trl_version=TRL)
    settings = launch_config(job)
    of_model = {item.name for item in fields(ModelConfig)}
    real = GRPOConfig(str(tmp_path), use_cpu=True, **{k: v for k, v in settings.items() if k not in of_model})
    assert real.generation_batch_size == job.trainer.batch_size * job.rollout.samples
    assert real.per_device_train_batch_size * real.steps_per_generation == job.rollout.max_num_seqs

    defaults = {item.name: item.default for kind in (ModelConfig, GRPOConfig) for item in fields(kind)}
    decided_later = {"gradient_checkpointing": True}
    for name in DEFAULTS.keys() & defaults.keys():
        assert DEFAULTS[name] == decided_later.get(name, defaults[name]), name
    every_name = [f"{name}=1" for name in defaults.keys() - DEFAULTS.keys()]
    assert job_of(None, *every_name, model=QWEN, framework="trl").framework == "trl"


@pytest.mark.parametrize("name", PRESETS)
def test_our_presets_are_the_files_that_trl_ships(name):
    path = folder_of("trl") / f"accelerate_configs/{name}.yaml"
    by_name, by_file = (job_of(None, f"accelerate_config={given}", model=QWEN) for given in (name, path))
    assert by_name == by_file
