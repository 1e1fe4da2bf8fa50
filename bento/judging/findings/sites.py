"""A tally's slots, merged into the rows that users see: one for each instruction and caller."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bento.judging.findings.arrays import split_line_key
from bento.judging.findings.catalog import INSTRUCTION_NS
from bento.judging.findings.counts import Counts, site_counts
from bento.judging.findings.places import CallPath, Place, Places, describe
from bento.judging.findings.tally import SLOTS_PER_SITE, Tally
from bento.running.events import Kind, Trace


@dataclass(eq=False)
class SiteRow:
    kind: str
    path: CallPath
    """The busiest of the paths that lead here."""
    is_added: bool = False
    count: int = 0
    redundant: int = 0
    leading: int = 0
    back_to_back: int = 0
    repeats: "SiteRow | None" = field(default=None, repr=False)
    outside_pm: int = 0
    redundant_outside_pm: int = 0
    repeated: int = 0
    partial_blocks: int = 0
    missing_lines: int = 0
    outside_example: str = ""
    line_example: str = ""
    dirtied_by: Place | None = None

    @property
    def place(self) -> Place:
        return self.path.places[0]

    @property
    def caller(self) -> Place | None:
        return self.path.caller

    @property
    def origin(self) -> Place:
        """The code that asked for the instruction."""
        return self.path.origin

    @property
    def cost_ns(self) -> int:
        return self.count * INSTRUCTION_NS.get(self.kind, 0)

    @property
    def counts(self) -> Counts:
        return site_counts(self.kind, self.count, self.redundant, self.outside_pm)

    def __str__(self) -> str:
        return describe(self.place, self.caller)

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "count": self.count,
            "redundant": self.redundant,
            "leading": self.leading,
            "outside_pm": self.outside_pm,
            "cost_ns": self.cost_ns,
            **self.place.to_json(),
            "caller": self.caller.to_json() if self.caller else None,
        }


def site_rows(trace: Trace, tally: Tally, places: Places) -> list[SiteRow]:
    """The costliest first. A store has a row only if it left blocks partly written."""
    weights = tally.executed + tally.partial.visits
    rows: dict[object, SiteRow] = {}
    by_slot = {}
    for slot in sorted(np.flatnonzero(weights).tolist(), key=lambda slot: -weights[slot]):
        site, kind = divmod(slot, SLOTS_PER_SITE)
        path = places.call_path(site)
        row = SiteRow(Kind(kind).name.lower(), path, bool(tally.is_added[slot]))
        by_slot[slot] = rows.setdefault((kind, row.place, row.caller, path.library), row)
        _absorb(by_slot[slot], slot, tally, trace, places)
    for slot in np.flatnonzero(tally.back_to_back).tolist():
        by_slot[slot].repeats = by_slot[int(tally.repeats[slot])]
    return sorted(rows.values(), key=lambda r: (-r.cost_ns, r.place.address, r.origin.address))


def counts_by_function(rows: list[SiteRow]) -> dict[str, Counts]:
    functions: dict[str, Counts] = defaultdict(Counter)
    for row in rows:
        functions[row.origin.owner] += row.counts
    return dict(functions)


def _absorb(row: SiteRow, slot: int, tally: Tally, trace: Trace, places: Places) -> None:
    row.count += int(tally.executed[slot])
    row.redundant += int(tally.redundant[slot])
    row.leading += int(tally.leading[slot])
    row.back_to_back += int(tally.back_to_back[slot])
    row.outside_pm += int(tally.outside_pm[slot])
    row.redundant_outside_pm += int(tally.redundant_outside_pm[slot])
    row.repeated += int(tally.repeated.flushes[slot])
    row.partial_blocks += int(tally.partial.visits[slot])
    row.missing_lines += int(tally.partial.missing_lines[slot])
    if tally.outside_pm[slot]:
        row.outside_example = trace.mappings[tally.outside_mapping[slot]].path
    if tally.repeated.flushes[slot]:
        row.line_example = name_memory(trace, *split_line_key(int(tally.repeated.example[slot])))
    if tally.dirtied_by[slot] and not row.dirtied_by:
        row.dirtied_by = places.call_path(int(tally.dirtied_by[slot])).origin


def name_memory(trace: Trace, mapping: int, offset: int) -> str:
    memory = trace.mappings[mapping]
    name = memory.path.rpartition("/")[2] or "anonymous memory"
    return f"{name}+{offset:#x}" if memory.shared else f"{offset:#x} in {name}"
