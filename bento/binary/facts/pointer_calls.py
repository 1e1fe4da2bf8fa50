"""The functions that call through a pointer."""

import re
from collections.abc import Iterator

import iced_x86 as iced

from bento.binary.elf import Span
from bento.binary.flow import Program
from bento.binary.flow.instructions import decoder_at
from bento.binary.flow.layout import MAX_FUNCTION_SIZE

_MAX_SEARCHED_CODE = 8 << 20
_POINTER_CALL = re.compile(rb"\xff[\x10-\x17\x50-\x57\x90-\x97\xd0-\xd7]")


def is_searchable(program: Program) -> bool:
    return sum(end - start for start, end in program.image.code) <= _MAX_SEARCHED_CODE


def own_code(program: Program) -> list[Span]:
    """All code but a C library's that is linked in, whose pointers lead to no flush helper. Linkers
    put it last, from about the function that starts `main`."""
    image, (main, library) = program.image, program.layout.start_up
    if not main or not library or image.needed or main > library:
        return list(image.code)
    if any(site.kind.is_flush and site.address > library for site in program.sites):
        return list(image.code)
    return [Span(start, min(end, library)) for start, end in image.code if start < library]


def pointer_callers(program: Program) -> Iterator[list[iced.Instruction]]:
    """The instructions of each, as a linear sweep finds them."""
    image = program.image
    found = dict.fromkeys(
        program.layout.bounds_at(start + match.start())
        for start, end in own_code(program)
        for match in _POINTER_CALL.finditer(image.read(start, end - start))
    )
    for bounds in filter(None, found):
        if bounds.end - bounds.start <= MAX_FUNCTION_SIZE and bounds.starts_with_code:
            code = list(
                decoder_at(image.read(bounds.start, bounds.end - bounds.start), bounds.start)
            )
            if any(decoded.is_call_near_indirect for decoded in code):
                yield code
