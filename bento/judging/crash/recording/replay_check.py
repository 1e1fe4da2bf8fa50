"""Checking that a recording, replayed whole, gives every file as the run left it."""

import os
from pathlib import Path

import numpy as np

from bento.judging.crash.recording.files import Content, FileReplay, users_content
from bento.judging.crash.recording.pools import PAGE_WORDS
from bento.judging.crash.recording.run import Recording
from bento.running.launch import View
from bento.support.errors import BentoError
from bento.support.sparse import PAGE


def check_replay(recording: Recording, view: View) -> list[str]:
    """Returns the files that differ for a known reason: they are mapped, and are no pools."""
    _check_pools(recording, view)
    replayed = FileReplay(recording.files).contents(recording.steps, lose_unsynced=False)
    pools = {*recording.pool_names.final.values(), *(Path(p.path) for p in recording.pools.all)}
    mapped = {Path(m.path) for m in recording.trace.mappings if m.shared and not m.pm}
    written = set(map(Path, view.written()))
    # A client's own files are in the view too, and no image needs them.
    paths = {*replayed, *(written & mapped if recording.is_served else written)} - pools
    stale = []
    for path in sorted(paths):
        expected = replayed[path] if path in replayed else users_content(path)
        left = view.current(path)
        if _is_same(expected, users_content(left) if left else None):
            continue
        if path not in mapped and not recording.was_cut_short:
            raise replay_error(f"{path} differs")
        stale.append(str(path))
    return stale


def replay_error(difference: str) -> BentoError:
    return BentoError(
        f"replaying the recorded run does not give the files that it left: {difference}. "
        "That is a fault or a limit of bento, and no bug of the program"
    )


def _is_same(expected: Content | None, left: Content | None) -> bool:
    return (expected or b"") == (left or b"")


def _check_pools(recording: Recording, view: View) -> None:
    """The tracer has checked the pages that no store changes."""
    final = recording.final_words().reshape(-1, PAGE_WORDS)
    for pool in recording.pools.all:
        name = recording.pool_names.final[pool.path]
        file = view.current(name) if name else None
        if file is None or not file.is_file() or file.stat().st_size != pool.size:
            continue
        if sum(other.path == pool.path for other in recording.pools.all) > 1:
            continue  # the file is the last of several that had this name
        offsets = recording.pages * PAGE - pool.start
        with file.open("rb", buffering=0) as opened:
            for row in np.flatnonzero((offsets >= 0) & (offsets < pool.size)).tolist():
                left = os.pread(opened.fileno(), PAGE, offsets[row])
                if not final[row].tobytes().startswith(left):
                    raise replay_error(f"{name} differs in the page at {offsets[row]:#x}")
