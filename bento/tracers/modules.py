"""One ELF file that a traced process runs."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property

import iced_x86 as iced

from bento.elf import Image
from bento.flow import Program
from bento.flow.layout import MAX_FUNCTION_SIZE
from bento.support.errors import BentoError
from bento.tracers.frames import CallFrames, FrameRule
from bento.tracers.instructions import is_non_temporal

_CALL_LENGTH = 5
# The opcodes of the non-temporal stores, after each kind of prefix that can introduce them.
_NON_TEMPORAL = [
    re.compile(prefix + rb"[\x2b\xc3\xe7][\x00-\xbf]", re.DOTALL)
    for prefix in (rb"\x0f", rb"\xc5.", rb"\xc4..", rb"\x62...")
]


class Binary:
    def __init__(self, image: Image, index: int) -> None:
        self.image = image
        self.index = index
        self.program = Program(image)
        self._frames = CallFrames(image)

    @cached_property
    def traced(self) -> list[iced.Instruction]:
        """Its flushes, fences and non-temporal stores."""
        found = {site.address: site.instruction.decoded for site in self.program.sites}
        for decoded in self.search(_NON_TEMPORAL, is_non_temporal):
            found[decoded.ip] = decoded
        return list(found.values())

    def search(
        self, patterns: list[re.Pattern[bytes]], is_wanted: Callable[[iced.Instruction], bool]
    ) -> Iterator[iced.Instruction]:
        """The wanted instructions of each function in which one of the patterns occurs."""
        for start in sorted(set(self._suspects(patterns, is_wanted))):
            if function := self.program.function_at(start):
                decoded = (instruction.decoded for instruction in function.instructions.values())
                yield from filter(is_wanted, decoded)

    def _suspects(
        self, patterns: list[re.Pattern[bytes]], is_wanted: Callable[[iced.Instruction], bool]
    ) -> Iterator[int]:
        layout, seen = self.program.layout, set()
        for span in self.image.code:
            code = self.image.read(span.start, span.end - span.start)
            for match in (match for pattern in patterns for match in pattern.finditer(code)):
                # Few matches are the wanted instruction, with or without a prefix before them.
                starts = range(max(match.start() - 2, 0), match.start() + 1)
                if not any(
                    is_wanted(iced.Decoder(64, code[at : at + 15]).decode()) for at in starts
                ):
                    continue
                bounds = layout.bounds_at(span.start + match.start())
                if bounds and bounds not in seen and bounds.end - bounds.start <= MAX_FUNCTION_SIZE:
                    seen.add(bounds)
                    body = self.image.read(bounds.start, bounds.end - bounds.start)
                    if any(map(is_wanted, iced.Decoder(64, body))):
                        yield bounds.start

    def frame_at(self, address: int) -> tuple[FrameRule, int | None]:
        """The rule at an instruction, and the return address of a call inlined there by bento."""
        record = self.program.layout.record
        moved = record.moved_at(address) if record else None
        try:
            rule = self._frames.rule_at(address)
            if record is None or moved is None:
                return rule, None
            origin = moved.caller or record.origin_of(address)
            if not rule.base:
                rule = self._frames.rule_at(origin)
            return rule, moved.caller + _CALL_LENGTH if moved.caller else None
        except BentoError:
            return FrameRule(), None
