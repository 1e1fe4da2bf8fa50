"""One ELF file that a traced process runs."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import iced_x86 as iced

from bento.binary.elf import Image, frames
from bento.binary.elf.notes import is_go_program
from bento.binary.flow import Flow, Function, Instruction, Program
from bento.binary.flow.layout import MAX_FUNCTION_SIZE
from bento.binary.isa import is_non_temporal
from bento.running.events import Frame, Gap
from bento.support.errors import BentoError

_CALL_LENGTH = 5
_SYSCALL = b"\x0f\x05"
_FRAME_BASES = {frames.RSP: 1, frames.RBP: 2}  # enum frame_base
# The opcodes of the non-temporal stores, after each kind of prefix that can introduce them.
_NON_TEMPORAL = [
    re.compile(prefix + rb"[\x2b\xc3\xe7][\x00-\xbf]", re.DOTALL)
    for prefix in (rb"\x0f", rb"\xc5.", rb"\xc4..", rb"\x62...")
]


class FrameRule(NamedTuple):
    """The caller's stack begins at `base` plus `size`. A zero base ends the call path."""

    base: int = 0
    size: int = 0
    saved_rbp: int = 0


def _leading_non_temporal(function: Function) -> Iterator[Instruction]:
    """The first of each straight run without a fence."""
    ways_in = function.entries | {i.target for i in function.instructions.values()}
    ways_in.update(*function.tables.values())
    is_covered = False
    for instruction in function.instructions.values():
        if instruction.address in ways_in or instruction.kind or instruction.flow is not Flow.NEXT:
            is_covered = False
        if not is_covered and is_non_temporal(instruction.decoded):
            is_covered = True
            yield instruction


class TracedFile:
    def __init__(self, image: Image, index: int) -> None:
        self.image = image
        self.index = index
        self.program = Program(image)
        self._frames = frames.CallFrames(image, self.program.layout.unwind)
        self._is_go = is_go_program(image)

    @cached_property
    def traced(self) -> list[Instruction]:
        """Its flushes and fences, and enough of its non-temporal stores to tell that one ran."""
        found = {site.address: site.instruction for site in self.program.sites}
        for function in filter(None, map(self.program.function_at, self._non_temporal_users())):
            found |= {store.address: store for store in _leading_non_temporal(function)}
        return list(found.values())

    def gaps(self) -> list[Gap]:
        if not (ranges := self.program.undecoded):
            return []
        start, end, reason = ranges[0]
        others = f", nor in {len(ranges) - 1} more ranges" if len(ranges) > 1 else ""
        message = f"no flush is seen in {start:#x}-{end:#x} ({reason}){others}"
        return [Gap("undecoded", f"{self.image.path}: {message}")]

    def _non_temporal_users(self) -> Iterator[int]:
        """The starts of functions, found without the cost of following their control flow."""
        layout, seen = self.program.layout, set()
        for span in self.image.code:
            code = self.image.read(span.start, span.end - span.start)
            for match in (match for pattern in _NON_TEMPORAL for match in pattern.finditer(code)):
                # Few matches are such an instruction, with or without a prefix before them.
                starts = range(max(match.start() - 2, 0), match.start() + 1)
                if not any(
                    is_non_temporal(iced.Decoder(64, code[at : at + 15]).decode()) for at in starts
                ):
                    continue
                bounds = layout.bounds_at(span.start + match.start())
                if bounds and bounds not in seen and bounds.end - bounds.start <= MAX_FUNCTION_SIZE:
                    seen.add(bounds)
                    body = self.image.read(bounds.start, bounds.end - bounds.start)
                    if any(map(is_non_temporal, iced.Decoder(64, body))):
                        yield bounds.start

    def bias_at(self, base: int) -> int:
        """What was added to its addresses, if its first byte lies at `base`."""
        first = self.image.loads[0]
        return base - (first.address - first.offset) if self.image.is_position_independent else 0

    def frames_at(self, address: int, is_caller: bool) -> tuple[list[Frame], FrameRule]:
        """What an address adds to a call path, and how to find the next caller."""
        found, record = [Frame(self.index, address % (1 << 64))], self.program.layout.record
        # A return address may be the first byte of another function.
        address -= is_caller
        moved = record.moved_at(address) if record else None
        if moved and moved.caller and record and record.format == 1:
            # Helpers that were inlined in that format have no return address on the stack.
            return [*found, Frame(self.index, moved.caller + _CALL_LENGTH)], FrameRule()
        try:
            if self._has_frame_pointer(address, is_caller):
                return found, FrameRule(_FRAME_BASES[frames.RBP], 16, -16)
            return found, self._frame_rule(moved.origin_of(address) if moved else address)
        except BentoError:
            return found, FrameRule()

    def _has_frame_pointer(self, address: int, is_caller: bool) -> bool:
        """Go has no unwind tables, but each function that calls another keeps a frame pointer.
        The stub of a system call does not, which leaves out one wrapper."""
        if not self._is_go or not (is_caller or self.image.read(address, 2) == _SYSCALL):
            return False
        entry, _ = self.program.layout.unwind.around(address)
        return entry is None or not entry.start <= address < entry.end

    def _frame_rule(self, address: int) -> FrameRule:
        ((_, row),) = self._frames.rows_in(address, address + 1)
        saved_rbp = row.saved.get(frames.RBP, 0)
        is_plain = row.saved.get(frames.RETURN_ADDRESS) == -8 and not row.expression
        if not (is_plain and isinstance(saved_rbp, int) and -(1 << 16) < saved_rbp <= 0):
            return FrameRule()
        base = _FRAME_BASES.get(row.register, 0) if 0 <= row.offset < 1 << 30 else 0
        return FrameRule(base, row.offset, saved_rbp)
