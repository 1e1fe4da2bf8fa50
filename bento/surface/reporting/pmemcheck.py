"""The store log of Valgrind's pmemcheck, which PMDK's pmreorder reads."""

from collections.abc import Iterator

from bento.running.events import FENCES, FLUSHES, LINE, Detail, Event, Flag, Kind, Trace
from bento.support.errors import BentoError

_WORD = 8
_PAGE = 4096


def store_log(trace: Trace) -> Iterator[str]:
    """The log in pieces, since it can be far larger than memory."""
    if trace.header.detail < Detail.STORES:
        raise BentoError(
            f"{trace.path} has no stores, which a pmemcheck log needs: "
            "trace with --engine ptrace --stores"
        )
    bases = _bases(trace)
    if not bases:
        raise BentoError(f"{trace.path} has no PM file, which a pmemcheck log needs")
    yield "START"
    for mapping, base in bases.items():
        path, size = trace.mappings[mapping].path, trace.extent(mapping)
        yield f"|REGISTER_FILE;{path};{base:#x};{size:#x};0x0"
    for batch in trace.batches():
        yield "".join(record for event in batch for record in _records(event, bases))
    yield "|STOP\n"


def _bases(trace: Trace) -> dict[int, int]:
    """Each PM file's address: where it was first mapped, unless another file has been there."""
    bases: dict[int, int] = {}
    for area in trace.areas:
        memory = trace.mappings[area.mapping]
        if area.mapping in bases or not (memory.pm and memory.shared):
            continue
        if not memory.path.isprintable() or set(memory.path) & set("|;"):
            raise BentoError(f"a pmemcheck log cannot hold the file name {memory.path!r}")
        base, size = max(area.start - area.file_offset, _PAGE), trace.extent(area.mapping)
        taken = [(start, start + trace.extent(other)) for other, start in bases.items()]
        if any(base < end and start < base + size for start, end in taken):
            base = max(end for _, end in taken)
        bases[area.mapping] = base
    return bases


def _records(event: Event, bases: dict[int, int]) -> Iterator[str]:
    kind, is_store = event.kind, event.kind == Kind.STORE
    if kind in FENCES or kind == Kind.LOCKED or (is_store and event.flags & Flag.LOCKED):
        yield "|FENCE"
    if event.mapping not in bases:
        return
    start = bases[event.mapping] + event.offset
    address, data = start, event.data
    while address < start + len(data):
        word = data[address - start : address - start + _WORD - address % _WORD]
        yield f"|STORE;{address:#x};{int.from_bytes(word, 'little'):#x};{len(word):#x}"
        address += len(word)
    if kind in FLUSHES or kind == Kind.MSYNC or (is_store and event.flags & Flag.NON_TEMPORAL):
        first = start - start % LINE
        lines = 1 if kind in FLUSHES else (start + event.size - first + LINE - 1) // LINE
        yield f"|FLUSH;{first:#x};{lines * LINE:#x}"
    if kind in (Kind.CLFLUSH, Kind.MSYNC):
        yield "|FENCE"
