"""The PM files of a run as they were at its start, laid end to end in one address space."""

from bisect import bisect_right
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from bento.running.events import Trace
from bento.support.errors import BentoError
from bento.support.sparse import PAGE, write_sparsely

WORD = 8
OUTPUT_NAME = "output"


class Pool(NamedTuple):
    path: str  # where the program had it
    name: str  # of its image
    start: int
    size: int
    initial: Path


class Pools:
    def __init__(self, trace: Trace, folder: Path, sizes: Mapping[str, int]) -> None:
        """`sizes` are the files' final lengths. One that is gone is as long as its mappings."""
        self._by_mapping: dict[int, Pool] = {}
        self._pages: dict[int, bytes] = {}
        start, names = 0, {OUTPUT_NAME}
        for index, mapping in enumerate(trace.mappings):
            size = sizes.get(mapping.path) or trace.extent(index)
            if not (mapping.pm and mapping.shared and size):
                continue
            name = Path(mapping.path).name
            while name in names:
                name += "_"
            names.add(name)
            pool = Pool(mapping.path, name, start, size, folder / f"initial-{index}")
            with pool.initial.open("wb") as file:
                for offset, content in trace.initial_content(index):
                    write_sparsely(file.fileno(), offset, content)
                file.truncate(size)
            self._by_mapping[index] = pool
            start += -(-size // PAGE) * PAGE
        self.all = list(self._by_mapping.values())
        if not self.all:
            raise BentoError("the command mapped no PM file: check --pm, and that it is MAP_SHARED")

    def span(self, mapping: int, offset: int, size: int) -> range:
        """The addresses of a range of a mapping. Empty where that is not PM."""
        pool = self._by_mapping.get(mapping)
        if pool is None:
            return range(0)
        return range(pool.start + offset, pool.start + min(offset + size, pool.size))

    def containing(self, address: int) -> Pool:
        return self.all[bisect_right(self.all, address, key=lambda pool: pool.start) - 1]

    def initial_page(self, page: int) -> bytes:
        if page not in self._pages:
            pool = self.containing(page * PAGE)
            with pool.initial.open("rb", buffering=0) as file:
                file.seek(page * PAGE - pool.start)
                self._pages[page] = file.read(PAGE).ljust(PAGE, b"\0")
        return self._pages[page]

    def initial_word(self, word: int) -> int:
        page, offset = divmod(word * WORD, PAGE)
        return int.from_bytes(self.initial_page(page)[offset : offset + WORD], "little")
