"""Files that would take unbounded time or memory."""

import bz2
import gzip
import io
import json
import lzma
import os
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.bench.predictions import read_predictions
from vrambench.errors import InputError
from vrambench.files.parquet import MAX_ROWS, parquet_batches, parquet_rows
from vrambench.files.schema import read_json
from vrambench.files.tables import parse_table
from vrambench.files.text import MAX_BYTES, read_bytes


def parquet(**columns):
    pq.write_table(pa.table(columns), stream := io.BytesIO(), store_schema=False, compression="zstd")
    return stream.getvalue()


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), [text])


def test_too_many_rows_are_refused(cli, tmp_path):
    column = repeated("within_margin", MAX_ROWS + 1)
    (path := tmp_path / "p.parquet").write_bytes(parquet(query_id=column, predicted_state=column))
    for command in (["evaluate"], ["predict", "--table"], ["calibrate"]):
        result = cli(*command, path)
        assert result.code == 2 and "1,000,001 rows, and the limit is 1,000,000" in result.err


def test_values_in_lists_count(monkeypatch):
    monkeypatch.setattr("vrambench.files.parquet.MAX_VALUES", 99)
    with pytest.raises(InputError, match="100 values, and the limit is 99"):
        parquet_rows(parquet(a=[[0] * 100]), "t")


def test_a_long_text_that_repeats_is_refused_before_it_is_all_unpacked(monkeypatch):
    column = repeated("x" * 1_000_000, 100_000)
    batch = next(parquet_batches(pq.ParquetFile(io.BytesIO(data := parquet(a=column))), "t"))
    assert batch.nbytes < 100_000_000
    monkeypatch.setattr("vrambench.files.parquet.MAX_BYTES", 10_000_000)
    for each in (data, parquet(a=pa.ListArray.from_arrays([0, len(column)], column))):
        with pytest.raises(InputError, match="bytes unpacked"):
            parquet_rows(each, "t")


@pytest.mark.parametrize("text", ["a\n1\n2\n3\n", '{"a": 1}\n' * 3])
def test_text_tables_have_the_same_limit(text, monkeypatch):
    monkeypatch.setattr("vrambench.files.tables.MAX_ROWS", 2)
    with pytest.raises(InputError, match="the limit is 2"):
        parse_table(text.encode(), "t", ["a"])


def test_a_large_or_endless_file_is_refused(tmp_path):
    (path := tmp_path / "large").touch()
    os.truncate(path, MAX_BYTES + 1)
    for source, limit in ((path, None), ("/dev/zero", 2_000_000)):
        with pytest.raises(InputError, match="is larger than"):
            read_bytes(source, limit)


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_a_log_may_unpack_to_only_so_many_times_its_size(cli, tmp_path, monkeypatch, library):
    monkeypatch.setattr("vrambench.files.pieces._FREE_BYTES", 1000)
    (path := tmp_path / "log").write_bytes(library.compress(b"the same line\n" * 100_000))
    assert "unpacks to more than the limit" in cli("diagnose", path).err
    path.write_bytes(library.compress("".join(f"line {n}\n" for n in range(10_000)).encode()))
    assert cli("diagnose", path).code == 0


def test_a_pipe_is_input_but_no_stored_file():
    outlet, inlet = os.pipe()
    with os.fdopen(outlet):
        os.write(inlet, b"{}")
        os.close(inlet)
        with pytest.raises(InputError, match="a pipe or a device"):
            read_json(f"/dev/fd/{outlet}")
        assert read_bytes(f"/dev/fd/{outlet}") == b"{}"


def with_own_keys(count):
    rows = ({"query_id": f"q{n}", "predicted_state": "within_margin", f"note_{n}": n} for n in range(count))
    return "\n".join(map(json.dumps, rows))


def under_a_wide_header(count):
    header = ",".join(["query_id", "predicted_state", *(f"note_{n}" for n in range(count))])
    return "\n".join([header, *(f"q{n},within_margin" for n in range(count))])


@pytest.mark.parametrize("table", [with_own_keys, under_a_wide_header])
def test_memory_grows_with_the_file_and_not_with_rows_times_columns(tmp_path, table):
    (path := tmp_path / "p").write_text(table(3000))
    tracemalloc.start()
    try:
        predictions = read_predictions(path).predictions
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(predictions) == 3000 and peak < 3000 * 3000  # a pointer for each cell takes eight times that


@given(
    st.lists(st.dictionaries(st.integers(0, 199).map("k{}".format), st.integers(), min_size=1), max_size=5)
)
def test_a_sparse_row_reads_like_a_full_one(objects):
    objects = [{f"k{n}": n for n in range(200)}, *objects]
    table = parse_table(json.dumps(objects).encode(), "t", ["k0"])
    for item, row, (_, record) in zip(objects, table.rows, table.records(), strict=True):
        expected = [str(item.get(column, "")) for column in table.columns]
        assert list(row) == [record[column] for column in table.columns] == expected
