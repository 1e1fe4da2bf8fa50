"""What names, imports and neighbouring instructions say about the purpose of a flush."""

import re
from functools import cache, cached_property

from iced_x86 import Mnemonic

from bento.binary.elf import Image, abi, demangle
from bento.binary.elf.inlined import InlinedFunctions
from bento.binary.facts.semantics import TIMERS
from bento.binary.flow import Function, Program
from bento.support.names import short_name

_INVALIDATING_NAME = re.compile(r"invalidat|(^|_)inval($|_)|flush_?reload|instrument_bus", re.I)
_NAME_PARTS = re.compile(rb"inval|Inval|INVAL|eload|instrument_bus")
_DEVICE_LIBRARY = re.compile(r"libdrm|vfio")
_DEVICE_IMPORT = re.compile(r"drm[A-Z_]|(^|_)vfio_")
_MONITORS = {Mnemonic.MONITOR, Mnemonic.MONITORX, Mnemonic.UMONITOR}
_PERSISTENCE_WORDS = (b"pmem", b"PMEM", b"persist", b"Persist", b"durab", b"pmr_")
# A program this small that maps a file, and flushes, has little else to flush for.
_SMALL_PROGRAM = 256 << 10
# The contract of these is persistence, and they use clwb by themselves where there is one.
_LIBPMEM = re.compile(r"pmem2?_(persist|flush|deep_\w+|mem(cpy|move|set)\w*)")


def readable_name(function: Function) -> str:
    return short_name(demangle(function.name))


def is_libpmem(program: Program, function: Function) -> bool:
    own = program.image.dynamic_strings(abi.DT_SONAME)
    return any(n.startswith(("libpmem.so", "libpmem2.so")) for n in own) or any(
        map(_LIBPMEM.fullmatch, function.names)
    )


class Context:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._inlined = InlinedFunctions(program.image, _NAME_PARTS)
        self.of_function = cache(self._function_evidence)

    @cached_property
    def speaks_of_persistence(self) -> bool:
        return any(_holds(self._program.image, word) for word in _PERSISTENCE_WORDS)

    @property
    def maps_files(self) -> bool:
        image, imported = self._program.image, set(self._program.layout.imports.values())
        is_small = sum(end - start for start, end in image.code) < _SMALL_PROGRAM
        opens = any(name.startswith(("open", "__open")) for name in imported)
        maps = is_small and opens and not imported.isdisjoint(("mmap", "mmap64"))
        return maps or _holds(image, b"/dev/dax")

    @cached_property
    def of_file(self) -> str | None:
        image = self._program.image
        for library in image.needed + image.dynamic_strings(abi.DT_SONAME):
            if _DEVICE_LIBRARY.search(library):
                return f"the file is linked with {library}, so it may share memory with a device"
        for name in self._program.layout.imports.values():
            if _DEVICE_IMPORT.match(name) or "_vfio_" in name:
                return f"the file imports {name}, so it may share memory with a device"
        return "the file opens VFIO devices" if _holds(image, b"/dev/vfio/") else None

    @cached_property
    def has_invalidating_names(self) -> bool:
        return bool(self._program.layout.functions_matching(_NAME_PARTS))

    def of_name(self, function: Function) -> str | None:
        name = next(filter(_INVALIDATING_NAME.search, function.names), None)
        return name and f"the symbol {short_name(demangle(name))} says so"

    def of_inlined_names(self, address: int) -> str | None:
        name = next(filter(_INVALIDATING_NAME.search, self._inlined.at(address)), None)
        return name and f"the inlined function {short_name(name)} says so"

    def _function_evidence(self, function: Function) -> str | None:
        if named := self.of_name(function):
            return named
        mnemonics = {i.decoded.mnemonic for i in function.instructions.values()}
        if mnemonics & _MONITORS:
            return "a monitor instruction is near it"
        if mnemonics & TIMERS and self._holds_openssl:
            if any(i.decoded.has_lock_prefix for i in function.instructions.values()):
                return "it is one of OpenSSL's bus-timing probes"
        return None

    @cached_property
    def _holds_openssl(self) -> bool:
        return _holds(self._program.image, b"OPENSSL_ia32cap")


def _holds(image: Image, word: bytes) -> bool:
    # Most of a large file is code, which holds no words.
    text = image.section(".text")
    before, after = (text.offset, text.offset + text.size) if text else (0, 0)
    return image.data.find(word, 0, before) >= 0 or image.data.find(word, after) >= 0
