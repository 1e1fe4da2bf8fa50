"""Unwind entries for moved code, so that a signal handler can throw or backtrace through it.

Each piece is described as a signal frame that interrupted the original code at the place that it
stands for. The original's own entry and landing pads then do the rest.
"""

import struct
from bisect import bisect_right

import numpy as np

from bento.binary.elf import Image, abi
from bento.binary.elf.unwind import UnwindTable
from bento.binary.flow.instructions import decoder_at
from bento.rewriting.backends.assembler import Assembled, Origin, OutOfReachError, displacement

_RSP, _RIP = 7, 16
_ADVANCE, _UNDEFINED, _VALUE_EXPRESSION, _REGISTER_PLUS = 0x40, 0x07, 0x16, 0x70
_PC_RELATIVE, _UNSIGNED, _TABLE_RELATIVE = 0x1B, 0x03, 0x3B
# Unwinders tell frames apart by their CFA, so this one's is rsp + 4, which no real frame has.
_COMMON_ENTRY = bytes(4) + b"\x01zRS\0\x01\x78" + bytes([_RIP, 1, _PC_RELATIVE, 0x0C, _RSP, 4])


def frame_program(assembled: Assembled, start: int) -> bytes:
    """Call-frame instructions with a row for each machine instruction."""
    places = [place for place, _ in assembled.origins]
    program, last = bytearray(), b""
    for decoded in decoder_at(assembled.code, start):
        _, origin = assembled.origins[bisect_right(places, decoded.ip) - 1]
        row = _row(origin, decoded.ip)
        program += (b"" if row == last else row) + bytes([_ADVANCE | decoded.len])
        last = row
    return bytes(program)


def _row(origin: Origin, address: int) -> bytes:
    if origin.address is None:
        return bytes([_UNDEFINED, _RIP])
    return _plus(_RIP, origin.address - address) + _plus(_RSP, origin.stack)


def _plus(register: int, offset: int) -> bytes:
    expression = bytearray([_REGISTER_PLUS + register])
    while not -64 <= offset < 64:
        expression.append(offset & 0x7F | 0x80)
        offset >>= 7
    expression.append(offset & 0x7F)
    return bytes([_VALUE_EXPRESSION, register, len(expression)]) + expression


def unwind_data(
    image: Image, pieces: list[tuple[int, int, bytes]], address: int
) -> tuple[bytes, int] | None:
    """A new search table and, after it, the pieces' entries; with the table's size.

    `pieces` are (start, size, frame program). None if the file has no table to extend.
    """
    existing = UnwindTable(image).search_table()
    if existing is None or not pieces:
        return None
    frames, pairs = existing
    count = len(pairs) + len(pieces)
    table_size = abi.round_up(12 + 8 * count, 8)
    entries, added = bytearray(_with_length(_COMMON_ENTRY)), []
    try:
        for start, size, program in pieces:
            entry = address + table_size + len(entries)
            added.append((start, entry))
            fields = struct.pack(
                "<I4sIB", len(entries) + 4, displacement(start, entry + 8), size, 0
            )
            entries += _with_length(fields + program)
        header = bytes([1, _PC_RELATIVE, _UNSIGNED, _TABLE_RELATIVE])
        header += displacement(frames, address + 4) + struct.pack("<I", count)
        rows = np.concatenate([pairs, np.array(added, np.int64)]) - address
        displacement(int(rows.min()), 0)
    except OutOfReachError:
        return None
    table = (header + rows.astype("<i4").tobytes()).ljust(table_size, b"\0")
    return table + entries + bytes(4), table_size


def _with_length(body: bytes) -> bytes:
    body = body.ljust(abi.round_up(len(body) + 4, 8) - 4, b"\0")
    return struct.pack("<I", len(body)) + body
