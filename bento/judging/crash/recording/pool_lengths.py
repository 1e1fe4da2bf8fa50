"""How long each pool is at each step of a run."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from bento.judging.crash.recording.file_events import FileEvent
from bento.judging.crash.recording.pools import Pool
from bento.running.events import Kind


class PoolLengths:
    """A new length is durable at once, as a new name is."""

    def __init__(
        self, pools: Sequence[Pool], events: Sequence[FileEvent], first_stores: Mapping[str, int]
    ) -> None:
        self.changes: list[FileEvent] = []
        self._histories: dict[str, tuple[list[int], list[int]]] = {}
        by_file, paths = defaultdict(list), Counter(pool.path for pool in pools)
        for event in events:
            if event.kind in (Kind.FILE_RESIZE, Kind.FILE_WRITE):
                by_file[event.file].append(event)
        for pool in pools:
            resized = list(_resizings(pool.first_size, by_file[pool.file]))
            early = [length for event, length in resized if event.step < first_stores[pool.path]]
            first = pool.first_size
            # Until its first store a new pool is still being made, and is no pool of that length.
            if early and (not first or min(early) < first):
                first, resized = early[-1], resized[len(early) :]
            if resized and first and paths[pool.path] == 1:
                events_of_pool, lengths = zip(*resized, strict=True)
                self._histories[pool.path] = [e.step for e in events_of_pool], [first, *lengths]
                self.changes += events_of_pool

    def at(self, pool: Pool, step: int) -> int:
        steps, lengths = self._histories.get(pool.path, ([], [pool.size]))
        return min(lengths[bisect_left(steps, step)], pool.size)

    @property
    def longest(self) -> dict[str, int]:
        """Of the pools whose length changes."""
        return {path: max(lengths) for path, (_, lengths) in self._histories.items()}


def _resizings(length: int, events: Sequence[FileEvent]) -> Iterator[tuple[FileEvent, int]]:
    for event in events:
        is_resize = event.kind == Kind.FILE_RESIZE
        new = event.offset if is_resize else max(length, event.offset + event.size)
        if new != length:
            yield event, (length := new)
