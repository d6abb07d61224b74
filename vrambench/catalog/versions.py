"""Which library versions a forecast is for: those named, else those installed, else the current ones."""

import re
from functools import lru_cache

from vrambench.errors import InputError
from vrambench.spec import Versions

Release = tuple[int, ...]

CURRENT = {"verl": "0.9.1", "trl": "1.20.0"}
TITLES = {"verl": "verl", "trl": "TRL", "vllm": "vLLM"}

# The newest vLLM that each release's `vllm` extra allows. verl 0.9.0 sets no limit and gets 0.9.1's pin;
# a TRL release between two of these rows gets the earlier row's.
_VLLM_ASKED: dict[str, tuple[tuple[Release, str], ...]] = {
    "verl": (
        ((0, 9), "0.24.0"),
        ((0, 7), "0.12.0"),
        ((0, 6, 1), "0.11.0"),
        ((0, 6), "0.9.1"),
        ((0, 4), "0.8.5"),
        ((0, 3), "0.8.2"),
        ((0,), "0.6.3"),
    ),
    "trl": (
        ((1, 20), "0.35.0"),
        ((1, 15), "0.31.0"),
        ((1, 10), "0.26.0"),
        ((1, 5), "0.18.0"),
        ((1,), "0.17.1"),
        ((0, 27), "0.12.0"),
        ((0,), "0.10.2"),
    ),
}
_VERSION = re.compile(r"v?(\d{1,4}(?:\.\d{1,4})+[\w.+-]{0,40})", re.ASCII)


@lru_cache(maxsize=256)
def release_of(version: str | None) -> Release:
    """The leading numbers of a version; the newest behaviour if it is not known."""
    found = re.match(r"v?(\d+(?:\.\d+)*)", version or "")
    return tuple(int(part) for part in found[1].split(".")) if found else (999,)


def installed_version(package: str) -> str | None:
    """The version of a package in this environment, found without importing it."""
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def vllm_asked_by(framework: str, version: str) -> str:
    """The vLLM that installing this version of verl or TRL brings."""
    return next(vllm for since, vllm in _VLLM_ASKED[framework] if release_of(version) >= since)


def resolve_versions(
    framework: str, named: Versions, fallback: Versions | None = None
) -> tuple[Versions, dict[str, str]]:
    """The versions of a framework and vLLM, and by dotted path a sentence on where each came from.

    A `fallback`, the stack that a study ran on, takes the place of what is installed.
    """
    own, own_note = _pick(framework, named, fallback, CURRENT[framework], "the current release")
    asked = f"which {TITLES[framework]} {own} asks for"
    vllm, vllm_note = _pick("vllm", named, fallback, vllm_asked_by(framework, own), asked)
    versions = Versions(**{framework: own, "vllm": vllm})
    return versions, {f"versions.{framework}": own_note, "versions.vllm": vllm_note}


def _pick(package: str, named: Versions, fallback: Versions | None, last: str, why: str) -> tuple[str, str]:
    flag, title = f"--{package}-version", TITLES[package]
    if (given := getattr(named, package)) is not None:
        found = _VERSION.fullmatch(given.strip())
        if found is None:
            raise InputError(f"{flag} is {given!r:.60}, which is not a version; write it like {last}.")
        return found[1], f"{title} {found[1]}, as named."
    if fallback is not None:
        last, why = getattr(fallback, package), "on which the study ran"
    elif installed := installed_version(package):
        last, why = installed, "as installed here"
    return last, f"{title} {last}, {why}; name another with {flag}."
