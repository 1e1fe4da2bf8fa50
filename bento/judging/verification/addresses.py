"""Names for memory that hold in both runs, although a patched file shifts addresses."""

import os
import re
from collections.abc import Iterator

from bento.running.events import Area, Trace
from bento.support.sparse import PAGE

POINTER = 8
_THREAD_ID = 4
Name = tuple[str, int]

_PRINTED_POINTER = re.compile(rb"\b(?:0x)?([0-9a-fA-F]{5,16})\b")
_MAPPED_ADDRESSES = range(0x5555 << 32, 1 << 47)
_ADDRESS_BITS = 48  # programs keep tags in the bits above


class AddressSpace:
    def __init__(self, trace: Trace, subjects: list[str]) -> None:
        """`subjects` are the real paths of the files that differ between the runs."""
        self._mappings = trace.mappings
        self.subjects = subjects
        self.pools = [n for n, memory in enumerate(trace.mappings) if memory.pm and memory.shared]
        self._pool_names = {mapping: f"pool {number}" for number, mapping in enumerate(self.pools)}
        self.thread_ids = [thread.tid for thread in trace.threads]
        self._bases: dict[str, int] = {}
        for area in trace.areas:
            # The stack grows down, so its end is what stays put.
            fixed = area.end if area.path == "[stack]" else area.start
            self._bases[area.path] = min(fixed, self._bases.get(area.path, fixed))
        libc = (base for path, base in self._bases.items() if "/libc.so" in path)
        self._anonymous_base = next(libc, 0)
        self._owners = {area.end: area.path for area in trace.areas if area.path.startswith("/")}
        self._areas = list(dict.fromkeys(trace.areas))

    def locate(self, mapping: int, offset: int) -> Name:
        """The name of the PM that an event touches. Pools go by order: a name may be random."""
        if mapping in self._pool_names:
            return self._pool_names[mapping], offset
        return next(self.names(offset), (self._mappings[mapping].path, offset))

    def names(self, address: int) -> Iterator[Name]:
        """What a pointer may mean, the surest first. An address can be mapped more than once."""
        areas = [area for area in self._areas if area.start <= address <= area.end]
        for area in areas:
            yield from self._names_in(area, address)
        # The probe names only the memory that events touch.
        if not areas and address in _MAPPED_ADDRESSES:
            yield "anonymous page", address % PAGE

    def _names_in(self, area: Area, address: int) -> Iterator[Name]:
        # Zero-filled data is an anonymous area that follows its file.
        path = area.path or self._owners.get(area.start, "")
        if area.mapping in self.pools:
            yield self.locate(area.mapping, address - area.start + area.file_offset)
        elif path:
            label = (
                f"subject {self.subjects.index(path)}"
                if path in self.subjects
                else os.path.basename(path)
            )
            yield label, address - self._bases[path]
        if not area.path:
            yield "anonymous", address - self._anonymous_base
            yield "anonymous page", address % PAGE


class Pointers:
    """Compares data from two runs, taking pointers as mapping plus offset.

    A mutex in a pool holds its owner's id, so ids are taken as the thread's place in the run.
    """

    def __init__(self, first: AddressSpace, second: AddressSpace) -> None:
        self._first, self._second = first, second

    def first_difference(self, old: bytes, new: bytes, within: range | None = None) -> int | None:
        if old == new:
            return None
        explained = 0
        for at, (a, b) in enumerate(zip(old, new, strict=False)):
            if a == b or at < explained or (within and at not in within):
                continue
            end = next(self._ends_of_equal_fields(old, new, at), None)
            if end is None:
                return at
            explained = end
        return None if len(old) == len(new) else min(len(old), len(new))

    def same_text(self, old: bytes, new: bytes) -> bool:
        # A program that reads /proc/self/exe learns which build it is.
        for first, second in zip(self._first.subjects, self._second.subjects, strict=True):
            new = new.replace(os.fsencode(second), os.fsencode(first))
        a, b = _PRINTED_POINTER.split(old), _PRINTED_POINTER.split(new)
        return a[::2] == b[::2] and all(map(self._same_digits, a[1::2], b[1::2]))

    def _same_digits(self, old: bytes, new: bytes) -> bool:
        bases = (16, 10) if (old + new).isdigit() else (16,)
        return any(self._same(int(old, base), int(new, base)) for base in bases)

    def _ends_of_equal_fields(self, old: bytes, new: bytes, at: int) -> Iterator[int]:
        """The pointers and thread ids that cover the byte `at`, and that mean the same."""
        for size, same in ((POINTER, self._same), (_THREAD_ID, self._same_thread)):
            for end in range(max(at + 1, size), min(at + size, len(old), len(new)) + 1):
                if same(*(int.from_bytes(data[end - size : end], "little") for data in (old, new))):
                    yield end

    def _same_thread(self, old: int, new: int) -> bool:
        return (old, new) in zip(self._first.thread_ids, self._second.thread_ids, strict=False)

    def _same(self, old: int, new: int) -> bool:
        (old_tag, old), (new_tag, new) = (divmod(word, 1 << _ADDRESS_BITS) for word in (old, new))
        if old_tag != new_tag:
            return False
        return old == new or not set(self._first.names(old)).isdisjoint(self._second.names(new))
