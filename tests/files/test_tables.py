import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.errors import InputError
from vrambench.files.tables import csv_text, parse_table, snake_case

KNOWN = ("run_id", "state")
ROWS = [["a", "x"], ["b", "y"]]


def parse(text, encoding="utf-8"):
    return parse_table(text.encode(encoding), "t", KNOWN)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("run_id,state\na,x\nb,y\n", [2, 3]),
        ("\ufeffrun_id;state\r\n\r\na;x\r\n;\r\nb;y", [3, 5]),
        ("My runs, by state\n\nRun ID\tSTATE\n a \t x\nb\ty \n", [4, 5]),
        ('sep=;\n"runId";"state"\n"a"; "x"\nb;y;;\n', [3, 4]),
        ("run_id,state\na,x\n# more\nrun_id,state\nb,y\n", [2, 5]),
        ('{"run_id": "a", "state": "x"}\n\n{"State": " y", "RUN_ID": "b"}\n', [1, 3]),
        ('[\n {"run_id": "a",\n  "state": "x"},\n {"run_id": "b", "state": "y"},\n]', [2, 4]),
        ('{"by": "me", "rows": [{"run_id": "a", "state": "x"}, {"run_id": "b", "state": "y"}]}', [1, 1]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_table_is_the_same_however_it_was_saved(text, lines, encoding):
    table = parse(text, encoding)
    assert (table.columns, table.rows, table.lines) == (KNOWN, ROWS, lines)


def test_markdown_and_parquet_are_tables_too():
    markdown = parse("| run_id | state |\n|---|:-:|\n| a | x |\n")
    assert [(row["run_id"], row["state"]) for _, row in markdown.records()] == [("a", "x")]
    stream = io.BytesIO()
    pq.write_table(pa.table({"run_id": ["a", "b"], "state": ["x", None]}), stream)
    assert parse_table(stream.getvalue(), "t", KNOWN).rows == [["a", "x"], ["b", ""]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("a,x\nb,y\n", "no header row"),
        ("run_id,state\na,x\nb,y,z\n", "line 3: 3 cells under 2"),
        ("run_id,state,State\na,x,y\n", "two columns are named state"),
        ('{"run_id": "a"}\n{"run_id": \n', "line 3: not valid JSON"),
        ('{"run_id": "a"}\n7\n', "line 2: expected an object"),
        ("PK\x03\x04", "Save the table as CSV"),
        ("PAR1 and no more", "not a readable Parquet"),
    ],
)
def test_a_broken_table_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


CELL = st.text('ab,;|"\n\t é', max_size=6).map(lambda text: f"<{text}>")


@given(st.lists(st.tuples(CELL, CELL).map(list), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_any_cells_survive_any_delimiter_and_json(rows, delimiter):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([KNOWN, *rows])
    assert parse(stream.getvalue()).rows == rows
    assert parse(json.dumps([dict(zip(KNOWN, row, strict=True)) for row in rows], indent=1)).rows == rows


@given(st.sampled_from(["", "run_id,state\n", '{"run_id":']), st.binary(max_size=60))
def test_any_bytes_give_a_rectangular_table_or_an_input_error(start, rest):
    try:
        table = parse_table(start.encode() + rest, "t", KNOWN)
    except InputError:
        return
    assert all(len(row) == len(table.columns) for row in table.rows)


def test_names_in_any_style():
    assert {snake_case(name) for name in ("Query ID", "queryId", "queryID", " QUERY-ID ")} == {"query_id"}


def test_written_text_is_never_a_formula():
    assert csv_text(["a", "b", "c"], [{"a": "=1+1", "b": -2}]) == "a,b,c\n'=1+1,-2,\n"


@pytest.mark.parametrize("second", ["run_id", "Run ID"])
def test_two_keys_of_one_name_must_agree(second):
    assert parse(f'{{"run_id": "a", "{second}": "a"}}').rows == [["a"]]
    with pytest.raises(InputError, match="line 2: two keys are named"):
        parse(f'{{"run_id": "a"}}\n{{"run_id": "a", "{second}": "b"}}')
