"""Temporary, instrumented copies of a program and its libraries."""

import os
import struct
from contextlib import suppress
from itertools import islice
from pathlib import Path

from bento.binary.elf import Image, abi, load_image
from bento.rewriting.rewriter import apply_edits
from bento.running.events import Gap
from bento.running.tracers.cache import CacheEntry, Prepared
from bento.running.tracers.modules import Binary
from bento.running.tracers.stubs import hooking_edits, recording_edits, shift_edits
from bento.support.files import shipped
from bento.support.text import counted

_ARENA_MARK = b"ARENA_ID"
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_DT_VERNEED = 0x6FFFFFFE
_MAX_NEIGHBOURS = 5000


def write_copy(binary: Binary, copy: Path, arena: int) -> list[Gap]:
    """Writes nothing if the file can run as it is."""
    blob = load_image(shipped("analysis/bento-probe"))
    probe = blob.read(blob.header.entry, blob.loads[0].file_size)
    entry = CacheEntry(binary.image, "probe", probe)
    result = entry.obtain(lambda: _instrument(binary, copy.parent, probe))
    copy.unlink(missing_ok=True)
    if result.content:
        addressed = probe.replace(_ARENA_MARK, struct.pack("<q", arena))
        copy.write_bytes(result.content.replace(probe, addressed))
        copy.chmod(0o700)
    return result.gaps


def _instrument(binary: Binary, folder: Path, probe: bytes) -> Prepared:
    image, gaps = binary.image, binary.gaps()
    edits = [*recording_edits(binary), *hooking_edits(binary)]
    if not edits:
        changes = _honour_search_path(image) if _bypasses_search_path(image) else {}
        return Prepared(_changed(image, changes) if changes else b"", gaps)
    draft = folder / ".bento-draft"
    applied = apply_edits(binary.program, edits, draft, blob=probe)
    if (shifted := shift_edits(binary, edits, applied.failed)) != edits:
        applied = apply_edits(binary.program, shifted, draft, blob=probe)
    written = load_image(draft)
    draft.unlink()
    changes = _honour_search_path(written)
    if len(applied.failed) < len(edits):
        changes |= _make_writable(written, applied.blob_address)
    if applied.failed:
        address, reason = min(applied.failed.items())
        missed = f"{counted(len(applied.failed), 'instruction')} got no probe"
        message = f"{image.path}: {missed} ({address:#x}: {reason}); use --engine ptrace"
        gaps.append(Gap("unprobed", message))
    return Prepared(_changed(written, changes), gaps)


def _changed(image: Image, changes: dict[int, bytes]) -> bytes:
    content = bytearray(image.data)
    for offset, data in changes.items():
        content[offset : offset + len(data)] = data
    return bytes(content)


def mirror(path: Path, root: Path) -> Path:
    """A place for a copy of `path` from which $ORIGIN and $ORIGIN/.. lead to the usual files."""
    place = root / path.relative_to("/")
    place.parent.mkdir(parents=True)
    for folder in path.parents[:2]:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in islice(entries, _MAX_NEIGHBOURS):
                with suppress(FileExistsError):
                    os.symlink(entry.path, f"{root}{entry.path}")
    return place


def _bypasses_search_path(image: Image) -> bool:
    return abi.DT_RPATH in image.dynamic or any("/" in name for name in image.needed)


def _make_writable(image: Image, address: int) -> dict[int, bytes]:
    """The probe keeps two pointers beside its code."""
    segment = image.segment_at(address)
    assert segment is not None
    offset = image.header.segments_offset + image.segments.index(segment) * abi.SEGMENT.size
    return {offset: abi.SEGMENT.pack(*segment._replace(flags=segment.flags | abi.PF_W))}


def _honour_search_path(image: Image) -> dict[int, bytes]:
    """Make LD_LIBRARY_PATH decide: it yields to DT_RPATH, and to a needed name with a slash."""
    dynamic = image.segment(abi.PT_DYNAMIC)
    if dynamic is None:
        return {}

    def base_name(index: int) -> int:
        return index + os.fsencode(image.dynamic_string(index)).rfind(b"/") + 1

    changes = {}
    for offset in range(dynamic.offset, dynamic.offset + dynamic.file_size, _DYNAMIC_ENTRY.size):
        tag, value = _DYNAMIC_ENTRY.unpack_from(image.data, offset)
        if tag == abi.DT_RPATH and abi.DT_RUNPATH not in image.dynamic:
            changes[offset] = _DYNAMIC_ENTRY.pack(abi.DT_RUNPATH, value)
        elif tag == abi.DT_NEEDED:
            changes[offset] = _DYNAMIC_ENTRY.pack(tag, base_name(value))
    # The table of needed versions names the same files.
    need = image.offset_of(image.dynamic[_DT_VERNEED][0]) if _DT_VERNEED in image.dynamic else None
    while need is not None:
        name, following = struct.unpack("<4xI4xI", image.file_bytes(need, 16, "needed versions"))
        changes[need + 4] = struct.pack("<I", base_name(name))
        need = need + following if following else None
    return changes
