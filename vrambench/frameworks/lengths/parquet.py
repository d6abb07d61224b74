"""Prompt lengths from the training data, read batch by batch."""

import heapq
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vrambench.errors import InputError, first_few
from vrambench.files.parquet import parquet_batches, too_many
from vrambench.frameworks.lengths.history import ObservedLengths
from vrambench.frameworks.lengths.tokens import (
    CHARACTERS_PER_TOKEN,
    Prompt,
    as_prompt,
    estimate_tokens,
    token_counter,
)

_MAX_COLUMN_BYTES = 2_000_000_000
_COUNT_COLUMNS = (
    "prompt_length",
    "prompt_len",
    "prompt_tokens",
    "num_prompt_tokens",
    "prompt_token_count",
    "input_length",
    "prompt_ids",
    "prompt_token_ids",
    "prompt_input_ids",
    "raw_prompt_ids",
    "attention_mask",  # Before the ids, which may be padded.
    "input_ids",
    "num_tokens",
    "length",
)
_TEXT_COLUMNS = ("prompt", "messages", "question", "problem", "query", "instruction", "input", "text")
SAMPLED_PROMPTS = 4000
_LONGEST_PROMPTS = 200


def from_parquet(path: Path, model: str | None) -> ObservedLengths:
    """From a column of counts or ids, else from the prompts' text."""
    try:
        with pq.ParquetFile(path) as table:
            observed = _from_counts(table, path) or _from_text(table, path, model)
            columns = table.schema_arrow.names
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from None
    if observed is None:
        raise InputError(
            f"{path} holds no prompts: it needs rows with a column prompt, prompt_length or input_ids, "
            f"and its columns are {first_few(columns, 8)}."
        )
    return observed


def _cells(table: Any, path: Path, column: str) -> Iterator[Any]:
    for name in table.schema_arrow.names:
        if name.strip().lower() == column:
            size = 0
            for batch in parquet_batches(table, str(path), [name]):
                if (size := size + batch.nbytes) > _MAX_COLUMN_BYTES:
                    raise too_many(str(path), f"over {size:,}", _MAX_COLUMN_BYTES, "bytes of prompts")
                yield from batch.column(0).to_pylist()
            return


def _from_counts(table: Any, path: Path) -> ObservedLengths | None:
    for column in _COUNT_COLUMNS:
        counts = [
            count for cell in _cells(table, path, column) if (count := _count(cell, column)) is not None
        ]
        if counts:
            note = f"Prompt lengths are the token counts in the column {column} of {path.name}."
            return ObservedLengths((), sum(counts) / len(counts), max(counts), (note,))
    return None


def _count(cell: Any, column: str) -> int | None:
    if isinstance(cell, list):
        return sum(map(bool, cell)) if column == "attention_mask" else len(cell)
    return round(cell) if type(cell) in (int, float) and 0 <= cell < math.inf else None


def _prompts(table: Any, path: Path, column: str) -> Iterator[Prompt]:
    return filter(None, map(as_prompt, _cells(table, path, column)))


def _from_text(table: Any, path: Path, model: str | None) -> ObservedLengths | None:
    column = next((column for column in _TEXT_COLUMNS if any(_prompts(table, path, column))), None)
    if column is None:
        return None
    estimates = [estimate_tokens(prompt) for prompt in _prompts(table, path, column)]
    mean, source = sum(estimates) / len(estimates), f"the column {column} of {path.name}"
    notes = []
    if {"images", "videos"} & set(table.schema_arrow.names):
        notes.append(f"The tokens of the images and videos in {path.name} are not counted.")
    count = token_counter(model) if model else None
    if count is None:
        note = (
            f"Prompt lengths are estimated from {source}, at {CHARACTERS_PER_TOKEN} characters a token. "
            "To count them, install transformers and give a --model whose tokenizer is on this machine."
        )
        return ObservedLengths((), mean, max(estimates), (note, *notes))
    rows = range(len(estimates))
    sample = set(random.Random(0).sample(rows, min(len(rows), SAMPLED_PROMPTS)))
    wanted = sample.union(heapq.nlargest(_LONGEST_PROMPTS, rows, key=estimates.__getitem__))
    counts = {row: count(prompt) for row, prompt in enumerate(_prompts(table, path, column)) if row in wanted}
    # The sample corrects the estimate, which covers every row.
    mean *= sum(counts[row] for row in sample) / max(1, sum(estimates[row] for row in sample))
    part = (
        "" if len(sample) == len(rows) else f", on {len(sample):,} of {len(rows):,} prompts and the longest"
    )
    note = f"Prompt lengths are counted in {source} by the tokenizer of {model}{part}."
    return ObservedLengths((), mean, max(counts.values()), (note, *notes))
