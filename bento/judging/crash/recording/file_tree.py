"""The names, lengths and bytes of the ordinary files at one crash."""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from bento.judging.crash.recording.files import FileHistory
from bento.judging.crash.recording.inodes import SECTOR, Change, Dropped, Inode, lowest_bit
from bento.running.events import Kind
from bento.support.sparse import PAGE

_CHECKPOINT = 64  # changes to a page between two copies of it


class Version(NamedTuple):
    """Of one inode. Equal versions have equal contents."""

    inode: Inode
    mode: int
    length: int
    changes: int = 0  # how many of its own have left a mark
    owner: tuple[int, int] | None = None  # if the run has set that
    time: int | None = None  # likewise, of its modification
    dropped: Dropped = ()  # from those


Tree = dict[str, Version]  # by path, with each folder before what it holds


def tree_at(history: FileHistory, step: int, dropped: Dropped = ()) -> Tree:
    """It leaves out the folders that are shared with the user."""
    count, changes = history.changes_before(step), history.changes
    held, losses = defaultdict(list), defaultdict(list)
    for (folder, name), inode in history.links.entries(count, dict(dropped)).items():
        held[folder].append((name, inode))
    for loss in dropped:
        if not changes[loss[0]].names:
            losses[changes[loss[0]].inode].append(loss)
    tree, waiting = {}, [("", history.root)]
    while waiting:
        path, folder = waiting.pop()
        for name, inode in held.pop(folder, ()):
            if not inode.is_shared:
                tree[f"{path}/{name}"] = _version(history, inode, count, losses.get(inode, []))
            if inode.is_folder:
                waiting.append((f"{path}/{name}", inode))
    return tree


def fingerprint_of(tree: Tree) -> Hashable:
    """Masks are hashed as text, since an integer's hash repeats every 61 bits."""
    return hash(
        frozenset(
            (path, *version[:-1], *((index, hex(mask)) for index, mask in version.dropped))
            for path, version in tree.items()
        )
    )


def unchanged(inode: Inode) -> Version:
    return Version(inode, inode.mode, inode.length)


def _version(
    history: FileHistory, inode: Inode, count: int, losses: list[tuple[int, int]]
) -> Version:
    changes, own = history.changes, bisect_left(inode.changes, count)
    length = changes[inode.changes[own - 1]].new_length if own else inode.length
    settings = inode.settings[: bisect_left(inode.settings, count)]
    if settings:
        settings = sorted({*settings} - {index for index, _ in losses})
        losses = [loss for loss in losses if not changes[loss[0]].attribute]
    for index, mask in losses:
        if stages := mask >> changes[index].sectors:
            length = changes[index].length_after(lowest_bit(stages))
            break
    # Losses that cannot be seen must not tell two versions apart.
    visible = []
    for index, mask in losses:
        change = changes[index]
        within = min(max(-(-length // SECTOR) - change.first_sector, 0), change.sectors)
        beyond = change.sector_parts >> within << within if length > change.start else -1
        visible.append((index, (mask | beyond) & change.sector_parts | mask & _cut_part(change)))
    while visible and visible[-1][0] == inode.changes[own - 1]:
        change = changes[visible[-1][0]]
        if visible[-1][1] != change.sector_parts | _cut_part(change):
            break
        visible.pop()
        own -= 1
    # A write sets the time anew.
    written = inode.changes[own - 1] if own else -1
    values = {
        changes[index].attribute: changes[index].event.offset
        for index in settings
        if index > written or changes[index].attribute != "time"
    }
    owner = divmod(values["owner"], 1 << 32) if "owner" in values else None
    mode, dropped = values.get("mode", inode.mode), tuple(loss for loss in visible if loss[1])
    return Version(inode, mode, length, own, owner, values.get("time"), dropped)


def _cut_part(change: Change) -> int:
    return change.stage_parts * change.is_cut


class Pages:
    """Makes any page of any version, at the cost of the latest changes to that page."""

    def __init__(self, history: FileHistory) -> None:
        self._history = history
        self.written = cache(self._index)
        self._changes_to = cache(self._merged)
        self._cuts = cache(lambda inode: [n for n in inode.changes if history.changes[n].is_cut])
        self._checkpoints: dict[tuple[Inode, int, int], bytes] = {}

    def page(self, version: Version, number: int, lost: Mapping[int, int]) -> bytes:
        """`lost` is the version's `dropped`."""
        inode = version.inode
        own = self._changes_to(inode, number) if self.is_changed(inode, number) else []
        stop = bisect_left(own, inode.changes[version.changes - 1] + 1) if version.changes else 0
        whole = min(stop, bisect_left(own, version.dropped[0][0])) if version.dropped else stop
        done = whole // _CHECKPOINT * _CHECKPOINT
        content = bytearray(self._checkpoint(inode, number, own, done))
        for index in own[done:stop]:
            self._apply(self._history.changes[index], lost.get(index, 0), number * PAGE, content)
        return bytes(content[: max(version.length - number * PAGE, 0)])

    def is_changed(self, inode: Inode, number: int) -> bool:
        """False if the page is as at the start, in every version that is long enough."""
        return number in self.written(inode) or any(True for _ in self._cuts_of(inode, number))

    def differing(self, old: Version, new: Version) -> Iterator[int]:
        """The pages of `new` that may differ from `old`, once that has been given its length."""
        inode, changes = new.inode, self._history.changes
        first, last = sorted((old.changes, new.changes))
        indexes = {*inode.changes[first:last], *(n for n, _ in {*old.dropped} ^ {*new.dropped})}
        pages, bare = set[int](), [(old.length, new.length)]
        for change in map(changes.__getitem__, indexes):
            pages.update(range(change.start // PAGE, -(-change.stop // PAGE)))
            bare += [(change.new_length, change.old_length)] * change.is_cut
        # Beyond the first contents, only a page that is ever written can hold anything.
        for start, stop in ((a // PAGE, -(-b // PAGE)) for a, b in set(bare) if b > a):
            pages.update(range(start, min(stop, -(-inode.length // PAGE))))
            written, span = self.written(inode), range(start, stop)
            pages.update(span if len(span) < len(written) else filter(span.__contains__, written))
        return (number for number in sorted(pages) if number * PAGE < new.length)

    def _index(self, inode: Inode) -> dict[int, list[int]]:
        pages: dict[int, list[int]] = {}
        for index in inode.changes:
            change = self._history.changes[index]
            if change.event.kind != Kind.FILE_RESIZE:
                for number in range(change.start // PAGE, -(-change.stop // PAGE)):
                    pages.setdefault(number, []).append(index)
        return pages

    def _cuts_of(self, inode: Inode, number: int) -> Iterator[int]:
        changes, start = self._history.changes, number * PAGE
        for index in self._cuts(inode):
            if changes[index].new_length < start + PAGE and changes[index].old_length > start:
                yield index

    def _merged(self, inode: Inode, number: int) -> list[int]:
        return sorted([*self.written(inode).get(number, ()), *self._cuts_of(inode, number)])

    def _checkpoint(self, inode: Inode, number: int, own: list[int], done: int) -> bytes:
        known = done
        while known and (inode, number, known) not in self._checkpoints:
            known -= _CHECKPOINT
        if known:
            content = bytearray(self._checkpoints[inode, number, known])
        else:
            content = bytearray(first_bytes(inode, number * PAGE, PAGE))
        for count, index in enumerate(own[known:done], known + 1):
            self._apply(self._history.changes[index], 0, number * PAGE, content)
            if count % _CHECKPOINT == 0:
                self._checkpoints[inode, number, count] = bytes(content)
        return bytes(content)

    def _apply(self, change: Change, lost: int, base: int, content: bytearray) -> None:
        if change.is_cut and not lost & change.stage_parts:
            at = max(change.new_length - base, 0)
            content[at:] = bytes(PAGE - at)
            return
        start, stop = max(change.start, base), min(change.stop, base + PAGE)
        spans = [(start, stop)] * (stop > start)
        if lost and spans:
            lost >>= start // SECTOR - change.first_sector
            edges = enumerate(range(start // SECTOR * SECTOR, stop, SECTOR))
            lost &= (1 << PAGE // SECTOR) - 1
            spans = [(max(at, start), min(at + SECTOR, stop)) for n, at in edges if ~lost >> n & 1]
        event, spool = change.event, self._history.spool
        for start, stop in spans:
            content[start - base : stop - base] = (
                spool.read(event.source + start - event.offset, stop - start)
                if event.kind == Kind.FILE_WRITE
                else bytes(stop - start)
            )


def first_bytes(inode: Inode, offset: int, size: int) -> bytes:
    """What the file held when the run began, and then zeros."""
    if inode.content is None or offset >= inode.length:
        return bytes(size)
    descriptor = os.open(inode.content, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset).ljust(size, b"\0")
    finally:
        os.close(descriptor)
