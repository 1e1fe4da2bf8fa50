"""Which mfences of the original share a quiet window with a flush, for `fences-for-flushes`.

That is a property of an mfence's place, and one path is enough to give it: the fences around a
flush loop are there for the flush also when the loop runs no round. So a first walk only collects
the windows, and a second one judges the mfences that are left.
"""

from bento.judging.proof.ordering import Ordering

# An mfence's address, and the return addresses of the inlined calls that lead to it.
Place = tuple[int, tuple[int, ...]]
_FLUSHED, _EVICTED = "flushed", "evicted"


class FlushFences:
    def __init__(self) -> None:
        self._beside_a_flush: set[object] = set()
        # After a flush that still evicts its line, an mfence may be part of an invalidation.
        self._after_an_eviction: set[Place] = set()

    def __contains__(self, mfence: Place) -> bool:
        return mfence in self._beside_a_flush and mfence not in self._after_an_eviction

    def note_mfence(self, place: Place, ordering: Ordering) -> None:
        if _EVICTED in ordering.window:
            self._after_an_eviction.add(place)
        if _FLUSHED in ordering.window:
            self._beside_a_flush.add(place)
        else:
            ordering.window |= {place}

    def note_flush(self, ordering: Ordering) -> None:
        self._beside_a_flush |= ordering.window
        ordering.window = ordering.window & {_EVICTED} | {_FLUSHED}

    def note_eviction(self, ordering: Ordering) -> None:
        ordering.window |= {_EVICTED}
