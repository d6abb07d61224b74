"""Real prompts: the study's workloads from the Hub, or a user's Parquet file."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from threading import Thread
from typing import Any

from vrambench.catalog.hub import DEADLINE_SECONDS
from vrambench.errors import InputError, MissingRequirementError

Chat = list[dict[str, str]]

_COLUMNS = ("prompt", "messages", "question", "problem")
_CODE = "Write a Python program that reads standard input and solves this problem."


@dataclass(frozen=True, slots=True)
class HubSource:
    """With `tokens`, only prompts of those lengths are taken."""

    repository: str
    files: str
    column: str
    instruction: str
    tokens: range | None = None


# The study did not publish how it chose its code prompts. These bands give the lengths that it reports.
HUB_SOURCES = {
    "gsm8k": HubSource(
        "openai/gsm8k",
        "main/train*.parquet",
        "question",
        "Reason step by step, and put the answer after ####.",
    ),
    "math": HubSource(
        "DigitalLearningGmbH/MATH-lighteval",
        "data/train*.parquet",
        "problem",
        "Reason step by step, and put the answer in \\boxed{}.",
    ),
    "code_standard": HubSource(
        "deepmind/code_contests", "data/train*.parquet", "description", _CODE, range(320, 541)
    ),
    "code_heavy_tail": HubSource(
        "deepmind/code_contests", "data/train*.parquet", "description", _CODE, range(620, 841)
    ),
}


def hub_chats(source: HubSource) -> Iterator[Chat]:
    """The prompts in order. A file is downloaded only once those before it are used up."""
    for path in _downloads(source):
        for text in _cells(path, (source.column,)):
            yield [{"role": "user", "content": f"{text}\n\n{source.instruction}"}]


def hub_fault(repository: str, kind: str) -> str | None:
    """Why the Hub would not give a model or a data set. None also if it is too slow to tell."""
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        return "HF_HUB_OFFLINE is set"
    return _ask_hub(repository, kind)


@cache
def _ask_hub(repository: str, kind: str) -> str | None:
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url

    faults = []

    def ask() -> None:
        try:
            if kind == "dataset":
                HfApi().list_repo_files(repository, repo_type=kind)
            else:  # a gated model lists its files, and withholds them
                get_hf_file_metadata(hf_hub_url(repository, "config.json"))
        except Exception as error:
            faults.append(_why(error))

    asking = Thread(target=ask, daemon=True)
    asking.start()
    asking.join(DEADLINE_SECONDS)
    return faults[0] if faults else None


def _why(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def cached_files(repository: str, pattern: str, kind: str) -> list[Path]:
    """The matching files of the newest revision in the Hub's cache that has any. `datasets` downloads by
    commit and leaves no `refs/main`, without which the client finds nothing offline."""
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshots = Path(HF_HUB_CACHE, f"{kind}s--{repository.replace('/', '--')}", "snapshots")
    for snapshot in sorted(snapshots.glob("*"), key=lambda path: path.lstat().st_mtime, reverse=True):
        if files := sorted(path for path in snapshot.glob(pattern) if path.is_file()):
            return files
    return []


def _downloads(source: HubSource) -> Iterator[Path]:
    from huggingface_hub import HfApi, hf_hub_download

    given = 0
    try:
        listed = HfApi().list_repo_files(source.repository, repo_type="dataset")
        for name in sorted(name for name in listed if fnmatch(name, source.files)):
            yield Path(hf_hub_download(source.repository, name, repo_type="dataset"))
            given += 1
    except Exception as error:  # the client's errors have no common base: its own, OSError's and httpx's
        if not given and (cached := cached_files(source.repository, source.files, "dataset")):
            yield from cached
            return
        raise MissingRequirementError(
            f"the data set {source.repository} cannot be fetched from the Hub ({_why(error)}). "
            "Without a network, give --data synthetic or --data FILE.parquet."
        ) from None


def file_chats(path: Path) -> Iterator[Chat]:
    """The prompts of a Parquet file, held as text or as chat messages. Rows without one are skipped."""
    for row, cell in enumerate(_cells(path, _COLUMNS), 1):
        if not cell:
            continue
        messages = [{"role": "user", "content": cell}] if isinstance(cell, str) else cell
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise InputError(
                f"{path}, row {row}: a prompt must be text, or a list of messages with a role and a text."
            )
        yield [{"role": message["role"], "content": message["content"]} for message in messages]


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _cells(path: Path, columns: tuple[str, ...]) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from vrambench.files.parquet import parquet_batches

    try:
        with pq.ParquetFile(path) as table:
            names = {name.strip().lower(): name for name in table.schema_arrow.names}
            column = next((names[name] for name in columns if name in names), None)
            if column is None:
                raise InputError(
                    f"{path} has no column of prompts. It has {', '.join(names.values())}; "
                    f"name one {' or '.join(columns)}."
                )
            for batch in parquet_batches(table, str(path), [column]):
                yield from batch.column(0).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None
