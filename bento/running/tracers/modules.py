"""One ELF file that a traced process runs."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

import iced_x86 as iced

from bento.binary.elf import Image
from bento.binary.flow import Flow, Function, Instruction, Program
from bento.binary.flow.layout import MAX_FUNCTION_SIZE
from bento.binary.isa import is_non_temporal
from bento.running.events import Gap
from bento.running.tracers.frames import AT_ENTRY, CallFrames, FrameRule
from bento.support.errors import BentoError

_CALL_LENGTH = 5
_INLINED_CALL = bytes.fromhex("488d6424f8")  # lea rsp, [rsp-8]
# The opcodes of the non-temporal stores, after each kind of prefix that can introduce them.
_NON_TEMPORAL = [
    re.compile(prefix + rb"[\x2b\xc3\xe7][\x00-\xbf]", re.DOTALL)
    for prefix in (rb"\x0f", rb"\xc5.", rb"\xc4..", rb"\x62...")
]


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


class Binary:
    def __init__(self, image: Image, index: int) -> None:
        self.image = image
        self.index = index
        self.program = Program(image)
        self._frames = CallFrames(image)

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

    def frame_rule(self, address: int) -> FrameRule:
        """Moved code keeps the stack as the original had it, even inside an inlined helper."""
        record = self.program.layout.record
        try:
            return self._frames.rule_at(record.origin_of(address) if record else address)
        except BentoError:
            return FrameRule()

    def innermost_frame(self, address: int) -> tuple[FrameRule, list[int]]:
        """The rule, and the return addresses that calls inlined by bento no longer push."""
        layout, rule = self.program.layout, self.frame_rule(address)
        moved = layout.record.moved_at(address) if layout.record else None
        if not (layout.record and moved):
            return rule, []
        # The record names only the outermost call. Copies of helpers nest as their calls did.
        runs = layout.record.moved
        first = last = bisect_left(runs, moved)
        while first and (
            0 < runs[first].caller == moved.caller or runs[first].origin == moved.origin
        ):
            first -= 1
        functions, returns, pushed = list[object](), list[int](), 0
        for run in runs[first : last + 1]:
            if (function := layout.bounds_at(run.origin)) in functions:
                depth = functions.index(function) + 1
                del functions[depth:], returns[depth:]
            else:
                functions.append(function)
                returns.append(pushed)
                pushed = 0
            code = self.image.read(run.start, min(run.size, address - run.start))
            if _INLINED_CALL in code:
                pushed = run.origin + code.rfind(_INLINED_CALL) + _CALL_LENGTH
        if pushed == moved.origin + _CALL_LENGTH:  # added on the way into a helper
            rule = AT_ENTRY
            returns.append(pushed)
        return rule, [returned for returned in reversed(returns) if returned]
