"""Which of a cache line's unsafe writes a crash can lose together.

A line keeps a prefix of its ordinary stores, and each word keeps a prefix of its own writes.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, product

import numpy as np

from bento.judging.crash.recording.columns import Writes
from bento.judging.model import Reading, Route, keeps_line_order


class LineOrder:
    """A `line` lists indexes of writes to one cache line, oldest first."""

    def __init__(self, writes: Writes, reading: Reading) -> None:
        self.in_order = np.array([keeps_line_order(each, reading) for each in Route])[writes.route]
        self._word, self._is_ordinary = writes.word.item, self.in_order.item

    def with_dependents(self, line: Sequence[int], lost: Collection[int]) -> list[int]:
        """The writes of a line that are lost if these are."""
        return self._closure(line, lost)

    def with_predecessors(self, line: Sequence[int], kept: Collection[int]) -> list[int]:
        """The writes of a line that have persisted if these have."""
        return self._closure(reversed(line), kept)

    def losses(self, line: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Every set of a line's writes that a crash can lose."""
        runs = self._runs(line)
        ordinary = list(filter(self._is_ordinary, line))
        lost = list(ordinary)
        for word_runs in runs.values():
            lost += chain.from_iterable(word_runs[:-1])
        for index in [*ordinary, None]:
            tails = ([own[-1][at:] for at in range(len(own[-1]) + 1)] for own in runs.values())
            for choice in product(*tails):
                yield *lost, *chain.from_iterable(choice)
            if index is not None:
                own = runs[self._word(index)]
                own.pop()
                for decided in (index, *own[-1]):
                    lost.remove(decided)

    def count(self, line: Sequence[int]) -> int:
        """How many sets `losses` gives."""
        if all(map(self._is_ordinary, line)):
            return len(line) + 1
        runs = self._runs(line)
        total = choices = math.prod(len(own[-1]) + 1 for own in runs.values())
        for index in filter(self._is_ordinary, line):
            own = runs[self._word(index)]
            choices = choices // (len(own.pop()) + 1) * (len(own[-1]) + 1)
            total += choices
        return total

    def _runs(self, line: Sequence[int]) -> dict[int, list[list[int]]]:
        """Each word's unordered writes, split at its ordinary ones, with the oldest run last.

        Given a prefix of the line's ordinary stores, a word keeps any prefix of the run that
        follows its own last one in it.
        """
        runs: dict[int, list[list[int]]] = defaultdict(lambda: [[]])
        for index in line:
            own = runs[self._word(index)]
            if self._is_ordinary(index):
                own.append([])
            else:
                own[-1].append(index)
        return {word: own[::-1] for word, own in runs.items()}

    def _closure(self, line: Iterable[int], seeds: Collection[int]) -> list[int]:
        found, words, after_ordinary = [], set(), False
        for index in line:
            word, is_ordinary = self._word(index), self._is_ordinary(index)
            if index in seeds or word in words or (after_ordinary and is_ordinary):
                found.append(index)
                words.add(word)
                after_ordinary |= is_ordinary
        return found
