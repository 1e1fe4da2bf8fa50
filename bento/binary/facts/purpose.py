"""Evidence that a flush is there to invalidate a line, which clwb does not do."""

import re
from functools import cache, cached_property

from iced_x86 import Mnemonic

from bento.binary.elf import abi
from bento.binary.facts.graph import Context
from bento.binary.facts.semantics import TIMERS
from bento.binary.flow import Function, Program

_INVALIDATING_NAME = re.compile(r"invalidat|(^|_)inval($|_)|flush_?reload|instrument_bus", re.I)
_DEVICE_LIBRARY = re.compile(r"libdrm|vfio")
_DEVICE_IMPORT = re.compile(r"drm[A-Z_]|(^|_)vfio_")
_MONITORS = {Mnemonic.MONITOR, Mnemonic.MONITORX, Mnemonic.UMONITOR}


class Purpose:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._of_function = cache(self._function_evidence)
        self._of_callers = cache(self._caller_evidence)

    def invalidation_evidence(self, context: Context) -> str | None:
        chain = context.chain
        own = next(filter(None, map(self._of_function, chain)), None)
        return self._of_file or own or self._of_callers(chain[0])

    @cached_property
    def _of_file(self) -> str | None:
        image = self._program.image
        for library in image.needed + image.dynamic_strings(abi.DT_SONAME):
            if _DEVICE_LIBRARY.search(library):
                return f"the file is linked with {library}, so it may share memory with a device"
        for name in self._program.layout.imports.values():
            if _DEVICE_IMPORT.match(name) or "_vfio_" in name:
                return f"the file imports {name}, so it may share memory with a device"
        return "the file opens VFIO devices" if image.data.find(b"/dev/vfio/") >= 0 else None

    def _function_evidence(self, function: Function) -> str | None:
        if name := _invalidating_name(function):
            return f"the symbol {name} says so"
        mnemonics = {i.decoded.mnemonic for i in function.instructions.values()}
        if mnemonics & _MONITORS:
            return "a monitor instruction is near it"
        if mnemonics & TIMERS and self._holds_openssl:
            if any(i.decoded.has_lock_prefix for i in function.instructions.values()):
                return "it is one of OpenSSL's bus-timing probes"
        return None

    def _caller_evidence(self, function: Function) -> str | None:
        layout = self._program.layout
        for reference in layout.references.from_code(function.start, function.start + 1):
            caller = layout.symbols.containing(reference.source)
            if caller and _INVALIDATING_NAME.search(caller.name) and layout.is_real(reference):
                return f"it is called by {caller.name}"
        return None

    @cached_property
    def _holds_openssl(self) -> bool:
        return self._program.image.data.find(b"OPENSSL_ia32cap") >= 0


def _invalidating_name(function: Function) -> str | None:
    return next((name for name in function.names if _INVALIDATING_NAME.search(name)), None)
