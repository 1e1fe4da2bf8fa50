"""What `bento patch` wrote in the traced files, so that it is not taken for the program's waste."""

from collections.abc import Iterator
from contextlib import suppress

from bento.binary.elf import Record, read_record
from bento.judging.findings.binaries import open_traced
from bento.running.events import FENCES, FLUSHES, Kind, Site, Trace
from bento.support.assumptions import (
    PERSISTENT_CACHES,
)
from bento.support.errors import BentoError

_COPIED, _REPLACES_ONE = "", "replaced"


class Patches:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._records: dict[int, Record] = {}
        for index, module in enumerate(trace.modules):
            # A file that cannot be read gets its warning when its names are looked up.
            with suppress(BentoError):
                if module.path and (record := read_record(open_traced(module.path))):
                    open_traced(module.path, module.sha256)
                    self._records[index] = record

    @property
    def persistent_caches(self) -> bool:
        return any(PERSISTENT_CACHES in record.assume for record in self._records.values())

    @property
    def has_removed_flushes(self) -> bool:
        flushes = [kind.name.lower() for kind in FLUSHES]
        sites = (site for record in self._records.values() for site in record.sites)
        return any(s.get("action") == "removed" and s.get("kind") in flushes for s in sites)

    def covers(self, site: Site) -> bool:
        record = self._records.get(site.module)
        return bool(record and record.moved_at(site.address))

    def written(self) -> Iterator[tuple[int, Kind, bool]]:
        """(site, kind, is added) for each kind of flush or fence that would be bento's there.

        One that is not added stands in place of a flush, or of a fence, of the original.
        """
        originals = {
            (module, site["address"]): site
            for module, record in self._records.items()
            for site in record.sites
        }
        for index, site in enumerate(self._trace.sites):
            if (record := self._records.get(site.module)) is None:
                continue
            run = record.moved_at(site.address)
            role = run.role if run else _COPIED
            original = originals.get((site.module, record.origin_of(site.address)), {})
            # Format 1 has no roles, and lists every site of the original.
            if record.format > 1 or not run:
                if role == _COPIED and original.get("action") != "rewritten":
                    continue
            elif original.get("action") in ("kept", "skipped"):
                continue
            for sort in (FLUSHES, FENCES):
                replaces = original.get("kind") in [kind.name.lower() for kind in sort]
                is_added = not (replaces and role in (_COPIED, _REPLACES_ONE))
                yield from ((index, kind, is_added) for kind in sort)
