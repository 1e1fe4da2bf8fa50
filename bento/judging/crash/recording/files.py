"""The history of a run's ordinary files: its events by path, turned into changes to inodes."""

import os
import stat
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from bento.judging.crash.recording.file_events import STORE, FileEvent, Spool
from bento.judging.crash.recording.inodes import (
    Attribute,
    Change,
    Inode,
    Name,
    Sync,
    resizing,
    writing,
)
from bento.judging.crash.recording.links import Links
from bento.running.events import Kind

_NEW_FOLDER, _NEW_FILE = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644
_MAKING = (Kind.FILE_CREATE, Kind.FOLDER_CREATE, Kind.NODE_CREATE, Kind.FILE_SYMLINK)


class FileHistory:
    """It knows only the names that the run uses. The user's other files stay where they are."""

    def __init__(self, events: Iterable[FileEvent], spool: Spool) -> None:
        self.spool = spool
        self.root = Inode(_NEW_FOLDER, os.stat("/").st_dev, original="/", is_shared=True)
        self.changes: list[Change] = []
        self.syncs: list[Sync] = []
        self.initial: dict[Name, Inode | None] = {}
        self.inodes: list[Inode] = []
        # The user's files beside those that the run changes, by path.
        self.bystanders: dict[str, Inode] = {}
        self.other_names: set[str] = set()  # of changed files, which the run never uses
        self.attribute_calls: dict[Inode, FileEvent] = {}  # the last that changes extended ones
        self._entries: dict[Name, Inode | None] = {}
        self._numbered: dict[int, Inode] = {}
        self._linked: dict[tuple[int, int], Inode] = {}
        self._lengths: dict[Inode, int] = {}
        self._settings: dict[tuple[Inode, Attribute | None], int] = {}
        self._paths: dict[Inode, str] = {}
        for event in events:
            self._add(event)
        self._name_unnamed()
        self.steps = [change.event.step for change in self.changes]
        self.renamings = [n for n, change in enumerate(self.changes) if change.names]

    @cached_property
    def links(self) -> Links:
        return Links(self.initial, self.changes)

    def changes_before(self, step: int) -> int:
        return bisect_left(self.steps, step)

    def include(self, path: str) -> None:
        """A file of the user's that the run opened for writing, whether or not it wrote."""
        vars(self).pop("links", None)
        if os.path.isfile(path):
            folder: Inode | None = self.root
            for part in path.split("/")[1:]:
                if folder and folder.is_shared:
                    self._entry((folder, part))
                    folder = self.initial[folder, part]

    def _name_unnamed(self) -> None:
        """A file from O_TMPFILE goes by the name that it is given later."""
        links = (each for each in reversed(self.changes) if each.event.kind == Kind.FILE_LINK)
        names = {each.inode: each.event.new_path for each in links if not each.event.path}
        for index in (index for inode in names for index in (*inode.changes, *inode.settings)):
            if not (change := self.changes[index]).event.path:
                event = change.event._replace(path=names[change.inode])
                self.changes[index] = change._replace(event=event)

    def _add(self, event: FileEvent) -> None:
        if event.kind == Kind.SYNC_ALL:
            device = self._name(event.path)[0].device if event.path else None
            inode = self._entry(self._name(event.path)) if event.path else None
            self.syncs.append(Sync(event, None, inode.device if inode else device))
        elif event.kind in _MAKING:
            self._make(event)
        elif inode := self._inode(event):
            self._change(event._replace(path=event.path or self._paths.get(inode, "")), inode)

    def _change(self, event: FileEvent, inode: Inode) -> None:
        length, stop = self._lengths.get(inode, inode.length), event.offset + event.size
        if event.kind == Kind.FILE_ATTRIBUTE and event.call.endswith("xattr"):
            self.attribute_calls[inode] = event
        match event.kind:
            case Kind.FILE_SYNC:
                self.syncs.append(Sync(event, inode))
            case Kind.FILE_WRITE | Kind.FILE_ZERO:
                if event.kind == Kind.FILE_ZERO or event.call == STORE:
                    stop = min(stop, length)
                if stop > event.offset:
                    self._change_bytes(writing(event, inode, event.offset, stop, length))
            case Kind.FILE_RESIZE if event.offset != length:
                self._change_bytes(resizing(event, inode, length, event.offset))
            case Kind.FILE_ATTRIBUTE:
                self._set(Change(event, inode, stages=1))
            case Kind.FILE_REMOVE:
                self._rename(event, inode, (event.path, None))
            case Kind.FILE_LINK:
                self._rename(event, inode, (event.new_path, inode))
            case Kind.FILE_RENAME:
                self._rename(event, inode, (event.path, None), (event.new_path, inode))
            case Kind.FILE_EXCHANGE:
                other = self._entry(self._name(event.new_path))
                self._rename(event, inode, (event.path, other), (event.new_path, inode))

    def _set(self, change: Change) -> None:
        inode, value = change.inode, change.event.offset
        user, group = inode.owner or (os.geteuid(), os.getegid())
        first = inode.mode if change.attribute == "mode" else user << 32 | group
        key = inode, change.attribute
        # Images would have to copy all of such a folder, and the program may be in it.
        holds_run = f"{os.getcwd()}/".startswith(f"{inode.original}/".replace("//", "/"))
        if inode.is_shared and (change.attribute == "time" or holds_run):
            return
        if change.attribute == "time" or value != self._settings.get(key, first):
            self._unshare(inode)
            self._settings[key] = value
            inode.settings.append(len(self.changes))
            self.changes.append(change)

    def _change_bytes(self, change: Change) -> None:
        self._lengths[change.inode] = change.new_length
        change.inode.changes.append(len(self.changes))
        self.changes.append(change)

    def _make(self, event: FileEvent) -> None:
        is_link = event.kind == Kind.FILE_SYMLINK
        mode = stat.S_IFLNK | 0o777 if is_link else event.offset
        # A socket means nothing without its server, and only root can make a device.
        if event.kind == Kind.NODE_CREATE and not stat.S_ISFIFO(mode):
            return
        device = self._name(event.path)[0].device if event.path else 0
        inode = self._numbered[event.file] = Inode(mode, device, target=event.new_path)
        self.inodes.append(inode)
        if event.path:
            self._rename(event, inode, (event.path, inode))

    def _rename(self, event: FileEvent, inode: Inode, *paths: tuple[str, Inode | None]) -> None:
        names = tuple((self._name(path), new) for path, new in paths)
        for (name, new), (path, _) in zip(names, paths, strict=True):
            if old := self._entry(name):
                self._unshare(old)
            self._entries[name] = new
            if new:
                self._paths[new], new.device = path, name[0].device
        self.changes.append(Change(event, inode, names=names, stages=int(bool(event.call))))

    def _inode(self, event: FileEvent) -> Inode | None:
        """A path is trusted first: in a private view, a new copy may reuse a file's number."""
        inode = self._entry(self._name(event.path)) if event.path else None
        if event.path == "/":
            return self.root
        if not event.path or (inode is None and event.kind != Kind.FILE_REMOVE):
            inode = self._numbered.get(event.file) if event.file else None
        hint = event.new_path if event.kind in (Kind.FILE_WRITE, Kind.FILE_SYNC) else ""
        if inode is None and hint and (inode := self._entry(self._name(hint))):
            self._paths.setdefault(inode, hint)
        if inode is None and event.path and event.kind in (Kind.FILE_WRITE, Kind.FILE_RESIZE):
            inode = self._assume(self._name(event.path), _NEW_FILE)
        if inode:
            self._numbered[event.file] = inode
            if event.path:
                self._paths[inode] = event.path
        return inode

    def _name(self, path: str) -> Name:
        folder, (*above, last) = self.root, path.split("/")[1:] or [path]
        for part in above:
            inner = self._entry((folder, part))
            is_there = inner is not None and inner.is_folder
            folder = inner if inner and is_there else self._assume((folder, part), _NEW_FOLDER)
        return folder, last

    def _assume(self, name: Name, mode: int) -> Inode:
        """Something that a client has made, which is not traced."""
        inode = self._entries[name] = Inode(mode, name[0].device)
        self.initial[name] = self.initial.get(name) or inode
        self.inodes.append(inode)
        return inode

    def _entry(self, name: Name) -> Inode | None:
        if name not in self._entries:
            folder, found = name[0], None
            if folder.original and name[1]:
                found = self._load(os.path.join(folder.original, name[1]))
            self._entries[name] = self.initial[name] = found
        return self._entries[name]

    def _load(self, path: str) -> Inode | None:
        inode = users_inode(path)
        if inode is None or inode.status is None:
            return None
        known = self._linked.setdefault((inode.device, inode.status.st_ino), inode)
        if inode.is_folder or known is inode:
            self.inodes.append(inode)
            return inode
        return known

    def _unshare(self, folder: Inode) -> None:
        """A folder that moves, or goes, takes all that it holds with it."""
        if folder.is_shared and folder.original:
            folder.is_shared = False
            for name in listing(folder.original):
                self._entry((folder, name))
                if inner := self.initial[folder, name]:
                    self._unshare(inner)


def users_inode(path: str) -> Inode | None:
    try:
        status = os.lstat(path)
        target = os.readlink(path) if stat.S_ISLNK(status.st_mode) else ""
    except OSError:
        return None
    mode, owner = status.st_mode, (status.st_uid, status.st_gid)
    if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
        return None
    length = status.st_size * stat.S_ISREG(mode)
    return Inode(mode, status.st_dev, length, path, status, None, target, owner, stat.S_ISDIR(mode))


def listing(folder: str) -> Iterator[str]:
    with suppress(OSError):
        yield from sorted(os.listdir(folder))
