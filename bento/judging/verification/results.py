"""What a user sees of a run: its status, its output and its pools."""

import filecmp
import os
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from bento.judging.findings.sites import name_memory
from bento.judging.verification.addresses import POINTER, Pointers
from bento.judging.verification.runs import Observation
from bento.judging.verification.violations import Violation
from bento.support.sparse import PAGE, data_ranges

_QUOTED = 80


def different_results(old: Observation, new: Observation, output: bool) -> Iterator[Violation]:
    pointers = Pointers(old.space, new.space)
    before, after = old.trace.outcome, new.trace.outcome
    if before and after and before.status != after.status:
        yield Violation("different-status", f"the first run {before}, and the second {after}")
    for stream in old.streams if output else ():
        if text := _text_difference(old.streams[stream], new.streams[stream], pointers):
            yield Violation("different-output", f"standard {stream} differs {text}")
    if (len(old.space.pools), len(old.pools)) != (len(new.space.pools), len(new.pools)):
        yield Violation("different-pool", "the runs do not leave the same PM files")
        return
    for (mapping, first), second in zip(old.pools.items(), new.pools.values(), strict=True):
        offset = _pool_difference(first, second, pointers)
        if offset is not None:
            place = name_memory(old.trace, mapping, offset)
            yield Violation("different-pool", f"the final PM contents differ at {place}")


def _text_difference(first: Path, second: Path, pointers: Pointers) -> str | None:
    if filecmp.cmp(first, second, shallow=False):
        return None
    with first.open("rb") as old_lines, second.open("rb") as new_lines:
        for number, (old, new) in enumerate(zip_longest(old_lines, new_lines, fillvalue=b""), 1):
            if old != new and not pointers.same_text(old, new):
                skipped = max((pointers.first_difference(old, new) or 0) - _QUOTED // 2, 0)
                a, b = (line[skipped:][:_QUOTED].decode(errors="replace") for line in (old, new))
                return f"at line {number:,}: {a!r}, then {b!r}"
    return None


def _pool_difference(first: Path, second: Path, pointers: Pointers) -> int | None:
    sizes = first.stat().st_size, second.stat().st_size
    if sizes[0] != sizes[1]:
        return min(sizes)
    with first.open("rb") as old_file, second.open("rb") as new_file:
        files = old_file.fileno(), new_file.fileno()
        pages = {page for file in files for span in data_ranges(file) for page in span[::PAGE]}
        for page in sorted(pages):
            # The margins hold the rest of a pointer that crosses into or out of the page.
            start = max(page - POINTER, 0)
            old, new = (os.pread(file, page + PAGE + POINTER - start, start) for file in files)
            found = pointers.first_difference(old, new, range(page - start, page - start + PAGE))
            if found is not None:
                return start + found
    return None
