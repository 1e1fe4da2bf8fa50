"""The order in which changes to folders persist.

Under both models, a file that moves is never lost on the way: not into a new folder that is lost,
and not with a folder that it has left.

Under `linux`, one folder's changes also persist in order, as in the journals of ext4 and XFS. But
btrfs has a log too, which holds only the files that were synced, and it can persist before the
rest. So a change to such a *logged* file needs only the earlier changes to other logged files, and
no removals. The new folders that hold it come with it.

A file keeps a prefix of the changes to its attributes. Under `linux`, a later change to its names
needs them, since all three file systems then write the whole inode.

A new file that was synced, but whose folder was not, has its name only in that log. A rename over
it takes the name out of the log, and goes into the log itself only if it moves a logged file. If it
does not, the creation is *unlogged*: it can be lost again, whatever else persists.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence

from bento.judging.crash.recording.files import FileHistory
from bento.judging.crash.recording.inodes import Change, Inode, Name, Sync
from bento.running.events import Kind

_CREATING = (Kind.FILE_CREATE, Kind.FOLDER_CREATE, Kind.FILE_SYMLINK, Kind.NODE_CREATE)
_NEVER = 1 << 62

# What one change offers and another wants: a change itself, or a folder's journal or log. In a log
# it comes with the change's inode, which does not wait for itself.
Key = tuple[object, Inode | None]


class Keys:
    def __init__(self) -> None:
        self._inodes: dict[object, set[Inode | None]] = defaultdict(set)

    def add(self, keys: Iterator[Key]) -> None:
        for key, inode in keys:
            self._inodes[key].add(inode)

    def meets(self, keys: Iterator[Key]) -> bool:
        return any(
            key in self._inodes and (inode is None or self._inodes[key] != {inode})
            for key, inode in keys
        )


class NameOrder:
    """A change needs each earlier one that offers a key which it wants."""

    def __init__(self, history: FileHistory, syncs: Sequence[Sync], is_linux: bool) -> None:
        self._history, self._changes, self._is_linux = history, history.changes, is_linux
        self.creations: dict[Inode, int] = {}
        self.first_moves: dict[Inode, int] = {}  # to another folder
        self._needs: dict[int, list[int]] = {}
        # The steps after which a change is logged, and a new folder comes with a logged file.
        self._logged_at: dict[int, int] = {}
        self._carried_at: dict[int, int] = {}
        self.unlogged: dict[int, range] = {}  # creations, and the steps at which they are
        self._replaced: dict[int, int] = {}  # the creation of each rename's victim
        self._link()
        if is_linux:
            self._date(syncs)

    def wants(self, index: int, step: int) -> Iterator[Key]:
        change = self._changes[index]
        if change.attribute or self._is_linux:
            yield from ((("attributes", inode), None) for inode in change.inodes if inode.settings)
        if change.attribute:
            return
        yield from ((earlier, None) for earlier in self._needs[index])
        if self._is_linux and self._carried_at.get(index, _NEVER) >= step:
            is_logged = self._logged_at[index] < step
            for folder in change.folders:
                yield (("log", folder), change.inode) if is_logged else (folder, None)

    def offers(self, index: int, step: int) -> Iterator[Key]:
        change = self._changes[index]
        yield ("attributes", change.inode) if change.attribute else index, None
        for folder in change.folders if self._is_linux else ():
            yield folder, None
            if self._logged_at[index] < step and change.event.kind != Kind.FILE_REMOVE:
                yield ("log", folder), change.inode

    def _link(self) -> None:
        parents: dict[Inode, Inode] = {}
        departures: dict[Inode, list[int]] = defaultdict(list)
        entries: dict[Name, Inode | None] = dict(self._history.initial)
        for index in self._history.renamings:
            change, needs = self._changes[index], list[int]()
            is_move = len(change.folders) > 1
            if change.event.kind == Kind.FILE_EXCHANGE and (is_move or not self._is_linux):
                needs += (self.creations[each] for each in change.inodes if each in self.creations)
            for name, new in change.names:
                folder, above = name[0], set[Inode]()
                while (
                    new
                    and (is_move or self._is_linux)
                    and folder in parents
                    and folder not in above
                ):
                    above.add(folder)
                    needs += [self.creations[folder]] if folder in self.creations else []
                    folder = parents[folder]
                if (old := entries.get(name)) and all(old is not to for _, to in change.names):
                    needs += departures.pop(old, ())
                    if new and old in self.creations:
                        self._replaced[index] = self.creations[old]
                entries[name] = new
                if new:
                    parents[new] = name[0]
                if is_move:
                    departures[name[0]].append(index)
                    self.first_moves.setdefault(change.inode, index)
            if change.event.kind in _CREATING:
                self.creations[change.inode] = index
            self._needs[index] = needs

    def _date(self, syncs: Sequence[Sync]) -> None:
        steps_of: dict[Inode | None, list[int]] = defaultdict(list)
        for sync in syncs:
            steps_of[sync.inode].append(sync.event.step)

        def next_sync(inode: Inode | None, change: Change) -> int:
            steps = steps_of.get(inode, ())
            at = bisect_right(steps, change.event.step)
            return steps[at] if at < len(steps) else _NEVER

        # A sync logs a file only if it finds a change that no sync of everything has covered.
        logged: dict[Inode, int] = defaultdict(lambda: _NEVER)
        for change in self._changes:
            for inode in change.inodes:
                first = min(next_sync(each, change) for each in (inode, *change.folders))
                if first < next_sync(None, change):
                    logged[inode] = min(logged[inode], first)
        for index in self._history.renamings:
            change = self._changes[index]
            self._logged_at[index] = min(logged[inode] for inode in change.inodes)
            since = max(self._logged_at[index], change.event.step)
            for earlier in self._needs[index]:
                if self._changes[earlier].event.kind == Kind.FOLDER_CREATE:
                    self._carried_at[earlier] = min(self._carried_at.get(earlier, _NEVER), since)
        for index, made in self._replaced.items():
            creation, start = self._changes[made], self._changes[index].event.step + 1
            syncs_after = (next_sync(each, creation) for each in (None, *creation.folders))
            if steps := range(start, min(self._logged_at[index], *syncs_after) + 1):
                known = self.unlogged.get(made, steps)
                self.unlogged[made] = range(known.start, max(known.stop, steps.stop))
