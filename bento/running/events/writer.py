"""Writing a trace as a stream: whatever prefix reaches the file can be read."""

import json
import zlib
from collections import Counter
from dataclasses import fields
from types import TracebackType

import zstandard

from bento.running.events import layout
from bento.running.events.layout import Chunk, Entry
from bento.running.events.records import (
    WITH_PAYLOAD,
    Batch,
    Event,
    Header,
    Kind,
    Mapping,
    Module,
    Outcome,
    Site,
)
from bento.support.files import StrPath

_BATCH_EVENTS = 1 << 16
_BATCH_DATA = 1 << 20
_TABLE_ROWS = 1024


class TraceWriter:
    """Index 0 of the modules, sites and mappings is predefined and means "unknown"."""

    def __init__(self, path: StrPath, header: Header | None = None) -> None:
        self.path = path
        self._file = open(path, "wb")  # noqa: SIM115 - closed by __exit__
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._sizes: Counter[type] = Counter({Module: 1, Site: 1, Mapping: 1})
        self._entries: list[Entry] = []
        self._events: list[Event] = []
        self._data_bytes = 0
        self.totals: Counter[Kind] = Counter()
        self._file.write(layout.SIGNATURE.pack(layout.MAGIC, layout.VERSION))
        self.define(header or Header())
        self.flush()

    def __enter__(self) -> "TraceWriter":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._file:
            if not self._sizes[Outcome] and error is None:
                self.define(Outcome(0))
            self.flush()

    def define(self, entry: Entry) -> int:
        """Add an entry to its table, and return its index there. An Outcome ends the trace."""
        if isinstance(entry, Outcome) or len(self._entries) >= _TABLE_ROWS:
            self.flush()
        self._entries.append(entry)
        self._sizes[type(entry)] += 1
        return self._sizes[type(entry)] - 1

    def add(self, event: Event) -> None:
        self._events.append(event)
        self._data_bytes += len(event.data)
        if len(self._events) >= _BATCH_EVENTS or self._data_bytes >= _BATCH_DATA:
            self.flush()

    def add_batch(self, batch: Batch) -> None:
        columns = [getattr(batch, field.name) for field in fields(batch)[:-1]]
        used = 0
        for start in range(0, len(batch), _BATCH_EVENTS):
            part = [column[start : start + _BATCH_EVENTS] for column in columns]
            kind, thread, site, mapping, offset, size, flags = part
            end = used + int(size[kind == Kind.STORE.value].sum())
            piece = Batch(kind, thread, site, mapping, offset, size, flags, batch.data[used:end])
            self.add_encoded(layout.encode_batch(piece))
            used = end

    def add_encoded(self, events: bytes) -> None:
        self.flush()
        self._write(Chunk.EVENTS, events)

    def add_content(self, mapping: int, offset: int, content: bytes) -> None:
        """Record what a mapping held before the run stored to it. Zeros need no record."""
        self.flush()
        for start in range(0, len(content), _BATCH_DATA):
            place = layout.CONTENT.pack(mapping, offset + start)
            self._write(Chunk.CONTENT, place + content[start : start + _BATCH_DATA])

    def add_payload(self, payload: bytes) -> None:
        """The bytes of SEND and FILE_WRITE events that are about to be added in a batch."""
        self.flush()
        self._write_payload(payload)

    def _write_payload(self, payload: bytes) -> None:
        for start in range(0, len(payload), _BATCH_DATA):
            self._write(Chunk.PAYLOAD, payload[start : start + _BATCH_DATA])

    def flush(self) -> None:
        entries, events = self._entries, self._events
        self._entries, self._events, self._data_bytes = [], [], 0
        if entries:
            self._write(Chunk.TABLES, json.dumps([*map(layout.encode_entry, entries)]).encode())
        self._write_payload(b"".join(e.data for e in events if e.kind in WITH_PAYLOAD))
        if events:
            self._write(Chunk.EVENTS, layout.encode_batch(Batch.of(events)))

    def _write(self, chunk: Chunk, plain: bytes) -> None:
        if chunk == Chunk.EVENTS:
            self.totals += layout.count_kinds(plain)
        stored = self._compressor.compress(plain)
        checksum = zlib.crc32(stored, chunk)
        self._file.write(layout.CHUNK.pack(chunk, len(stored), len(plain), checksum) + stored)
        self._file.flush()
