"""A tally's slots, merged into the rows that users see: one for each instruction and caller."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bento.judging.findings.arrays import split_line_key
from bento.judging.findings.catalog import INSTRUCTION_NS
from bento.judging.findings.counts import Counts, site_counts
from bento.judging.findings.places import Place, Places, describe
from bento.judging.findings.tally import SLOTS_PER_SITE, Tally
from bento.running.events import Kind, Trace


@dataclass(eq=False)
class SiteRow:
    kind: str
    place: Place
    caller: Place | None
    count: int = 0
    redundant: int = 0
    back_to_back: int = 0
    repeats: "SiteRow | None" = field(default=None, repr=False)
    outside_pm: int = 0
    redundant_outside_pm: int = 0
    repeated: int = 0
    partial_blocks: int = 0
    missing_lines: int = 0
    unpersisted_lines: int = 0
    outside_example: str = ""
    line_example: str = ""

    @property
    def origin(self) -> Place:
        """The code that asked for the instruction."""
        return self.caller or self.place

    @property
    def cost_ns(self) -> int:
        return self.count * INSTRUCTION_NS.get(self.kind, 0)

    @property
    def counts(self) -> Counts:
        return site_counts(self.kind, self.count, self.redundant, self.outside_pm)

    def __str__(self) -> str:
        return describe(self.place, self.caller)

    def where_json(self) -> dict[str, Any]:
        return {**self.place.to_json(), "caller": self.caller.to_json() if self.caller else None}

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "count": self.count,
            "redundant": self.redundant,
            "outside_pm": self.outside_pm,
            "cost_ns": self.cost_ns,
            **self.where_json(),
        }


def site_rows(trace: Trace, tally: Tally) -> tuple[list[SiteRow], Places]:
    """The costliest first. A store has a row only where there is something to say about it."""
    slots = np.flatnonzero(tally.executed + tally.unpersisted_lines + tally.partial.visits).tolist()
    places = Places(trace, {slot // SLOTS_PER_SITE for slot in slots})
    rows: dict[tuple[str, Place, Place | None], SiteRow] = {}
    by_slot = {}
    for slot in slots:
        site, kind = divmod(slot, SLOTS_PER_SITE)
        key = (Kind(kind).name.lower(), *places.of(site))
        by_slot[slot] = rows.setdefault(key, SiteRow(*key))
        _absorb(by_slot[slot], slot, tally, trace)
    for slot in np.flatnonzero(tally.back_to_back).tolist():
        by_slot[slot].repeats = by_slot[int(tally.repeats[slot])]
    ranked = sorted(rows.values(), key=lambda r: (-r.cost_ns, r.place.address, r.origin.address))
    return ranked, places


def counts_by_function(rows: list[SiteRow]) -> dict[str, Counts]:
    functions: dict[str, Counts] = defaultdict(Counter)
    for row in rows:
        functions[row.origin.owner] += row.counts
    return dict(functions)


def _absorb(row: SiteRow, slot: int, tally: Tally, trace: Trace) -> None:
    row.count += int(tally.executed[slot])
    row.redundant += int(tally.redundant[slot])
    row.back_to_back += int(tally.back_to_back[slot])
    row.outside_pm += int(tally.outside_pm[slot])
    row.redundant_outside_pm += int(tally.redundant_outside_pm[slot])
    row.repeated += int(tally.repeated.flushes[slot])
    row.partial_blocks += int(tally.partial.visits[slot])
    row.missing_lines += int(tally.partial.missing_lines[slot])
    row.unpersisted_lines += int(tally.unpersisted_lines[slot])
    if tally.outside_pm[slot]:
        row.outside_example = trace.mappings[tally.outside_mapping[slot]].path
    if tally.repeated.flushes[slot] or tally.unpersisted_lines[slot]:
        line = tally.repeated.example[slot] or tally.unpersisted_example[slot]
        row.line_example = name_memory(trace, *split_line_key(int(line)))


def name_memory(trace: Trace, mapping: int, offset: int) -> str:
    memory = trace.mappings[mapping]
    name = memory.path.rpartition("/")[2] or "anonymous memory"
    return f"{name}+{offset:#x}" if memory.shared else f"{offset:#x} in {name}"
