"""Lays out code, labels and jumps at an address, with each jump as short as it can be."""

from collections.abc import Hashable
from typing import NamedTuple

from bento.rewriting.rules.ops import Raw

JUMP_SIZE, SHORT_JUMP_SIZE = 5, 2
ALWAYS = b"\xeb"


class OutOfReachError(Exception):
    """A 32-bit displacement cannot span the distance."""


class Label(NamedTuple):
    name: Hashable


class Jump(NamedTuple):
    target: Label | int
    opcode: bytes = ALWAYS  # of the short form


class Origin(NamedTuple):
    """From here on, registers are as at `address` in the original, with rsp lower by `stack`."""

    address: int | None  # None where no place in the original is like it
    stack: int = 0


Item = Raw | Label | Jump | Origin


class Assembled(NamedTuple):
    code: bytes
    labels: dict[Label, int]
    origins: list[tuple[int, Origin]]


def displacement(target: int, end: int, size: int = 4) -> bytes:
    try:
        return (target - end).to_bytes(size, "little", signed=True)
    except OverflowError:
        raise OutOfReachError from None


def jump(source: int, target: int) -> bytes:
    return b"\xe9" + displacement(target, source + JUMP_SIZE)


def short_jump(source: int, target: int) -> bytes:
    return ALWAYS + displacement(target, source + SHORT_JUMP_SIZE, 1)


def assemble(items: list[Item], address: int, blob_address: int = 0) -> Assembled:
    items = [item for index, item in enumerate(items) if not _jumps_to_next(items, index)]
    long: set[int] = set()
    while True:
        ends, labels, position = [], {}, address
        for index, item in enumerate(items):
            if isinstance(item, Label):
                labels[item] = position
            elif isinstance(item, Jump):
                position += len(_long_opcode(item)) + 4 if index in long else len(item.opcode) + 1
            elif isinstance(item, Raw):
                position += len(item.data)
            ends.append(position)
        targets = {
            index: labels[item.target] if isinstance(item.target, Label) else item.target
            for index, item in enumerate(items)
            if isinstance(item, Jump)
        }
        far = {index for index, target in targets.items() if not -128 <= target - ends[index] < 128}
        if far <= long:
            break
        long |= far
    code = bytearray()
    for index, item in enumerate(items):
        if isinstance(item, Jump):
            code += _long_opcode(item) if index in long else item.opcode
            code += displacement(targets[index], ends[index], 4 if index in long else 1)
        elif isinstance(item, Raw):
            data = bytearray(item.data)
            if item.target is not None:
                field, target = item.field % len(data), item.target + item.in_blob * blob_address
                data[field : field + 4] = displacement(target, ends[index])
            code += data
    origins = [
        (end, item) for end, item in zip(ends, items, strict=True) if isinstance(item, Origin)
    ]
    return Assembled(bytes(code), labels, origins)


def _long_opcode(item: Jump) -> bytes:
    return b"\xe9" if item.opcode == ALWAYS else bytes([0x0F, item.opcode[-1] + 0x10])


def _jumps_to_next(items: list[Item], index: int) -> bool:
    item = items[index]
    if isinstance(item, Jump) and item.opcode == ALWAYS:
        while (index := index + 1) < len(items) and isinstance(items[index], Label | Origin):
            if items[index] == item.target:
                return True
    return False
