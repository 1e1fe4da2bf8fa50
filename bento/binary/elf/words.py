"""Reads numbers at many addresses at once, for searches of a whole file."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from bento.binary.elf import abi
from bento.binary.elf.image import Image, Span
from bento.binary.elf.symbols import JUMP_SLOT, dynamic_name, relocations

Words = NDArray[np.int64]
_CHUNK = 1 << 18
_SYMBOL_VALUE = 8


def numbers_at(image: Image, addresses: Words, size: int) -> Words:
    """The signed number of `size` bytes at each address; 0 where the file has none."""
    numbers = np.zeros(addresses.shape, np.int64)
    for load in image.loads:
        if load.file_size >= size:
            every = np.ndarray(
                load.file_size - size + 1, f"<i{size}", image.data, load.offset, (1,)
            )
            inside = addresses - load.address
            is_inside = (inside >= 0) & (inside < len(every))
            numbers[is_inside] = every[inside[is_inside]]
    return numbers


def distinct(*parts: Words) -> Words:
    """Sorted. numpy's `unique` hashes, which takes several times as long."""
    numbers = np.sort(np.concatenate([np.empty(0, np.int64), *parts]))
    unique: Words = numbers[np.diff(numbers, prepend=numbers[:1] - 1) != 0]
    return unique


def are_code(image: Image, addresses: Words) -> NDArray[np.bool_]:
    edges = np.array(image.code, np.int64).ravel()
    return (edges.searchsorted(addresses, "right") & 1).astype(bool)


def chunks(image: Image, spans: Iterable[Span], more: int) -> Iterator[tuple[int, int, bytes]]:
    """The address, size and bytes of each piece. The bytes run on for `more`."""
    for start, end in spans:
        for first in range(start, end, _CHUNK):
            size = min(_CHUNK, end - first)
            yield first, size, image.read(first, size + more).ljust(size + more, b"\0")


def absolute_addresses(image: Image, spans: Iterable[Span], wanted: Span) -> Iterator[Words]:
    """Two rows: the numbers in `wanted` that start at any byte of `spans`, and their places."""
    kind = np.dtype("<u4" if wanted.end < 1 << 32 else "<u8")
    for first, size, data in chunks(image, spans, kind.itemsize):
        for skip in range(min(kind.itemsize, size)):
            words = np.frombuffer(data, kind, -((skip - size) // kind.itemsize), skip)
            hits = np.flatnonzero(words - kind.type(wanted.start) < wanted.end - wanted.start)
            yield np.stack([words[hits].astype(np.int64), first + skip + hits * kind.itemsize])


def relocated_pointers(image: Image) -> Words:
    """Two rows: the addresses that the dynamic linker stores, and their places."""
    entries = relocations(image)
    symbols = entries["symbol"].astype(np.int64) * abi.SYMBOL.size
    values = numbers_at(image, image.dynamic_value(abi.DT_SYMTAB) + symbols + _SYMBOL_VALUE, 8)
    return np.stack([entries["addend"] + values * (symbols > 0), entries["at"]])


def first_value(image: Image, variable: int) -> int:
    """The pointer that a variable, or a slot of the global offset table, holds at start-up."""
    entries = relocations(image)
    for _, _, symbol, addend in entries[entries["at"] == variable].tolist():
        value = image.dynamic_value(abi.DT_SYMTAB) + symbol * abi.SYMBOL.size + _SYMBOL_VALUE
        return int(addend) + (int.from_bytes(image.read(value, 8), "little") if symbol else 0)
    return int.from_bytes(image.read(variable, 8), "little")


def imported_addresses(image: Image) -> dict[int, str]:
    """The slots that get a symbol's address, other than for a plain call. In a file at a fixed
    address, a function's stub stands for it where that is taken, and gives its symbol a value."""
    entries = relocations(image)
    entries = entries[entries["symbol"] != 0]
    symbols = entries["symbol"].astype(np.int64) * abi.SYMBOL.size
    values = numbers_at(image, image.dynamic_value(abi.DT_SYMTAB) + symbols + _SYMBOL_VALUE, 8)
    taken = entries[(entries["type"] != JUMP_SLOT) | (values != 0)]
    return {slot: dynamic_name(image, index) for slot, _, index, _ in taken.tolist()}


def offset_table_address(image: Image) -> int:
    """That of the global offset table, from which the large code model counts; 0 for none."""
    section = image.section(".got.plt") or image.section(".got")
    return image.dynamic_value(abi.DT_PLTGOT) or (section.address if section else 0)


class AddressIndex:
    """Addresses, each with the place that names it."""

    def __init__(self, parts: Iterable[Words]) -> None:
        table = np.concatenate([np.empty((2, 0), np.int64), *parts], axis=1)
        self.targets, self.places = table.take(table[0].argsort(), axis=1)

    def between(self, start: int, end: int) -> list[tuple[int, int]]:
        found = slice(self.targets.searchsorted(start), self.targets.searchsorted(end))
        return sorted(zip(self.targets[found].tolist(), self.places[found].tolist(), strict=True))
