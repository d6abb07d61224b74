"""The prompts of a run, as one Parquet file in the cache: synthetic, from the Hub, or a user's own."""

import json
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache
from hashlib import sha256
from itertools import count, cycle, islice
from pathlib import Path
from threading import Thread
from typing import Any

from vrambench.catalog.hub import DEADLINE_SECONDS
from vrambench.errors import InputError, MissingRequirementError, suggest
from vrambench.files.atomic import replacing
from vrambench.files.locations import cache_dir
from vrambench.frameworks.launching.random_model import WORDS
from vrambench.measure.request import SYNTHETIC

Chat = list[dict[str, str]]
Counter = Callable[[Chat], int]

_COLUMNS = ("prompt", "messages", "question", "problem")
_CODE = "Write a Python program that reads standard input and solves this problem."


@dataclass(frozen=True, slots=True)
class Prompts:
    """`tokenizer` names a model; None is the tokenizer of a random one."""

    data: str
    rows: int
    max_tokens: int
    tokenizer: str | None
    columns: Callable[[int], dict[str, object]] = lambda _: {}  # see `FrameworkLauncher.prompt_columns`

    @property
    def path(self) -> Path:
        """Where `write_prompts` puts them. A user's file that changes gives a new path."""
        name, version = self.data, None
        if name != SYNTHETIC and name not in HUB_SOURCES:
            if not (file := Path(name)).is_file():
                known = [SYNTHETIC, *HUB_SOURCES]
                raise InputError(
                    f"--data {name}: no such file, and none of {', '.join(known)}.{suggest(name, known)}"
                )
            name, version = "own", [str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns]
        asked = [self.data, self.rows, self.max_tokens, self.tokenizer, self.columns(0), version]
        key = sha256(json.dumps(asked).encode()).hexdigest()[:12]
        return cache_dir().resolve() / "prompts" / f"{name}-{key}.parquet"


def write_prompts(prompts: Prompts, note: Callable[[str], object]) -> None:
    """Make the file unless it is there. Too few prompts are repeated."""
    if prompts.path.is_file():
        return
    import pyarrow as pa
    import pyarrow.parquet as pq

    note(f"Preparing {prompts.rows:,} prompts ({prompts.data})")
    chats = list(islice(_chats(prompts, _counter(prompts.tokenizer)), prompts.rows))
    if not chats:
        raise InputError(
            f"{prompts.data} has no prompt that fits in {prompts.max_tokens:,} tokens. Raise the job's cap."
        )
    rows = [
        {"prompt": chat, **prompts.columns(at)} for at, chat in enumerate(islice(cycle(chats), prompts.rows))
    ]
    with replacing(prompts.path) as stream:
        pq.write_table(pa.Table.from_pylist(rows), stream)


def _chats(prompts: Prompts, tokens: Counter) -> Iterator[Chat]:
    if prompts.data == SYNTHETIC:
        return (synthetic_chat(seed, prompts.max_tokens, tokens) for seed in count())
    source = HUB_SOURCES.get(prompts.data)
    band = (source and source.tokens) or range(prompts.max_tokens + 1)
    band = range(band.start, min(band.stop, prompts.max_tokens + 1))
    chats = hub_chats(source) if source else file_chats(Path(prompts.data))
    return (chat for chat in chats if tokens(chat) in band) if band else iter(())


def synthetic_chat(seed: int, length: int, tokens: Counter) -> Chat:
    """Random words that come to `length` tokens with the chat template. No two prompts share a prefix
    that an engine could cache."""
    words = random.Random(seed).choices(WORDS, k=length)
    while words:
        chat = [{"role": "user", "content": " " + " ".join(words)}]
        excess = tokens(chat) - length
        if excess <= 0:
            return chat
        del words[-max(1, excess * len(words) // (length + excess)) :]
    raise InputError(f"the model's chat template alone fills {length} tokens. Raise the job's cap.")


def _counter(model: str | None) -> Counter:
    if model is None:
        return lambda chat: sum(len(message["content"].split()) for message in chat)
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise MissingRequirementError(
            f"the tokenizer of {model} cannot be loaded ({_why(error)}). "
            "With --random-weights nothing is downloaded."
        ) from None
    if tokenizer.chat_template is None:
        raise InputError(
            f"{model} has no chat template. Use its instruction-tuned version, or --random-weights."
        )
    return lambda chat: len(
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=True, return_dict=False)
    )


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
