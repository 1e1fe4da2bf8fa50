"""Which changes to ordinary files a crash may lose at each step, and what each depends on.

Under both models:
- A sector keeps a prefix of its writes, and a file a prefix of its lengths.
- A write beyond the page at which a file was cut needs that cut.
- Changes to folders persist as `name_order` says.

Under `linux`, a sync of a new file or folder also covers its creation, unless that is unlogged.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from heapq import merge

import numpy as np

from bento.judging.crash.recording.files import FileHistory
from bento.judging.crash.recording.inodes import (
    SECTOR,
    Change,
    Dropped,
    Inode,
    Sync,
    lowest_bit,
    sectors_in,
)
from bento.judging.crash.storage.name_order import Keys, NameOrder
from bento.judging.crash.workload import FileSystem
from bento.support.sparse import PAGE

Parts = dict[int, int]  # masks, by change, in ascending order


class FileModel:
    def __init__(
        self,
        history: FileHistory,
        steps: int,
        file_system: FileSystem | None,
        removed: Container[object] = (),
        added: Iterable[Sync] = (),
    ) -> None:
        """With no file system, nothing can be lost. `removed` are sites whose syncs do nothing."""
        self.history, self._changes = history, history.changes
        self._is_linux = file_system == "linux"
        syncs = [sync for sync in history.syncs if sync.event.site not in removed]
        self.syncs = sorted([*syncs, *added], key=lambda sync: sync.event.step)
        # The last step at which any part of each change can be lost, and the site that ends that.
        self.last_unsafe = np.array(history.steps, np.int32)
        self.synced_by = [0] * len(self._changes)
        self._synced_early: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._names = NameOrder(history, self.syncs, self._is_linux)
        self._unlogged: dict[int, range] = {}
        if file_system and self._changes:
            self._date_parts(steps)
            self._unlogged = self._names.unlogged
        rows = [(index, span.start, span.stop) for index, span in self._unlogged.items()]
        self._unlogged_columns = np.array(rows, np.int64).reshape(-1, 3).T

    def unsafe(self, step: int, latest: int | None = None, since: int = 0) -> Parts:
        """What a crash at `step` may lose: from the change `since` on, or the `latest` few."""
        dates = self.last_unsafe[since : self.history.changes_before(step)]
        is_unsafe, (made, start, stop) = dates >= step, self._unlogged_columns
        if len(made):
            is_unsafe[made[(made >= since) & (start <= step) & (step < stop)] - since] = True
        indexes = (np.flatnonzero(is_unsafe)[-(latest or 0) :] + since).tolist()
        return {index: self.unsafe_parts(index, step) for index in indexes}

    def unsafe_parts(self, index: int, step: int) -> int:
        if not self.history.steps[index] < step <= self.last_unsafe[index]:
            return int(self._is_unsafe_again(index, step))
        parts = self._changes[index].parts
        for synced, mask in self._synced_early.get(index, ()):
            parts &= ~mask if synced < step else -1
        return parts

    def with_dependents(self, step: int, unsafe: Parts, seeds: Mapping[int, int]) -> Dropped:
        """All that is lost if these parts are."""
        lost: Parts = {}
        sectors: dict[Inode, int] = defaultdict(int)
        cuts: dict[Inode, int] = {}  # the first sector that needs a lost cut
        short, lost_keys = set[Inode](), Keys()
        for index, parts in unsafe.items():
            change, mask = self._changes[index], seeds.get(index, 0) & parts
            inode = change.inode
            if change.is_metadata:
                if self._is_unsafe_again(index, step):
                    lost |= {index: mask} if mask else {}
                elif mask or lost_keys.meets(self._names.wants(index, step)):
                    lost[index] = parts
                    lost_keys.add(self._names.offers(index, step))
                continue
            first, own = change.first_sector, change.sector_parts
            mask |= sectors[inode] >> first & own
            if inode in cuts:
                mask |= own & -1 << min(max(cuts[inode] - first, 0), change.sectors)
            if inode in short:
                mask |= change.stage_parts
            elif stages := mask & change.stage_parts:
                mask |= change.stage_parts & -1 << lowest_bit(stages)
            if mask := mask & parts:
                lost[index] = mask
                sectors[inode] |= (mask & own) << first
                if mask > own:
                    short.add(inode)
                    if change.is_cut:
                        cuts[inode] = min(cuts.get(inode, 1 << 62), _first_beyond(change))
        return tuple(lost.items())

    def with_predecessors(self, step: int, unsafe: Parts, seeds: Mapping[int, int]) -> Parts:
        """All that has persisted if these parts have. It is in descending order."""
        kept: Parts = {}
        sectors: dict[Inode, int] = defaultdict(int)
        sized, wanted = set[Inode](), Keys()
        for index, parts in reversed(unsafe.items()):
            change, mask = self._changes[index], seeds.get(index, 0) & parts
            inode = change.inode
            if change.is_metadata:
                if self._is_unsafe_again(index, step):
                    kept |= {index: mask} if mask else {}
                elif mask or wanted.meets(self._names.offers(index, step)):
                    kept[index] = parts
                    wanted.add(self._names.wants(index, step))
                continue
            first, own = change.first_sector, change.sector_parts
            if inode in sized or (change.is_cut and sectors[inode] >> _first_beyond(change)):
                mask |= change.stage_parts
            elif mask > own:
                mask |= change.stage_parts & (1 << mask.bit_length()) - 1
            if mask := (mask | sectors[inode] >> first & own) & parts:
                kept[index] = mask
                sectors[inode] |= (mask & own) << first
                if mask > own:
                    sized.add(inode)
        return kept

    def losses(self, step: int) -> Iterator[Dropped]:
        """Every set of parts that a crash can lose, and first the empty one."""
        unsafe = self.unsafe(step)
        parts = [
            (index, 1 << bit)
            for index, mask in unsafe.items()
            for bit in range(mask.bit_length())
            if mask >> bit & 1
        ]

        def extend(dropped: Dropped, start: int) -> Iterator[Dropped]:
            yield dropped
            lost = dict(dropped)
            for place, (index, part) in enumerate(parts[start:], start + 1):
                if not lost.get(index, 0) & part:
                    seeds = lost | {index: lost.get(index, 0) | part}
                    yield from extend(self.with_dependents(step, unsafe, seeds), place)

        return extend((), 0)

    def allows(self, step: int, dropped: Dropped) -> bool:
        if not dropped:
            return True
        unsafe = self.unsafe(step, since=dropped[0][0])
        return self.with_dependents(step, unsafe, dict(dropped)) == dropped

    def torn(self, dropped: Dropped) -> Iterator[Change]:
        """The changes that are lost in part."""
        return (self._changes[n] for n, mask in dropped if mask != self._changes[n].parts)

    def is_only_on_btrfs(self, step: int, dropped: Dropped) -> bool:
        is_unlogged = any(self._is_unsafe_again(index, step) for index, _ in dropped)
        return is_unlogged or any(True for _ in self._overtakers(step, dropped))

    def as_in_a_journal(self, step: int, dropped: Dropped) -> Dropped:
        """With the later changes to the same folders lost too, where they can be."""
        seeds = dict(dropped) | dict.fromkeys(self._overtakers(step, dropped), 1)
        return self.with_dependents(step, self.unsafe(step, since=dropped[0][0]), seeds)

    def _overtakers(self, step: int, dropped: Dropped) -> Iterator[int]:
        """The changes that persist ahead of their folder's journal, through btrfs's log."""
        lost, folders = dict(dropped), set[Inode]()
        first = next((index for index in lost if self._changes[index].names), None)
        if first is None or not self._is_linux:
            return
        renamings, executed = self.history.renamings, self.history.changes_before(step)
        for index in renamings[bisect_left(renamings, first) : bisect_left(renamings, executed)]:
            if index in lost:
                folders |= self._changes[index].folders
            elif folders & self._changes[index].folders:
                yield index

    def _is_unsafe_again(self, index: int, step: int) -> bool:
        return step in self._unlogged.get(index, ()) and self.last_unsafe.item(index) < step

    def _date_parts(self, end: int) -> None:
        bytes_of: dict[Inode, Parts] = defaultdict(dict)
        names: Parts = {}
        changes = ((change.event.step, 1, n) for n, change in enumerate(self._changes))
        syncs = ((sync.event.step, 0, n) for n, sync in enumerate(self.syncs))
        for step, is_change, index in merge(syncs, changes):
            if is_change:
                if (change := self._changes[index]).parts:
                    (names if change.is_metadata else bytes_of[change.inode])[index] = change.parts
                    self.last_unsafe[index] = end
                continue
            sync = self.syncs[index]
            inodes = [sync.inode] if sync.inode else list(bytes_of)
            for inode in inodes:
                if sync.inode or sync.device in (None, inode.device):
                    earlier = self._before_call(sync, bytes_of[inode])
                    self._cover(sync, bytes_of[inode], self._covered_bytes(sync, earlier))
                    if not bytes_of[inode]:
                        del bytes_of[inode]
            if seeds := self._covered_names(sync, self._before_call(sync, names)):
                self._cover(sync, names, self.with_predecessors(step + 1, names, seeds))

    def _before_call(self, sync: Sync, unsafe: Parts) -> Parts:
        """What another thread changes while a sync runs, that sync may miss."""
        last, steps = sync.event.covers, self.history.steps
        if last is None or not unsafe or steps[next(reversed(unsafe))] <= last:
            return unsafe
        return {index: parts for index, parts in unsafe.items() if steps[index] <= last}

    def _cover(self, sync: Sync, unsafe: Parts, covered: Parts) -> None:
        for index, mask in covered.items():
            unsafe[index] &= ~mask
            if unsafe[index]:
                self._synced_early[index].append((sync.event.step, mask))
            else:
                del unsafe[index]
                self.last_unsafe[index], self.synced_by[index] = sync.event.step, sync.event.site

    def _covered_bytes(self, sync: Sync, unsafe: Parts) -> Parts:
        if not (sync.inode and sync.event.size):
            return dict(unsafe)
        start, stop = sync.event.offset, sync.event.offset + sync.event.size
        seeds, growth = {}, None
        for index in unsafe:
            change = self._changes[index]
            low = max(start // SECTOR - change.first_sector, 0)
            high = min(-(-stop // SECTOR) - change.first_sector, change.sectors)
            seeds[index] = (1 << high) - (1 << low) if high > low else 0
            if change.old_length < min(stop, change.new_length):
                growth = index
        if growth is not None:
            change = self._changes[growth]
            spare = max(sectors_in(0, change.new_length) - sectors_in(0, stop), 0)
            seeds[growth] |= 1 << change.sectors + max(change.stages - 1 - spare, 0)
        return self.with_predecessors(sync.event.step, unsafe, seeds)

    def _covered_names(self, sync: Sync, unsafe: Parts) -> Parts:
        inode, changes = sync.inode, self._changes
        if inode is None:
            devices = (None, sync.device)
            return {
                n: 1 for n in unsafe if sync.device is None or changes[n].inode.device in devices
            }
        seeds = {n: 1 for n in unsafe if inode in changes[n].folders} if inode.is_folder else {}
        if self._is_linux or sync.event.call == "fsync":
            seeds |= {index: 1 for index in inode.settings if index in unsafe}
        if self._is_linux and (made := self._names.creations.get(inode, -1)) in unsafe:
            # A file that has left a new folder does not make that folder durable.
            [folder], moved = changes[made].folders, self._names.first_moves.get(inode, -1)
            has_left = self._names.creations.get(folder) in unsafe and moved >= 0
            is_moved = has_left and changes[moved].event.step < sync.event.step
            seeds[moved if is_moved else made] = 1
        return seeds


def _first_beyond(cut: Change) -> int:
    """The first sector after the page in which the file now ends."""
    return -(-cut.new_length // PAGE) * (PAGE // SECTOR)
