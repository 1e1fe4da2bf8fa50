"""A new .eh_frame and its index: the original's entries, and one for each piece of new code.

Debuggers and profilers read only the section of that name, so the old entries are carried along.
"""

import re
import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bento.binary.elf import Image, abi
from bento.binary.elf.frames import RETURN_ADDRESS, RSP, UNKNOWN_ROW, CallFrames, Row
from bento.binary.elf.reader import FIXED_SIZES, OMITTED, PC_RELATIVE
from bento.binary.elf.unwind import CommonEntry, FrameEntry, UnwindTable
from bento.rewriting.output.dwarf import RELATIVE_32, encoded, leb128
from bento.rewriting.output.exceptions import exception_table
from bento.rewriting.output.pieces import Origin, Piece

_INDEX_HEADER = bytes([1, RELATIVE_32, 0x03, 0x3B])
# For routines: the return address is on top of the stack.
_LEAF = (
    bytes(4) + b"\x01zR\0\x01\x78" + bytes([RETURN_ADDRESS, 1, RELATIVE_32, 0x0C, RSP, 8, 0x90, 1])
)
_BREG, _PLUS = 0x70, b"\x23"
# A register plus an offset, and then any loads and constant additions.
_FROM_REGISTER = re.compile(
    rb"\x0f[\0-\x7f](?P<register>[\x70-\x7f])(?P<offset>[\x80-\xff]*[\0-\x7f])"
    rb"(?P<rest>(?:\x06|\x23[\x80-\xff]*[\0-\x7f])*)"
)


class Table(NamedTuple):
    name: str
    address: int
    data: bytes | bytearray


def unwind_tables(image: Image, pieces: list[Piece], address: int) -> list[Table]:
    """From `address` on; the index comes last. None are made for a file that has none."""
    unwind = UnwindTable(image)
    existing = unwind.all_entries()
    if existing is None or not len(existing[1]):
        return []
    described = {piece.start: _entry_of(unwind, piece) for piece in pieces}
    exceptions, exception_tables, replaced = bytearray(), {}, {}
    for piece in pieces:
        if (entry := described[piece.start]) and (table := unwind.exception_table(entry)):
            for each in (piece, _whole_function(entry, piece)) if piece.pads else (piece,):
                exception_tables[each.start] = place = address + len(exceptions)
                exceptions += exception_table(image, entry, table, each, place)
                exceptions += bytes(-len(exceptions) % 8)
            if piece.pads:
                replaced[entry] = place
    old, start = existing[0], address + len(exceptions)
    frames, pairs = _carried(image, unwind, *existing, start)
    for entry, place in replaced.items():
        # The pointer to its table is the last field before an entry's program.
        encoding, end = entry.common.table_encoding, entry.program.start - old
        first = end - FIXED_SIZES[encoding & 15]
        frames[first:end] = encoded(place, encoding, start + first)
    rows, added, carried_size = CallFrames(image, unwind), [], len(frames)
    for piece in pieces:
        entry = described[piece.start]
        if entry and 0 <= entry.common.address - old < carried_size:
            common, program = entry.common.address - old, _program(rows, entry, piece)
            encodings = entry.common.address_encoding, entry.common.table_encoding
        elif not piece.origins:
            common, program, encodings = len(frames), b"", (RELATIVE_32, OMITTED)
            frames += _with_length(_LEAF)
        else:
            continue
        added.append((piece.start, place := start + len(frames)))
        fields = struct.pack("<I", len(frames) + 4 - common)
        fields += encoded(piece.start, encodings[0], place + 8)
        fields += encoded(len(piece.code), encodings[0] & 15)
        pointer = b""
        if encodings[1] != OMITTED:
            target = exception_tables.get(piece.start, 0)
            pointer = encoded(target, encodings[1], place + 5 + len(fields))
        frames += _with_length(fields + leb128(len(pointer)) + pointer + program)
    frames += bytes(4)
    index = abi.round_up(start + len(frames), 8)
    pairs = np.concatenate([pairs, np.array(added, np.int64).reshape(-1, 2)]) - index
    if pairs.min() < -(1 << 31):
        raise OverflowError
    header = _INDEX_HEADER + encoded(start, RELATIVE_32, index + 4) + struct.pack("<I", len(pairs))
    return [
        Table(".bento.exceptions", address, exceptions),
        Table(".eh_frame", start, frames),
        Table(".eh_frame_hdr", index, header + pairs.astype("<i4").tobytes()),
    ]


def _whole_function(entry: FrameEntry, piece: Piece) -> Piece:
    """The original as a piece, whose exceptions land on the pads that have moved."""
    origins = [(entry.start, Origin(entry.start))]
    return piece._replace(start=entry.start, code=bytes(entry.end - entry.start), origins=origins)


def _entry_of(unwind: UnwindTable, piece: Piece) -> FrameEntry | None:
    address = piece.origins[0][1].address if piece.origins else 0
    entry, _ = unwind.around(address)
    if entry is None or not entry.start <= address < entry.end:
        return None
    common = entry.common
    is_plain = common.has_augmentation and common.code_unit == 1 and common.data_unit
    return entry if is_plain and not common.is_signal_frame else None


def _carried(
    image: Image, unwind: UnwindTable, old: int, pairs: NDArray[np.int64], new: int
) -> tuple[bytearray, NDArray[np.int64]]:
    """The entries at `old`, with their relative fields adjusted for `new`, and their new index."""
    segment = image.segment_at(old)
    is_inside = (pairs[:, 1] >= old) & (
        pairs[:, 1] < (segment.address + segment.file_size if segment else 0)
    )
    offsets = pairs[is_inside, 1] - old
    last = old + int(offsets.max(initial=0))
    size = last - old + 4 + int.from_bytes(image.read(last, 4), "little")
    frames = bytearray(image.read(old, size))
    if len(frames) != size or not len(offsets) or offsets.max() + 8 > size:
        raise image.damaged("its unwind table ends early")
    commons = offsets + 4 - _numbers(frames, 4)[offsets + 4]
    for offset in np.unique(commons).tolist():
        common = unwind.common_entry(old + offset)
        for places, encoding in _pointers(common, offsets[commons == offset], old):
            if encoding != OMITTED and encoding & 0x70 == PC_RELATIVE:
                numbers = _numbers(frames, FIXED_SIZES.get(encoding & 15, 1))
                places = places[(places >= 0) & (places < len(numbers))]
                places = places[numbers[places] != 0]
                numbers[places] = numbers[places].astype(np.int64) - (new - old)
    moved = pairs.copy()
    moved[is_inside, 1] += new - old
    return bytearray(frames), moved


def _pointers(
    common: CommonEntry, entries: NDArray[np.int64], base: int
) -> list[tuple[NDArray[np.int64], int]]:
    size = FIXED_SIZES.get(common.address_encoding & 15, 1)
    found = [
        (entries + 8, common.address_encoding),
        (entries + 9 + 2 * size, common.table_encoding),
    ]
    if common.personality:
        found.append((np.array([common.personality[0] - base]), common.personality[1]))
    return found


def _numbers(data: bytearray, size: int) -> NDArray[np.int64]:
    """The number that starts at each byte."""
    return np.ndarray(len(data) - size + 1, f"<i{size}", data, strides=(1,))


def _program(rows: CallFrames, entry: FrameEntry, piece: Piece) -> bytes:
    """The original's rows, in the order of the new code. An inlined helper's frame holds the
    original return address, so its own rows are all that it needs."""
    program, position, current = bytearray(), piece.start, rows.initial_row(entry)
    for start, end, origin in piece.runs():
        for address, row in rows.rows_in(origin.address, origin.at(end - start - 1).address + 1):
            row = _lowered(row, origin.stack) if origin.stack else row
            if row is not current and row != current:
                place = start + address - origin.address
                program += _advance(place - position)
                program += _change(current, row, entry.common.data_unit)
                position, current = place, row
    return bytes(program)


def _lowered(row: Row, distance: int) -> Row:
    """The same frame, with rsp lower by `distance`."""
    if not row.expression:
        return row._replace(offset=row.offset + distance * (row.register == RSP))
    # A realigned frame is mostly found through rbp, and assembly may find one through rsp.
    match = _FROM_REGISTER.fullmatch(row.expression)
    if match is None:
        return UNKNOWN_ROW
    if match["register"][0] != _BREG + RSP:
        return row
    operations = match["register"] + match["offset"] + _PLUS + leb128(distance) + match["rest"]
    return row._replace(expression=row.expression[:1] + leb128(len(operations)) + operations)


def _advance(distance: int) -> bytes:
    if distance < 64:
        return bytes([0x40 | distance]) if distance else b""
    return b"\x04" + distance.to_bytes(4, "little")


def _change(old: Row, new: Row, unit: int) -> bytes:
    code = b""
    if old[:3] != new[:3]:
        code += new.expression or b"\x0c" + leb128(new.register % 128) + leb128(max(new.offset, 0))
    # A common entry describes the return address alone, so any other rule can be restored.
    for register in sorted(old.saved.keys() - new.saved.keys()):
        code += b"\x06" + leb128(register)
    for register, rule in new.saved.items():
        if isinstance(rule, bytes) and rule != old.saved.get(register):
            code += rule
        elif isinstance(rule, int) and rule != old.saved.get(register):
            code += b"\x11" + leb128(register) + leb128(rule // unit, signed=True)
    if old.argument_size != new.argument_size:
        code += b"\x2e" + leb128(new.argument_size)
    return code


def _with_length(body: bytes) -> bytes:
    body += bytes(-len(body) % 4)
    return struct.pack("<I", len(body)) + body
