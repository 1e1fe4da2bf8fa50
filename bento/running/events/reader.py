"""Reading a trace in bounded memory, as far as it is intact."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
import zstandard

from bento.running.events import layout
from bento.running.events.layout import Chunk, Entry
from bento.running.events.records import (
    WITH_PAYLOAD,
    WITH_TWO_PATHS,
    Area,
    Batch,
    Event,
    Gap,
    Header,
    Kind,
    Mapping,
    Module,
    Outcome,
    Site,
    Thread,
)
from bento.support.errors import BentoError
from bento.support.files import StrPath

_MAX_OFFSET = 1 << 62


class Payloads:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._ahead = bytearray()

    def take(self, size: int) -> bytes:
        """Fewer bytes only in a damaged trace, and none in one without stores."""
        while len(self._ahead) < size and (chunk := next(self._chunks, None)) is not None:
            self._ahead += chunk
        taken = bytes(self._ahead[:size])
        del self._ahead[:size]
        return taken


class Trace:
    """The tables are complete once the trace is open. Events are read on demand, any number of
    times. Look at `damage` after reading them: a chunk's contents are checked only then."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = Header()
        self.modules = [Module("")]
        self.sites = [Site(0, 0)]
        self.mappings = [Mapping("", pm=False, shared=False)]
        self.threads: list[Thread] = []
        self.areas: list[Area] = []
        self.gaps: list[Gap] = []
        self.outcome: Outcome | None = None
        self.damage: str | None = None
        self._end = path.stat().st_size
        for position, plain in self._chunks(Chunk.TABLES):
            try:
                rows = json.loads(plain)
                for row in rows if isinstance(rows, list) else [rows]:
                    self._define(layout.decode_entry(row))
            except (ValueError, RecursionError) as error:
                self._damaged(position, str(error))
        if self.outcome is None and self.damage is None:
            self._damaged(self._end, "it ends before the command did")

    def batches(self) -> Iterator[Batch]:
        for position, plain in self._chunks(Chunk.EVENTS):
            try:
                batch = layout.decode_batch(plain)
                self._check_indexes(batch)
            except ValueError as error:
                self._damaged(position, str(error))
            else:
                yield batch

    @cached_property
    def totals(self) -> Counter[Kind]:
        return sum((layout.count_kinds(layout.encode_batch(b)) for b in self.batches()), Counter())

    def events(self) -> Iterator[Event]:
        """One by one, which is far slower than `batches`."""
        payloads = self.payloads()
        for batch in self.batches():
            for event in batch:
                has_payload = event.kind in WITH_PAYLOAD
                yield event._replace(data=payloads.take(event.size)) if has_payload else event

    def payloads(self) -> Payloads:
        """For a reader of batches, who takes `size` bytes at each SEND and FILE_WRITE."""
        return Payloads(plain for _, plain in self._chunks(Chunk.PAYLOAD))

    def initial_content(self, mapping: int) -> Iterator[tuple[int, bytes]]:
        """(offset, bytes) that a PM mapping held before its stores. The rest was zero."""
        return ((at, data) for owner, at, data in self.all_initial_content() if owner == mapping)

    def all_initial_content(self) -> Iterator[tuple[int, int, bytes]]:
        for position, plain in self._chunks(Chunk.CONTENT):
            owner, offset = layout.CONTENT.unpack_from(plain.ljust(layout.CONTENT.size))
            if owner >= len(self.mappings) or offset > _MAX_OFFSET:
                self._damaged(position, "contents of an unknown place")
            else:
                yield owner, offset, plain[layout.CONTENT.size :]

    def extent(self, mapping: int) -> int:
        """The end of the furthest part of a shared file that was mapped."""
        views = [area for area in self.areas if area.mapping == mapping]
        return max((area.file_offset + area.end - area.start for area in views), default=0)

    def replay(self, mapping: int, image: BinaryIO) -> None:
        """Write a shared file's initial contents, then all its stores, to an empty `image`."""
        for offset, content in self.initial_content(mapping):
            image.seek(offset)
            image.write(content)
        for batch in self.batches():
            stores = batch.kind == Kind.STORE.value
            sizes, own = batch.size[stores], batch.mapping[stores] == mapping
            columns = batch.offset[stores], sizes, sizes.cumsum(dtype=int)
            for offset, size, end in zip(*(c[own].tolist() for c in columns), strict=True):
                image.seek(offset)
                image.write(batch.data[end - size : end])

    def _define(self, entry: Entry) -> None:
        match entry:
            case Header():
                self.header = entry
            case Module():
                self.modules.append(entry)
            case Site():
                for module, address in [(entry.module, entry.address), *entry.callers]:
                    if not 0 <= module < len(self.modules) or address < 0:
                        raise ValueError("a site in an unknown module")
                self.sites.append(entry)
            case Thread():
                self.threads.append(entry)
            case Mapping():
                self.mappings.append(entry)
            case Area():
                if not (0 <= entry.mapping < len(self.mappings) and 0 <= entry.start < entry.end):
                    raise ValueError("an impossible area")
                self.areas.append(entry)
            case Gap():
                self.gaps.append(entry)
            case Outcome():
                self.outcome = entry

    def _check_indexes(self, batch: Batch) -> None:
        if (
            batch.thread.max() >= len(self.threads)
            or batch.site.max() >= len(self.sites)
            or batch.mapping.max() >= len(self.mappings)
        ):
            raise ValueError("an event of an unknown thread, site or mapping")
        renames = np.isin(batch.kind, WITH_TWO_PATHS)
        if batch.offset[renames].max(initial=0) >= len(self.mappings):
            raise ValueError("a file renamed to an unknown path")

    def _damaged(self, position: int, cause: str) -> None:
        self._end = position
        self.damage = f"{self.path} is truncated or damaged at byte {position:,} ({cause})"

    def _chunks(self, wanted: Chunk) -> Iterator[tuple[int, bytes]]:
        with self.path.open("rb") as file:
            position = file.seek(layout.SIGNATURE.size)
            while position < self._end:
                try:
                    plain = _read_chunk(file, wanted)
                except (ValueError, zstandard.ZstdError) as error:
                    self._damaged(position, str(error))
                    return
                if plain is not None:
                    yield position, plain
                position = file.tell()


def _read_chunk(file: BinaryIO, wanted: Chunk) -> bytes | None:
    head = file.read(layout.CHUNK.size)
    if len(head) < layout.CHUNK.size:
        raise ValueError("a chunk is cut short")
    chunk, stored_size, plain_size, checksum = layout.CHUNK.unpack(head)
    if max(stored_size, plain_size) > layout.MAX_CHUNK:
        raise ValueError("a chunk is too large")
    stored = file.read(stored_size)
    if len(stored) < stored_size:
        raise ValueError("a chunk is cut short")
    if zlib.crc32(stored, chunk) != checksum:
        raise ValueError("a checksum is wrong")
    if Chunk(chunk) != wanted:
        return None
    if zstandard.frame_content_size(stored) != plain_size:
        raise ValueError("a chunk has the wrong length")
    return zstandard.ZstdDecompressor().decompress(stored)


def read_trace(path: StrPath) -> Trace:
    if os.path.exists(path) and not os.path.isfile(path):
        raise BentoError(f"{path} is not a bento trace: it is not a regular file")
    try:
        with open(path, "rb") as file:
            signature = file.read(layout.SIGNATURE.size)
        if len(signature) < layout.SIGNATURE.size or not signature.startswith(layout.MAGIC):
            raise BentoError(f"{path} is not a bento trace")
        version = layout.SIGNATURE.unpack(signature)[1]
        if not 1 <= version <= layout.VERSION:
            raise BentoError(
                f"{path} is a version {version} trace, and this bento reads up to version "
                f"{layout.VERSION}: it needs a newer bento"
            )
        return Trace(Path(path))
    except OSError as error:
        raise BentoError(f"cannot read {path}: {error.strerror}") from error
