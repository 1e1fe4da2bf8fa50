"""The functions that call through a pointer."""

import re
from collections.abc import Iterator

import iced_x86 as iced

from bento.binary.flow import Program
from bento.binary.flow.instructions import decoder_at
from bento.binary.flow.layout import MAX_FUNCTION_SIZE

_MAX_SEARCHED_CODE = 8 << 20
_POINTER_CALL = re.compile(rb"\xff[\x10-\x17\x50-\x57\x90-\x97\xd0-\xd7]")


def is_searchable(program: Program) -> bool:
    return sum(end - start for start, end in program.image.code) <= _MAX_SEARCHED_CODE


def pointer_callers(program: Program) -> Iterator[list[iced.Instruction]]:
    """The instructions of each, as a linear sweep finds them."""
    image = program.image
    found = dict.fromkeys(
        program.layout.bounds_at(start + match.start())
        for start, end in image.code
        for match in _POINTER_CALL.finditer(image.read(start, end - start))
    )
    for bounds in filter(None, found):
        if bounds.end - bounds.start <= MAX_FUNCTION_SIZE and bounds.starts_with_code:
            code = list(
                decoder_at(image.read(bounds.start, bounds.end - bounds.start), bounds.start)
            )
            if any(decoded.is_call_near_indirect for decoded in code):
                yield code
