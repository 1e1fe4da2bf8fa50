"""One thing that a report has to say, about one call."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bento.judging.findings import catalog
from bento.judging.findings.places import CallPath, Place
from bento.judging.findings.sites import SiteRow
from bento.support.names import short_name


@dataclass(frozen=True, eq=False)
class Finding:
    kind: str
    title: str
    message: str
    advice: str
    fix: str  # one of catalog.FIXES
    count: int = 0
    cost_ns: int = 0
    lost_bytes: int = 0
    path: CallPath | None = None
    rows: list[SiteRow] = field(default_factory=list)
    """The instructions that it concerns, the one most to blame first."""
    dirtied_by: Place | None = None
    short_flush: Place | None = None
    is_minor: bool = False

    @property
    def library(self) -> str | None:
        return self.path.library if self.path else None

    @property
    def level(self) -> str:
        return "note" if self.is_minor else catalog.KINDS[self.kind].level

    @property
    def origin(self) -> Place | None:
        """The line to look at: the user's own, unless a library acted by itself."""
        if self.path is None:
            return None
        return self.path.places[0] if self.library else self.path.origin

    @property
    def owner(self) -> str:
        return owner_of(self.path) if self.path else ""

    def whereabouts(self) -> Iterator[str]:
        """The user's line first, then the path that leads through it, and the store behind it."""
        if self.path is None or self.origin is None:
            return
        yield f"at {self.origin}"
        if len(self.origin.frames) > 1:
            chain = (
                f"{short_name(f.function)} ({os.path.basename(f.file)}:{f.line})"
                for f in self.origin.frames
            )
            yield f"inlined: {' in '.join(chain)}"
        if len(self.path.places) > 1:
            yield f"path: {' > '.join(map(str, reversed(self.path.places)))}"
        if self.dirtied_by:
            yield f"the line was written at {self.dirtied_by}"

    def to_json(self) -> dict[str, Any]:
        document = {
            "kind": self.kind,
            "message": self.message,
            "count": self.count,
            "cost_ns": self.cost_ns,
            "fix": self.fix,
            "advice": self.advice,
            "instruction": self.rows[0].kind if self.rows else None,
            "minor": self.is_minor,
        }
        if self.path is None or self.origin is None:
            return document
        # A call that stores is many instructions, none of which is more to blame than another.
        place = (
            self.origin if not self.rows or self.rows[0].kind == "store" else self.path.places[0]
        )
        return {
            **document,
            **place.to_json(),
            "caller": None if place is self.origin else self.origin.to_json(),
            "path": [each.to_json() for each in self.path.places],
            "library": self.library,
            "bytes": self.lost_bytes,
            "dirtied_by": self.dirtied_by.to_json() if self.dirtied_by else None,
            "short_flush": self.short_flush.to_json() if self.short_flush else None,
        }


def owner_of(path: CallPath) -> str:
    """The name by which baselines and suppressions know the code."""
    return f"({path.library}.so)" if path.library else path.origin.owner
