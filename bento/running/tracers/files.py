"""Numbering the files of a run, and naming them in its trace."""

import os
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from bento.running.events import Mapping, TraceWriter
from bento.running.tracers.maps import JVM_COUNTERS
from bento.running.tracers.pools import OpenPools

_QUESTION = struct.Struct("<3Q")
_NOT_STORED = ("/proc/", "/sys/", "/dev/mqueue/", "/memfd:")


class Files:
    def __init__(
        self, writer: TraceWriter, pools: OpenPools, usual_path: Callable[[str], str]
    ) -> None:
        self._writer, self._pools, self._usual_path = writer, pools, usual_path
        self._numbers = {(0, 0): 0}  # by device and inode
        self._unused_numbers = count(1)
        self._mappings: dict[tuple[str, int], int] = {}
        self._paths: dict[int, str] = {}

    def number(self, identity: tuple[int, int]) -> int:
        if identity not in self._numbers:
            self._numbers[identity] = next(self._unused_numbers)
        return self._numbers[identity]

    def describe(self, question: bytes) -> Sequence[int]:
        """The file's mapping under this path, and that of its stores if it is a pool; or zeros."""
        device, inode, is_new = _QUESTION.unpack_from(question)
        path = self._usual_path(os.fsdecode(question[_QUESTION.size :]))
        if is_new:  # a removed file's inode is used again
            self._numbers.pop((device, inode), None)
            self._pools.forget((device, inode))
        pool, number = self._pools.mapping_of((device, inode)), self.number((device, inode))
        if number and (path.startswith(_NOT_STORED) or JVM_COUNTERS.search(path)):
            return 0, pool
        if (path, number) not in self._mappings:
            index = self._writer.define(Mapping(path, pm=False, shared=False, file=number))
            self._mappings[path, number], self._paths[index] = index, path
        return self._mappings[path, number], pool

    def pools_beside(self, mapping: int) -> Sequence[int]:
        """The mapping and length of each pool on a file's file system; for no file, of each."""
        device = _device_of(self._paths[mapping]) if mapping else None
        return [
            word
            for pool, path, length in self._pools.lengths()
            if device in (None, _device_of(self._usual_path(path)))
            for word in (pool, length)
        ]


def _device_of(path: str) -> int:
    """Or that of its nearest folder: the file may be gone, or exist only in a private view."""
    for place in (Path(path), *Path(path).parents):
        with suppress(OSError):
            return place.stat().st_dev
    return 0
