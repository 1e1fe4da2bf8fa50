"""The tables of syncs, for text and for the page."""

from bento.judging.findings.syncs import SyncRows
from bento.support.text import duration


def syncs_table(rows: SyncRows, limit: int | None = None) -> list[list[str]]:
    cells = [
        [
            *(f"{row.count:,}", f"{row.redundant:,}"),
            duration(row.time_ns) if row.time_ns else "",
            *(row.kind, str(row.path.origin)),
        ]
        for row in rows.syncs[:limit]
    ]
    return [["executed", "nothing to sync", "time", "kind", "site"], *cells]
