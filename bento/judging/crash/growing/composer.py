"""Writing a new script: phases of one operation each, with reads that show any loss."""

import random
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import count, cycle, islice
from typing import NamedTuple

from bento.judging.crash.growing.grammar import Operation, Role
from bento.judging.crash.growing.words import KeySpace, value_like

MAX_LINES = 5_000
_KEYS_IN_A_RANGE = 40
_NEAR = (1, 2, 3, 16, 256, 4096)
# Operations with no key, such as a resize, can each cost as much as the whole store.
_MOST_KEYLESS = 6


class Order(Enum):
    RANDOM = auto()
    ASCENDING = auto()
    DESCENDING = auto()
    NEAR = auto()  # beside a key that was used before


class Phase(NamedTuple):
    """Each line is one of `operations`. The keys are fresh ones, or else earlier ones again."""

    operations: Sequence[Operation]
    lines: int
    fresh_share: float = 1.0
    order: Order = Order.RANDOM


class Recipe(NamedTuple):
    phases: Sequence[Phase]
    space: KeySpace
    keyless: Sequence[Operation] = ()  # writers that come now and then


class Composer:
    def __init__(self, readers: Sequence[Operation], recipe: Recipe, rng: random.Random) -> None:
        self._recipe, self._rng = recipe, rng
        self._lookups = [r for r in readers if r.has_key and Role.BOUND not in r.roles]
        self._ranges = [r for r in readers if Role.BOUND in r.roles]
        self._summaries = [r for r in readers if not r.has_key]
        self._used: dict[int, None] = {}

    def compose(self, given: Sequence[bytes]) -> list[bytes]:
        """The given lines come first, since they may set up what the others need. Their
        look-ups come again at the end."""
        lines = list(given)
        asked = [line for line in given if any(each.matches(line) for each in self._lookups)]
        asked = list(dict.fromkeys(asked))
        for phase in self._recipe.phases:
            for key, step in self._steps(phase):
                # Reading everything back takes a line for each key.
                if len(lines) + len(asked) + len(step) + self._read_back_size() > MAX_LINES:
                    break
                lines += step
                self._used[key] = None
        return [*lines, *asked, *self._read_back()]

    def _steps(self, phase: Phase) -> Iterator[tuple[int, list[bytes]]]:
        rng, keyless = self._rng, self._recipe.keyless
        fresh, earlier = self._fresh(phase), self._earlier(phase.order)
        rare = set(rng.sample(range(phase.lines), min(_MOST_KEYLESS // 2, phase.lines)))
        for number in range(phase.lines):
            is_fresh = not self._used or rng.random() < phase.fresh_share
            key = next(fresh if is_fresh else earlier)
            # A later write would hide what a crash did to this key, so it is read first.
            step = self._look_up(key) if key in self._used else []
            step.append(self._line(rng.choice(phase.operations), key))
            if keyless and number in rare:
                step.append(self._line(rng.choice(keyless), key))
            yield key, step

    def _fresh(self, phase: Phase) -> Iterator[int]:
        rng, numbers = self._rng, self._recipe.space.numbers
        if phase.order in (Order.ASCENDING, Order.DESCENDING):
            stride = rng.choice([1, max(len(numbers) // (2 * phase.lines), 1)])
            first = rng.randrange(max(len(numbers) - stride * phase.lines, 1))
            run = numbers[first::stride][: phase.lines]
            yield from cycle(run if phase.order is Order.ASCENDING else run[::-1])
        recent = [rng.choice(numbers)]
        for turn in count():
            near = rng.choice(recent) + rng.choice((-1, 1)) * rng.choice(_NEAR)
            is_near = phase.order is Order.NEAR and near in numbers and turn % 64
            recent.append(near if is_near else rng.choice(numbers))
            yield recent[-1]

    def _earlier(self, order: Order) -> Iterator[int]:
        """Each key once before any comes again, so that a store can be emptied."""
        while True:
            keys = sorted(self._used, reverse=order is Order.DESCENDING)
            if order in (Order.RANDOM, Order.NEAR):
                self._rng.shuffle(keys)
            yield from keys

    def _line(self, operation: Operation, key: int, bound: int | None = None) -> bytes:
        space, words = self._recipe.space, list(self._rng.choice(operation.examples))
        for at, role in enumerate(operation.roles):
            if role is Role.KEY:
                words[at] = space.word(key)
            elif role is Role.BOUND and bound is not None:
                words[at] = space.word(bound)
            elif role is not Role.FIXED and operation not in self._lookups:
                words[at] = value_like(operation.column(at), self._rng)
        return operation.line(words)

    def _look_up(self, key: int) -> list[bytes]:
        if self._lookups:
            return [self._line(self._rng.choice(self._lookups), key)]
        return [self._line(each, max(key - 1, 1), key + 1) for each in self._ranges[:1]]

    def _read_back_size(self) -> int:
        keys = len(self._used) + 1
        ranges = len(self._ranges) * (keys // _KEYS_IN_A_RANGE + 1)
        return keys * bool(self._lookups) + ranges + len(self._summaries)

    def _read_back(self) -> Iterator[bytes]:
        keys, numbers = sorted(self._used), self._recipe.space.numbers
        for key in keys if self._lookups else ():
            yield from self._look_up(key)
        for start in range(0, len(keys), _KEYS_IN_A_RANGE):
            low, *_, high = keys[start], *islice(keys, start, start + _KEYS_IN_A_RANGE + 1)
            low = max(low - 1, numbers.start)
            yield from (self._line(each, low, high + 1) for each in self._ranges)
        yield from (self._line(each, 0) for each in self._summaries)
