"""The bundled models, and the names and paths that stand for them."""

import json
import re
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import Any

from vrambench.catalog.model_config import shape_from_config
from vrambench.catalog.quantization import split_name
from vrambench.spec import ModelShape

# Words that say how a model was trained or saved, and nothing about its shape.
_HARMLESS = re.compile(
    "actor|base|chat|checkpoint|ckpt|dapo|dpo|final|finetuned|ft|global|grpo|hf|instruct|it|local|merged"
    "|ppo|rl|sft|step|tuned|zero|cold|coldstart|start|epoch|multi|multiturn|turn|resaved"
)
# Folders inside a model's own, and the revision in a Hub cache.
_INNER = re.compile(
    r"snapshots|[0-9a-f]{7,40}|[.…]*|<.*>|main|master|latest|final|v?\d+|actor|critic|huggingface|hf|merged"
    r"|model|config\.json|(?:global_step|checkpoint|step|epoch|iter)[_-]?\d+",
    re.IGNORECASE,
)


@cache
def entries() -> dict[str, dict[str, Any]]:
    """Each Hub id's config. In the file, models that differ only in their position limit share an entry."""
    groups = json.loads(Path(__file__).with_name("models.json").read_text(encoding="utf-8"))["models"]
    return {
        name: {**group["config"], "max_position_embeddings": positions}
        for group in groups
        for name, positions in group["position_limits"].items()
    }


@cache
def bundled_shape(hub_id: str) -> ModelShape:
    """The shape of an id in `entries`."""
    return shape_from_config(entries()[hub_id], hub_id, hub_id)


def _words(name: str) -> tuple[str, ...]:
    """ModelScope writes a dot as three underscores, and people as one: `Qwen2___5`, `qwen2_5-1_5b`."""
    plain = re.sub(r"(?<=\d)___(?=\d)", ".", name.lower())
    plain = re.sub(r"(?<=[a-z]\d)_(?=\d[-_])|(?<=[-_]\d)_(?=\db)", ".", plain)
    return tuple(re.findall(r"[a-z]+|\d+(?:\.\d+)?(?:[bmk](?![a-z]))?", plain.removeprefix("meta-")))


@cache
def _by_words() -> dict[tuple[str, ...], str]:
    return {_words(name.partition("/")[2]): name for name in reversed(entries())}


def folder_name(path: str) -> str:
    """The part of a path that names the model."""
    parts = re.split(r"[/\\]", path.strip())
    if cached := [part for part in parts if part.startswith("models--")]:
        return cached[-1].rpartition("--")[2]
    named = [part for part in parts if not _INNER.fullmatch(part)]
    return re.split(r"--|(?<!_)__(?!_)", named[-1])[-1] if named else ""


def same_model(path: str) -> str | None:
    """The id that a path's folder spells, but for case and punctuation."""
    return _by_words().get(_words(folder_name(path)))


def parent_model(path: str) -> str | None:
    """The id of which a folder such as `Qwen2.5-7B-sft-step-200` is a tuned copy.

    Any other word (`VL`, `AWQ`, `A3B`, `pruned`) may mean another shape, and rules a model out.
    """
    words = tuple(dropwhile(_HARMLESS.fullmatch, _words(folder_name(path))))
    for length in range(len(words), 0, -1):
        rest = words[length:]
        if not all(_HARMLESS.fullmatch(word) or (word.isdecimal() and _counts(rest, word)) for word in rest):
            continue
        if parent := _by_words().get(words[:length]):
            return parent
    return None


def quantized_copy(path: str) -> tuple[str, ModelShape] | None:
    """The id of which a folder such as `Qwen3-8B-FP8` is a quantised copy, and the copy's shape."""
    plain, stored = split_name(folder_name(path)) or ("", {})
    if not (known := plain and (same_model(plain) or parent_model(plain))):
        return None
    return known, shape_from_config(entries()[known] | {"quantization_config": stored}, path, path)


def unquantized_copy(path: str) -> tuple[str, ModelShape] | None:
    """The same for a folder such as `gpt-oss-20b-bf16`, whose weights are all in 16 bits."""
    found = re.fullmatch(r"(.+)[-_](?:bf|fp)16", folder_name(path), re.IGNORECASE)
    if not (known := found and (same_model(found[1]) or parent_model(found[1]))):
        return None
    return known, shape_from_config(entries()[known] | {"quantization_config": None}, path, path)


def _counts(words: tuple[str, ...], number: str) -> bool:
    """A step's number is harmless; a release's, as in `Instruct-2507`, is not."""
    return words[max(0, words.index(number) - 1)] in ("step", "checkpoint", "ckpt", "epoch")
