"""Syncs and unsynced writes, as rows for each of the user's lines and as findings."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from bento.judging.findings import catalog
from bento.judging.findings.counts import Counts
from bento.judging.findings.finding import Finding
from bento.judging.findings.places import CallPath, Place, Places
from bento.judging.findings.sync_tally import SyncTally
from bento.support.text import counted


@dataclass
class SyncRow:
    kind: str
    path: CallPath
    count: int = 0
    redundant: int = 0  # they had nothing to sync
    time_ns: int = 0

    def to_json(self) -> dict[str, Any]:
        return _as_json(self)


@dataclass
class UnsyncedRow:
    path: CallPath
    example: str  # one of the files
    bytes: int = 0  # at a reply, at the exit, or at both
    at_reply: int = 0
    at_exit: int = 0

    def to_json(self) -> dict[str, Any]:
        return _as_json(self)


class SyncRows:
    def __init__(self, tally: SyncTally, places: Places) -> None:
        syncs: dict[object, SyncRow] = {}
        for call, count in tally.calls.most_common():
            path = _from_a_line(places.call_path(call.site))
            row = syncs.setdefault((call.kind, path.origin.source_line), SyncRow(call.kind, path))
            row.count += count
            row.redundant += tally.idle[call]
            row.time_ns += tally.nanoseconds[call]
        writes: dict[object, UnsyncedRow] = {}
        for site, size in tally.unsynced.most_common():
            path = _from_a_line(places.call_path(site))
            own = writes.setdefault(
                path.origin.source_line, UnsyncedRow(path, tally.examples[site])
            )
            own.bytes += size
            own.at_reply += tally.at_reply[site]
            own.at_exit += tally.at_exit[site]
        self.syncs = sorted(syncs.values(), key=lambda row: (-row.time_ns, -row.count))
        self.unsynced = sorted(writes.values(), key=lambda row: -row.bytes)

    @property
    def functions(self) -> dict[str, Counts]:
        functions: dict[str, Counts] = defaultdict(Counter)
        for row in self.syncs:
            functions[row.path.origin.owner] += Counter(
                syncs=row.count, redundant_syncs=row.redundant
            )
        for write in self.unsynced:
            functions[write.path.origin.owner] += Counter(unsynced_bytes=write.bytes)
        return dict(functions)

    @property
    def totals(self) -> Counts:
        return sum(self.functions.values(), Counter())

    @property
    def places(self) -> dict[str, Place]:
        """A line of each function."""
        paths = [row.path for row in self.syncs] + [row.path for row in self.unsynced]
        return {path.origin.owner: path.origin for path in reversed(paths)}

    def findings(self) -> Iterator[Finding]:
        for write in self.unsynced:
            moments = ("a reply", write.at_reply), ("the exit", write.at_exit)
            when = ", and ".join(f"{size:,} at {moment}" for moment, size in moments if size)
            message = (
                f"Of the bytes written here, to files such as {os.path.basename(write.example)}, "
                f"some were not synced: {when}."
            )
            yield _finding("unsynced-write", message, write.path, lost_bytes=write.bytes)
        for row in (row for row in self.syncs if row.redundant):
            calls = counted(row.count, "call")
            message = f"{row.redundant:,} of {calls} of {row.kind} had nothing to sync."
            cost = row.time_ns * row.redundant // row.count
            yield _finding("redundant-sync", message, row.path, row.redundant, cost)


def _finding(
    kind: str, message: str, path: CallPath, count: int = 0, cost_ns: int = 0, lost_bytes: int = 0
) -> Finding:
    title, _, advice = catalog.KINDS[kind]
    return Finding(kind, title, message, advice, "source", count, cost_ns, lost_bytes, path)


def _from_a_line(path: CallPath) -> CallPath:
    """A library with no debug information has no line to show, and its caller may have one."""
    places = enumerate(path.places[path.depth :], path.depth)
    lines = (depth for depth, place in places if place.own_frame.line and not place.is_library)
    return replace(path, depth=next(lines, path.depth), library=None)


def _as_json(row: SyncRow | UnsyncedRow) -> dict[str, Any]:
    fields = {name: value for name, value in vars(row).items() if name != "path"}
    return {**fields, **row.path.origin.to_json()}
