"""One folder of image files, moved from crash state to crash state by the pages that differ."""

import os
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.image_file import ImageFile
from bento.judging.crash.pools import OUTPUT_NAME, WORD
from bento.judging.crash.recording import Recording
from bento.judging.crash.timeline import State
from bento.support.sparse import PAGE

_PAGE_WORDS = PAGE // WORD


class _Contents:
    """The pages that the run stores to, in memory, as of one crash state."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        initial = b"".join(map(recording.pools.initial_page, recording.pages.tolist()))
        self._words = np.frombuffer(initial, np.uint64).copy()
        self.rows = self._words.reshape(-1, _PAGE_WORDS)
        page, word = np.divmod(recording.words, _PAGE_WORDS)
        self._slots = np.searchsorted(recording.pages, page) * _PAGE_WORDS + word
        self._executed = 0
        self._lost: NDArray[np.int64] = np.empty(0, np.int64)

    def move_to(self, state: State) -> list[int]:
        """Return the rows that changed."""
        executed = self._recording.writes_before(state.step)
        lost = np.array(state.lost, np.int64)
        passed = np.arange(*sorted((self._executed, executed)))
        touched = self._slots[np.concatenate([self._lost, passed, lost])]
        before = self._words[touched]
        self._redo(self._lost)
        (self._redo if executed > self._executed else self._undo)(passed)
        self._undo(lost)
        self._executed, self._lost = executed, lost
        changed: list[int] = np.unique(
            touched[self._words[touched] != before] // _PAGE_WORDS
        ).tolist()
        return changed

    def _redo(self, writes: NDArray[np.int64]) -> None:
        self._assign(writes[::-1], self._recording.new_values)

    def _undo(self, writes: NDArray[np.int64]) -> None:
        self._assign(writes, self._recording.old_values)

    def _assign(self, writes: NDArray[np.int64], values: NDArray[np.uint64]) -> None:
        """Of several writes to one word, the first listed wins."""
        slots, first = np.unique(self._slots[writes], return_index=True)
        self._words[slots] = values[writes[first]]


class ImageFolder:
    """Holds each pool's image under the pool's own name, and the output up to the crash."""

    def __init__(self, recording: Recording, folder: Path) -> None:
        self._recording, self.folder = recording, folder
        self._contents = _Contents(recording)
        self._files: dict[str, ImageFile] = {}
        self._places = [
            (pool := recording.pools.containing(page * PAGE), page * PAGE - pool.start)
            for page in recording.pages.tolist()
        ]
        # The checker is given the pool that the run stores to first.
        first = recording.pools.containing(int(recording.words[0]) * WORD)
        self.image, self.output = folder / first.name, folder / OUTPUT_NAME

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def show(self, state: State) -> None:
        """Make the folder hold exactly this state, whatever was done to it since the last one."""
        if not self._repair():
            self._create()
        changed = [self._places[row] for row in self._contents.move_to(state)]
        for name, file in self._files.items():
            file.update(offset for pool, offset in changed if pool.name == name)
        self.output.write_bytes(self._recording.output[: self._recording.output_before(state.step)])

    def _repair(self) -> bool:
        if not (self._files and all(file.repair() for file in self._files.values())):
            return False
        for entry in list(os.scandir(self.folder)):
            if entry.name not in self._files:
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        return True

    def _create(self) -> None:
        if self._files:
            self.close()
            shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        for pool in self._recording.pools.all:
            pages = {
                offset: self._contents.rows[row]
                for row, (owner, offset) in enumerate(self._places)
                if owner is pool
            }
            self._files[pool.name] = ImageFile(pool, self.folder / pool.name, pages)


def save_image(recording: Recording, state: State, folder: Path) -> tuple[Path, Path]:
    """Write a state to a new folder, and return the paths of its image and output."""
    images = ImageFolder(recording, folder)
    try:
        images.show(state)
    finally:
        images.close()
    return images.image, images.output
