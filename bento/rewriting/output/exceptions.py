"""The exception table of a copy. Exceptions land on the original's pads, or on their gates."""

from bisect import bisect_right
from collections.abc import Iterator

from bento.binary.elf import Image
from bento.binary.elf.reader import FIXED_SIZES, OMITTED, Reader
from bento.binary.elf.unwind import CallSite, ExceptionTable, FrameEntry
from bento.rewriting.output.dwarf import RELATIVE_32, encoded, leb128
from bento.rewriting.output.pieces import Piece

_ULEB128 = 1
_HEADER_SIZE = 10


def exception_table(
    image: Image, entry: FrameEntry, table: ExceptionTable, piece: Piece, address: int
) -> bytes:
    moved = {old - table.base: new - table.base for old, new in piece.pads.items()}
    sites = b"".join(
        b"".join(map(leb128, (start - piece.start, end - start, moved.get(pad, pad), action)))
        for start, end, pad, action in _merged(_call_sites(entry, table, piece))
    )
    actions_end, type_count, specifications_end = _extent(image, table)
    body = bytes([_ULEB128]) + leb128(len(sites)) + sites
    body += image.read(table.actions, actions_end - table.actions)
    header = bytes([RELATIVE_32]) + encoded(table.base, RELATIVE_32, address + 1)
    header += bytes([table.type_encoding])
    if table.type_encoding == OMITTED:
        return header + body
    size = FIXED_SIZES[table.type_encoding & 15]
    body += bytes(-(address + _HEADER_SIZE + len(body)) % size)
    types = Reader(image, table.types_end - type_count * size) if type_count else None
    for _ in range(type_count):
        assert types is not None
        place = address + _HEADER_SIZE + len(body)
        body += encoded(types.encoded(table.type_encoding), table.type_encoding, place)
    # Always four bytes, so that the places above are known.
    distance = bytes(len(body) >> 7 * n & 0x7F | 0x80 * (n < 3) for n in range(4))
    return (
        header + distance + body + image.read(table.types_end, specifications_end - table.types_end)
    )


def _call_sites(entry: FrameEntry, table: ExceptionTable, piece: Piece) -> Iterator[CallSite]:
    """Code that the original's table leaves out is left out here too, since that terminates."""
    sites = sorted(table.call_sites)
    for start, end, origin in piece.runs():
        if origin.caller or not entry.start <= origin.address < entry.end:
            yield CallSite(start, end, 0, 0)
            continue
        shift, last = start - origin.address, origin.at(end - start - 1).address
        index = max(bisect_right(sites, origin.address, key=lambda site: site.start) - 1, 0)
        while index < len(sites) and (site := sites[index]).start <= last:
            if site.end > origin.address and origin.role:
                yield site._replace(start=start, end=end)
            elif site.end > origin.address:
                yield site._replace(
                    start=max(site.start + shift, start), end=min(site.end + shift, end)
                )
            index += 1


def _merged(sites: Iterator[CallSite]) -> list[CallSite]:
    merged: list[CallSite] = []
    for site in sites:
        if merged and merged[-1][1:] == (site.start, site.pad, site.action):
            site = site._replace(start=merged.pop().start)
        merged.append(site)
    return merged


def _extent(image: Image, table: ExceptionTable) -> tuple[int, int, int]:
    """No length is stored for the actions, the types or the lists of allowed types."""
    actions_end, type_count, specifications_end = table.actions, 0, table.types_end
    waiting = list(seen := {table.actions + s.action - 1 for s in table.call_sites if s.action})
    while waiting:
        reader = Reader(image, waiting.pop())
        kind = reader.leb128(signed=True)
        place, step = reader.address, reader.leb128(signed=True)
        actions_end, type_count = max(actions_end, reader.address), max(type_count, kind)
        if kind < 0:
            allowed = Reader(image, table.types_end - kind - 1)
            type_count = max([type_count, *iter(allowed.leb128, 0)])
            specifications_end = max(specifications_end, allowed.address)
        if step and place + step not in seen:
            seen.add(place + step)
            waiting.append(place + step)
    return actions_end, type_count, specifications_end
