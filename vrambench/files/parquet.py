"""Parquet within limits. A small file can stand for any amount of data, so its footer is read first."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any

from vrambench.errors import InputError
from vrambench.files.optional import needing
from vrambench.files.text import MAX_BYTES

MAX_ROWS = 1_000_000  # of a table, which is held in memory
MAX_VALUES = 20_000_000
MAX_STREAMED_ROWS = 10_000_000  # of prompts, which are not; DAPO-Math-17k has 1.8 million
_BATCH_ROWS = 4096
_BATCH_BYTES = 64_000_000
_MAX_UNPACKED_BYTES = 2_000_000_000  # of one row group's columns, and of one row


def too_many(name: str, found: str, limit: int, unit: str) -> InputError:
    """The refusal of a file that is over a limit."""
    return InputError(f"{name} has {found} {unit}, and the limit is {limit:,}. Give a part of it.")


def parquet_rows(data: bytes, name: str) -> list[dict[str, Any]]:
    """The rows of a Parquet file, read without importing pandas."""
    with needing(f"reading {name}"):
        import pyarrow
        from pyarrow.parquet import ParquetFile

    rows: list[dict[str, Any]] = []
    try:
        file, size = ParquetFile(pyarrow.BufferReader(data)), 0
        batches = parquet_batches(file, name, max_rows=MAX_ROWS)
        groups = range(file.num_row_groups)
        values = sum(chunk.num_values for group in groups for chunk in _chunks(file, group, None))
        if values > MAX_VALUES:
            raise too_many(name, f"{values:,}", MAX_VALUES, "values")
        for batch in batches:
            if (size := size + batch.nbytes) > MAX_BYTES:
                raise too_many(name, f"over {size:,}", MAX_BYTES, "bytes unpacked")
            rows += batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise InputError(f"{name} is not a readable Parquet file: {error}") from None
    return rows


def parquet_batches(
    file: Any, name: str, columns: Sequence[str] | None = None, max_rows: int = MAX_STREAMED_ROWS
) -> Iterator[Any]:
    """The record batches of an open `ParquetFile`, each of bounded size. Limits are checked at the call."""
    sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
    if sum(sizes) > max_rows:
        raise too_many(name, f"{sum(sizes):,}", max_rows, "rows")
    steps = {
        group: _batch_rows(_chunks(file, group, columns), rows, name)
        for group, rows in enumerate(sizes)
        if rows > 0
    }
    return (
        batch
        for group, step in steps.items()
        for batch in file.iter_batches(step, row_groups=[group], columns=columns, use_threads=False)
    )


def _chunks(file: Any, group: int, columns: Sequence[str] | None) -> list[Any]:
    described = file.metadata.row_group(group)
    return [
        chunk
        for chunk in map(described.column, range(described.num_columns))
        if columns is None or any(f"{chunk.path_in_schema}.".startswith(f"{each}.") for each in columns)
    ]


def _batch_rows(chunks: list[Any], rows: int, name: str) -> int:
    """Text is stored once however often it repeats, so any value may be as long as its whole column."""
    unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
    row_bytes = sum(
        ceil(chunk.num_values / rows)
        * (chunk.total_uncompressed_size if chunk.physical_type.endswith("BYTE_ARRAY") else 8)
        for chunk in chunks
    )
    if (size := max(unpacked, row_bytes)) > _MAX_UNPACKED_BYTES:
        raise too_many(name, f"up to {size:,}", _MAX_UNPACKED_BYTES, "bytes unpacked in one row group")
    return min(_BATCH_ROWS, max(1, _BATCH_BYTES // max(1, row_bytes)))
