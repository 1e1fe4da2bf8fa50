"""Which words of a store are followed. A pool's zeroing would otherwise outweigh all the rest."""

from collections import defaultdict

from bento.judging.model import WORD
from bento.judging.verification.addresses import AddressSpace, Name
from bento.running.events import FLUSHES, LINE, Event, Kind, Trace
from bento.support.sparse import PAGE

# A set of a page's words is a number, with a bit for each.
_ALL_WORDS = (1 << PAGE // WORD) - 1
_LINE_STARTS = sum(1 << offset // WORD for offset in range(0, PAGE, LINE))


def cleared_pages(trace: Trace, space: AddressSpace) -> dict[Name, int]:
    """The pages that a run begins by zeroing whole, with the words that stand for the others."""
    zeroing, zeroed, flushed = Zeroing(), defaultdict[Name, int](int), set()
    for event in trace.events():
        if event.kind in (Kind.STORE, *FLUSHES) and trace.mappings[event.mapping].pm:
            place = space.locate(event.mapping, event.offset)
            if event.kind != Kind.STORE:
                flushed.add((place[0], place[1] - place[1] % PAGE))
            for page, _, zeros in zeroing.note(event, place) if event.data else ():
                zeroed[page] |= zeros
    return {
        page: _LINE_STARTS if page in flushed else 1
        for page, words in zeroed.items()
        if words == _ALL_WORDS
    }


class Zeroing:
    def __init__(self) -> None:
        self._used: dict[Name, int] = defaultdict(int)

    def note(self, event: Event, place: Name) -> list[tuple[Name, int, int]]:
        """For each page: the words that are stored to, and those that have only ever been
        zeroed."""
        memory, first = place
        pages = []
        for start in range(first - first % PAGE, first + event.size, PAGE):
            low, high = max(first - start, 0), min(first + event.size - start, PAGE)
            words = _span(low // WORD, -(-high // WORD))
            page, zeros = (memory, start), 0
            if is_zero := not event.data[start + low - first : start + high - first].strip(b"\0"):
                zeros = _span(-(-low // WORD), high // WORD) & ~self._used[page]
            self._used[page] |= 0 if is_zero else words
            pages.append((page, words, zeros))
        return pages

    def followed(self, event: Event, place: Name, cleared: dict[Name, int]) -> list[int]:
        """The offsets of the store's words, less the zeroing for which another word stands."""
        offsets = []
        for page, words, zeros in self.note(event, place):
            words &= ~zeros | cleared.get(page, _ALL_WORDS)
            while words:
                offsets.append(page[1] + WORD * ((words & -words).bit_length() - 1))
                words &= words - 1
        return offsets


def _span(first: int, end: int) -> int:
    return max((1 << end) - (1 << first), 0)
