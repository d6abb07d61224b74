"""The prompts of a run, as one Parquet file in the cache."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import count, cycle, islice
from pathlib import Path

from vrambench.errors import InputError, MissingRequirementError, suggest
from vrambench.files.atomic import replacing
from vrambench.files.locations import cache_dir
from vrambench.measure.random_model import WORDS
from vrambench.measure.request import SYNTHETIC
from vrambench.measure.sources import HUB_SOURCES, Chat, file_chats, hub_chats

Counter = Callable[[Chat], int]


@dataclass(frozen=True, slots=True)
class Prompts:
    """`tokenizer` names a model; None is the tokenizer of a random one."""

    data: str
    rows: int
    max_tokens: int
    tokenizer: str | None
    columns: Callable[[int], dict[str, object]] = lambda _: {}  # see `Launcher.prompt_columns`

    @property
    def path(self) -> Path:
        """Where `write_prompts` puts them. A user's file that changes gives a new path."""
        name, version = self.data, None
        if name != SYNTHETIC and name not in HUB_SOURCES:
            file = _own_file(name)
            name, version = "own", [str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns]
        asked = [self.data, self.rows, self.max_tokens, self.tokenizer, self.columns(0), version]
        key = sha256(json.dumps(asked).encode()).hexdigest()[:12]
        return cache_dir().resolve() / "prompts" / f"{name}-{key}.parquet"


def _own_file(name: str) -> Path:
    if not Path(name).is_file():
        known = [SYNTHETIC, *HUB_SOURCES]
        raise InputError(
            f"--data {name}: no such file, and none of {', '.join(known)}.{suggest(name, known)}"
        )
    return Path(name)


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
        why = str(error).strip().partition("\n")[0][:200]
        raise MissingRequirementError(
            f"the tokenizer of {model} cannot be loaded ({why}). With --random-weights nothing is downloaded."
        ) from None
    if tokenizer.chat_template is None:
        raise InputError(
            f"{model} has no chat template. Use its instruction-tuned version, or --random-weights."
        )
    return lambda chat: len(
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=True, return_dict=False)
    )
