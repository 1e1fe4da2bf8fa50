"""The bytes of a trace file: a signature, then checksummed and compressed chunks."""

import struct
from collections import Counter
from dataclasses import astuple, fields
from enum import IntEnum
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from bento.running.events import records
from bento.running.events.records import Batch, Frame, Kind

MAGIC = b"\x89BENTOTRACE\n"
VERSION = 3
SIGNATURE = struct.Struct("<12sI")
CHUNK = struct.Struct("<IIII")  # type, stored length, plain length, CRC-32 of the stored bytes
CONTENT = struct.Struct("<QQ")  # mapping, offset
COUNT = struct.Struct("<Q")
MAX_CHUNK = 32 << 20

# Widest first, so that every column is aligned.
COLUMNS = {
    "offset": "<u8",
    "thread": "<u4",
    "site": "<u4",
    "mapping": "<u4",
    "size": "<u4",
    "kind": "u1",
    "flags": "u1",
}
_BYTES_BEFORE_KIND = 24

Entry = (
    records.Header
    | records.Module
    | records.Site
    | records.Thread
    | records.Mapping
    | records.Area
    | records.Gap
    | records.Outcome
)
_ENTRIES = {entry.__name__.lower(): entry for entry in get_args(Entry)}
_FIELD_TYPES = {name: list(get_type_hints(entry).values()) for name, entry in _ENTRIES.items()}


class Chunk(IntEnum):
    TABLES = 1
    EVENTS = 2
    CONTENT = 3
    PAYLOAD = 4  # the bytes of SEND and FILE_WRITE events, joined in their order


def encode_entry(entry: Entry) -> list[object]:
    return [type(entry).__name__.lower(), *astuple(entry)]


def decode_entry(row: object) -> Entry:
    """Raise ValueError unless `row` has exactly the shape that `encode_entry` gives."""
    if not (isinstance(row, list) and row and isinstance(row[0], str) and row[0] in _ENTRIES):
        raise ValueError("an unknown table entry")
    name, *values = row
    if name == "mapping" and len(values) == 3:  # before version 3
        values.append(0)
    if len(values) != len(fields(_ENTRIES[name])):
        raise ValueError(f"a malformed {name}")
    entry: Entry = _ENTRIES[name](*map(_typed, values, _FIELD_TYPES[name]))
    return entry


def _typed(value: Any, wanted: Any) -> Any:
    if type(value) is int:
        if not -256 < value < 1 << 64:
            raise ValueError("a number out of range")
        if wanted is int or wanted in (float, records.Detail):
            return value if wanted is int else wanted(value)
    elif type(value) is list:
        if wanted is Frame and len(value) == 2:
            return Frame(_typed(value[0], int), _typed(value[1], int))
        if get_origin(wanted) is tuple:
            item_type = get_args(wanted)[0]
            return tuple([_typed(item, item_type) for item in value])
    if type(value) is not wanted:
        raise ValueError("a table entry of the wrong type")
    return value


def encode_batch(batch: Batch) -> bytes:
    columns = (np.asarray(getattr(batch, name), form).tobytes() for name, form in COLUMNS.items())
    return b"".join([COUNT.pack(len(batch)), *columns, batch.data])


def count_kinds(plain: bytes) -> Counter[Kind]:
    (count,) = COUNT.unpack_from(plain)
    kinds = np.frombuffer(plain, np.uint8, count, COUNT.size + count * _BYTES_BEFORE_KIND)
    counts = np.bincount(kinds, minlength=len(Kind)).tolist()
    return Counter(dict(zip(Kind, counts, strict=False)))


def count_stored_words(plain: bytes) -> int:
    """Those that are not zero."""
    start = COUNT.size + COUNT.unpack_from(plain)[0] * (_BYTES_BEFORE_KIND + 2)
    return int(np.count_nonzero(np.frombuffer(plain, "<u8", (len(plain) - start) // 8, start)))


def decode_batch(plain: bytes) -> Batch:
    count = int.from_bytes(plain[: COUNT.size], "little")
    if not 0 < count <= len(plain):
        raise ValueError("an impossible count of events")
    position = COUNT.size
    columns: dict[str, Any] = {}
    for name, form in COLUMNS.items():
        columns[name] = np.frombuffer(plain, form, count, position)
        position += columns[name].nbytes
    batch = Batch(**columns, data=plain[position:])
    if batch.kind.max() > max(Kind):
        raise ValueError("an unknown kind of event")
    if batch.size[batch.kind == Kind.STORE.value].sum(dtype=np.uint64) != len(batch.data):
        raise ValueError("stores that do not match their data")
    return batch
