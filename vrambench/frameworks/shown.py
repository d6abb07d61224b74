"""The versions, the model and the card, where a log or a script's repository shows them."""

from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vrambench.catalog import registry
from vrambench.catalog.devices import device_with_total, resolve_device, shows_total
from vrambench.catalog.model_config import shape_from_config
from vrambench.catalog.versions import installed_version, release_of
from vrambench.config.settings import Source
from vrambench.errors import InputError, MissingRequirementError
from vrambench.frameworks.base import Framework
from vrambench.frameworks.repository import pinned_versions, vendored
from vrambench.spec import Device, ModelShape

if TYPE_CHECKING:
    from vrambench.logs.run import RunLog

# The peaks by which verl divides to get its MFU (`utils/flops_counter.py`), where they stand far enough from
# any other card's. The smallest card of each class is first.
_BY_TFLOPS = {312: ("A100-40GB", "A100-80GB"), 989: ("H100-80GB", "H200"), 2250: ("B200",)}
_LOWEST_SHARE, _HIGHEST_SHARE = 0.85, 1.05  # The timer includes offloading, which the MFU leaves out.


class ShownVersion(NamedTuple):
    version: str
    why: str


def versions_of(
    framework: Framework[Any], source: Source, run: "RunLog | None", path: str | PathLike[str] | None
) -> dict[str, ShownVersion]:
    """By library."""
    seen: dict[str, ShownVersion] = {}
    told, whose = None, "the configuration's"
    if run:
        seen = {name: ShownVersion(version, "as the log shows") for name, version in run.versions.items()}
        told = run.told_versions.get(framework.name)
    elif source.ran:
        told = framework.version_of({setting.key for setting in source.settings})
    elif path is not None and not source.stored and Path(path).is_file():
        pinned = framework.distribution or framework.name
        pins = pinned_versions(Path(path), (pinned, *framework.engine_versions))
        pins = {framework.name if name == pinned else name: pin for name, pin in pins.items()}
        seen = {name: ShownVersion(version, f"as {file} pins it") for name, (version, file) in pins.items()}
        if copy := vendored(Path(path), framework):
            seen[framework.name] = ShownVersion(copy.version, f"the copy in {copy.folder}")
            told, whose = framework.version_of(copy.keys), f"{copy.folder}'s"
        elif framework.name not in seen:  # a recipe may hold the whole configuration of its release
            told = framework.version_of({setting.key for setting in source.settings})
    own_pins = {
        name: ShownVersion(pin, "as its own pip install pins it") for name, pin in source.pins.items()
    }
    seen = own_pins | seen if run else seen | own_pins
    # A checkout is numbered after the next release, and may shadow the package that is installed.
    own = seen.get(framework.name)
    newer = own and told == framework.current and release_of(own.version) > release_of(told)
    if told and not newer and (own is None or release_of(own.version)[:2] != release_of(told)[:2]):
        numbered = f" (it is numbered {own.version})" if own else ""
        seen[framework.name] = ShownVersion(told, f"told from {whose} keys{numbered}")
    if framework.name not in seen and (dated := _dated(framework, source)):
        seen[framework.name] = dated
    return seen


def _dated(framework: Framework[Any], source: Source) -> ShownVersion | None:
    """The last release with all of a file's options, unless the one that is installed has them."""
    removed = framework.removed_options
    keys = [setting.key for setting in source.settings if setting.key in removed]
    if not keys:
        return None
    key = min(keys, key=lambda key: release_of(removed[key]))
    if release_of(installed_version(framework.distribution or framework.name)) <= release_of(removed[key]):
        return None
    return ShownVersion(removed[key], f"the last release that has {key}")


def model_of(run: "RunLog") -> tuple[ModelShape, tuple[str, ...]] | None:
    """The model whose dimensions the log prints. It is the bundled one, if name and size agree."""
    name = run.model or "the log's model"
    try:
        printed = shape_from_config(run.model_config, name, run.name)
    except InputError:
        return None
    if known := (name if name in registry.entries() else registry.same_model(name)):
        bundled = registry.bundled_shape(known)
        if (bundled.layer_parameters, bundled.layers, bundled.vocab_size) == (
            printed.layer_parameters,
            printed.layers,
            printed.vocab_size,
        ):
            return replace(bundled, max_positions=printed.max_positions), ()
    return printed, ()


def device_of(run: "RunLog") -> tuple[Device, tuple[str, ...]]:
    """The card that the log names, else one of its size, else one of its speed, else this machine's."""
    total_mib = round(1024 * run.gpu_total_gib) if run.gpu_total_gib else None
    other = "; name another with --gpu."
    if run.other_vendor:
        raise InputError(
            f"{run.name} is from a card that is neither NVIDIA's nor AMD's. Name one with --gpu."
        )
    if run.gpu_basis == "printed":
        with suppress(InputError):
            device, _ = resolve_device(run.gpu, run.gpu_capacity_mib)
            if total_mib is None or shows_total(device, total_mib):
                device = replace(device, usable_mib=total_mib or device.usable_mib)
                return device, (f"The GPU is the log's {run.gpu}{other}",)
    if total_mib:
        device = device_with_total(total_mib)
        return device, (
            f"The log's GPU has {total_mib / 1024:.2f} GiB, so it is taken as the {device.name}{other}",
        )
    if alike := cards_of_speed(run):
        return resolve_device(alike[0])[0], (inferred_note(alike[0], alike),)
    try:
        device, notes = resolve_device(None)
    except MissingRequirementError:
        raise MissingRequirementError(
            f"{run.name} does not show its GPU. Give --gpu, like --gpu H100, or --gpu-memory, like 24GB."
        ) from None
    return device, ("The log does not show its GPU.", *notes)


def cards_of_speed(run: "RunLog") -> tuple[str, ...]:
    """The cards whose peak explains the logged MFU, smallest first, unless the log shows its card."""
    tflops = run.timing.get("implied_peak_tflops", 0)
    if run.gpu_basis == "printed" or run.gpu_total_gib or run.other_vendor:
        return ()
    return next(
        (cards for peak, cards in _BY_TFLOPS.items() if _LOWEST_SHARE < tflops / peak < _HIGHEST_SHARE), ()
    )


def inferred_note(card: str, alike: tuple[str, ...]) -> str:
    """That a card is a guess."""
    return (
        f"The log does not name its GPU. Its MFU is that of the {' or '.join(alike)}, and the {card} is "
        "taken; name the real one with --gpu."
    )


def no_settings(run: "RunLog") -> str:
    """Why a log gives no job, and what to do."""
    if run.steps:
        return (
            f"{run.name} has a run's metrics, but not its settings. Put the configuration beside it, "
            f"or give the script or configuration with --lengths {run.name}."
        )
    return (
        f"{run.name} holds no settings: as a log, it prints neither its configuration nor its command. "
        "Give the launch script (a file of metrics goes with --lengths), or the log from its start."
    )
