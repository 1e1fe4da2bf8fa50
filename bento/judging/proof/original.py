"""What the proof looks up in the original file: names, functions and the ways into them."""

import re
from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np
from iced_x86 import Mnemonic
from numpy.typing import NDArray

from bento.binary.elf import Image, Symbols, abi, frames
from bento.binary.elf.symbols import imports, relocations
from bento.binary.elf.unwind import UnwindTable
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

_DEEP_FLUSH = re.compile(rb"pmem_deep_|pmem2_deep_flush|pmem_msync")
_CHUNK, _STRETCH = 1 << 18, 1 << 26
_MAX_FUNCTION, _FARTHEST = 4 << 20, 1 << 32
_SHORT_REACH, _PROLOGUE = 130, 32


class Original:
    def __init__(self, image: Image, known: dict[bytes, DecodedInstruction]) -> None:
        self.image = image
        self.code = Code(image, known, range(1 << 62))
        self.actions: dict[DecodedInstruction, Action | None] = {}
        self.memory = SymbolicMemory(image)
        self.uses_return_address = cache(self._find_use_of_return_address)
        self.sweep = cache(lambda within: sweep(image, within))
        self._symbols = Symbols(image)
        self._unwind = UnwindTable(image)
        self._frames = frames.CallFrames(image, self._unwind)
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

    def callee_name(self, call: int) -> str:
        own = self._symbols.at(call + self.code[call].distance)
        return self.imported(call) or (own[0].name if own else "")

    @cached_property
    def links_libpmem(self) -> bool:
        names = self.image.needed + self.image.dynamic_strings(abi.DT_SONAME)
        return any(re.search(r"(^|/)libpmem\.so", name) for name in names)

    @cached_property
    def deep_flushes(self) -> dict[int, str]:
        """The functions that must keep their flushes when caches are persistent."""
        return {
            symbol.address: symbol.name
            for symbol in self._symbols.matching(_DEEP_FLUSH)
            if symbol.is_function and _DEEP_FLUSH.match(symbol.name.encode())
            if "." not in symbol.name
        }

    @cached_property
    def hides_deep_flushes(self) -> bool:
        """It holds libpmem's code, and has lost the names that tell which functions those are."""
        is_stripped = self.image.section(".symtab") is None and not self.deep_flushes
        return (
            is_stripped
            and not self.links_libpmem
            and self.image.data.find(b"PMEM_NO_GENERIC_MEMCPY\0") >= 0
        )

    def function_around(self, address: int) -> range | None:
        entry, _ = self._unwind.around(address)
        if entry and entry.start <= address < entry.end <= entry.start + _MAX_FUNCTION:
            return range(entry.start, entry.end)
        symbol = self._symbols.containing(address)
        is_usable = symbol and symbol.size <= _MAX_FUNCTION
        return range(symbol.address, symbol.address + symbol.size) if symbol and is_usable else None

    def is_called_at(self, start: int) -> bool:
        """A function's cold part starts in a frame that is already in use."""
        ((_, row),) = self._frames.rows_in(start, start + 1)
        return (row.register, row.offset) == (frames.RSP, 8)

    def ways_into(self, within: range) -> Iterator[tuple[int, int]]:
        """The source and target of each direct call or jump that leads into a range."""
        for source, target in self._long_branches_into(within):
            function = self.function_around(source)
            swept = self.sweep(function) if function else {source: target}
            if target in (swept.get(source), swept.get(source - 1)):
                yield source, target
        for edge in (within.start - _SHORT_REACH, within.start - 1, within.stop + _SHORT_REACH):
            if function := self.function_around(edge):
                yield from ((at, to) for at, to in self.sweep(function).items() if to in within)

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

    def _long_branches_into(self, within: range) -> Iterator[tuple[int, int]]:
        for base, keys in self._long_branches.items():
            if abs(within.start - base) < _FARTHEST:
                low, high = ((edge - base) * _STRETCH for edge in (within.start, within.stop))
                for key in keys[keys.searchsorted(low) : keys.searchsorted(high)].tolist():
                    yield base + key % _STRETCH, base + key // _STRETCH

    @cached_property
    def _long_branches(self) -> dict[int, NDArray[np.int64]]:
        """For each stretch of code, sorted words that pack a target and its source, as offsets."""
        stretches = {}
        for start, end in self.image.code:
            for base in range(start, end, _STRETCH):
                offsets = range(0, min(_STRETCH, end - base), _CHUNK)
                keys = np.concatenate([self._search_chunk(base, at, end) for at in offsets])
                keys.sort()
                stretches[base] = keys
        return stretches

    def _search_chunk(self, base: int, offset: int, end: int) -> NDArray[np.int64]:
        code, size = self.image.code, min(_CHUNK, end - base - offset)
        data = self.image.read(base + offset, size + 6).ljust(size + 6, b"\0")
        octets = np.frombuffer(data, np.uint8)
        is_conditional = (octets[:size] == 0x0F) & (octets[1 : size + 1] & 0xF0 == 0x80)
        places = np.flatnonzero((octets[:size] & 0xFE == 0xE8) | is_conditional)
        fields = places + 1 + is_conditional[places]
        targets = offset + fields + 4 + np.ndarray(size + 3, "<i4", data, strides=(1,))[fields]
        is_code = (targets >= code[0].start - base) & (targets < code[-1].end - base)
        keys: NDArray[np.int64] = (targets * _STRETCH + offset + places)[is_code]
        return keys

    @cached_property
    def _stored_pointers(self) -> NDArray[np.int64]:
        image = self.image
        found = [relocations(image)["addend"]]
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
