"""Before-and-after listings, for `--diff` and `--dump-after`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import capstone

from bento.binary.elf import demangle
from bento.binary.flow import Function
from bento.rewriting.backends.assembler import assemble
from bento.rewriting.backends.emitter import Addresses, Emitter
from bento.rewriting.backends.placed import Placed
from bento.rewriting.output import Piece
from bento.rewriting.rules.draft import Draft

Listing = list[tuple[int, str]]
_RIP_RELATIVE = re.compile(r"\[rip(?: ([+-]) (\w+))?\]")


class Change(NamedTuple):
    """One function's original instructions and its new code, as (address, text) listings."""

    function: str
    before: Listing
    after: Listing


def change_of(placed: Placed) -> Change:
    function = placed.plan.function
    return Change(demangle(function.name), _original(function), _annotated(placed.piece))


def change_so_far(draft: Draft) -> Change:
    """The copy is laid out at the function's own address, since it has none yet."""
    function, items = draft.graph.function, Emitter(draft, Addresses.IMMEDIATE).emit()
    code, _, origins = assemble(items, function.start, defaultdict(int))
    piece = Piece(function.name, function.start, code, origins)
    return Change(demangle(function.name), _original(function), _annotated(piece))


def _original(function: Function) -> Listing:
    return [line for i in function.instructions.values() for line in _lines(i.data, i.address)]


def _annotated(piece: Piece) -> Listing:
    return [
        (address, text if origin.role in ("", "jump", "replaced") else f"{text}  ; {origin.role}")
        for start, end, origin in piece.runs()
        for address, text in _lines(piece.code[start - piece.start : end - piece.start], start)
    ]


@cache
def _capstone() -> capstone.Cs:
    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    decoder.skipdata = True
    return decoder


def _lines(code: bytes, start: int) -> Iterator[tuple[int, str]]:
    """RIP-relative operands name their target, so that the text does not depend on the place."""
    for address, size, mnemonic, operands in _capstone().disasm_lite(code, start):
        if found := _RIP_RELATIVE.search(operands):
            target = address + size + int((found[1] or "") + (found[2] or "0"), 0)
            operands = operands.replace(found[0], f"[rel {target:#x}]")
        yield address, f"{mnemonic} {operands}".strip()
