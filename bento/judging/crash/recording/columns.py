"""A run's writes and barriers as arrays, so that millions of them fit in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from bento.judging.model import WORDS_PER_LINE, BarrierColumns, Route, WriteColumns
from bento.judging.model.bulk import Column
from bento.running.events import Kind


class Write(NamedTuple):
    """The part of a store that falls in one aligned word, and so persists whole or not at all."""

    step: int
    word: int  # in the one address space of `Pools`
    old: int
    new: int
    route: Route
    thread: int
    site: int

    @property
    def line(self) -> int:
        return self.word // WORDS_PER_LINE


class Barrier(NamedTuple):
    """A flush, fence, locked instruction or msync."""

    step: int
    kind: Kind
    thread: int
    site: int
    lines: range


@dataclass(frozen=True)
class Writes(WriteColumns):
    old: NDArray[np.uint64]
    new: NDArray[np.uint64]
    site: Column

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, index: int) -> Write:
        columns = self.step, self.word, self.old, self.new, self.route, self.thread, self.site
        step, word, old, new, route, thread, site = (column.item(index) for column in columns)
        return Write(step, word, old, new, Route(route), thread, site)

    def __iter__(self) -> Iterator[Write]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True)
class Barriers(BarrierColumns):
    site: Column

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, index: int) -> Barrier:
        columns = self.step, self.kind, self.thread, self.site, self.line, self.lines
        step, kind, thread, site, line, lines = (column.item(index) for column in columns)
        return Barrier(step, Kind(kind), thread, site, range(line, line + lines))

    def __iter__(self) -> Iterator[Barrier]:
        return map(self.__getitem__, range(len(self)))


_Table = TypeVar("_Table", Writes, Barriers)


def joined(parts: Sequence[_Table]) -> _Table:
    columns = (
        np.concatenate([getattr(part, column.name) for part in parts])
        for column in fields(parts[0])
    )
    return type(parts[0])(*columns)


def count_below(ascending: Column, value: int) -> int:
    # A Python integer would make numpy convert the whole of a narrower array first.
    return int(ascending.searchsorted(ascending.dtype.type(value)))
