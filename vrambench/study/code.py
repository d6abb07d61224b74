"""Which vrambench this is."""

import json
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from vrambench._version import __version__
from vrambench.study.hashing import digest, file_digest

_PACKAGE = Path(__file__).resolve().parent.parent


@dataclass(frozen=True, slots=True)
class Code:
    """`implementation_sha256` covers the package's sources, so it tells apart what one commit does not."""

    version: str
    implementation_sha256: str
    commit: str | None = None  # None for a wheel
    modified: bool = False  # whether the sources differ from that commit


@cache
def this_code() -> Code:
    """The version that is running."""
    sources = {path.relative_to(_PACKAGE).as_posix(): file_digest(path) for path in _PACKAGE.rglob("*.py")}
    # An environment inside the user's own repository must not take that repository's commit.
    commit = _git("rev-parse", "HEAD") if (_PACKAGE.parent / ".git").exists() else None
    modified = bool(commit and _git("status", "--porcelain", "--", "."))
    return Code(__version__, digest(sources), commit or _installed_commit(), modified)


def _git(*arguments: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "-C", str(_PACKAGE), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    return None


def _installed_commit() -> str | None:
    """What pip recorded of `pip install git+URL` (PEP 610)."""
    with suppress(metadata.PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(metadata.distribution("vrambench").read_text("direct_url.json") or "{}")
        return str(origin["vcs_info"]["commit_id"])
    return None
