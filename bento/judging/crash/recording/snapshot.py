"""Copying the user's files as the run found them, so that nothing later can change an image."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from bento.judging.crash.recording.file_events import refusal_of
from bento.judging.crash.recording.file_tree import tree_at
from bento.judging.crash.recording.files import FileHistory, listing, users_inode
from bento.judging.crash.recording.inodes import Inode
from bento.running.launch import View
from bento.support.errors import BentoError
from bento.support.scratch import SCRATCH_PREFIX, require_room
from bento.support.sparse import copy_file

_MOST_BYSTANDERS, _MOST_BYSTANDER_BYTES = 20_000, 256 << 20
_MOST_SEARCHED = 100_000


def take_snapshot(history: FileHistory, view: View, folder: Path, pools: Collection[str]) -> None:
    """The run was in `view`, so the user's files are still as they were."""
    for path in view.written().keys() - pools:
        history.include(path)
    for path in _other_names(history):
        history.include(path)
        history.other_names.add(path)
    if not pools:
        history.bystanders = _bystanders(history)
        _refuse_data_in_attributes(history, view)
    for number, inode in enumerate([*history.inodes, *history.bystanders.values()]):
        if inode.original and not inode.is_shared:
            inode.extended_attributes = _own_attributes(inode.original)
        if inode.original and inode.length:
            inode.content = folder / f"file-{number}"
            try:
                copy_file(inode.original, inode.content)
            except OSError as error:
                require_room(folder)
                if history.bystanders.pop(inode.original, None) is None:
                    raise BentoError(f"cannot copy {inode.original}: {error.strerror}") from error
    owner = None  # a server may have dropped root
    for path, version in tree_at(history, max(history.steps, default=0) + 1).items():
        if not version.inode.original and (left := view.current(path)):
            owner = version.inode.owner = (status := left.lstat()).st_uid, status.st_gid
    for inode in history.inodes:
        is_given_away = any(history.changes[index].attribute == "owner" for index in inode.settings)
        if not inode.original:
            inode.owner = None if is_given_away else inode.owner or owner


def home_of(history: FileHistory) -> str:
    """The folder that an image stands for: the working folder, if the run changes files in it."""
    folders = _changed_folders(history)
    here = os.getcwd()
    if not folders or any(f"{folder}/".startswith(f"{here}/") for folder in folders):
        return here
    return os.path.commonpath(list(folders))


def has_changed_since(inode: Inode) -> bool:
    try:
        now, then = os.lstat(inode.original or ""), inode.status
    except OSError:
        return True
    return then is None or (now.st_ino, now.st_ctime_ns) != (then.st_ino, then.st_ctime_ns)


def _own_attributes(path: str | Path) -> dict[str, bytes]:
    """The extended attributes in which a program can keep data."""
    with suppress(OSError):
        names = os.listxattr(path, follow_symlinks=False)
        return {name: os.getxattr(path, name) for name in names if name.startswith("user.")}
    return {}


def _refuse_data_in_attributes(history: FileHistory, view: View) -> None:
    """A trace lacks their values. Tools such as sed also set ACLs, which hold no data."""
    if not history.attribute_calls:
        return
    for path, version in tree_at(history, max(history.steps, default=0) + 1).items():
        if (event := history.attribute_calls.get(version.inode)) and (left := view.current(path)):
            if _own_attributes(left) != _own_attributes(version.inode.original or ""):
                raise refusal_of(event.call, event.path or path)


def _other_names(history: FileHistory) -> Iterator[str]:
    """The hard links, in the home, of the user's files that the run changes."""
    known = Counter(history.initial.values())
    missing = {
        (status.st_dev, status.st_ino): status.st_nlink - known[inode]
        for inode in history.inodes
        if (status := inode.status) and inode.is_file and (inode.changes or inode.settings)
    }
    used = {os.path.join(folder.original or "", name) for folder, name in history.initial}
    walk = os.walk(home_of(history))
    paths = (os.path.join(top, name) for top, _, names in walk for name in names)
    remaining = sum(missing.values())
    for path in islice(paths, _MOST_SEARCHED if remaining else 0):
        status = inode.status if path not in used and (inode := users_inode(path)) else None
        if status and (status.st_dev, status.st_ino) in missing:
            yield path
            if not (remaining := remaining - 1):
                return


def _changed_folders(history: FileHistory) -> set[str]:
    """Those of the user's that hold something which the run changes."""
    names = [name for change in history.changes for name, _ in change.names]
    names += (name for name, inode in history.initial.items() if inode and not inode.is_shared)
    return {folder.original for folder, _ in names if folder.is_shared and folder.original}


def _bystanders(history: FileHistory) -> dict[str, Inode]:
    """What a checker may need besides: the rest of each changed folder below the home, and the
    home's own data files. Past a limit, a folder is left out."""
    home, found = home_of(history), dict[str, Inode]()
    known = {os.path.join(folder.original or "", name) for folder, name in history.initial}
    shared = {inode.original for inode in history.inodes if inode.is_shared}
    changed = (folder for folder in _changed_folders(history) if folder.startswith(f"{home}/"))
    tops = {os.path.join(home, os.path.relpath(folder, home).split("/")[0]) for folder in changed}

    def walk(folder: str, is_deep: bool) -> Iterator[Inode]:
        for name in listing(folder):
            path = os.path.join(folder, name)
            inode = None if name.startswith(SCRATCH_PREFIX) else users_inode(path)
            if inode is None or (path in known and path not in shared):
                continue
            if inode.is_folder and is_deep:
                yield inode
                yield from walk(path, is_deep)
            elif inode.target or (inode.is_file and (is_deep or not inode.mode & 0o111)):
                yield inode

    is_own = home != os.getcwd() and home.count("/") > 1
    for top in [*sorted(tops), home] if home != "/" else ():
        inodes, size = [], 0
        for inode in walk(top, top != home or is_own):
            inodes.append(inode)
            if (
                len(inodes) > _MOST_BYSTANDERS
                or (size := size + inode.length) > _MOST_BYSTANDER_BYTES
            ):
                break
        else:
            found |= {inode.original or "": inode for inode in inodes}
    return found
