"""The PM files of a run as they were at its start, laid end to end in one address space."""

from bisect import bisect_right
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.judging.model import WORD
from bento.judging.model.bulk import Column
from bento.running.events import Trace
from bento.support.errors import BentoError
from bento.support.sparse import PAGE, write_sparsely

PAGE_WORDS = PAGE // WORD
# What bento itself writes beside the images.
OUTPUT_NAME, SCRIPT_NAME, FILES_NAME = "output", "remaining-script", "files"


class Pool(NamedTuple):
    path: str  # where the program had it
    name: str  # of its image
    start: int
    size: int  # it never gets longer
    initial: Path
    first_size: int = 0  # before the run
    file: int = 0  # as the trace numbers it, under all of its names


class Pools:
    def __init__(
        self,
        trace: Trace,
        folder: Path,
        sizes: Mapping[str, int],
        paged: Collection[int] = (),
        first_sizes: Mapping[str, int] = {},
        longest: Mapping[int, int] = {},
    ) -> None:
        """`sizes` are the files' final lengths. One that is gone is as long as its mappings.
        `longest` overrides that, by the number of a file.

        The `paged` mappings hold the pages of ordinary files, and are no pools.
        """
        self.paged = paged
        self.all: list[Pool] = []
        self._starts, self._sizes = np.zeros((2, len(trace.mappings)), np.int64)
        start, names = 0, {OUTPUT_NAME, SCRIPT_NAME}
        for index, mapping in enumerate(trace.mappings):
            size = longest.get(mapping.file) or sizes.get(mapping.path) or trace.extent(index)
            if not (mapping.pm and mapping.shared and size) or index in paged:
                continue
            name = claim_name(Path(mapping.path).name, names)
            initial, first_size = folder / f"initial-{index}", first_sizes.get(mapping.path, 0)
            pool = Pool(mapping.path, name, start, size, initial, first_size, mapping.file)
            with pool.initial.open("wb") as file:
                for offset, content in trace.initial_content(index):
                    write_sparsely(file.fileno(), offset, content)
                file.truncate(size)
            self.all.append(pool)
            self._starts[index], self._sizes[index] = start, size
            start += -(-size // PAGE) * PAGE
        self.size = start
        if not self.all and trace.header.pm:
            raise BentoError("the command mapped no PM file: check --pm, and that it is MAP_SHARED")

    def spans(
        self, mappings: Column, offsets: Column, sizes: Column
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where ranges of mappings start and stop. They are empty where that is not PM."""
        bases, ends = self._starts[mappings], self._sizes[mappings]
        starts = np.minimum(offsets, ends.astype(np.uint64)).astype(np.int64)
        return bases + starts, bases + np.minimum(starts + sizes, ends)

    def containing(self, address: int) -> Pool:
        return self.all[bisect_right(self.all, address, key=lambda pool: pool.start) - 1]

    def initial_page(self, page: int) -> bytes:
        pool = self.containing(page * PAGE)
        with pool.initial.open("rb", buffering=0) as file:
            file.seek(page * PAGE - pool.start)
            return file.read(PAGE).ljust(PAGE, b"\0")


def claim_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
