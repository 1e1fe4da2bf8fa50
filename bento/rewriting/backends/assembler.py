"""Lays out code, labels and jumps at an address, with each jump as short as it can be."""

from collections.abc import Hashable, Mapping
from itertools import accumulate
from typing import NamedTuple

from bento.rewriting.output import Origin

JUMP_SIZE = 5
ALWAYS = b"\xeb"


class Word(NamedTuple):
    """The place in bento's data that holds an address of the original, with the load bias."""

    address: int
    kind: str = "word"


class Fixed(NamedTuple):
    """A place that the back end knows by name: a field of bento's data, or a routine."""

    name: str


class Raw(NamedTuple):
    """Machine code. With a `target`, the four bytes at `field` become its distance from the end."""

    data: bytes
    target: int | Word | Fixed | None = None
    field: int = -4


class Label:
    __slots__ = ()


class Jump(NamedTuple):
    target: Label | int | Fixed
    opcode: bytes = ALWAYS  # of the short form


Item = Raw | Label | Jump | Origin
Symbols = Mapping[Hashable, int]


class Assembled(NamedTuple):
    code: bytes
    labels: dict[Hashable, int]
    origins: list[tuple[int, Origin]]


def displacement(target: int, end: int, size: int = 4) -> bytes:
    """Raises OverflowError where it cannot span the distance."""
    return (target - end).to_bytes(size, "little", signed=True)


def jump(source: int, target: int) -> bytes:
    return b"\xe9" + displacement(target, source + JUMP_SIZE)


def assemble(items: list[Item], address: int, symbols: Symbols) -> Assembled:
    items = [item for index, item in enumerate(items) if not _jumps_to_next(items, index)]
    jumps = {index: item for index, item in enumerate(items) if isinstance(item, Jump)}
    sizes = [len(item.data) if isinstance(item, Raw) else 0 for item in items]
    for index, each in jumps.items():
        sizes[index] = len(each.opcode) + 1
    marks = {item: index for index, item in enumerate(items) if isinstance(item, Label)}
    long: set[int] = set()

    def resolve(target: Hashable) -> int:
        if isinstance(target, Label):
            return ends[marks[target]]
        return target if isinstance(target, int) else symbols[target]

    while True:
        ends = list(accumulate(sizes, initial=address))[1:]
        far = {n for n, item in jumps.items() if not -128 <= resolve(item.target) - ends[n] < 128}
        if far <= long:
            break
        for index in far - long:
            sizes[index] = len(_long_opcode(jumps[index])) + 4
        long |= far
    code, origins = bytearray(), list[tuple[int, Origin]]()
    for index, (item, end) in enumerate(zip(items, ends, strict=True)):
        if isinstance(item, Raw):
            code += item.data
            if item.target is not None:
                field = len(code) - len(item.data) + item.field % len(item.data)
                code[field : field + 4] = displacement(resolve(item.target), end)
        elif isinstance(item, Jump):
            code += _long_opcode(item) if index in long else item.opcode
            code += displacement(resolve(item.target), end, 4 if index in long else 1)
        elif isinstance(item, Origin):
            _note_origin(origins, end, item)
    if origins and origins[-1][0] == address + len(code):
        origins.pop()
    return Assembled(bytes(code), {label: ends[index] for label, index in marks.items()}, origins)


def _note_origin(origins: list[tuple[int, Origin]], address: int, origin: Origin) -> None:
    """Keeps only those that say something new."""
    if origins and origins[-1][0] == address:
        origins.pop()
    if not origins or origins[-1][1].at(address - origins[-1][0]) != origin:
        origins.append((address, origin))


def _long_opcode(item: Jump) -> bytes:
    return b"\xe9" if item.opcode == ALWAYS else bytes([0x0F, item.opcode[-1] + 0x10])


def _jumps_to_next(items: list[Item], index: int) -> bool:
    item = items[index]
    if isinstance(item, Jump) and item.opcode == ALWAYS:
        while (index := index + 1) < len(items) and isinstance(items[index], Label | Origin):
            if items[index] is item.target:
                return True
    return False
