"""Where functions start and end, and which references to them are real."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

from iced_x86 import Code, FlowControl, Mnemonic, Register

from bento.binary.elf import Image, Span, Symbol, Symbols, abi, read_record
from bento.binary.elf.notes import probe_points
from bento.binary.elf.symbols import imports, relocations
from bento.binary.elf.unwind import FrameEntry, UnwindTable
from bento.binary.elf.words import offset_table_address
from bento.binary.flow.instructions import (
    ENDBR64,
    IMMEDIATES,
    Flow,
    Sweep,
    decode_one,
    decoder_at,
    signed,
    sweep,
)
from bento.binary.flow.references import CALL, JUMP, LEA, Reference, References

MAX_FUNCTION_SIZE = 2 << 20
SPLIT_OFF = re.compile(r"\.(cold|warm|eh|__part)(\.|$)")
_FRAME_SET_UP = b"\x55\x48\x89\xe5"
_SMALL_FUNCTION = 256
_SHORT_REACH = 130
_SHORT_JUMP = re.compile(rb"[\x70-\x7f\xe0-\xe3\xeb](?=.)", re.DOTALL)
_ENDS_PROCESS = frozenset(
    "abort exit _exit _Exit quick_exit __assert_fail __stack_chk_fail __stack_chk_fail_local "
    "__chk_fail _ZSt9terminatev".split()
)
_UNWINDS = re.compile(
    r"__cxa_(re)?throw|_Unwind_Resume|_ZSt\d+__throw_\w+|(_|sig)?longjmp|__longjmp_chk|pthread_exit"
)


class Bounds(NamedTuple):
    start: int
    end: int
    starts_with_code: bool = True
    frame: FrameEntry | None = None
    is_moved_code: bool = False


class Layout:
    def __init__(self, image: Image) -> None:
        self.image = image
        self.symbols = Symbols(image)
        self.unwind = UnwindTable(image)
        self.references = References(image)
        self.record = read_record(image)
        self.sweep = cache(self._sweep)
        self.is_called = cache(self._is_called)
        self.never_returns = cache(self._never_returns)
        self.callee_name = cache(self._callee_name)
        self._library_name = cache(self._name_in_library)
        self._starts_in_gap = cache(self._find_starts_in_gap)

    @cached_property
    def imports(self) -> dict[int, str]:
        return imports(self.image)

    def functions_matching(self, part: re.Pattern[bytes]) -> list[Symbol]:
        """The function symbols whose names hold a match, found without decoding every name."""
        return [symbol for symbol in self.symbols.matching(part) if symbol.is_function]

    def functions_named(self, name: str) -> list[Symbol]:
        return self._exports.get(name, [])

    @cached_property
    def _exports(self) -> dict[str, list[Symbol]]:
        """The file's own functions that it may call through its linkage table."""
        found: dict[str, list[Symbol]] = {}
        table = self.image.dynamic_value(abi.DT_SYMTAB)
        for slot, _, index, _ in relocations(self.image).tolist():
            if index and slot in self.imports:
                entry = self.image.read(table + index * abi.SYMBOL.size, abi.SYMBOL.size)
                address = int.from_bytes(entry[8:16], "little")
                found[self.imports[slot]] = self.symbols.at(address)[:1] if address else []
        return found

    def fixed_bytes(self, start: int, end: int) -> set[int]:
        """The code bytes in a range that the dynamic linker or a debugger's probe may write."""
        places = self._fixed_bytes
        return set(places[bisect_left(places, start) : bisect_left(places, end)])

    @cached_property
    def _fixed_bytes(self) -> list[int]:
        places, found = relocations(self.image)["at"], probe_points(self.image)
        for span in self.image.code:
            found.update(places[(places >= span.start) & (places < span.end)].tolist())
        return sorted(found)

    def bounds_at(self, address: int) -> Bounds | None:
        """The function around an address; None outside code."""
        bounds = self._described_bounds(address)
        if bounds is None or bounds.starts_with_code:
            return bounds
        starts = self._starts_in_gap(bounds)
        index = bisect_right(starts, address)
        end = starts[index] if index < len(starts) else bounds.end
        return Bounds(starts[index - 1], end) if index else bounds._replace(end=end)

    def is_real(self, reference: Reference) -> bool | None:
        """Whether an instruction starts at the reference's source; None if that is unsure."""
        bounds = self._described_bounds(reference.source)
        if bounds is None or bounds.end - bounds.start > MAX_FUNCTION_SIZE:
            return None
        swept = self.sweep(bounds)
        if reference.source in swept.boundaries:
            return True
        # One prefix, such as `bnd` or `addr32`, may come before the opcode.
        if (reference.source - 1, reference.target) in swept.branches:
            return True
        return False if swept.is_clean else None

    def _is_called(self, address: int) -> bool:
        """Whether code gets here as a function does, and not as the cold part of another."""
        names = [symbol.name for symbol in self.symbols.at(address) if symbol.is_function]
        if names:
            return not any(map(SPLIT_OFF.search, names))
        # Only a function starts by saving the frame pointer.
        if self.image.read(address, 8).removeprefix(ENDBR64).startswith(_FRAME_SET_UP):
            return True
        return bool(self.references.from_data(address, address + 1)) or any(
            reference.kind in (CALL, LEA) and self.is_real(reference)
            for reference in self.references.from_code(address, address + 1)
        )

    def short_jumps_into(self, start: int, end: int) -> dict[int, list[int]]:
        """The sources of each target."""
        found: dict[int, list[int]] = {}
        for jump in filter(self.is_real, self.possible_short_jumps(start, end)):
            found.setdefault(jump.target, []).append(jump.source)
        return found

    def possible_short_jumps(self, start: int, end: int) -> Iterator[Reference]:
        """From outside the range. Such bytes are too common to index, but always close by."""
        segment = self.image.segment_at(start)
        lowest = segment.address if segment and not self.image.overlays else 0
        for low, high in ((max(start - _SHORT_REACH, lowest), start), (end, end + _SHORT_REACH)):
            data = self.image.read(low, high - low)
            for match in _SHORT_JUMP.finditer(data):
                source = low + match.start()
                target = source + 2 + (data[match.end()] ^ 0x80) - 0x80
                if start <= target < end and self.image.is_code(source):
                    yield Reference(target, source, JUMP)

    def holds_operand(self, place: int, address: int) -> bool | None:
        """Whether the instruction around `place` takes `address`; None if it may be data."""
        bounds = self._described_bounds(place)
        if bounds is None or bounds.end - bounds.start > MAX_FUNCTION_SIZE:
            return None
        swept = self.sweep(bounds)
        start = next((a for a in range(place, place - 15, -1) if a in swept.boundaries), place)
        decoded = decode_one(self.image.read(start, 15), start).decoded
        kinds = enumerate(map(decoded.op_kind, range(decoded.op_count)))
        named = [signed(decoded.immediate(n)) for n, kind in kinds if kind in IMMEDIATES]
        if decoded.code == Code.MOV_R64_IMM64:
            named.append(named[0] + offset_table_address(self.image))
        if address in named or address == decoded.memory_displacement:
            return True
        return False if swept.is_clean else None

    def is_referenced(self, start: int, end: int) -> bool:
        return bool(
            self.symbols.between(start, end)
            or self.references.from_data(start, end)
            or self.short_jumps_into(start, end)
            or any(self.is_real(r) is not False for r in self.references.from_code(start, end))
        )

    def _never_returns(self, callee: int) -> bool:
        if self.ends_process(callee) or _UNWINDS.fullmatch(self._library_name(callee)):
            return True
        return self._has_no_way_out(callee)

    def _has_no_way_out(self, callee: int) -> bool:
        """A small compiled function with no return and no jump out, such as `die`."""
        frame, _ = self.unwind.around(callee)
        if frame is None or frame.start != callee or not 0 < frame.end - callee <= _SMALL_FUNCTION:
            return False
        decoded = list(decoder_at(self.image.read(callee, frame.end - callee), callee))
        if not decoded or decoded[-1].mnemonic != Mnemonic.CALL:
            return False
        return all(
            d.flow_control in (FlowControl.NEXT, FlowControl.CALL, FlowControl.INDIRECT_CALL)
            or callee <= d.near_branch_target < frame.end
            for d in decoded
        )

    def ends_process(self, callee: int) -> bool:
        return self._library_name(callee) in _ENDS_PROCESS

    def _name_in_library(self, callee: int) -> str:
        """A program's own function may have a library function's name, and return."""
        bounds = self._described_bounds(callee) if self.symbols.at(callee) else None
        if bounds and bounds.starts_with_code and bounds.end - callee <= MAX_FUNCTION_SIZE:
            code = decoder_at(self.image.read(callee, bounds.end - callee), callee)
            if any(decoded.flow_control == FlowControl.RETURN for decoded in code):
                return ""
        return self.callee_name(callee) or ""

    def _callee_name(self, address: int) -> str | None:
        """A function's symbol, or the import that its stub in the linkage table jumps to."""
        if symbols := self.symbols.at(address):
            return symbols[0].name
        return self.imports.get(self.stub_slot(address) or 0)

    def stub_slot(self, address: int) -> int | None:
        """The slot through which a stub in the linkage table jumps."""
        stub = decode_one(self.image.read(address, 15), address)
        if stub.decoded.code == Code.ENDBR64:
            stub = decode_one(self.image.read(stub.end, 15), stub.end)
        return stub.rip_target if stub.flow is Flow.COMPUTED_JUMP else None

    def _sweep(self, bounds: Bounds) -> Sweep:
        return sweep(self.image.read(bounds.start, bounds.end - bounds.start), bounds.start)

    @cached_property
    def _moved_blocks(self) -> list[Span]:
        if self.record and self.record.functions:
            pieces = (function.code for function in self.record.functions)
            return sorted(Span(start, start + size) for start, size in pieces)
        blocks: list[Span] = []
        for run in self.record.moved if self.record else []:
            start = blocks.pop().start if blocks and blocks[-1].end == run.start else run.start
            blocks.append(Span(start, run.start + run.size))
        return blocks

    def _described_bounds(self, address: int) -> Bounds | None:
        bounds = self._bounds_in_tables(address)
        if bounds is None or self.record is None or self.record.functions:
            return bounds
        # In format 1, a patched function may have grown into its padding.
        owner = self._bounds_in_tables(bounds.start - 1) if bounds.is_moved_code else bounds
        if owner is not None and owner.starts_with_code and not owner.is_moved_code:
            growth = self._bounds_in_tables(owner.end)
            if growth is not None and growth.is_moved_code:
                if owner.start <= self.record.origin_of(owner.end) < owner.end:
                    return owner._replace(end=growth.end)
        return bounds

    def _bounds_in_tables(self, address: int) -> Bounds | None:
        """What the tables say; where they are silent, the whole gap between two functions."""
        if not self.image.is_code(address):
            return None
        blocks, code = self._moved_blocks, self.image.code
        block = bisect_right(blocks, address, key=lambda span: span.start)
        is_moved = block and address < blocks[block - 1].end
        if is_moved and self.record and self.record.functions:
            return Bounds(*blocks[block - 1], is_moved_code=True)
        low, high = code[bisect_right(code, address, key=lambda span: span.start) - 1]
        frame, next_frame = self.unwind.around(address)
        if frame and frame.start <= address < frame.end:
            return Bounds(max(frame.start, low), min(frame.end, high), frame=frame)
        low = max(low, min(frame.end, address)) if frame else low
        high = high if next_frame is None else min(high, next_frame)
        starts, ends = self.symbols.function_ranges
        index = int(starts.searchsorted(address, "right"))
        if index and address < ends[index - 1]:
            start = int(starts[index - 1])
            return Bounds(max(start, low), min(int(ends[index - 1]), high), start >= low)
        low = max(low, int(ends[index - 1])) if index else low
        high = min(high, int(starts[index])) if index < len(starts) else high
        if is_moved:
            return Bounds(*blocks[block - 1], is_moved_code=True)
        low = max(low, blocks[block - 1].end) if block else low
        high = min(high, blocks[block].start) if block < len(blocks) else high
        return Bounds(low, high, starts_with_code=False)

    def _find_starts_in_gap(self, gap: Bounds) -> list[int]:
        """Only what is certainly code: a label or a pointer could as well name a table."""
        starts = {s.address for s in self.symbols.between(gap.start, gap.end) if s.is_function}
        starts |= {a for a in self.loader_entries if gap.start <= a < gap.end}
        for reference in self.references.from_code(gap.start, gap.end):
            if reference.kind == CALL and reference.target not in starts:
                if self.is_real(reference):
                    starts.add(reference.target)
        return sorted(starts)

    @cached_property
    def loader_entries(self) -> set[int]:
        image = self.image
        entries = {image.dynamic_value(abi.DT_INIT), image.dynamic_value(abi.DT_FINI)}
        return {*entries, image.header.entry, self.start_up[0] or 0} - {0}

    @cached_property
    def start_up(self) -> tuple[int | None, int | None]:
        """`main`, and the C library's function that the entry point calls with it in rdi."""
        image, address, argument = self.image, self.image.header.entry, None
        for _ in range(16 if image.is_code(address) else 0):
            instruction = decode_one(image.read(address, 15), address)
            decoded, address = instruction.decoded, instruction.end
            if instruction.flow is not Flow.NEXT:
                is_start_up = decode_one(image.read(address, 15), address).data == b"\xf4"
                return (argument, instruction.target) if is_start_up else (None, None)
            if decoded.op0_register in (Register.RDI, Register.EDI):
                is_constant = decoded.code in (Code.MOV_R32_IMM32, Code.MOV_RM64_IMM32)
                argument = decoded.immediate(1) if is_constant else None
                argument = instruction.rip_target if decoded.code == Code.LEA_R64_M else argument
        return None, None
