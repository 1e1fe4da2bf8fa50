"""Finds the landing pads that the patched file's exception tables move to new code."""

from bisect import bisect_right
from functools import cached_property

from bento.binary.elf import Image
from bento.binary.elf.pads import landing_pads
from bento.binary.elf.unwind import UnwindTable
from bento.binary.elf.words import AddressIndex
from bento.judging.proof.original import Original
from bento.judging.proof.results import Risk, Unproved


class MovedPads:
    def __init__(self, original: Original, patched: Image) -> None:
        self._original = original
        self._patched = patched
        self._unwind = UnwindTable(patched)

    def leading_into(self, within: range) -> list[tuple[int, int]]:
        """Each pad of the original that one in this new code stands for, with that one."""
        found = self._pads.between(within.start, within.stop)
        users = {user for _, user in found if user not in within}
        pairs = {pair for user in users for pair in self._changes(user) if pair[1] in within}
        for gate in sorted({gate for gate, _ in found} - {gate for _, gate in pairs}):
            raise Unproved(Risk.RESULT, f"the landing pad at {gate:#x} stands for no old one")
        return sorted(pairs)

    def outside(self, proved: list[range]) -> list[int]:
        """The pads in new code that belongs to no function."""
        end = max(load.address + load.memory_size for load in self._original.image.loads)
        starts, pads = sorted(code.start for code in proved), self._pads.between(end, 1 << 62)
        ranges = {code.start: code for code in proved}
        return [
            pad
            for pad, _ in pads
            if not (index := bisect_right(starts, pad)) or pad not in ranges[starts[index - 1]]
        ]

    def _changes(self, start: int) -> set[tuple[int, int]]:
        """The old and the new pad of each call site, in the original function that starts here."""
        old, new = (
            _pads_by_site(unwind, start) for unwind in (self._original.unwind, self._unwind)
        )
        pairs = set()
        for address in {*(site[0] for site in old), *(site[0] for site in new)}:
            pairs.add((_pad_at(old, address), _pad_at(new, address)))
        if any(before != after and not (before and after) for before, after in pairs):
            raise Unproved(Risk.RESULT, f"the function at {start:#x} gains or loses a landing pad")
        return pairs

    @cached_property
    def _pads(self) -> AddressIndex:
        return landing_pads(self._patched, self._unwind)


def _pads_by_site(unwind: UnwindTable, start: int) -> list[tuple[int, int]]:
    """Each address at which the pad changes, with the pad from there on, or 0."""
    entry, _ = unwind.around(start)
    table = unwind.exception_table(entry) if entry and entry.start == start else None
    if table is None:
        return []
    changes = {}
    for site in sorted(table.call_sites):
        changes[site.start] = table.base + site.pad if site.pad else 0
        changes[site.end] = 0
    return sorted(changes.items())


def _pad_at(changes: list[tuple[int, int]], address: int) -> int:
    index = bisect_right(changes, address, key=lambda change: change[0])
    return changes[index - 1][1] if index else 0
