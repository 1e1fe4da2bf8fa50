"""The files behind PM: what they held at first, and whether the stores explain their end."""

import mmap
import os
import resource
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import numpy as np
from numpy.typing import NDArray

from bento.running.events import Batch, Gap, Kind, Trace, TraceWriter, read_trace
from bento.support.errors import BentoError
from bento.support.files import identity
from bento.support.sparse import data_ranges

_SPARE_DESCRIPTORS = 64
_PIECE = 1 << 18
_PAGE = 4096


class OpenPools:
    """Each is held open while stores are recorded, so it may be renamed or removed."""

    def __init__(self, writer: TraceWriter) -> None:
        self._writer = writer
        self.descriptors: dict[int, int] = {}  # by mapping
        self._closed: dict[int, str] = {}  # the paths of those past the limit on open files
        self._mappings: dict[object, int] = {}

    def __contains__(self, mapping: int) -> bool:
        return mapping in self.descriptors or mapping in self._closed

    def adopt(self, mapping: int, descriptor: int) -> None:
        """Takes the descriptor over. The program must not have stored to the file yet."""
        if mapping in self or not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            return
        # The program's own descriptor shares its position and its locks with the one it sent.
        with suppress(OSError):
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.close(descriptor)
            descriptor = own
        self._mappings[identity(descriptor)] = mapping
        for offset, piece in data_pieces(descriptor):
            self._writer.add_content(mapping, offset, piece)
        if _make_room_after(descriptor):
            self.descriptors[mapping] = descriptor
        else:
            self._closed[mapping] = os.readlink(f"/proc/self/fd/{descriptor}")
            os.close(descriptor)

    def _paths(self) -> dict[int, int | str]:
        """A descriptor for each pool, or else its path while that still leads to it."""
        closed = {
            n: path for n, path in self._closed.items() if self.mapping_of(identity(path)) == n
        }
        return {**self.descriptors, **closed}

    def mapping_of(self, file: object) -> int:
        return self._mappings.get(file, 0)

    def forget(self, file: object) -> None:
        self._mappings.pop(file, None)

    def lengths(self) -> Iterator[tuple[int, str, int]]:
        """The mapping, path and length of each."""
        for mapping, pool in self._paths().items():
            path = pool if isinstance(pool, str) else os.readlink(f"/proc/self/fd/{pool}")
            yield mapping, path, os.stat(pool).st_size

    def check_replay(self) -> Iterator[Gap]:
        if not self.descriptors:
            return
        self._writer.flush()
        trace = read_trace(self._writer.path)
        try:
            differences = _unexplained(trace, self._paths())
        except OSError as error:
            raise BentoError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}"
            ) from error
        for mapping, offset in differences.items():
            change = f"{trace.mappings[mapping].path} changed at offset {offset:#x}"
            yield Gap("stores", f"{change} in a way that no recorded store explains")

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.popitem()[1])


def _make_room_after(highest: int) -> bool:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if highest + _SPARE_DESCRIPTORS > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * soft), hard))
    return highest + _SPARE_DESCRIPTORS <= hard


def data_pieces(
    descriptor: int, position: int = 0, size: int | None = None
) -> Iterator[tuple[int, bytes]]:
    """(offset, bytes) of what is not zero. Holes are not read."""
    size = os.fstat(descriptor).st_size if size is None else size
    try:
        spans = data_ranges(descriptor, position, size)
    except OSError:
        spans = [range(position, size)]
    for span in spans:
        for offset in span[::_PIECE]:
            piece = os.pread(descriptor, min(_PIECE, span.stop - offset), offset)
            if piece != bytes(len(piece)):
                yield offset, piece


def open_regular(path: str) -> int | None:
    try:
        return os.open(path, os.O_RDONLY) if stat.S_ISREG(os.stat(path).st_mode) else None
    except OSError:
        return None


def _unexplained(trace: Trace, pools: dict[int, int | str]) -> dict[int, int]:
    """Where each pool first differs from what replaying the trace gives. All are replayed in one
    pass, side by side in one sparse file."""
    sizes = np.zeros(len(trace.mappings), np.int64)
    for mapping, pool in pools.items():
        sizes[mapping] = os.stat(pool).st_size
    starts = sizes.cumsum() - sizes
    with ExitStack() as stack:
        replayed = stack.enter_context(tempfile.TemporaryFile()).fileno()
        os.ftruncate(replayed, max(int(sizes.sum()), 1))
        for mapping, offset, content in trace.all_initial_content():
            os.pwrite(
                replayed, content[: max(sizes[mapping] - offset, 0)], starts[mapping] + offset
            )
        image = _Image(stack.enter_context(mmap.mmap(replayed, 0)), replayed)
        for batch in trace.batches():
            _replay(batch, image, starts, sizes)
        found: dict[int, int] = {}
        for mapping, pool in pools.items():
            with open(pool, "rb", closefd=isinstance(pool, str)) as file:
                first = _first_difference(
                    file.fileno(), replayed, int(starts[mapping]), int(sizes[mapping])
                )
            if first is not None:
                found[mapping] = first
        return found


def _first_difference(pool: int, replayed: int, start: int, size: int) -> int | None:
    spans = [(offset, len(piece)) for offset, piece in data_pieces(pool)]
    spans += [(at - start, len(piece)) for at, piece in data_pieces(replayed, start, start + size)]
    for offset, length in spans:
        real, ours = os.pread(pool, length, offset), os.pread(replayed, length, start + offset)
        if real != ours:
            pairs = enumerate(zip(real, ours, strict=False))
            return offset + next((n for n, (a, b) in pairs if a != b), 0)
    return None


class _Image:
    """A mapped sparse file. Pages are allocated before use: a full disk would give SIGBUS."""

    def __init__(self, memory: mmap.mmap, descriptor: int) -> None:
        self._memory, self._descriptor = memory, descriptor
        self._is_allocated = np.zeros(len(memory) // _PAGE + 1, np.bool_)

    def write(self, places: NDArray[np.int64], data: NDArray[np.uint8]) -> None:
        pages = places // _PAGE
        new = np.unique(pages[~self._is_allocated[pages]])
        self._is_allocated[new] = True
        firsts, lasts = new[np.diff(new, prepend=-2) > 1], new[np.diff(new, append=1 << 62) > 1]
        for start, end in zip(
            (firsts * _PAGE).tolist(), ((lasts + 1) * _PAGE).tolist(), strict=True
        ):
            os.posix_fallocate(self._descriptor, start, min(end, len(self._memory)) - start)
        np.frombuffer(self._memory, np.uint8)[places] = data


def _replay(
    batch: Batch, image: _Image, starts: NDArray[np.int64], limits: NDArray[np.int64]
) -> None:
    stores = batch.kind == Kind.STORE.value
    mappings, offsets, whole = (
        batch.mapping[stores],
        batch.offset[stores].astype(np.int64),
        batch.size[stores].astype(np.int64),
    )
    sizes, sources = np.clip(limits[mappings] - offsets, 0, whole), whole.cumsum() - whole
    # Each byte's place within its store. Where places repeat, numpy assigns in order.
    within = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
    data = np.frombuffer(batch.data, np.uint8)[np.repeat(sources, sizes) + within]
    image.write(np.repeat(starts[mappings] + offsets, sizes) + within, data)
