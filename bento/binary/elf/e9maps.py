"""The pages that the loader in an e9patch output maps over the program when it starts."""

import mmap
import struct

from bento.binary.elf.abi import PAGE, PF_R, PF_X, PT_LOAD, Segment

_MAGIC = b"E9PATCH\0"
_MAP_TABLES = struct.Struct("<64x4I")
_MAP = struct.Struct("<iII")
_EXECUTABLE, _ABSOLUTE = 1 << 30, 1 << 31
_REPLACES_CODE = 2
_MAX_MAPS = 1 << 16


def e9patch_mappings(data: mmap.mmap, loads: list[Segment]) -> list[Segment]:
    """Sorted by address. `physical` is 1 for a page of the program's own, 0 for trampolines."""
    mappings = []
    for load in loads:
        config = data[load.offset : load.offset + min(load.file_size, _MAP_TABLES.size)]
        if len(config) < _MAP_TABLES.size or not config.startswith(_MAGIC):
            continue
        early, late, early_offset, late_offset = _MAP_TABLES.unpack(config)
        for count, offset in ((early, early_offset), (late, late_offset)):
            if count > _MAX_MAPS or offset + count * _MAP.size > load.file_size:
                continue
            start = load.offset + offset
            for page, file_page, bits in _MAP.iter_unpack(data[start : start + count * _MAP.size]):
                size = min((bits & 0xFFFFF) * PAGE, len(data) - file_page * PAGE)
                if size > 0 and bits & _EXECUTABLE and not bits & _ABSOLUTE:
                    own = int(bits >> 20 & 3 == _REPLACES_CODE)
                    place = (file_page * PAGE, page * PAGE, own, size, size, PAGE)
                    mappings.append(Segment(PT_LOAD, PF_R | PF_X, *place))
        break
    return sorted(mappings, key=lambda mapping: mapping.address)
