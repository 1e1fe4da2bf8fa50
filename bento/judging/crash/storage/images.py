"""Image files, moved from crash state to crash state by the pages that differ."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.recording.files import FileReplay, users_content, write_contents
from bento.judging.crash.recording.pools import (
    OUTPUT_NAME,
    PAGE_WORDS,
    SCRIPT_NAME,
    Pool,
    claim_name,
)
from bento.judging.crash.recording.run import Recording
from bento.judging.crash.storage.image_file import ImageFile
from bento.judging.crash.storage.timeline import State
from bento.judging.model import WORD
from bento.running.launch import View
from bento.support.sparse import PAGE


class _Contents:
    """The pages that the run stores to, in memory, as of one crash state."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._words = recording.initial_words()
        self.rows = self._words.reshape(-1, PAGE_WORDS)
        self._executed = 0
        self._lost: NDArray[np.int64] = np.empty(0, np.int64)

    def move_to(self, state: State) -> list[int]:
        """Return the rows that changed."""
        executed = self._recording.writes_before(state.step)
        lost = np.array(state.lost, np.int64)
        passed = np.arange(*sorted((self._executed, executed)))
        touched = self._slots(np.concatenate([self._lost, passed, lost]))
        before = self._words[touched]
        self._redo(self._lost)
        (self._redo if executed > self._executed else self._undo)(passed)
        self._undo(lost)
        self._executed, self._lost = executed, lost
        changed: list[int] = np.unique(
            touched[self._words[touched] != before] // PAGE_WORDS
        ).tolist()
        return changed

    def _slots(self, writes: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._recording.slots(self._recording.writes.word[writes])

    def _redo(self, writes: NDArray[np.int64]) -> None:
        self._assign(writes[::-1], self._recording.writes.new)

    def _undo(self, writes: NDArray[np.int64]) -> None:
        self._assign(writes, self._recording.writes.old)

    def _assign(self, writes: NDArray[np.int64], values: NDArray[np.uint64]) -> None:
        """Of several writes to one word, the first listed wins."""
        slots, first = np.unique(self._slots(writes), return_index=True)
        self._words[slots] = values[writes[first]]


class _PoolFiles:
    def __init__(self, recording: Recording) -> None:
        self._contents = _Contents(recording)
        self._files: dict[Pool, ImageFile] = {}
        self._places = [
            (pool := recording.pools.containing(page * PAGE), page * PAGE - pool.start)
            for page in recording.pages.tolist()
        ]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def repair(self) -> bool:
        """Undo what a judge did. False if the files must be removed, and made anew by `show`."""
        if not (self._files and all(file.repair() for file in self._files.values())):
            self.close()
        return bool(self._files)

    def show(self, state: State, paths: Mapping[Pool, Path]) -> None:
        """The paths may differ from the last ones only after `close`."""
        for pool in () if self._files else paths:
            rows = enumerate(self._places)
            pages = {
                offset: self._contents.rows[row] for row, (owner, offset) in rows if owner is pool
            }
            self._files[pool] = ImageFile(pool, paths[pool], pages)
        changed = [self._places[row] for row in self._contents.move_to(state)]
        for pool, file in self._files.items():
            file.update(offset for owner, offset in changed if owner is pool)


class ImageFolder:
    """Holds each pool's image under its own name, the run's other files, and its output so far."""

    def __init__(self, recording: Recording, folder: Path) -> None:
        self._recording, self.folder = recording, folder
        self._pools = _PoolFiles(recording)
        self._files = FileReplay(recording.files)
        # The checker is given the pool that the run stores to first.
        first = recording.pools.containing(recording.writes[0].word * WORD)
        self.image, self.output = folder / first.name, folder / OUTPUT_NAME
        self._pool_names = {pool.name for pool in recording.pools.all}
        self._home = Path(first.path).parent
        self._taken = {*self._pool_names, OUTPUT_NAME, SCRIPT_NAME}
        self._names: dict[Path, Path] = {}
        for path in sorted(recording.files.paths, key=lambda path: path.parent != self._home):
            self._place_of(path)

    def _place_of(self, path: Path) -> Path:
        if path not in self._names:
            is_below = path.parent != self._home and path.is_relative_to(self._home)
            name = path.relative_to(self._home) if is_below else claim_name(path.name, self._taken)
            self._names[path] = self.folder / name
        return self._names[path]

    def close(self) -> None:
        self._pools.close()

    def show(self, state: State) -> None:
        """Make the folder hold exactly this state, whatever was done to it since the last one."""
        kept = self._pool_names if self._pools.repair() else ()
        self.folder.mkdir(parents=True, exist_ok=True)
        for entry in list(os.scandir(self.folder)):
            if entry.name not in kept:
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        self._pools.show(state, {p: self.folder / p.name for p in self._recording.pools.all})
        contents = self._files.contents(state.step, state.loses_unsynced)
        for path in self._files.folders(state.step):
            self._place_of(path).mkdir(parents=True, exist_ok=True)
        placed = {}
        for path in {*self._recording.files.paths, *contents}:
            is_changed = any(part in contents for part in (path, *path.parents))
            content = contents.get(path) if is_changed else users_content(path)
            if content is not None:
                placed[self._place_of(path)] = content
        write_contents(placed)
        output = self._recording.exchange.output
        self.output.write_bytes(output[: self._recording.output_before(state.step)])


class ImageView:
    """A private view in which the command finds a crash state at its usual paths."""

    def __init__(self, recording: Recording, scratch: Path) -> None:
        self._view, self._files = View(scratch), FileReplay(recording.files)
        self._recording, self._pools = recording, _PoolFiles(recording)
        self._names: dict[Pool, Path] = {}

    def close(self) -> None:
        self._pools.close()
        self._view.close()

    def show(self, state: State) -> View:
        view, pools = self._view, self._recording.pools.all
        current = self._recording.pool_names.at(state.step)
        names = {pool: name for pool in pools if (name := current[pool.path])}
        if names != self._names:
            self._pools.close()
            self._names = names
        view.clear(frozenset(map(str, names.values()) if self._pools.repair() else ()))
        for pool, name in names.items():
            if name != Path(pool.path):
                view.hide(pool.path)
        contents = self._files.contents(state.step, state.loses_unsynced)
        folders = self._files.folders(state.step)
        for path in sorted(path for path, content in contents.items() if content is None):
            view.hide(path)
        for path in folders:
            view.private_path(path).mkdir(exist_ok=True)
        self._pools.show(state, {pool: view.private_path(name) for pool, name in names.items()})
        write_contents(
            {
                view.private_path(path): content
                for path, content in contents.items()
                if content is not None
            }
        )
        return view


def save_image(recording: Recording, state: State, folder: Path) -> tuple[Path, Path]:
    """Write a state to a new folder, and return the paths of its image and output."""
    images = ImageFolder(recording, folder)
    try:
        images.show(state)
    finally:
        images.close()
    return images.image, images.output
