"""Where the new data and code go, and how the program header table finds room to grow.

The table grows where it is, since that is the only place in which `strip` leaves it working. What
lay behind it moves: notes a little further on, so that a core dump still holds the build ID, and
the dynamic linker's tables to the new segment.
"""

from typing import NamedTuple

from bento.binary import startup
from bento.binary.elf import Image, abi
from bento.binary.elf.abi import Segment, round_up


class Block(NamedTuple):
    """Bytes of the file that nothing but headers refer to."""

    offset: int
    size: int
    align: int
    is_note: bool

    @property
    def end(self) -> int:
        return self.offset + self.size


class Growth(NamedTuple):
    near: dict[Block, int]  # the new offset of each block that stays in the first segment
    far: list[Block]
    first_load_end: int
    # A static program's notes share one entry. Only the dynamic linker minds their alignment.
    merges_notes: bool = False


class Room(NamedTuple):
    data_address: int
    data_size: int
    data_offset: int | None  # None where it extends the program's own zeroed data
    segment_address: int
    segment_offset: int
    code_address: int
    growth: Growth | None  # None if the table has to move to the new segment


def find_room(image: Image, word_count: int) -> Room:
    last = max(image.loads, key=lambda load: load.address + load.memory_size)
    data_address, size = (
        round_up(last.address + last.memory_size, abi.PAGE),
        startup.data_size(word_count),
    )
    address = round_up(data_address + size, abi.PAGE)
    offset, data_offset = round_up(content_end(image), abi.PAGE), None
    if not last.flags & abi.PF_W:
        offset, data_offset = offset + address - data_address, offset
    needs_index = image.segment(abi.PT_GNU_EH_FRAME) is None and image.section(".eh_frame")
    extra = 1 + (data_offset is not None) + bool(needs_index)
    growth = _grow(image, extra)
    if growth is None and _can_merge_notes(image) and (growth := _grow(image, extra - 1, True)):
        growth = growth._replace(merges_notes=True)
    if growth is not None:
        return Room(data_address, size, data_offset, address, offset, address, growth)
    # Old kernels find the headers at the load address plus their file offset.
    bias = image.loads[0].address - image.loads[0].offset
    offset = max(offset, address - bias)
    table_size = round_up((len(image.segments) + extra) * abi.SEGMENT.size, abi.PAGE)
    return Room(
        data_address, size, data_offset, offset + bias, offset, offset + bias + table_size, None
    )


def content_end(image: Image) -> int:
    """Where the ELF file ends, and any appended data begins."""
    header = image.header
    return max(
        header.segments_offset + header.segment_count * abi.SEGMENT.size,
        header.sections_offset + len(image.sections) * abi.SECTION.size,
        *(s.offset + s.file_size for s in image.segments if s.file_size),
        *(s.offset + s.size for s in image.sections if _has_bytes(s)),
    )


def _has_bytes(section: abi.Section) -> bool:
    return section.type not in (abi.SHT_NULL, abi.SHT_NOBITS) and section.size > 0


def _grow(image: Image, extra: int, joins_notes: bool = False) -> Growth | None:
    first, header = image.loads[0], image.header
    start = header.segments_offset + header.segment_count * abi.SEGMENT.size
    if first.offset or start > first.file_size or first.file_size != first.memory_size:
        return None
    needed, spare_end = start + extra * abi.SEGMENT.size, _end_of_spare_bytes(image, first)
    blocks = [block for block in _blocks(image) if start <= block.offset < first.file_size]
    if joins_notes:
        first_note, last = (block for block in blocks if block.is_note)
        joined = first_note._replace(size=last.end - first_note.offset)
        blocks = sorted([joined, *(block for block in blocks if not block.is_note)])
    limit = min(_first_obstacle(image, start, blocks), spare_end)
    if needed > limit:
        return None
    blocks = [block for block in blocks if block.end <= limit]
    least = sum(block.offset < needed for block in blocks)
    for count in range(least, len(blocks) + 1):
        near, end = _packed(blocks[:count], needed)
        if end <= (blocks[count].offset if count < len(blocks) else limit):
            far = [block for block in blocks[:count] if block not in near]
            return Growth(near, far, max(end, first.file_size))
    near, end = _packed(blocks[:least], first.file_size)
    if end > spare_end:
        near, end = {}, first.file_size
    return Growth(near, [block for block in blocks[:least] if block not in near], end)


def _packed(blocks: list[Block], offset: int) -> tuple[dict[Block, int], int]:
    places = {}
    for block in blocks:
        if block.is_note:
            places[block] = offset = round_up(offset, block.align)
            offset += block.size
    return places, offset


def _blocks(image: Image) -> list[Block]:
    found = {
        Block(s.offset, s.file_size, min(max(s.align, 1), abi.PAGE), s.type == abi.PT_NOTE)
        for s in image.segments
        if s.type in (abi.PT_NOTE, abi.PT_INTERP) and s.file_size
    }
    tables = {address for tag in abi.TABLE_TAGS for address in image.dynamic.get(tag, [])}
    found.update(
        Block(s.offset, s.size, min(max(s.align, 1), abi.PAGE), False)
        for s in image.sections
        if s.flags & abi.SHF_ALLOC and s.address in tables and _has_bytes(s)
    )
    return sorted(found)


def _first_obstacle(image: Image, start: int, blocks: list[Block]) -> int:
    """The first byte from `start` that is neither padding nor in a block."""
    if not image.sections:
        for block in blocks:
            if block.offset <= round_up(start, block.align):
                start = block.end
        return start if start < image.loads[0].file_size else len(image.data)
    fixed = (
        section.offset
        for section in image.sections
        if _has_bytes(section) and section.offset + section.size > start
        if not any(b.offset <= section.offset <= b.end - section.size for b in blocks)
    )
    return min(fixed, default=len(image.data))


def _end_of_spare_bytes(image: Image, first: Segment) -> int:
    """How far the first segment can grow into the padding after it."""
    offsets = [s.offset for s in image.sections if _has_bytes(s)]
    offsets += [s.offset for s in image.segments if s.file_size]
    offsets += [image.header.sections_offset, len(image.data), round_up(first.file_size, abi.PAGE)]
    return min(offset for offset in offsets if offset >= first.file_size)


def _can_merge_notes(image: Image) -> bool:
    notes = [segment for segment in image.segments if segment.type == abi.PT_NOTE]
    if len(notes) != 2 or image.interpreter or notes[1].offset >= image.loads[0].file_size:
        return False
    return notes[0].offset + notes[0].file_size == notes[1].offset and all(
        n.file_size for n in notes
    )
