"""What the proof looks up in the original file: names, functions and the ways into them."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np
from iced_x86 import Decoder, Mnemonic

from bento.binary.elf import Image, Symbols, abi, frames
from bento.binary.elf.library_names import deep_flush_names, unnamed_deep_flush
from bento.binary.elf.symbols import imports, relocations
from bento.binary.elf.unwind import UnwindTable
from bento.binary.elf.words import Words, offset_table_address, relocated_pointers
from bento.judging.proof.addresses import Addresses
from bento.judging.proof.instructions import (
    NONE,
    RIP,
    RSP,
    Code,
    ControlFlow,
    DecodedInstruction,
    Operand,
    sweep,
)
from bento.judging.proof.state import Action, SymbolicMemory

ENDBR64 = bytes.fromhex("f30f1efa")
_MAX_FUNCTION = 4 << 20
_LONGEST, _PROLOGUE = 15, 32


class Original:
    def __init__(self, image: Image, known: dict[bytes, DecodedInstruction]) -> None:
        self.image = image
        self.code = Code(image, known, range(1 << 62))
        self.actions: dict[DecodedInstruction, Action | None] = {}
        self.memory = SymbolicMemory(image)
        self.uses_return_address = cache(self._find_use_of_return_address)
        self.sweep = cache(lambda within: sweep(image, within))
        self.targets = cache(lambda within: frozenset(self.sweep(within).values()))
        self.cases = cache(self._find_cases)
        self._is_all_code = cache(self._decodes_cleanly)
        self._starts_in = cache(self._find_starts)
        self.addresses = Addresses(image)
        self.symbols = Symbols(image)
        self.unwind = UnwindTable(image)
        self._frames = frames.CallFrames(image, self.unwind)
        self._imports = imports(image)

    def pointer(self, address: int) -> Operand | int | None:
        """The memory or register that holds the target of a call or a jump, through a stub too."""
        instruction = self.code[address]
        if instruction.flow is ControlFlow.CALL:
            address = self.code.landing(address + instruction.distance)
            instruction = self.code[address]
            if instruction.flow is not ControlFlow.INDIRECT_JUMP or not instruction.is_relative:
                return None
        if instruction.flow not in (ControlFlow.INDIRECT_CALL, ControlFlow.INDIRECT_JUMP):
            return None
        return instruction.memory.at(address) if instruction.memory else instruction.register(0)

    def imported(self, address: int) -> str:
        """The name of the outside function that an instruction calls or jumps to, if any."""
        pointer = self.pointer(address)
        is_fixed = isinstance(pointer, Operand) and pointer[:2] in ((RIP, NONE), (NONE, NONE))
        return (
            self._imports.get(pointer.displacement, "")
            if is_fixed and isinstance(pointer, Operand)
            else ""
        )

    def import_in(self, slot: int) -> str:
        return self._imports.get(slot, "")

    def callee_name(self, call: int) -> str:
        own = self.symbols.at(call + self.code[call].distance)
        return self.imported(call) or (own[0].name if own else "")

    @cached_property
    def links_libpmem(self) -> bool:
        names = self.image.needed + self.image.dynamic_strings(abi.DT_SONAME)
        return any(re.search(r"(^|/)libpmem\.so", name) for name in names)

    @cached_property
    def deep_flushes(self) -> dict[int, str]:
        """The functions that must keep their flushes when caches are persistent."""
        return deep_flush_names(self.symbols)

    @cached_property
    def hidden_deep_flush(self) -> str | None:
        """One that the file holds, and that has lost the name which tells where it is."""
        return unnamed_deep_flush(self.image, self.symbols)

    def function_around(self, address: int) -> range | None:
        entry, _ = self.unwind.around(address)
        if entry and entry.start <= address < entry.end <= entry.start + _MAX_FUNCTION:
            return range(entry.start, entry.end)
        symbol = self.symbols.containing(address)
        is_usable = symbol and symbol.size <= _MAX_FUNCTION
        return range(symbol.address, symbol.address + symbol.size) if symbol and is_usable else None

    def bounds(self, address: int) -> range | None:
        """The function around an address. Where no table tells, calls and symbols divide code."""
        if function := self.function_around(address):
            return function
        if not (gap := self._gap_around(address)):
            return None
        starts = self._starts_in(gap)
        index = bisect_right(starts, address)
        function = range(starts[index - 1], starts[index])
        return function if len(function) <= _MAX_FUNCTION else None

    def body(self, start: int) -> int:
        return start + len(ENDBR64) * (self.code[start].data == ENDBR64)

    def has_empty_frame(self, start: int) -> bool:
        """A function's cold part mostly starts in a frame that is already in use."""
        ((_, row),) = self._frames.rows_in(start, start + 1)
        return (row.register, row.offset) == (frames.RSP, 8)

    @cached_property
    def loader_entries(self) -> set[int]:
        """With the functions, such as `main`, that the entry point hands to its first call."""
        image, address = self.image, self.image.header.entry
        found = {address, image.dynamic_value(abi.DT_INIT), image.dynamic_value(abi.DT_FINI)}
        for at, instruction in self.code.run(address, _PROLOGUE) if image.is_code(address) else ():
            if instruction.flow not in (ControlFlow.NEXT, ControlFlow.NOP):
                break
            found.update(self._operands(at))
        return set(filter(image.is_code, found))

    def ways_into(self, within: range, *, is_sure: bool = False) -> Iterator[tuple[int, int]]:
        """The source and target of each direct call or jump that leads into a range. Bytes among
        data count too, unless it `is_sure`."""
        for place, target in self.addresses.branches_into(within):
            stretch = self._stretch_around(place)
            swept = self.sweep(stretch) if stretch else {}
            # Prefixes may come before the opcode.
            source = next((at for at in range(place, place - _LONGEST, -1) if at in swept), place)
            if swept.get(source) == target:
                yield source, target
            elif not (is_sure or (stretch and self._is_all_code(stretch))):
                yield place, target

    def takes(self, place: int, address: int) -> bool | None:
        """Whether the instruction around `place` has `address` as an operand; None among data."""
        if not (stretch := self._stretch_around(place)):
            return None
        swept = self.sweep(stretch)
        start = next((at for at in range(place, place - _LONGEST, -1) if at in swept), place)
        return address in self._operands(start) or (False if self._is_all_code(stretch) else None)

    def is_relocated(self, within: range) -> bool:
        first, last = self._relocated.searchsorted([within.start, within.stop])
        return bool(first < last)

    @cached_property
    def _relocated(self) -> Words:
        return np.sort(relocations(self.image)["at"])

    def stored_pointers(self, within: range) -> list[int]:
        """The addresses in a range that relocations or writable data hold."""
        pointers = self._stored_pointers
        found = pointers[pointers.searchsorted(within.start) : pointers.searchsorted(within.stop)]
        return list(found.tolist())

    def _find_use_of_return_address(self, address: int) -> bool:
        """Only the callee's first instructions are looked at."""
        depth = 0
        for _ in range(_PROLOGUE):
            address = self.code.landing(address)
            instruction = self.code[address]
            decoded, operand = instruction.decoded, instruction.memory
            if instruction.flow is not ControlFlow.NEXT:
                break
            if decoded.mnemonic == Mnemonic.POP and depth == 0:
                return True
            if operand and operand[:2] == (RSP, NONE) and 0 <= operand.displacement - depth < 8:
                if decoded.mnemonic != Mnemonic.LEA and not decoded.has_lock_prefix:
                    return True
            if instruction.register(0) == RSP:
                break
            depth, address = depth - decoded.stack_pointer_increment, address + instruction.length
        return False

    def _find_cases(self, function: range) -> set[int]:
        """Where its switches may go: the entries of each table that it names."""
        named = {address for at in self.sweep(function) for address in self._operands(at)}
        tables = (a for a in named if self.image.is_read_only(a) and not self.image.is_code(a))
        found = {to for a in tables for part in self.addresses.cases(a) for to in part.tolist()}
        return {to for to in found if (home := self.bounds(to)) and to in self.sweep(home)}

    def _operands(self, address: int) -> list[int]:
        instruction = self.code[address]
        found = [value for n in range(3) if (value := instruction.immediate(n)) is not None]
        if found and instruction.length == 10:  # movabs
            found.append(found[0] + offset_table_address(self.image))
        return found + ([instruction.memory.at(address).displacement] if instruction.memory else [])

    def _stretch_around(self, address: int) -> range | None:
        """A range that can be decoded from its start."""
        stretch = self.function_around(address) or self._gap_around(address)
        return stretch if stretch and len(stretch) <= _MAX_FUNCTION else None

    def _gap_around(self, address: int) -> range | None:
        span = next((span for span in self.image.code if span.start <= address < span.end), None)
        if span is None:
            return None
        entry, following = self.unwind.around(address)
        starts, ends = self.symbols.function_ranges
        index = int(starts.searchsorted(address, "right"))
        lows = [span.start, entry.end if entry else 0, int(ends[index - 1]) if index else 0]
        highs = [span.end, following or span.end, *starts[index : index + 1].tolist()]
        return range(max(lows), min(highs)) if max(lows) <= address else None

    def _find_starts(self, gap: range) -> list[int]:
        starts = {s.address for s in self.symbols.between(gap.start, gap.stop) if s.is_function}
        starts.update(address for address in self.loader_entries if address in gap)
        ways = self.ways_into(gap, is_sure=True)
        starts.update(to for at, to in ways if self.code[at].flow is ControlFlow.CALL)
        return sorted({gap.start, *starts, gap.stop})

    def _decodes_cleanly(self, stretch: range) -> bool:
        """Data among code shows as invalid instructions, zeros, or branches out of step."""
        swept = self.sweep(stretch)
        return not _holds_data(self.image.read(stretch.start, len(stretch))) and all(
            target in swept for target in swept.values() if target in stretch
        )

    @cached_property
    def _stored_pointers(self) -> Words:
        image = self.image
        found = [relocated_pointers(image)[0]]
        for load in () if image.is_position_independent else image.loads:
            if load.flags & abi.PF_W and load.file_size >= 16:
                skip = -load.address % 8
                found.append(
                    np.frombuffer(
                        image.data, "<i8", (load.file_size - skip) // 8, load.offset + skip
                    )
                )
        low, high = image.code[0].start, image.code[-1].end
        return np.unique(
            np.concatenate([words[(words >= low) & (words < high)] for words in found])
        )


def _holds_data(data: bytes) -> bool:
    return any(not each or data.startswith(b"\0\0", each.ip) for each in Decoder(64, data))
