"""Putting a tree of ordinary files on disk. A large file costs only the pages that differ."""

import os
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from bento.judging.crash.recording.file_tree import Pages, Tree, Version, first_bytes, unchanged
from bento.judging.crash.recording.inodes import Inode
from bento.judging.crash.storage.tampering import WriteWatch
from bento.support.sparse import PAGE, copy_data, write_at

LARGE = 1 << 20
_PIECE = 64 * PAGE
_CREATE = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
_MOST_KEPT_OPEN = 32
_SIGN = 1 << 63

WriteLog = Mapping[int, Iterable[range]]  # what judges have written, by inode number


class _LargeFile:
    def __init__(self, pages: Pages, inode: Inode, path: Path) -> None:
        self._pages, self.path, self._version = pages, path, unchanged(inode)
        self.descriptor = os.open(path, _CREATE, 0o600)
        self._watch = WriteWatch(path, self.descriptor)
        if inode.content:
            with inode.content.open("rb") as first:
                copy_data(first.fileno(), self.descriptor)

    def close(self) -> None:
        self._watch.close()
        os.close(self.descriptor)

    def move_to(self, version: Version) -> None:
        os.ftruncate(self.descriptor, version.length)
        pages, self._version = self._pages.differing(self._version, version), version
        self._mend(pages)

    def repair(self, log: WriteLog | None) -> bool:
        """Undo what a judge wrote. False if the file must be made anew."""
        status, length = os.fstat(self.descriptor), self._version.length
        try:
            is_in_place = os.path.samestat(self.path.lstat(), status) and status.st_nlink == 1
        except OSError:
            return False
        if not is_in_place or self._watch.open_elsewhere():
            return False
        if self._watch.written():
            spans = [range(length)] if log is None else log.get(status.st_ino, ())
            os.ftruncate(self.descriptor, length)
            for span in (*spans, range(status.st_size, length)):
                stop = min(span.stop, length)
                for start in range(span.start // PAGE * PAGE, stop, _PIECE):
                    self._mend(self._suspects(start, min(start + _PIECE, stop)))
        return True

    def _suspects(self, start: int, stop: int) -> Iterable[int]:
        inode, numbers = self._version.inode, range(start // PAGE, -(-stop // PAGE))
        if os.pread(self.descriptor, stop - start, start) != first_bytes(
            inode, start, stop - start
        ):
            return numbers
        return (number for number in numbers if self._pages.is_changed(inode, number))

    def _mend(self, numbers: Iterable[int]) -> None:
        lost = dict(self._version.dropped)
        for number in numbers:
            wanted = self._pages.page(self._version, number, lost)
            if os.pread(self.descriptor, PAGE, number * PAGE) != wanted:
                write_at(self.descriptor, number * PAGE, wanted)
        self._watch.written()


class FileImage:
    """For each tree: call `reusable`, remove all other files, and call `write`."""

    def __init__(self, pages: Pages, changed_ns: int) -> None:
        """`changed_ns` is the time of modification for whatever the run has changed."""
        self._pages, self._changed_ns = pages, changed_ns
        self._large: dict[tuple[str, Inode], _LargeFile] = {}
        self._small: dict[Inode, tuple[Version, bytearray]] = {}

    def close(self) -> None:
        while self._large:
            self._large.popitem()[1].close()

    def reusable(self, tree: Tree, log: WriteLog | None = None) -> dict[str, Path]:
        for (path, inode), file in list(self._large.items()):
            paths = [each for each, version in tree.items() if version.inode is inode]
            if paths != [path] or not file.repair(log):
                self._large.pop((path, inode)).close()
        return {path: file.path for (path, _), file in self._large.items()}

    def write(
        self, tree: Tree, place_of: Callable[[str], Path], target_of: Callable[[str], str] = str
    ) -> None:
        """`place_of` makes the folders above a path. Links come last, so that none is followed."""
        places = {path: place_of(path) for path in tree}
        written: dict[Inode, Path] = {}
        for path, version in sorted(tree.items(), key=lambda item: bool(item[1].inode.target)):
            inode, place = version.inode, places[path]
            if inode.is_folder:
                place.mkdir(exist_ok=True)
            elif inode in written:
                os.link(written[inode], place, follow_symlinks=False)
            elif inode.target:
                place.symlink_to(target_of(inode.target))
            elif inode.is_file:
                self._write_file(path, version, place)
            else:
                os.mknod(place, version.mode)
            written.setdefault(inode, place)
        for path, version in reversed(tree.items()):
            self._set_attributes(version, places[path])
        self._small = {inode: held for inode, held in self._small.items() if inode in written}
        while len(self._large) > _MOST_KEPT_OPEN:
            self._large.pop(min(self._large, key=lambda key: tree[key[0]].length)).close()

    def _write_file(self, path: str, version: Version, place: Path) -> None:
        inode = version.inode
        if (path, inode) in self._large or max(inode.length, version.length) >= LARGE:
            if (path, inode) not in self._large:
                self._large[path, inode] = _LargeFile(self._pages, inode, place)
            self._large[path, inode].move_to(version)
            return
        old, content = self._small.get(inode) or (
            unchanged(inode),
            bytearray(first_bytes(inode, 0, inode.length)),
        )
        if old != version:
            del content[version.length :]
            content += bytes(version.length - len(content))
            lost = dict(version.dropped)
            for number in self._pages.differing(old, version):
                content[number * PAGE : (number + 1) * PAGE] = self._pages.page(
                    version, number, lost
                )
        self._small[inode] = version, content
        descriptor = os.open(place, _CREATE, 0o600)
        try:
            write_at(descriptor, 0, bytes(content))
        finally:
            os.close(descriptor)

    def _set_attributes(self, version: Version, place: Path) -> None:
        inode = version.inode
        own = os.geteuid(), os.getegid()
        if (owner := version.owner or inode.owner or own) != own or inode.settings:
            with suppress(OSError):  # only root can keep another's ownership
                os.chown(place, *owner, follow_symlinks=False)
        for name, value in inode.extended_attributes.items():
            with suppress(OSError):  # not every file system has them
                os.setxattr(place, name, value)
        if not inode.target:
            os.chmod(place, stat.S_IMODE(version.mode))
        time = (
            inode.status.st_mtime_ns if inode.status and not version.changes else self._changed_ns
        )
        if version.time is not None:
            time = (version.time + _SIGN) % (2 * _SIGN) - _SIGN
        os.utime(place, ns=(time, time), follow_symlinks=False)
