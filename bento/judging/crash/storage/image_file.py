"""One pool's image on disk, and undoing whatever a checker does to it."""

import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.recording.pools import Pool
from bento.judging.crash.storage.tampering import WriteWatch
from bento.support.sparse import PAGE, copy_data, data_ranges, write_at

_PIECE = 64 * PAGE

# Unlike a comparison of bytes, this copies nothing and lets the other workers run.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


class ImageFile:
    def __init__(
        self, pool: Pool, size: int, path: Path, pages: dict[int, NDArray[np.uint64]]
    ) -> None:
        """`pages` are live views of what the run stores to, by offset. The rest is the initial."""
        pages = {offset: page for offset, page in pages.items() if offset < size}
        self.size, self._path, self._pages = size, path, pages
        self._initial = pool.initial
        self._numbers = np.array(list(pages), np.int64) // PAGE
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644)
        self._watch = WriteWatch(path, self._file)
        with pool.initial.open("rb") as initial:
            copy_data(initial.fileno(), self._file)
            os.ftruncate(self._file, size)
            self._initial_data = self._pages_with_data(initial.fileno())
        self._identity = _identity(os.fstat(self._file))
        self.update(pages)

    def close(self) -> None:
        self._watch.close()
        for mapping in vars(self).get("_mappings", ()):
            mapping.close()
        os.close(self._file)

    def update(self, offsets: Iterable[int]) -> None:
        for offset in offsets:
            if offset < self.size:
                write_at(self._file, offset, self._wanted(offset))
        self._watch.written()

    def repair(self) -> bool:
        """Undo what a checker wrote. False if the file is beyond that, and must be made anew."""
        try:
            if _identity(self._path.lstat()) != self._identity or self._watch.open_elsewhere():
                return False
        except OSError:
            return False
        if self._watch.written():
            self.update(self._changed_pages())
        return True

    def _wanted(self, offset: int) -> bytes:
        if offset in self._pages:
            return self._pages[offset].tobytes()[: self.size - offset]
        with self._initial.open("rb", buffering=0) as initial:
            return os.pread(initial.fileno(), min(PAGE, self.size - offset), offset)

    def _changed_pages(self) -> Iterator[int]:
        # Where both files have a hole, they are equal. A hole is never read through a mapping:
        # that takes a page of a tmpfs, and gives SIGBUS if there is none.
        has_data = self._pages_with_data(self._file)
        suspects = {*self._pages, *(np.flatnonzero(has_data ^ self._initial_data) * PAGE).tolist()}
        others = has_data & self._initial_data
        others[self._numbers] = False
        edges = np.flatnonzero(np.diff(others, prepend=False, append=False)) * PAGE
        image, initial = map(_address, self._mappings) if len(edges) else (0, 0)
        for start, stop in edges.clip(max=self.size).reshape(-1, 2).tolist():
            for at in range(start, stop, _PIECE):
                size = min(_PIECE, stop - at)
                if _memcmp(image + at, initial + at, size):
                    suspects.update(range(at, at + size, PAGE))
        return (at for at in suspects if os.pread(self._file, PAGE, at) != self._wanted(at))

    @cached_property
    def _mappings(self) -> list[mmap.mmap]:
        """Of the image and of the initial contents. Each holds a descriptor, so they come late."""
        with self._initial.open("rb", buffering=0) as initial:
            files = self._file, initial.fileno()
            return [mmap.mmap(file, 0, access=mmap.ACCESS_READ) for file in files]

    def _pages_with_data(self, descriptor: int) -> NDArray[np.bool_]:
        found = np.zeros(-(-self.size // PAGE), np.bool_)
        for span in data_ranges(descriptor):
            found[span.start // PAGE : -(-span.stop // PAGE)] = True
        return found


def _address(mapping: mmap.mmap) -> int:
    return np.frombuffer(mapping, np.uint8).ctypes.data


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mode, status.st_nlink
