"""Symbolic 64-bit values: sums of unknowns and a constant, and what they prove about lines."""

from collections.abc import Collection
from typing import NamedTuple

from bento.binary.flow.instructions import signed

LINE = 64
_MAX_TERMS = 6


class Unknown:
    """A value with no formula. It changes whenever one of the nodes in `sources` runs."""

    __slots__ = (
        "alignment",
        "inputs",
        "is_stack",
        "may_be_stack",
        "number",
        "rounds",
        "sources",
        "value",
    )

    def __init__(self, number: int, sources: frozenset[int], alignment: int = 1) -> None:
        self.number = number
        self.sources = sources
        self.alignment = alignment
        self.is_stack = False
        self.may_be_stack = False  # on some path, it derives from a stack address
        self.rounds: Value | None = None  # the value whose line this one shares
        self.inputs: tuple[Value, ...] = ()  # what it is a choice among, or a part of
        self.value = Value(((self, 1),), 0)


class Value(NamedTuple):
    terms: tuple[tuple[Unknown, int], ...]
    offset: int

    def plus(self, constant: int) -> "Value":
        return Value(self.terms, signed(self.offset + constant)) if constant else self

    def add(self, other: "Value", factor: int = 1) -> "Value | None":
        """`self + factor * other`, or None if the formula grows too long."""
        if not other.terms:
            return self.plus(other.offset * factor)
        merged = dict(self.terms)
        for unknown, weight in other.terms:
            merged[unknown] = signed(merged.get(unknown, 0) + weight * factor)
        terms = sorted(((u, w) for u, w in merged.items() if w), key=lambda term: term[0].number)
        offset = signed(self.offset + other.offset * factor)
        return Value(tuple(terms), offset) if len(terms) <= _MAX_TERMS else None

    @property
    def base(self) -> Unknown | None:
        """The one unknown that this value is an offset from."""
        terms = self.terms
        return terms[0][0] if len(terms) == 1 and terms[0][1] == 1 else None

    @property
    def is_stack(self) -> bool:
        terms = self.terms
        return len(terms) == 1 and terms[0][0].is_stack and terms[0][1] == 1

    @property
    def may_be_stack(self) -> bool:
        terms = self.terms
        if len(terms) == 1:
            return terms[0][0].may_be_stack
        return any(unknown.may_be_stack for unknown, _ in terms)

    @property
    def alignment(self) -> int:
        """A power of two, up to a line, that divides the value less its offset."""
        return min([LINE, *(unknown.alignment * (w & -w) for unknown, w in self.terms)])

    @property
    def sources(self) -> frozenset[int]:
        return frozenset().union(*(unknown.sources for unknown, _ in self.terms))


ZERO = Value((), 0)


def line_of(value: Value) -> Value:
    """The lowest value that provably lies in the same line."""
    while True:
        value = value.plus(-(value.offset % value.alignment))
        base = value.base
        if base is None or base.rounds is None or value.offset % LINE:
            return value
        value = base.rounds.plus(value.offset)


def same_line(first: Value, second: Value, between: Collection[int]) -> bool:
    """Whether two addresses share a line, when the nodes numbered `between` run in between."""
    line = line_of(first)
    return line == line_of(second) and line.sources.isdisjoint(between)


def distance(first: Value, second: Value) -> int | None:
    return second.offset - first.offset if first.terms == second.terms else None
