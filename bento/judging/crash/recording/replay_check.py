"""Checking that a recording, replayed whole, gives every file as the run left it."""

import os
from pathlib import Path

import numpy as np

from bento.judging.crash.recording.file_tree import Version, first_bytes
from bento.judging.crash.recording.inodes import Inode
from bento.judging.crash.recording.pools import PAGE_WORDS
from bento.judging.crash.recording.run import Recording, State
from bento.running.events import Kind
from bento.running.launch import View
from bento.support.errors import BentoError
from bento.support.sparse import PAGE, data_ranges

_PIECE = 256 * PAGE


def require_all_stores(recording: Recording) -> None:
    """The tracer replays only stores. It cannot explain a mapped file that was also cut or given
    a hole, so where that is an ordinary file, its gap is dropped and `check_replay` decides."""
    trace, kinds = recording.trace, (Kind.FILE_ZERO, Kind.FILE_RESIZE)
    cut = {event.file for event in recording.file_events if event.kind in kinds}
    paged = (trace.mappings[index] for index in recording.pools.paged)
    explained = tuple(f"{each.path} changed at " for each in paged if each.file in cut)
    for gap in [gap for gap in trace.gaps if gap.kind == "stores"]:
        if not gap.message.startswith(explained):
            raise replay_error(gap.message)
        trace.gaps.remove(gap)


def check_replay(recording: Recording, view: View) -> list[str]:
    """Returns the files that differ for a known reason: they are mapped, and are no pools."""
    _check_pools(recording, view)
    replayed = recording.tree(State(recording.steps))
    pools = {*map(str, recording.pool_names.final.values()), *(p.path for p in recording.pools.all)}
    pools.update(recording.pool_names.links_at(recording.steps))
    mapped = {m.path for m in recording.trace.mappings if m.shared and not m.pm}
    written = view.written().keys()
    # A client's own files are in the view too, and no image needs them.
    paths = {
        *replayed,
        *recording.file_paths,
        *(written & mapped if recording.is_served else written),
    }
    stale = []
    for path in sorted(paths - pools - recording.files.other_names):
        if _is_same(recording, replayed.get(path), view.current(path)):
            continue
        if path not in mapped and not recording.was_cut_short:
            raise replay_error(f"{path} differs")
        stale.append(path)
    return stale


def replay_error(difference: str) -> BentoError:
    return BentoError(
        f"replaying the recorded run does not give the files that it left: {difference}. "
        "That is a fault or a limit of bento, and no bug of the program"
    )


def _is_same(recording: Recording, version: Version | None, left: Path | None) -> bool:
    if left is not None and left.is_symlink():
        return version is not None and version.inode.target == os.readlink(left)
    size = left.stat().st_size if left and left.is_file() else 0
    if version is None or left is None or not size or not os.access(left, os.R_OK):
        return size == (version.length if version else 0) and not (version and version.inode.target)
    if size != version.length:
        return False
    pages, inode = recording.file_pages, version.inode
    with left.open("rb", buffering=0) as file:
        spans = [*data_ranges(file.fileno()), *_first_data(inode)]
        pieces = {n for s in spans for n in range(s.start // _PIECE, -(-s.stop // _PIECE))}
        pieces.update(number * PAGE // _PIECE for number in pages.written(inode))
        for start in (piece * _PIECE for piece in sorted(pieces) if piece * _PIECE < size):
            expected = bytearray(first_bytes(inode, start, min(_PIECE, size - start)))
            for at in range(0, len(expected), PAGE):
                if pages.is_changed(inode, number := (start + at) // PAGE):
                    expected[at : at + PAGE] = pages.page(version, number, {})
            if os.pread(file.fileno(), _PIECE, start) != expected:
                return False
    return True


def _first_data(inode: Inode) -> list[range]:
    if inode.content is None:
        return []
    with inode.content.open("rb", buffering=0) as file:
        return data_ranges(file.fileno())


def _check_pools(recording: Recording, view: View) -> None:
    """The tracer has checked the pages that no store changes."""
    final = recording.final_words().reshape(-1, PAGE_WORDS)
    for pool in recording.pools.all:
        name = recording.pool_names.final[pool]
        file = view.current(name) if name else None
        length = recording.pool_lengths.at(pool, recording.steps)
        if file is None or not file.is_file() or file.stat().st_size != length:
            continue
        offsets = recording.pages * PAGE - pool.start
        with file.open("rb", buffering=0) as opened:
            for row in np.flatnonzero((offsets >= 0) & (offsets < pool.size)).tolist():
                left = os.pread(opened.fileno(), PAGE, offsets[row])
                if not final[row].tobytes().startswith(left):
                    raise replay_error(f"{name} differs in the page at {offsets[row]:#x}")
