"""The `run-ID.wandb` file of Weights & Biases, which is all that an offline run leaves.

It is a LevelDB log of protocol buffers (wandb's `datastore.py` and `wandb_internal.proto`).
The few fields that matter are read here, since wandb and protobuf are large, and compiled.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

MAGIC = b":W&B"
_BLOCK, _HEADER = 32768, 7  # The file's header is as long as a record's.
_FULL, _FIRST, _LAST = 1, 2, 4
_HISTORY, _OUTPUT, _CONFIG, _RAW_OUTPUT, _RUN, _ENVIRONMENT = 2, 4, 5, 13, 17, 26  # fields of `Record`
_LINE, _RUN_CONFIG, _GPU_TYPE, _VALUE_JSON = 3, 4, 18, 16
_LONGEST_RECORD = 1 << 24


def console_of(pieces: Iterable[bytes], config: dict[str, Any]) -> Iterator[bytes]:
    """The run's output, its card and its metrics as lines of text. Its configuration goes into `config`."""
    for record in _records(pieces):
        with suppress(ValueError, IndexError, RecursionError):  # A run that was killed leaves a torn record.
            for kind, body in _fields(record):
                if kind in (_OUTPUT, _RAW_OUTPUT):
                    yield b"".join(_field(body, _LINE)) + b"\n" * (kind == _OUTPUT)
                elif kind == _HISTORY:
                    yield b"\n" + json.dumps(_items(body)).encode() + b"\n"
                elif kind == _ENVIRONMENT:
                    yield from (b"\nGPU: " + name + b"\n" for name in _field(body, _GPU_TYPE))
                elif kind in (_CONFIG, _RUN):
                    for update in _field(body, _RUN_CONFIG) if kind == _RUN else [body]:
                        config |= _items(update)


def _records(pieces: Iterable[bytes]) -> Iterator[bytes]:
    record, at = b"", _HEADER
    for block in _blocks(pieces):
        while at + _HEADER <= len(block):
            size, part = int.from_bytes(block[at + 4 : at + 6], "little"), block[at + 6]
            at += _HEADER + size
            record = (b"" if part in (_FULL, _FIRST) else record[:_LONGEST_RECORD]) + block[at - size : at]
            if part in (_FULL, _LAST):
                yield record
        at = 0


def _blocks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        rest += piece
        whole = len(rest) - len(rest) % _BLOCK
        yield from (rest[at : at + _BLOCK] for at in range(0, whole, _BLOCK))
        rest = rest[whole:]
    yield rest


def _items(message: bytes) -> dict[str, Any]:
    """Each item has a key, or the parts of a nested one, and its value as JSON."""
    items = {}
    for item in _field(message, 1):
        fields = list(_fields(item))
        key = b".".join(part for number, part in fields if number in (1, 2))
        items[key.decode()] = json.loads(dict(fields).get(_VALUE_JSON, b"null"))
    return items


def _field(message: bytes, wanted: int) -> list[bytes]:
    return [body for number, body in _fields(message) if number == wanted]


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The strings and messages within a message, by field number."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 in (0, 2):
            size, at = _varint(message, at)
            if tag & 7:
                yield tag >> 3, message[at : at + size]
                at += size
        else:
            at += 8 if tag & 7 == 1 else 4


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError("no number is that long")
