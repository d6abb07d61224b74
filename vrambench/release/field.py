"""The field records within a release: as they are stored, and as a table for the Hub."""

import json
from collections.abc import Sequence

import pyarrow as pa

from vrambench.dataset.field import ALLOCATED, FIELD, KV_CACHE, RESERVED, FieldRecord, records_text
from vrambench.dataset.write import parquet_bytes
from vrambench.files.locations import bundled

RECORDS, TABLE = f"{FIELD}/records.jsonl", f"{FIELD}/records.parquet"
_PLAIN = {
    **dict.fromkeys(("id", "source", "url", "date", "task", "framework", "trainer", "engine"), pa.string()),
    **dict.fromkeys(("model", "gpu", "outcome"), pa.string()),
    "gpus": pa.int64(),
    "stock": pa.bool_(),
    "flags": pa.list_(pa.string()),
}
_FIGURES = dict.fromkeys((ALLOCATED, RESERVED, KV_CACHE), pa.float64())


def field_files(records: Sequence[FieldRecord]) -> dict[str, bytes]:
    """The records, their table and their notice, by their names in a release."""
    rows = [
        {name: getattr(record, name) for name in _PLAIN}
        | {name: record.measured.get(name) for name in _FIGURES}
        | {"record": json.dumps(record.to_dict(), separators=(",", ":"))}
        for record in records
    ]
    return {
        RECORDS: records_text(records).encode(),
        TABLE: parquet_bytes(_PLAIN | _FIGURES | {"record": pa.string()}, rows),
        f"{FIELD}/NOTICE": bundled("releases", FIELD, "NOTICE").read_bytes(),
    }
