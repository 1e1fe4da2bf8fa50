"""Evidence that a flush is there to invalidate a line, which clwb does not do, or to persist it."""

import re
from collections.abc import Sequence
from functools import cache, cached_property

from iced_x86 import FlowControl, Mnemonic

from bento.binary.elf import Symbol, abi
from bento.binary.facts.graph import Context, Node
from bento.binary.facts.semantics import TIMERS
from bento.binary.flow import Function, Program, SiteKind
from bento.binary.flow.instructions import decoder_at, signed
from bento.binary.flow.layout import MAX_FUNCTION_SIZE

_INVALIDATING_NAME = re.compile(r"invalidat|(^|_)inval($|_)|flush_?reload|instrument_bus", re.I)
_NAME_PARTS = re.compile(rb"inval|Inval|INVAL|eload|instrument_bus")
_DEVICE_LIBRARY = re.compile(r"libdrm|vfio")
_DEVICE_IMPORT = re.compile(r"drm[A-Z_]|(^|_)vfio_")
_MONITORS = {Mnemonic.MONITOR, Mnemonic.MONITORX, Mnemonic.UMONITOR}
_THROUGH_POINTER = (FlowControl.INDIRECT_CALL, FlowControl.INDIRECT_BRANCH)
# Past this many functions, a search takes the rest to be reachable.
_MAX_FUNCTIONS = 2000
_PERSISTENCE_WORDS = (b"pmem", b"PMEM", b"persist", b"Persist", b"durab", b"/dev/dax", b"pmr_")
# A program this small that maps a file, and flushes, has little else to flush for.
_SMALL_PROGRAM = 256 << 10


def shows_persistence(program: Program) -> bool:
    image = program.image
    # Most of a large file is code, which holds no words.
    text = image.section(".text")
    before, after = (text.offset, text.offset + text.size) if text else (0, 0)
    for word in _PERSISTENCE_WORDS:
        if image.data.find(word, 0, before) >= 0 or image.data.find(word, after) >= 0:
            return True
    imported = set(program.layout.imports.values())
    is_small = sum(end - start for start, end in image.code) < _SMALL_PROGRAM
    opens = any(name.startswith(("open", "__open")) for name in imported)
    return is_small and opens and not imported.isdisjoint(("mmap", "mmap64"))


class Invalidation:
    def __init__(self, program: Program, linked: Sequence[Program] = ()) -> None:
        """`linked` are the files that are loaded with it, where those are known."""
        self._program = program
        self._linked = linked
        self._of_function = cache(self._function_evidence)
        self._of_callers = cache(self._caller_evidence)

    def reason_to_keep(self, site: Node) -> str | None:
        """Why a flush or a fence, as it is reached in its graph, may be there to invalidate."""
        kind = site.instruction.kind if site.instruction else None
        is_evicting = kind in (SiteKind.CLFLUSH, SiteKind.CLFLUSHOPT)
        return self.evidence(site.context) if is_evicting else None

    def evidence(self, context: Context) -> str | None:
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
        if name := next(filter(_INVALIDATING_NAME.search, function.names), None):
            return f"the symbol {name} says so"
        mnemonics = {i.decoded.mnemonic for i in function.instructions.values()}
        if mnemonics & _MONITORS:
            return "a monitor instruction is near it"
        if mnemonics & TIMERS and self._holds_openssl:
            if any(i.decoded.has_lock_prefix for i in function.instructions.values()):
                return "it is one of OpenSSL's bus-timing probes"
        return None

    def _caller_evidence(self, function: Function) -> str | None:
        reached, through_pointer = self._reach
        if function.start in reached:
            return f"{reached[function.start]} can reach it"
        if through_pointer and self._is_behind_a_pointer(function):
            return f"{through_pointer} can reach it through a pointer"
        return None

    @cached_property
    def _reach(self) -> tuple[dict[int, str], str | None]:
        """The functions that invalidating ones call, and one that gets to a call by pointer."""
        layout, image = self._program.layout, self._program.image
        reached: dict[int, str] = {}
        through_pointer = None
        waiting = [(symbol.address, symbol.name) for symbol in self._invalidators()]
        while waiting:
            address, name = waiting.pop()
            bounds = layout.bounds_at(address)
            if (slot := layout.stub_slot(address)) in layout.imports:
                own = layout.functions_named(layout.imports[slot or 0])
                waiting += ((symbol.address, name) for symbol in own)
            elif bounds and bounds.start not in reached:
                if len(reached) > _MAX_FUNCTIONS or bounds.end - bounds.start > MAX_FUNCTION_SIZE:
                    return reached, name
                reached[bounds.start] = name
                code = image.read(bounds.start, bounds.end - bounds.start)
                for decoded in decoder_at(code, bounds.start):
                    if target := signed(decoded.near_branch_target):
                        if not bounds.start <= target < bounds.end:
                            waiting.append((target, name))
                    elif decoded.flow_control in _THROUGH_POINTER:
                        if imported := layout.imports.get(decoded.memory_displacement):
                            waiting += ((s.address, name) for s in layout.functions_named(imported))
                        elif not self._is_switch(decoded.ip):
                            through_pointer = through_pointer or name
        return reached, through_pointer

    def _invalidators(self) -> list[Symbol]:
        found = self._program.layout.functions_matching(_NAME_PARTS)
        return [s for s in found if _INVALIDATING_NAME.search(s.name)]

    def _is_switch(self, jump: int) -> bool:
        function = self._program.function_at(jump)
        return function is not None and jump in function.tables

    def _is_behind_a_pointer(self, function: Function) -> bool:
        program = self._program
        # Another file can take the address of what this one exports.
        if program.layout.symbols.exported(function.start, function.start + 1):
            return True
        seen, waiting = {function}, [function]
        while waiting:
            callee = waiting.pop()
            if len(seen) > _MAX_FUNCTIONS or program.is_taken(callee):
                return True
            waiting += set(callers := program.callers(callee)) - seen
            seen.update(callers)
        return False

    @cached_property
    def _holds_openssl(self) -> bool:
        return self._program.image.data.find(b"OPENSSL_ia32cap") >= 0
