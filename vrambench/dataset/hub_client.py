"""One commit of a data set on the Hub, through huggingface_hub, with its errors as ours."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants
from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled, RevisionNotFoundError

from vrambench.dataset.hub import COMMIT, Repository
from vrambench.errors import InputError

_TIMEOUT_S = 15.0


@dataclass(frozen=True)
class Remote:
    """Every download is of `commit`, so a branch that moves meanwhile changes nothing."""

    repository: Repository
    commit: str
    files: frozenset[str]

    def download(self, name: str, folder: Path) -> Path:
        """Fetch one of the files to the same name below a folder."""
        with _explained(self.repository, name):
            path = _api().hf_hub_download(
                self.repository.name,
                name,
                repo_type="dataset",
                revision=self.commit,
                local_dir=folder,
                force_download=True,  # which also makes the client report a refusal, and not wait it out
            )
        return Path(path)


def open_remote(repository: Repository) -> Remote:
    """The commit that a revision stands for now, and its files."""
    with _explained(repository):
        if os.environ.get("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES:
            raise OfflineModeIsEnabled
        info = _api().dataset_info(repository.name, revision=repository.revision, timeout=_TIMEOUT_S)
        if not COMMIT.fullmatch(commit := str(info.sha)):
            raise ValueError("its answer names no commit")
        names = [sibling.rfilename for sibling in info.siblings or ()]
        names = names or _api().list_repo_files(repository.name, revision=commit, repo_type="dataset")
    return Remote(repository, commit, frozenset(names))


def _api() -> HfApi:
    return HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None, library_name="vrambench")


@contextmanager
def _explained(repository: Repository, file_name: str | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client is httpx or requests, by the version of huggingface_hub.
        raise InputError(f"{repository} was not pulled: {_why(error, repository, file_name)}") from None


def _why(error: BaseException, repository: Repository, file_name: str | None) -> str:
    while error.__cause__ is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, so the Hub was not asked. Unset it, or use the bundled measurements."
    if isinstance(error, RevisionNotFoundError):
        return f"the data set has no branch, tag or commit {repository.revision!r}. Check the revision."
    if isinstance(error, GatedRepoError):
        return "the data set is gated. Ask for access on its page, and set HF_TOKEN."
    if (response := getattr(error, "response", None)) is not None:
        return _refusal(response, file_name)
    if isinstance(error, KeyError | TypeError | ValueError):
        return f"{_api().endpoint} did not answer as the Hub does. Check HF_ENDPOINT and any proxy."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename} cannot be written: {error.strerror}."
    return (
        f"the Hub at {_api().endpoint} cannot be reached ({str(error)[:200] or type(error).__name__}). This "
        "machine may be offline; check the network, or use the bundled measurements, which need none."
    )


def _refusal(response: Any, file_name: str | None) -> str:
    status = response.status_code
    if status == 429:
        seconds = response.headers.get("Retry-After", "")
        wait = f"in {seconds} s" if seconds.isdecimal() else "in a few minutes"
        return f"the Hub's rate limit was reached (HTTP 429). Try again {wait}; HF_TOKEN raises the limit."
    if status == 404 and file_name:
        return f"the Hub lists {file_name}, but it was not found there (HTTP 404). Try again."
    if status in (401, 403, 404):
        return (
            f"it was not found on the Hub (HTTP {status}). Check its name; a private data set needs a valid "
            "HF_TOKEN."
        )
    return f"the Hub answered with HTTP {status}. Try again later."
