"""What a finder has seen in a run, told in terms of the program's lines."""

from dataclasses import dataclass, replace

from bento.judging.crash import Timeline
from bento.judging.model import WORD
from bento.judging.races.accesses import Accesses
from bento.judging.races.hosts import StaleRead
from bento.judging.races.result import Race
from bento.judging.races.sources import RunSources
from bento.judging.races.unpersisted import UnpersistedRead

Pair = tuple[int, int]  # the lines of a store and a load, as `Sources` numbers them


@dataclass(frozen=True)
class Describer:
    accesses: Accesses
    sources: RunSources
    run: int

    def pair(self, write: int, load_site: int) -> Pair:
        store_site = self.accesses.recording.writes.site.item(write)
        return self.sources.store_lines.item(store_site), self.sources.load_lines.item(load_site)

    def unpersisted_read(self, read: UnpersistedRead, timeline: Timeline) -> Race:
        recording, paths = self.accesses.recording, self.sources.paths
        row = int(self.accesses.barrier_at(timeline.last_unsafe[[read.write]])[0])
        barrier = recording.barriers[row] if row >= 0 else None
        is_own = barrier and barrier.thread == recording.writes[read.write].thread
        return replace(
            self._race("unpersisted-read", read.write, read.load_site),
            next_action="output" if read.effect_write is None else "store",
            next_place=paths[read.effect_site].accessor,
            persisted_at=paths[barrier.site].origin if barrier and is_own else None,
        )

    def stale_read(self, read: StaleRead) -> Race:
        seen = self.sources.paths[read.seen_site].accessor if read.seen_site else None
        race = self._race(read.kind, read.write, read.site)
        return replace(race, is_between_stores=read.is_store, seen=seen)

    def _race(self, kind: str, write: int, site: int) -> Race:
        recording, paths = self.accesses.recording, self.sources.paths
        store = recording.writes[write]
        pool = recording.pools.containing(store.word * WORD)
        offset = store.word * WORD - pool.start
        return Race(kind, paths[store.site], paths[site], pool.path, offset, self.run)
