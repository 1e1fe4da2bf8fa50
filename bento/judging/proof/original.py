"""What the proof looks up in the original file: names, ways in, and whether flags are in use."""

import re
from collections.abc import Iterator
from functools import cache, cached_property

import numpy as np
from iced_x86 import Mnemonic, OpAccess, OpKind, Register, RflagsBits
from numpy.typing import NDArray

from bento.binary.elf import Image, Symbols, abi, frames
from bento.binary.elf.symbols import imports, relocations
from bento.binary.elf.unwind import UnwindTable
from bento.judging.proof.instructions import (
    INFO,
    NONE,
    RIP,
    RSP,
    Code,
    Flow,
    Instruction,
    Operand,
    sweep,
    whole,
)
from bento.judging.proof.state import Action, Memory

_STATUS = (
    RflagsBits.OF | RflagsBits.SF | RflagsBits.ZF | RflagsBits.AF | RflagsBits.CF | RflagsBits.PF
)
_R11 = 1 << 40
_SHIFTS = {getattr(Mnemonic, name) for name in "SHL SHR SAL SAR ROL ROR RCL RCR SHLD SHRD".split()}
_DEEP_FLUSH = re.compile(rb"pmem_deep_|pmem2_deep_flush|pmem_msync")
_GOES_ON = (Flow.NEXT, Flow.NOP, Flow.BRANCH, Flow.INDIRECT_CALL)
_DIRECT = (Flow.JUMP, Flow.BRANCH, Flow.CALL)
# `lea rsp, [rsp+8]` and `add rsp, 8`, with which a return thunk discards its own return address.
_DISCARDS = (bytes.fromhex("488d642408"), bytes.fromhex("4883c408"))
_POINTER_CALL = re.compile(rb"\xff(?=[\x10-\x14\x16\x17\x50-\x57\x90-\x97\xd0-\xd7])")
_RETPOLINE = re.compile(rb"[\x48\x4c]\x89[\x04\x0c\x14\x1c\x24\x2c\x34\x3c]\x24\xc3")
_MAX_SEARCHED_CODE = 16 << 20
_CHUNK = 1 << 20
_MAX_STEPS, _MAX_CALLS, _MAX_FUNCTION = 40_000, 10, 4 << 20
_SHORT_REACH, _PROLOGUE = 130, 32


class Original:
    def __init__(self, image: Image, known: dict[bytes, Instruction]) -> None:
        self.image = image
        self.code = Code(image, known, range(1 << 62))
        self.actions: dict[Instruction, Action | None] = {}
        self.memory = Memory(image)
        self.uses_return_address = cache(self._find_use_of_return_address)
        self._may_keep_r11 = cache(self._find_whether_r11_is_kept)
        self.sweep = cache(lambda within: sweep(image, within))
        self._symbols = Symbols(image)
        self._unwind = UnwindTable(image)
        self._frames = frames.CallFrames(image, self._unwind)
        self._imports = imports(image)
        self._dead: set[tuple[int, tuple[int, ...], range, int]] = set()

    def pointer(self, address: int) -> Operand | int | None:
        """The memory or register that holds the target of a call or a jump, through a stub too."""
        instruction = self.code[address]
        if instruction.flow is Flow.CALL:
            address = self.code.landing(address + instruction.distance)
            instruction = self.code[address]
            if instruction.flow is not Flow.INDIRECT_JUMP or not instruction.is_relative:
                return None
        if instruction.flow not in (Flow.INDIRECT_CALL, Flow.INDIRECT_JUMP):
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
        targets, sources = self._long_branches
        found = slice(targets.searchsorted(within.start), targets.searchsorted(within.stop))
        for source, target in zip(sources[found].tolist(), targets[found].tolist(), strict=True):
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

    def are_flags_dead(self, address: int, returns: tuple[int, ...], function: range) -> bool:
        return self._is_dead((address, returns, function, _STATUS))

    def is_r11_dead(self, address: int, returns: tuple[int, ...], function: range) -> bool:
        return self._is_dead((address, returns, function, _R11))

    def _is_dead(self, first: tuple[int, tuple[int, ...], range, int]) -> bool:
        """It takes the flags to carry nothing through a pointer, and r11 to be no argument."""
        seen, waiting = {first}, [first]
        while waiting:
            address, returns, function, needed = place = waiting.pop()
            if place in self._dead:
                continue
            read, overwritten = (_r11_use if needed == _R11 else _flag_use)(self.code[address])
            if read & needed or len(seen) > _MAX_STEPS or len(returns) > _MAX_CALLS:
                return False
            needed &= ~overwritten
            if needed == _R11 and self._goes_out_of_sight(address, returns, function):
                return False
            for onward in self._onward(address, returns, function, needed) if needed else ():
                if (place := (*onward, needed)) not in seen:
                    seen.add(place)
                    waiting.append(place)
        self._dead |= seen
        return True

    def _goes_out_of_sight(self, address: int, returns: tuple[int, ...], function: range) -> bool:
        instruction = self.code[address]
        if instruction.flow is Flow.RETURN:
            return not returns and self._may_keep_r11(function)
        is_store = instruction.mnemonic == Mnemonic.MOV and instruction.register(0) is None
        if is_store and instruction.memory == Operand(RSP):
            return self.code[address + instruction.length].flow is Flow.RETURN  # a retpoline
        return False

    def _find_whether_r11_is_kept(self, function: range) -> bool:
        """For a caller that knows the function and calls it through a register, as gcc may."""
        seen, waiting = {function.start}, [function.start]
        while waiting and len(seen) < _MAX_STEPS:
            instruction = self.code[address := waiting.pop()]
            flow, end = instruction.flow, address + instruction.length
            is_linked = flow in (Flow.INDIRECT_CALL, Flow.INDIRECT_JUMP) and instruction.is_relative
            if is_linked or _r11_use(instruction) == (0, _R11):
                return False
            onward = {address + instruction.distance} if flow in _DIRECT else set()
            if flow in (Flow.NEXT, Flow.NOP, Flow.BRANCH) or (
                flow in (Flow.CALL, Flow.INDIRECT_CALL)
                and end in (self.function_around(address) or ())
            ):
                onward.add(end)
            waiting += onward - seen
            seen |= onward
        return self._keeps_r11_across_pointers

    @cached_property
    def _keeps_r11_across_pointers(self) -> bool:
        """Whether any function reads r11 after a call through one, before it sets it or makes a
        direct call."""
        if sum(end - start for start, end in self.image.code) > _MAX_SEARCHED_CODE:
            return True
        callers: set[range | None] = set()
        for start, end in self.image.code:
            code = self.image.read(start, end - start)
            if _RETPOLINE.search(code):
                return True
            callers.update(
                self.function_around(start + m.start()) for m in _POINTER_CALL.finditer(code)
            )
        return any(self._reads_r11_after_a_pointer_call(each) for each in callers if each)

    def _reads_r11_after_a_pointer_call(self, function: range) -> bool:
        swept = {at: self.code[at] for at in self.sweep(function)}
        waiting = [
            at + i.length
            for at, i in swept.items()
            if i.flow is Flow.INDIRECT_CALL and not i.is_relative
        ]
        has_direct_calls, seen = any(i.flow is Flow.CALL for i in swept.values()), set()
        while waiting:
            if (at := waiting.pop()) in seen or at not in swept:
                continue
            seen.add(at)
            instruction = swept[at]
            reads, sets = _named_use_of_r11(instruction)
            if reads:
                return True
            if not sets and instruction.flow in _GOES_ON:
                waiting.append(at + instruction.length)
            if instruction.flow in (Flow.JUMP, Flow.BRANCH):
                waiting.append(at + instruction.distance)
            if instruction.flow is Flow.INDIRECT_JUMP and not has_direct_calls:
                waiting += (at + i.length for at, i in swept.items() if i.flow not in _GOES_ON)
        return False

    def _onward(
        self, address: int, returns: tuple[int, ...], function: range, needed: int
    ) -> Iterator[tuple[int, tuple[int, ...], range]]:
        instruction = self.code[address]
        flow, end = instruction.flow, address + instruction.length
        is_by_register = flow is Flow.INDIRECT_CALL and not instruction.is_relative
        if flow in (Flow.NEXT, Flow.NOP, Flow.BRANCH) or (is_by_register and needed == _R11):
            yield end, returns, function
        if flow in _DIRECT:
            first = self.code[address + instruction.distance]
            is_thunk = first.data in _DISCARDS or first.mnemonic == Mnemonic.POP
            deeper = (*returns, end) if flow is Flow.CALL and not is_thunk else returns
            yield address + instruction.distance, deeper, function
        elif flow is Flow.RETURN and returns:
            yield returns[-1], returns[:-1], function
        elif flow is Flow.RETURN:
            for source, _ in self.ways_into(function):
                caller, way = (
                    self.function_around(source) or range(source, source),
                    self.code[source],
                )
                if way.flow is Flow.CALL:
                    yield source + way.length, (), caller
                elif source not in function:
                    yield address, (), caller

    def _find_use_of_return_address(self, address: int) -> bool:
        """Only the callee's first instructions are looked at."""
        depth = 0
        for _ in range(_PROLOGUE):
            address = self.code.landing(address)
            instruction = self.code[address]
            decoded, operand = instruction.decoded, instruction.memory
            if instruction.flow is not Flow.NEXT:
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

    @cached_property
    def _long_branches(self) -> NDArray[np.int64]:
        code, parts = self.image.code, [np.empty((2, 0), np.int64)]
        for start, end in code:
            for first in range(start, end, _CHUNK):
                size = min(_CHUNK, end - first)
                data = self.image.read(first, size + 6).ljust(size + 6, b"\0")
                octets = np.frombuffer(data, np.uint8)
                is_conditional = (octets[:size] == 0x0F) & (octets[1 : size + 1] & 0xF0 == 0x80)
                places = np.flatnonzero((octets[:size] & 0xFE == 0xE8) | is_conditional)
                fields = places + 1 + is_conditional[places]
                targets = (
                    first + fields + 4 + np.ndarray(size + 3, "<i4", data, strides=(1,))[fields]
                )
                is_code = (targets >= code[0].start) & (targets < code[-1].end)
                parts.append(np.stack([targets[is_code], first + places[is_code]]))
        table = np.concatenate(parts, axis=1)
        return np.ascontiguousarray(table[:, np.argsort(table[0])])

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


def _flag_use(instruction: Instruction) -> tuple[int, int]:
    decoded = instruction.decoded
    if decoded.mnemonic in (Mnemonic.SYSCALL, Mnemonic.INT):
        return 0, 0
    is_counted = (
        decoded.mnemonic in _SHIFTS and decoded.op_kind(decoded.op_count - 1) == OpKind.REGISTER
    )
    may_keep = is_counted or decoded.has_rep_prefix or decoded.has_repne_prefix
    return decoded.rflags_read, 0 if may_keep else decoded.rflags_modified


def _r11_use(instruction: Instruction) -> tuple[int, int]:
    is_local_jump = instruction.flow is Flow.INDIRECT_JUMP and not instruction.is_relative
    is_tls_call = instruction.flow is Flow.INDIRECT_CALL and instruction.memory == Operand(0)
    if is_local_jump or is_tls_call or instruction.flow is Flow.INVALID:
        return _R11, 0
    return _named_use_of_r11(instruction)


def _named_use_of_r11(instruction: Instruction) -> tuple[int, int]:
    uses = [
        use for use in INFO.info(instruction.decoded).used_registers() if whole(use.register) == 11
    ]
    whole_forms = (Register.R11, Register.R11D)
    if any(use.access != OpAccess.WRITE or use.register not in whole_forms for use in uses):
        return _R11, 0
    return 0, _R11 * bool(uses)
