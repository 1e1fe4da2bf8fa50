"""Image files, moved from crash state to crash state by the pages that differ."""

import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.recording.file_tree import Tree, unchanged
from bento.judging.crash.recording.pools import (
    FILES_NAME,
    OUTPUT_NAME,
    PAGE_WORDS,
    SCRIPT_NAME,
    Pool,
    claim_name,
)
from bento.judging.crash.recording.run import Recording
from bento.judging.crash.recording.snapshot import has_changed_since
from bento.judging.crash.storage.file_images import FileImage, WriteLog
from bento.judging.crash.storage.image_file import ImageFile
from bento.judging.crash.storage.timeline import State
from bento.running.launch import View
from bento.running.launch.view import empty_folder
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
        self._contents, self._length = _Contents(recording), recording.pool_lengths.at
        self._files: dict[Pool, ImageFile] = {}
        self._places = [
            (pool := recording.pools.containing(page * PAGE), page * PAGE - pool.start)
            for page in recording.pages.tolist()
        ]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def repair(self, step: int) -> bool:
        """Undo what a judge did. False if the files must be removed, and made anew by `show`."""
        files = self._files.items()
        if not all(file.size == self._length(pool, step) and file.repair() for pool, file in files):
            self.close()
        return bool(self._files)

    def show(self, state: State, paths: Mapping[Pool, Path]) -> None:
        """The paths may differ from the last ones only after `close`."""
        for pool in () if self._files else paths:
            rows = enumerate(self._places)
            pages = {
                offset: self._contents.rows[row] for row, (owner, offset) in rows if owner is pool
            }
            self._files[pool] = ImageFile(pool, self._length(pool, state.step), paths[pool], pages)
        changed = [self._places[row] for row in self._contents.move_to(state)]
        for pool, file in self._files.items():
            file.update(offset for owner, offset in changed if owner is pool)


class ImageFolder:
    """Holds each pool's image under its own name, the run's other files, and its output so far.

    With no pool, the image is a folder of its own, which stands for the run's home.
    """

    def __init__(self, recording: Recording, folder: Path) -> None:
        self._recording, self.folder = recording, folder
        self._pools = _PoolFiles(recording)
        self._files = FileImage(recording.file_pages, recording.recorded_ns)
        self._shown: dict[Pool, Path] = {}
        self._namesakes = namesakes(recording)
        self.output = folder / OUTPUT_NAME
        self._places = {pool.path: folder / pool.name for pool in reversed(recording.pools.all)}
        self._taken = {pool.name for pool in recording.pools.all}
        if pool := recording.main_pool:
            self._home, self._top = os.path.dirname(pool.path), folder
            self.image = folder / pool.name
            self._taken |= {OUTPUT_NAME, SCRIPT_NAME}
        else:
            self._home = recording.home
            self.image = self._top = folder / FILES_NAME
        # The home's own files have the first claim to their names.
        paths = {path for change in recording.files.changes for path in change.paths}
        for path in sorted(paths, key=lambda path: (not self._is_at_home(path), path)):
            self.place_of(path, paths)

    def place_of(self, path: str, folders: Container[str] = ()) -> Path:
        """A file outside the home goes by its last name, unless it is in one of `folders`."""
        if path not in self._places:
            parent, name = os.path.split(path)
            is_nested = self._is_at_home(parent) or parent in folders or parent in self._places
            self._places[path] = (
                self.place_of(parent, folders) / name
                if is_nested and parent != self._home
                else self._top / claim_name(name, self._taken)
            )
        return self._places[path]

    def close(self) -> None:
        self._pools.close()
        self._files.close()

    def show(self, state: State, log: WriteLog | None = None) -> None:
        """Make the folder hold exactly this state, whatever was done to it since the last one."""
        recording = self._recording
        pools = self._pool_places(state.step)
        if pools != self._shown:
            self._pools.close()
            self._shown = pools
        bystanders = {path: unchanged(each) for path, each in recording.files.bystanders.items()}
        tree = _without(bystanders | recording.tree(state), (pool.path for pool in pools))
        kept = [*self._files.reusable(tree, log).values()]
        kept += pools.values() if self._pools.repair(state.step) else ()
        self.folder.mkdir(parents=True, exist_ok=True)
        empty_folder(self.folder, map(str, kept))
        self._top.mkdir(exist_ok=True)
        self._pools.show(state, pools)
        self._files.write(tree, self._made_place, self._target_of)
        self.output.write_bytes(recording.exchange.output[: recording.output_before(state.step)])

    def _pool_places(self, step: int) -> dict[Pool, Path]:
        """A pool that has taken another's name takes its place. The image is there even if the
        program has removed it."""
        names = self._recording.pool_names
        current, unmapped = names.at(step), names.unmapped(step)
        places = {pool: self.folder / pool.name for pool in current}
        for pool, name in current.items():
            if name and (first := self._namesakes.get(name, pool)) is not pool:
                other = next(each for each in places if places[each].name == first.name)
                places[pool], places[other] = places[other], places[pool]
        return {
            pool: place
            for pool, place in places.items()
            if current[pool] or (place == self.image and pool.path not in unmapped)
        }

    def _is_at_home(self, path: str) -> bool:
        return path.startswith(self._home.rstrip("/") + "/")

    def _target_of(self, target: str) -> str:
        """An absolute link would lead out of the image, to what the user has."""
        path = os.path.normpath(target)
        if not self._is_at_home(path):
            return target
        is_in_image = any(f"{each}/".startswith(f"{path}/") for each in self._places)
        return str(self.place_of(path)) if is_in_image else target

    def _made_place(self, path: str) -> Path:
        place = self.place_of(path)
        place.parent.mkdir(parents=True, exist_ok=True)
        return place


class ImageView:
    """A private view in which the command finds a crash state at its usual paths."""

    def __init__(self, recording: Recording, scratch: Path) -> None:
        self._view = View(scratch)
        self._view.logs_writes = recording.has_huge_file
        self._files = FileImage(recording.file_pages, recording.recorded_ns)
        self._recording, self._pools = recording, _PoolFiles(recording)
        self._first = recording.tree(State(0))
        self._names: dict[Pool, Path] = {}

    def close(self) -> None:
        self._pools.close()
        self._files.close()
        self._view.close()

    def show(self, state: State) -> View:
        view, pools = self._view, self._recording.pools.all
        current = self._recording.pool_names.at(state.step)
        names = {pool: name for pool in pools if (name := current[pool])}
        self._show_files(self._recording.tree(state), names, state.step)
        for path in self._recording.pool_names.vacated(state.step):
            view.hide(path)
        self._pools.show(state, {pool: view.private_path(name) for pool, name in names.items()})
        for path, pool in self._recording.pool_names.links_at(state.step).items():
            if pool in names:
                (link := view.private_path(path)).unlink(missing_ok=True)
                link.hardlink_to(view.private_path(names[pool]))
        return view

    def show_start(self) -> View:
        """The ordinary files as the run found them, and the user's own pools."""
        self._show_files(self._first, {}, 0)
        return self._view

    def _show_files(self, tree: Tree, pools: dict[Pool, Path], step: int) -> None:
        view, bystanders = self._view, self._recording.files.bystanders
        if pools != self._names:
            self._pools.close()
            self._names = pools
        changed = {
            path: unchanged(inode)
            for path, inode in bystanders.items()
            if inode.is_file and has_changed_since(inode)
        }
        tree = _without(changed | tree, map(str, pools.values()))
        kept = {*self._files.reusable(tree, view.take_writes())}
        kept.update(map(str, pools.values() if self._pools.repair(step) else ()))
        view.clear(frozenset(kept))
        hidden = "\0"
        for path in self._hidden(tree):
            if not path.startswith(hidden):
                view.hide(path)
                hidden = f"{path}/"
        self._files.write(tree, view.private_path)

    def _hidden(self, tree: Tree) -> list[str]:
        """A private file covers the user's by itself, but a folder would show its entries."""
        return sorted(
            (
                path
                for path in self._recording.file_paths
                if (path not in tree or tree[path].inode.is_folder) and os.path.lexists(path)
            ),
            key=lambda path: path.split("/"),
        )


class StartingViews:
    """Views for clean runs. They are used again, so that a large file is copied only once."""

    def __init__(self, recording: Recording, scratch: Path) -> None:
        self._recording, self._scratch = recording, scratch
        self._idle: list[ImageView] = []

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    @contextmanager
    def take(self) -> Iterator[View]:
        try:
            images = self._idle.pop()
        except IndexError:
            images = ImageView(self._recording, self._scratch)
        try:
            yield images.show_start()
        finally:
            self._idle.append(images)


def namesakes(recording: Recording) -> dict[Path, Pool]:
    """For each name, the pool whose image stands for all those that end up with it."""
    pools = [*reversed(recording.pools.all), *filter(None, [recording.main_pool])]
    return {recording.pool_names.last[pool]: pool for pool in pools}


def _without(tree: Tree, paths: Iterable[str]) -> Tree:
    for path in paths:
        tree.pop(path, None)
    return tree


def save_image(recording: Recording, state: State, folder: Path) -> tuple[Path, Path]:
    """Write a state to a new folder, and return the paths of its image and output."""
    images = ImageFolder(recording, folder)
    try:
        images.show(state)
    finally:
        images.close()
    return images.image, images.output
