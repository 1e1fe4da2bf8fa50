"""Findings about stores that were never persisted, and their totals by function."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import numpy as np

from bento.judging.findings import catalog
from bento.judging.findings.arrays import select, split_line_key
from bento.judging.findings.finding import Finding, owner_of
from bento.judging.findings.places import CallPath, Place, Places
from bento.judging.findings.sites import SiteRow, name_memory
from bento.judging.findings.tally import Tally
from bento.judging.findings.unpersisted import StoreRows
from bento.judging.model import Route
from bento.running.events import Trace
from bento.support.text import counted

Key = TypeVar("Key", bound=Hashable)


def losses(trace: Trace, tally: Tally, places: Places) -> Iterator[Finding]:
    """One for each line of the user's, and for each library."""
    kind = catalog.KINDS["unpersisted-store"]
    for _, rows in _grouped(tally.unpersisted, places, _call):
        lines, written = rows.by_line()
        mapping, offset = split_line_key(int(lines[0]))
        first_byte = (int(written[0]) & -int(written[0])).bit_length() - 1
        path, lost = places.call_path(int(np.bincount(rows.site).argmax())), rows.distinct_bytes
        message = (
            f"Stores to {counted(lost, 'byte')} in {counted(len(lines), 'line')} were never "
            f"persisted, first at {name_memory(trace, mapping, offset + max(first_byte, 0))}."
        )
        if short_flush := None if path.library else _short_flush(rows, len(lines), places):
            message += f" The flush in {short_flush} stopped one line short of them."
        if (rows.route == Route.NON_TEMPORAL.value).all():
            message += " They are non-temporal, so all that they lack is a fence."
        advice = catalog.SHORT_FLUSH_ADVICE if short_flush else kind.advice
        yield Finding(
            "unpersisted-store",
            kind.title,
            message,
            catalog.LIBRARY_ADVICE if path.library else advice,
            "library" if path.library else "source",
            len(lines),
            lost_bytes=lost,
            path=path,
            rows=[SiteRow("store", path)],
            short_flush=short_flush,
        )


def lost_bytes_by_function(tally: Tally, places: Places) -> dict[str, int]:
    """Every function that stores to PM is listed. Bytes do not depend on the stores' widths."""
    storing = {owner_of(places.call_path(site)) for site in np.flatnonzero(tally.stores).tolist()}
    lost = {
        name: rows.distinct_bytes for name, rows in _grouped(tally.unpersisted, places, owner_of)
    }
    return {**dict.fromkeys(storing, 0), **lost}


def losing_sites_by_function(tally: Tally, places: Places) -> Counter[str]:
    """How many of each function's instructions made a store that was never persisted."""
    paths = map(places.call_path, np.unique(tally.unpersisted.site).tolist())
    return Counter(name for name, _ in {(owner_of(path), path.origin.address) for path in paths})


def _call(path: CallPath) -> Hashable:
    """Without source lines, an inlined memcpy cannot be told from its function's other stores."""
    origin = path.origin
    if not (path.depth or origin.own_frame.line) and origin.symbol:
        return path.library or (origin.module, origin.symbol)
    return path.library or origin.source_line


def _grouped(
    stores: StoreRows, places: Places, key: Callable[[CallPath], Key]
) -> Iterator[tuple[Key, StoreRows]]:
    order = np.argsort(stores.site, kind="stable")
    sites, starts = np.unique(stores.site[order], return_index=True)
    groups = defaultdict(list)
    for site, rows in zip(sites.tolist(), np.split(order, starts)[1:], strict=True):
        groups[key(places.call_path(site))].append(rows)
    for name, parts in groups.items():
        yield name, select(stores, np.concatenate(parts))


def _short_flush(rows: StoreRows, lines: int, places: Places) -> Place | None:
    """It must explain most of the lines, or else it only happens to be near."""
    short = select(rows, rows.short_flush != 0)
    if 2 * len(np.unique(short.line)) <= lines:
        return None
    return places.call_path(int(np.bincount(short.short_flush).argmax())).origin
