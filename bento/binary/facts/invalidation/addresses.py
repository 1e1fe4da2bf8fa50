"""Addresses as the source meant them: pointers survive calls, and a field keeps its value.

These are guesses, unlike those of `facts.values`. They serve only to leave a flush alone.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import NamedTuple

from bento.binary.facts.semantics import RSP
from bento.binary.flow.instructions import signed

ARGUMENT, LOADED, SHIFTED, REMAINDER = "argument", "loaded", "shifted", "remainder"
ELEMENT = "element"  # what a loop loads from a place that it steps on
RETURN_ADDRESS = 8
_MAX_TERMS, _MAX_DEPTH = 5, 6


class Term(NamedTuple):
    """A value with no linear formula."""

    operation: Hashable
    operands: tuple["Address", ...] = ()
    # The instructions that give it a new value. With none, the caller can work it out.
    made_at: frozenset[int] = frozenset()
    depth: int = 0


class Address(NamedTuple):
    terms: frozenset[tuple[Term, int]] = frozenset()
    offset: int = 0
    # The heads of the loops that move it. The rest is its value in their first round.
    loops: frozenset[int] = frozenset()
    stride: int = 0  # how far a round of the innermost moves it, where that is fixed

    @property
    def first(self) -> "Address":
        return Address(self.terms, self.offset) if self.loops else self

    def plus(self, constant: int) -> "Address":
        if not constant:
            return self
        return Address(self.terms, signed(self.offset + constant), self.loops, self.stride)

    def add(self, other: "Address", factor: int = 1) -> "Address":
        terms = self.terms
        if other.terms:
            weights = dict(terms)
            for term, weight in other.terms:
                weights[term] = signed(weights.get(term, 0) + weight * factor)
            terms = frozenset(pair for pair in weights.items() if pair[1])
        offset, stride = self.offset + other.offset * factor, self.stride + other.stride * factor
        return Address(terms, signed(offset), self.loops | other.loops, stride)

    @property
    def made_at(self) -> frozenset[int]:
        return frozenset().union(*(term.made_at for term, _ in self.terms))

    @property
    def is_stack(self) -> bool:
        return _STACK in self.terms

    @property
    def loaded_from(self) -> "Address | None":
        term = next(iter(self.terms))[0] if len(self.terms) == 1 else None
        if term and term.operation == ELEMENT:
            return term.operands[0]._replace(loops=self.loops)
        return term.operands[0] if term and term.operation == LOADED else None

    @property
    def is_from_a_list(self) -> bool:
        """Whether a loop moves it only by loading the next of some pointers or indexes."""
        return not self.stride and any(term.operation == ELEMENT for term, _ in self.terms)

    @property
    def arguments(self) -> set[Hashable]:
        """The registers and stack arguments at the function's entry that it derives from."""
        found: set[Hashable] = set()
        for term, _ in self.terms:
            if term.operation == ARGUMENT:
                found.add(term.operands[0].offset)
            elif term.operation == LOADED and _is_stack_argument(term.operands[0]):
                found.add(term)
            else:
                found.update(*(operand.arguments for operand in term.operands))
        return found

    @property
    def is_known_to_callers(self) -> bool:
        return not self.made_at and RSP not in self.arguments


ZERO = Address()


def _of(term: Term) -> Address:
    return Address(frozenset([(term, 1)]))


@cache
def argument(register: int) -> Address:
    return _of(Term(ARGUMENT, (ZERO.plus(register),)))


(_STACK,) = argument(RSP).terms


def _is_stack_argument(place: Address) -> bool:
    return place.terms == argument(RSP).terms and place.offset >= RETURN_ADDRESS


def made(at: int, what: Hashable) -> Address:
    return _of(Term((at, what), (), frozenset([at])))


def computed(at: int, operation: Hashable, *operands: Address) -> Address:
    """The same operation on the same operands gives the same value, wherever it is done."""
    depth = 1 + max((term.depth for each in operands for term, _ in each.terms), default=0)
    if depth > _MAX_DEPTH:
        return made(at, operation)
    made_at = frozenset().union(*(each.made_at | each.loops for each in operands))
    return _of(Term(operation, operands, made_at, depth))


def bounded(at: int, value: Address) -> Address:
    """It also takes `p - p % 64` and `p / 64 * 64` for `p`, as `p & -64` is."""
    for term, weight in value.terms:
        if term.operation == REMAINDER and weight == -1 and term.operands[0].terms <= value.terms:
            value = value.add(_of(term))
        elif term.operation == SHIFTED and not weight % (unit := term.operands[1].offset):
            value = value.add(_of(term), -weight).add(term.operands[0], weight // unit)
    return value if len(value.terms) <= _MAX_TERMS else made(at, "sum")


def in_caller(
    value: Address, call: int, registers: list[Address], load: Callable[[Address], Address]
) -> Address:
    """A callee's value, from the caller's registers and memory. It leaves the callee's loops."""
    total = ZERO.plus(value.offset)
    for term, weight in value.terms:
        if term.made_at:
            part = made(call, term.operation)
        elif term.operation == ARGUMENT:
            part = registers[term.operands[0].offset]
        else:
            operands = [in_caller(each, call, registers, load) for each in term.operands]
            is_load = term.operation == LOADED
            part = load(operands[0]) if is_load else computed(call, term.operation, *operands)
        total = total.add(part, weight)
    return total
