"""The configuration of the copy of verl that a script's repository holds, which a fork may have changed."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from vrambench.catalog.versions import Release, release_of
from vrambench.config.settings import Setting, ShippedFiles, Source, merged
from vrambench.config.values import is_set
from vrambench.errors import InputError
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.repository import vendored
from vrambench.frameworks.verl.defaults import ENGINE_WORKERS, is_listed

_NONE_SHIPPED = ShippedFiles(lambda name, place: False, "verl/trainer/config", frozenset())
_REWARD_SECTIONS = ("reward_model.", "reward.reward_model.")


class Fork(NamedTuple):
    """`settings` is the whole of its configuration, before any script overrides it."""

    folder: Path
    settings: Mapping[str, Setting]

    def changed(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that it states otherwise. One that follows another option is taken to be verl's."""
        stated = {key: each.value for key, each in self.settings.items() if key in defaults}
        return {key: value for key, value in stated.items() if value != defaults[key] and is_plain(value)}

    def completed(self, given: Mapping[str, Setting], release: Release) -> dict[str, Setting]:
        """With the options of a reward model that it turns on by default.

        Hydra takes an option that the fork has borrowed from another release as it takes one that is added.
        """
        switches = {section: self.settings.get(section + "enable") for section in _REWARD_SECTIONS}
        on = tuple(section for section, switch in switches.items() if switch and is_set(switch.value))
        own = {
            key: each for key, each in self.settings.items() if key.startswith(on) and is_plain(each.value)
        }
        borrowed = (key for key in given if key in self.settings and not is_listed(key, release))
        return {**own, **given, **{key: replace(given[key], prefix="++") for key in borrowed}}


def is_plain(value: Any) -> bool:
    return "${" not in str(value)


def fork_beside(source: Source, release: Release, megatron: bool) -> Fork | None:
    """None for a log, which shows every value, and where another release than the copy's is asked for."""
    script, verl = source.folder / Path(source.name).name, framework_named("verl")
    if source.ran or source.stored or not source.name:
        return None
    try:
        if not script.is_file() or (copy := vendored(script, verl)) is None:
            return None
        numbered = filter(None, (copy.version, verl.version_of(copy.keys)))
        if release[:2] not in (release_of(each)[:2] for each in numbered):
            return None
        name = "ppo_megatron_trainer" if megatron and release < ENGINE_WORKERS else "ppo_trainer"
        folder = copy.folder / "trainer" / "config"
        saved = max((file.stat().st_mtime_ns for file in folder.rglob("*.yaml")), default=0)
        return Fork(copy.folder, _composed(folder / f"{name}.yaml", megatron, saved))
    except (InputError, OSError):
        return None


@lru_cache(maxsize=8)
def _composed(file: Path, megatron: bool, saved: int) -> dict[str, Setting]:
    """From the parts, since forks seldom remake `_generated_ppo_trainer.yaml`. `saved` expires the cache."""
    from vrambench.config.hydra_defaults import ConfigFile, compose, load

    engine = [Setting("model_engine", "megatron", str(file))] * megatron
    return merged(compose(ConfigFile(load(file), [file.parent]), engine, _NONE_SHIPPED).settings)
