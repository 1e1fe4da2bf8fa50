"""Splitting stores into word-sized writes, each with the value that it replaced."""

import mmap

import numpy as np
from numpy.typing import NDArray

from bento.judging.crash.recording.columns import Writes
from bento.judging.crash.recording.pools import PAGE_WORDS, Pools
from bento.judging.model import WORD, Route, routes_of
from bento.running.events import Batch, Kind
from bento.support.sparse import PAGE

_MAP_NORESERVE = 0x4000
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(WORD + 1)], np.uint64)
_WHOLE = _LOW_BYTES[WORD]

_Words = NDArray[np.uint64]


class StoreSplitter:
    """Give it the batches in order. It follows the pools' contents, a touched page at a time."""

    def __init__(self, pools: Pools) -> None:
        self._pools = pools
        self._values = np.frombuffer(_untouched_memory(pools.size), np.uint64)
        # The route and thread of each word's latest write, or 0 while it has never changed.
        self._writers = np.frombuffer(_untouched_memory(pools.size // 2), np.uint32)
        self._loaded: set[int] = set()

    def split(self, batch: Batch, steps: NDArray[np.int64]) -> Writes:
        """`steps` has an entry for each event of the batch."""
        stores = np.flatnonzero(batch.kind == Kind.STORE.value)
        sizes = batch.size[stores].astype(np.int64)
        start, stop = self._pools.spans(batch.mapping[stores], batch.offset[stores], sizes)
        counts = np.where(stop > start, -(-stop // WORD) - start // WORD, 0)
        store = np.repeat(np.arange(len(stores)), counts)
        words = np.arange(len(store)) + (start // WORD - counts.cumsum() + counts)[store]
        into = words * WORD - start[store]
        masks = _LOW_BYTES[(stop[store] - words * WORD).clip(max=WORD)]
        masks &= ~_LOW_BYTES[(-into).clip(min=0)]
        padded = bytes(WORD) + batch.data + bytes(WORD)
        at_each_byte: _Words = np.ndarray(len(padded) - WORD + 1, "<u8", padded, strides=1)
        values = at_each_byte[(sizes.cumsum() - sizes)[store] + into + WORD] & masks

        events = stores[store]
        routes, threads = routes_of(batch.flags[events]), batch.thread[events]
        writers = threads * np.uint32(len(Route)) + routes + np.uint32(1)
        old, new, kept = self._apply(words, values, masks, writers)
        return Writes(
            step=steps[events[kept]].astype(np.int32),
            word=words[kept],
            thread=threads[kept],
            route=routes[kept],
            old=old[kept],
            new=new[kept],
            site=batch.site[events[kept]],
        )

    def _apply(
        self, words: NDArray[np.int64], values: _Words, masks: _Words, writers: NDArray[np.uint32]
    ) -> tuple[_Words, _Words, NDArray[np.bool_]]:
        """Each word before and after its write, and whether that write can matter to a crash."""
        self._load(words)
        order = np.argsort(words, kind="stable")
        words, new, masks, writers = words[order], values[order], masks[order], writers[order]
        first, last = np.diff(words, prepend=-1) != 0, np.diff(words, append=-1) != 0
        initial = self._values[words[first]]
        new[first] |= initial & ~masks[first]
        masks[first] = _WHOLE
        # A partial write takes its other bytes from ever earlier writes to its word.
        distance = 1
        while len(partial := np.flatnonzero(masks != _WHOLE)):
            new[partial] |= new[partial - distance] & ~masks[partial]
            masks[partial] |= masks[partial - distance]
            distance *= 2
        old, earlier = np.roll(new, 1), np.roll(writers, 1)
        old[first], earlier[first] = initial, self._writers[words[first]]

        rows = np.arange(len(words))
        changes = np.where((old != new) | (first & (earlier != 0)), rows, -1)
        has_changed = np.maximum.accumulate(changes) >= np.maximum.accumulate(rows * first)
        # An unchanged word matters only if it gives a changed value another way to PM.
        kept = (old != new) | (has_changed & (earlier != writers))
        last &= has_changed
        self._values[words[last]], self._writers[words[last]] = new[last], writers[last]
        back = np.empty_like(order)
        back[order] = rows
        return old[back], new[back], kept[back]

    def _load(self, words: NDArray[np.int64]) -> None:
        pages = set(np.unique(words // PAGE_WORDS).tolist()) - self._loaded
        for page in pages:
            content = np.frombuffer(self._pools.initial_page(page), np.uint64)
            if content.any():
                self._values[page * PAGE_WORDS : (page + 1) * PAGE_WORDS] = content
        self._loaded |= pages


def _untouched_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, max(size, PAGE), mmap.MAP_PRIVATE | _MAP_NORESERVE)
