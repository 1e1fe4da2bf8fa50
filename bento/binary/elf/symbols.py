"""Symbol tables, relocations and imports, read as arrays because they can be huge."""

import ctypes
import re
import struct
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.binary.elf import abi
from bento.binary.elf.image import Image
from bento.support.names import rust_spelling

_SYMBOL = np.dtype(
    [("name", "<u4"), ("info", "u1"), ("_", "u1"), ("in", "<u2"), ("at", "<i8"), ("size", "<i8")]
)
_RELOCATION = np.dtype([("at", "<i8"), ("type", "<u4"), ("symbol", "<u4"), ("addend", "<i8")])
_GLOBAL_DATA, JUMP_SLOT = 6, 7
_GOT_RELOCATIONS = (_GLOBAL_DATA, JUMP_SLOT)
_CODE_TYPES = (abi.STT_NOTYPE, abi.STT_OBJECT, abi.STT_FUNC, abi.STT_GNU_IFUNC)


class Symbol(NamedTuple):
    name: str
    address: int
    size: int
    type: int

    @property
    def is_function(self) -> bool:
        return self.type in (abi.STT_FUNC, abi.STT_GNU_IFUNC)


class _Table(NamedTuple):
    entries: NDArray[Any]
    addresses: NDArray[np.int64]
    strings: abi.Section


class Symbols:
    """The symbols that lie in code, from both symbol tables."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self._tables = []
        for section, strings in _symbol_tables(image) if image.code else ():
            count = section.size // _SYMBOL.itemsize
            entries = np.frombuffer(image.data, _SYMBOL, count, section.offset)
            entries = entries[
                (entries["in"] > 0)
                & (entries["in"] < abi.SHN_LORESERVE)
                & (entries["at"] >= image.code[0].start)
                & (entries["at"] < image.code[-1].end)
                & np.isin(entries["info"] & 15, _CODE_TYPES)
            ]
            entries = entries[np.argsort(entries["at"], kind="stable")]
            self._tables.append(_Table(entries, entries["at"].copy(), strings))

    def between(self, start: int, end: int) -> list[Symbol]:
        """Those that start in the range, by address, with sized functions first."""
        found = {
            Symbol(self._image.string(strings.offset, strings.size, name), at, size, info & 15)
            for entries, addresses, strings in self._tables
            for name, info, _, _, at, size in entries[
                addresses.searchsorted(start) : addresses.searchsorted(end)
            ].tolist()
        }
        return sorted(found, key=lambda s: (s.address, not s.is_function, -s.size, s.name))

    def at(self, address: int) -> list[Symbol]:
        return self.between(address, address + 1)

    def containing(self, address: int) -> Symbol | None:
        starts, ends = self.function_ranges
        index = int(starts.searchsorted(address, "right")) - 1
        if index < 0 or address >= ends[index]:
            return None
        return self.at(int(starts[index]))[0]

    def exported(self, start: int, end: int) -> list[int]:
        """The addresses in the range that other files can link to."""
        return [
            address
            for _, addresses, strings in self._tables
            if strings.flags & abi.SHF_ALLOC
            for address in addresses[
                addresses.searchsorted(start) : addresses.searchsorted(end)
            ].tolist()
        ]

    def is_global(self, address: int) -> bool:
        """Whether a symbol that other objects or files can link to stands there."""
        for entries, addresses, _ in self._tables:
            first, last = addresses.searchsorted([address, address + 1])
            if (entries["info"][first:last] >> 4 != abi.STB_LOCAL).any():
                return True
        return False

    @cached_property
    def function_ranges(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The starts and ends of the functions that have a size, by start and then by end."""
        entries = np.concatenate([np.empty(0, _SYMBOL), *(t.entries for t in self._tables)])
        is_function = np.isin(entries["info"] & 15, (abi.STT_FUNC, abi.STT_GNU_IFUNC))
        entries = entries[is_function & (entries["size"] > 0) & (entries["size"] < 1 << 31)]
        entries = entries[np.lexsort((entries["size"], entries["at"]))]
        return entries["at"].copy(), entries["at"] + entries["size"]

    def matching(self, part: re.Pattern[bytes]) -> list[Symbol]:
        """Those whose name holds a match, by address. No other name is decoded."""
        data, found = self._image.data, set()
        for entries, _, strings in self._tables:
            table = data[strings.offset : strings.offset + strings.size]
            # Names may share their ends, so any that starts between the last NUL and a hit has it.
            hits = np.array([hit.start() for hit in part.finditer(table)], np.int64)
            if not len(hits):
                continue
            firsts = np.array([table.rfind(b"\0", 0, hit) + 1 for hit in hits.tolist()], np.int64)
            following = hits.searchsorted(entries["name"]).clip(max=len(hits) - 1)
            inside = (firsts[following] <= entries["name"]) & (entries["name"] <= hits[following])
            for name, info, _, _, at, size in entries[inside].tolist():
                text = self._image.string(strings.offset, strings.size, name)
                found.add(Symbol(text, at, size, info & 15))
        return sorted(found, key=lambda s: (s.address, not s.is_function, -s.size, s.name))

    def defines(self, name: str) -> bool:
        for entries, _, strings in self._tables:
            start, end = strings.offset, strings.offset + strings.size
            while (start := self._image.data.find(name.encode() + b"\0", start, end) + 1) > 0:
                if (entries["name"] == start - 1 - strings.offset).any():
                    return True
        return False


def _symbol_tables(image: Image) -> Iterator[tuple[abi.Section, abi.Section]]:
    """Each with its strings. A file with no section headers still has its exports."""
    for kind in (abi.SHT_SYMTAB, abi.SHT_DYNSYM):
        if section := next((s for s in image.sections if s.type == kind), None):
            if section.link >= len(image.sections):
                raise image.damaged(f"{section.name} has no string table")
            yield section, image.sections[section.link]
    table, names = (image.offset_of(image.dynamic_value(t)) for t in (abi.DT_SYMTAB, abi.DT_STRTAB))
    if table and names and not image.sections:
        size = len(image.file_bytes(table, _export_count(image) * abi.SYMBOL.size, "symbols"))
        strings = abi.Section("", flags=abi.SHF_ALLOC, offset=names)
        yield (
            abi.Section("", offset=table, size=size),
            strings._replace(size=image.dynamic_value(abi.DT_STRSZ)),
        )


def _export_count(image: Image) -> int:
    """Only the hash table tells. In GNU's, the last chain ends with an odd word."""
    if address := image.dynamic_value(abi.DT_HASH):
        return int.from_bytes(image.read(address + 4, 4), "little")
    if not (address := image.dynamic_value(abi.DT_GNU_HASH)):
        return 0
    bucket_count, first, filter_size = struct.unpack(
        "<3I", image.read(address, 12).ljust(12, b"\0")
    )
    buckets = image.read(address := address + 16 + 8 * filter_size, 4 * bucket_count)
    last = int(np.frombuffer(buckets, "<u4", len(buckets) // 4).max(initial=0))
    if last < first:
        return 0
    while (word := image.read(address + len(buckets) + 4 * (last - first), 1)) and not word[0] & 1:
        last += 1
    return last + 1


def relocations(image: Image) -> NDArray[Any]:
    """The dynamic relocations, with the fields `at`, `type`, `symbol` and `addend`."""
    tables = [np.empty(0, _RELOCATION)]
    for address_tag, size_tag in ((abi.DT_RELA, abi.DT_RELASZ), (abi.DT_JMPREL, abi.DT_PLTRELSZ)):
        size = image.dynamic_value(size_tag) // _RELOCATION.itemsize * _RELOCATION.itemsize
        if size:
            offset = image.offset_of(image.dynamic_value(address_tag))
            if offset is None:
                raise image.damaged("its relocations are not in any segment")
            tables.append(np.frombuffer(image.file_bytes(offset, size, "relocations"), _RELOCATION))
    return np.concatenate(tables)


def imports(image: Image) -> dict[int, str]:
    """The name that the dynamic linker resolves for each slot of the global offset table."""
    entries = relocations(image)
    entries = entries[np.isin(entries["type"], _GOT_RELOCATIONS)]
    return {slot: dynamic_name(image, index) for slot, _, index, _ in entries.tolist()}


def imported_names(image: Image) -> list[str]:
    """Every symbol that a relocation of any kind names."""
    return [dynamic_name(image, n) for n in np.unique(relocations(image)["symbol"]).tolist() if n]


def dynamic_name(image: Image, index: int) -> str:
    entry = image.dynamic_value(abi.DT_SYMTAB) + index * abi.SYMBOL.size
    return image.dynamic_string(int.from_bytes(image.read(entry, 4), "little"))


@cache
def _cxx_runtime() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    library.__cxa_demangle.restype = ctypes.c_void_p
    library.free.argtypes = [ctypes.c_void_p]
    return library


def demangle(name: str) -> str:
    """The C++ spelling of a symbol, or the symbol itself."""
    library = _cxx_runtime() if name.startswith("_Z") else None
    text = library and library.__cxa_demangle(name.encode(), None, None, None)
    if not library or not text:
        return rust_spelling(name)
    try:
        return rust_spelling(ctypes.string_at(text).decode(errors="backslashreplace"))
    finally:
        library.free(text)
