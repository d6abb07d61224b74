"""`seal.json`: the hashes of all that was fixed before the first run, and of the code that fixed it."""

import json
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Literal

from vrambench._version import __version__
from vrambench.study.hashing import digest, file_digest

_PACKAGE = Path(__file__).resolve().parent.parent
NO_PROOF_OF_TIME = (
    "A local hash cannot prove when it was made. Publish it before the first run, or have it stamped: "
    "vrambench protocol timestamp DIR --authority URL"
)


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
    if not commit:  # what pip recorded of `pip install git+URL` (PEP 610)
        with suppress(metadata.PackageNotFoundError, ValueError, KeyError):
            origin = json.loads(metadata.distribution("vrambench").read_text("direct_url.json") or "{}")
            commit = str(origin["vcs_info"]["commit_id"])
    return Code(__version__, digest(sources), commit or None, modified)


def _git(*arguments: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "-C", str(_PACKAGE), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    return None


@dataclass(frozen=True, slots=True)
class SealedPredictor:
    """One method's predictions. Each has a hash of its own, so that an edited one can be named."""

    origin: Literal["rule", "file"]
    source: str  # the rule's name, or the file's
    predictions_sha256: dict[str, str]  # by configuration id
    models_sha256: dict[str, str] = field(default_factory=dict)  # by file


@dataclass(frozen=True, slots=True)
class Seal:
    """`files_sha256` is of files' bytes; every other hash is of canonical JSON."""

    frozen_at_utc: str
    protocol_sha256: str
    matrix_sha256: str
    target_configurations: int
    planned_processes: int
    predictors: dict[str, SealedPredictor]
    files_sha256: dict[str, str]
    code: Code
    numerical_environment: dict[str, str]
    sources_sha256: str | None = None  # of the measurements that the rules were given
    prompts_sha256: str | None = None  # of the bytes of the prompts' file, if the design names one
    sha256: str = ""  # of all the above; every run and ledger entry leads back to it
