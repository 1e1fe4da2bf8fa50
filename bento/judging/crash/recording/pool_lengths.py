"""How long each pool is at each step of a run."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from bento.judging.crash.recording.file_events import FileEvent
from bento.judging.crash.recording.pools import Pool
from bento.running.events import Kind


class PoolLengths:
    """A new length is durable at once, as a new name is."""

    def __init__(self, events: Sequence[FileEvent], first_stores: Mapping[Pool, int]) -> None:
        self.changes: list[FileEvent] = []
        self._histories: dict[Pool, tuple[list[int], list[int]]] = {}
        by_file = defaultdict(list)
        for event in events:
            if event.kind in (Kind.FILE_RESIZE, Kind.FILE_WRITE):
                by_file[event.file].append(event)
        created = {event.file for event in events if event.kind == Kind.FILE_CREATE}
        renamed = {event.file for event in events if event.kind == Kind.FILE_RENAME}
        for pool, first_store in first_stores.items():
            first = 0 if pool.file in created else pool.first_size
            if not pool.file or (pool.file not in created and pool.file in renamed and not first):
                continue  # it had another name before the run, and some length
            resized = list(_resizings(first, by_file[pool.file]))
            early = [length for event, length in resized if event.step < first_store]
            # Until its first store a new pool is still being made, and is no pool of that length.
            if early and (not first or min(early) < first):
                first, resized = early[-1], resized[len(early) :]
            if first:
                steps = [event.step for event, _ in resized]
                self._histories[pool] = steps, [first, *(length for _, length in resized)]
                self.changes += (event for event, _ in resized)

    def at(self, pool: Pool, step: int) -> int:
        steps, lengths = self._histories.get(pool, ([], [pool.size]))
        return lengths[bisect_left(steps, step)]

    @property
    def outgrown(self) -> dict[int, int]:
        """By file, the greatest length of each pool that was once longer than its `size`."""
        longest = {pool: max(lengths) for pool, (_, lengths) in self._histories.items()}
        return {pool.file: length for pool, length in longest.items() if length > pool.size}


def _resizings(length: int, events: Sequence[FileEvent]) -> Iterator[tuple[FileEvent, int]]:
    for event in events:
        is_resize = event.kind == Kind.FILE_RESIZE
        new = event.offset if is_resize else max(length, event.offset + event.size)
        if new != length:
            yield event, (length := new)
