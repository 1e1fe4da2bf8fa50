"""The unknowns of `guesses.py`, and the two looser readings of a value made from them."""

from collections.abc import Callable, Hashable, Iterable
from typing import cast

from bento.binary.facts.values import ZERO, Unknown, Value


class Expression(Unknown):
    """An unknown that is the same wherever the same operation is applied to the same inputs."""

    __slots__ = ("about", "born", "likeness")

    def __init__(self, number: int, born: int) -> None:
        super().__init__(number, frozenset())
        self.born = born  # the rank of the node after which it can be known
        # What it equals, but for rounding, truncation or a change that may not have happened.
        self.about: Value | None = None
        # The same, with loops at their first round, and with memory taken never to change.
        self.likeness = self.value


class Expressions:
    def __init__(self) -> None:
        self._known: dict[Hashable, Expression] = {}

    def named(self, key: Hashable, born: int = -1, like: Value | None = None) -> Value:
        part = self._known.get(key)
        if part is None:
            part = self._known[key] = Expression(len(self._known), born)
            part.likeness = like or part.value
        return part.value

    def about(self, key: Hashable, value: Value, born: int = -1) -> Value:
        result = self.named((key, value), max(born, birth(value)), likeness(value))
        terms(result)[0][0].about = value
        return result

    def result(self, operation: Hashable, inputs: tuple[Value, ...], time: int = -1) -> Value:
        """One that depends on memory is given the `time` at which that last changed."""
        like = self.named((operation, *map(likeness, inputs)))
        return self.named((operation, time, inputs), max([time, *map(birth, inputs)]), like)

    def choice(self, key: Hashable, born: int, inputs: Iterable[Value]) -> Value:
        """One of several values. Null is left out, since nothing is stored through it."""
        inputs = tuple(inputs)
        likes = list(dict.fromkeys(like for like in map(likeness, inputs) if like.terms))
        if len({like.terms for like in likes}) == 1:
            return self.named((key, inputs), born, likes[0])
        like = self.named(frozenset(likes) or key)
        terms(like)[0][0].inputs = tuple(likes)
        return self.named((key, inputs), born, like)


def terms(value: Value) -> tuple[tuple[Expression, int], ...]:
    return cast("tuple[tuple[Expression, int], ...]", value.terms)


def birth(value: Value) -> int:
    return max([-1, *(part.born for part, _ in terms(value))])


def substituted(value: Value, meaning: Callable[[Expression], Value | None]) -> Value | None:
    total: Value | None = ZERO.plus(value.offset)
    for part, weight in terms(value):
        replacement = meaning(part)
        total = total and replacement and total.add(replacement, weight)
    return total


def likeness(value: Value) -> Value:
    parts = terms(value)
    if len(parts) == 1 and parts[0][1] == 1:
        return parts[0][0].likeness.plus(value.offset)
    return substituted(value, lambda part: part.likeness) or value


def alternatives(value: Value) -> list[Value]:
    """Its likeness, and that with each input of one choice in the choice's place."""
    like = likeness(value)
    found = [like]
    for part, weight in like.terms:
        if part.inputs and (rest := like.add(part.value, -weight)):
            found += filter(None, (rest.add(each, weight) for each in part.inputs[:4]))
    return found
