"""Symbolic 64-bit values, and what they say about cache lines.

A value is a base and a constant. A base is an unknown, or a weighted sum of unknowns. Equal sums
are one object, so values compare cheaply. Each evaluation of an instruction makes new unknowns, so
a name never stands for two values.

Whether two addresses share a line can depend on where they lie in it. A set of such places is a
64-bit mask, here called residues: bit n stands for an address that is n past the start of a line.
"""

from collections.abc import Hashable
from itertools import count

from bento.judging.proof.instructions import signed

LINE = 64
ANYWHERE = (1 << LINE) - 1
_MAX_TERMS = 8
next_serial = count(1).__next__


class Base:
    # Defaults live on the class, since most unknowns never change them.
    alignment = 1  # a power of two, up to a line, that divides it
    frames = 0  # bit n: it may point into the stack frame that lies n inlined calls deep
    is_frame = False  # it does point into that frame, and nothing is in use below it but the frame
    caller: "Value | None" = None  # for rsp at the start of a call: rsp before that call
    rounded: "Value | None" = None  # the value from which it differs in the low bits only
    summands: "tuple[tuple[Base, int], ...] | None" = None
    _derived: "dict[Hashable, Base] | None" = None

    def __init__(self) -> None:
        self.serial = next_serial()  # it rests on no unknown that was made later

    @property
    def terms(self) -> "tuple[tuple[Base, int], ...]":
        return ((self, 1),) if self.summands is None else self.summands

    def derived(self, formula: Hashable) -> "Base":
        """The one base that stands for a formula in which this is the newest unknown."""
        if self._derived is None:
            self._derived = {}
        if formula not in self._derived:
            self._derived[formula] = Base()
            self._derived[formula].serial = self.serial
        return self._derived[formula]


Value = tuple[Base, int]

CONSTANT = Base()
CONSTANT.summands, CONSTANT.alignment = (), LINE


def unknown(frames: int = 0, *, is_frame: bool = False, alignment: int = 1) -> Value:
    base = Base()
    base.frames, base.is_frame, base.alignment = frames, is_frame, alignment
    return base, 0


def plus(value: Value, constant: int) -> Value:
    return value[0], signed(value[1] + constant)


def add(first: Value, second: Value, factor: int = 1) -> Value:
    """`first + factor * second`."""
    offset = signed(first[1] + second[1] * factor)
    if second[0] is CONSTANT:
        return first[0], offset
    weights = dict(first[0].terms)
    for base, weight in second[0].terms:
        weights[base] = signed(weights.get(base, 0) + weight * factor)
    terms = sorted((t for t in weights.items() if t[1]), key=lambda t: (t[0].serial, id(t[0])))
    if not terms:
        return CONSTANT, offset
    if len(terms) == 1 and terms[0][1] == 1:
        return terms[0][0], offset
    if len(terms) > _MAX_TERMS:
        opaque = terms[-1][0].derived(("sum", *terms))
        opaque.frames = first[0].frames | second[0].frames
        return opaque, offset
    total = terms[-1][0].derived(tuple(terms))
    if total.summands is None:
        total.summands, total.alignment = tuple(terms), LINE
        for base, weight in terms:
            total.alignment = min(total.alignment, base.alignment * (weight & -weight))
            total.frames |= base.frames
    return total, offset


def masked(value: Value, mask: int) -> Value:
    """`value & mask`."""
    base, offset = value
    lowest = mask & -mask
    if base is CONSTANT or 0 <= mask < base.alignment:
        return CONSTANT, offset & mask
    if mask == -lowest and base.alignment >= lowest:
        return base, offset & mask
    result = base.derived(("and", offset, mask))
    result.alignment, result.frames = min(lowest, LINE), base.frames
    if mask | LINE - 1 == -1:
        result.rounded = value
    return result, 0


def _line_of(value: Value) -> Value:
    base, offset = value
    while True:
        offset -= offset % base.alignment
        if base.rounded is None or offset % LINE:
            return base, offset
        base, offset = plus(base.rounded, offset)


_MULTIPLES = {1 << n: sum(1 << r for r in range(0, LINE, 1 << n)) for n in range(7)}


def residues(address: Value) -> int:
    """Where in its line the address may lie."""
    alignment = address[0].alignment
    return _MULTIPLES[alignment] << address[1] % alignment


def shared(address: Value, other: Value, where: int = ANYWHERE) -> int:
    """The residues of `address` at which `other` is in its line, with a residue in `where`."""
    if address[0] is other[0]:
        distance = other[1] - address[1]
        if not -LINE < distance < LINE:
            return 0
        return where >> distance if distance >= 0 else where << -distance & ANYWHERE
    if address[0].rounded is None and other[0].rounded is None:
        return 0
    return ANYWHERE if where == ANYWHERE and _line_of(address) == _line_of(other) else 0


def touches_line(start: Value, size: int, address: Value) -> int:
    """The residues of `address` at which an access includes a byte of its line."""
    if start[0] is address[0] and 0 <= address[1] - start[1] < size:
        return ANYWHERE
    return shared(address, start) | shared(address, plus(start, size - 1))
