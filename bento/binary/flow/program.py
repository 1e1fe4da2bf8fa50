"""A whole binary: its sites, and the functions around them, decoded only when needed."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

from bento.binary.elf import Image, demangle
from bento.binary.flow.entrances import Entrances
from bento.binary.flow.function import Function, FunctionDecoder, Undecoded
from bento.binary.flow.instructions import Flow, Instruction, decoder_at, sweep
from bento.binary.flow.layout import MAX_FUNCTION_SIZE, Bounds, Layout
from bento.binary.flow.pinning import Pinning
from bento.binary.flow.references import LEA
from bento.binary.isa import SITE_KINDS, SiteKind

# 0F AE with /6 or /7: every flush and fence, and a few other instructions.
_CANDIDATE = re.compile(rb"\x0f\xae[\x30-\x3f\x70-\x7f\xb0-\xbf\xf0-\xff]")
_CHUNK = 8 << 20
_TABLE_REACH = 1024


class CodeSite(NamedTuple):
    instruction: Instruction
    home: Function

    @property
    def address(self) -> int:
        return self.instruction.address

    @property
    def kind(self) -> SiteKind:
        assert self.instruction.kind is not None
        return self.instruction.kind

    @property
    def length(self) -> int:
        return len(self.instruction.data)

    @property
    def function(self) -> str:
        return demangle(self.home.name)


class Program:
    def __init__(self, image: Image) -> None:
        self.image = image
        self.layout = Layout(image)
        self.entrances = Entrances(self.layout)
        self._pinning = Pinning(self.layout, self._table_owners)
        self._first_look = cache(self._decode_alone)
        self._functions = cache(self._decode_with_relatives)

    @property
    def sites(self) -> list[CodeSite]:
        """Every flush and fence that control can reach, by address."""
        return self._survey[0]

    @property
    def undecoded(self) -> list[Undecoded]:
        """Ranges that may hide a site."""
        return self._survey[1]

    def function_at(self, address: int) -> Function | None:
        bounds = self.layout.bounds_at(address)
        if bounds is None or bounds.end - bounds.start > MAX_FUNCTION_SIZE:
            return None
        return self._functions(bounds)

    @property
    def has_low_addresses(self) -> bool:
        """Whether the address of any instruction fits in an immediate."""
        return not self.image.is_position_independent and self.image.code[-1].end < 1 << 31

    def is_taken(self, function: Function) -> bool:
        """Whether a pointer to it exists, other than the loader's to `main`."""
        layout, start = self.layout, function.start
        if start in layout.loader_entries:
            return False
        references = layout.references.from_code(start, start + 1)
        return (
            bool(layout.references.from_data(start, start + 1))
            or any(r.kind == LEA and layout.is_real(r) is not False for r in references)
            or any(self._pinning.immediates(start, start + 1, [start]))
        )

    def callers(self, callee: Function) -> list[Function]:
        """The functions that call or jump to the start of `callee` directly."""
        found = {}
        sources = [
            reference.source
            for reference in self.layout.references.from_code(callee.start, callee.start + 1)
            if reference.kind != LEA and self.layout.is_real(reference)
        ]
        sources += self.layout.short_jumps_into(callee.start, callee.end).get(callee.start, [])
        for source in sources:
            if (caller := self.function_at(source)) is not None and caller is not callee:
                found[caller.start] = caller
        return list(found.values())

    def jumps_into(self, function: Function) -> list[int]:
        """Where other code jumps to any of its instructions."""
        bounds = self.layout.bounds_at(function.start)
        return [source for source, _ in self._first_look(bounds).foreign_jumps] if bounds else []

    def _decode_alone(self, bounds: Bounds) -> FunctionDecoder:
        decoder = FunctionDecoder(self.layout, bounds)
        decoder.decode()
        return decoder

    def _decode_with_relatives(self, bounds: Bounds) -> Function:
        """A function's hot and cold parts reach into each other through tables too."""
        decoder = self._first_look(bounds)
        function, entries = decoder.function, set()
        for relative in self._relatives(decoder):
            for targets in (relative.landing_pads, *relative.tables.values()):
                entries |= {target for target in targets if target in function}
            if relative.opaque and not self.layout.is_called(function.start):
                function.opaque = function.opaque or relative.opaque
        if entries - function.entries:
            decoder.decode(entries)
        function.pinned = self._pinning.reason(function)
        return function

    def _table_owners(self, function: Function) -> list[Function]:
        """Its other parts, and the code just before it, whose table may seem to run on into it.
        That is often a cold part, whose table belongs to a function far away."""
        bounds = self.layout.bounds_at(function.start)
        owners = list(self._relatives(self._first_look(bounds))) if bounds else []
        # Every byte is tried, since a cold part may be a single instruction.
        addresses = range(function.start - 1, function.start - _TABLE_REACH, -1)
        for before in dict.fromkeys(filter(None, map(self.layout.bounds_at, addresses))):
            if before.end - before.start <= MAX_FUNCTION_SIZE:
                decoder = self._first_look(before)
                owners += [decoder.function, *self._relatives(decoder)]
        return list(dict.fromkeys(owners))

    def _relatives(self, decoder: FunctionDecoder) -> Iterator[Function]:
        function, layout = decoder.function, self.layout
        if layout.record is not None:
            return
        related = {
            layout.bounds_at(source)
            for source, target in decoder.foreign_jumps
            if target != function.start or not layout.is_called(target)
        }
        for instruction in function.instructions.values():
            target = instruction.target
            if target is not None and instruction.flow is not Flow.CALL and target not in function:
                if not layout.callee_name(target) or not layout.is_called(target):
                    related.add(layout.bounds_at(target))
        for bounds in related:
            if bounds is not None and bounds.end - bounds.start <= MAX_FUNCTION_SIZE:
                yield self._first_look(bounds).function

    def _candidates(self) -> Iterator[int]:
        for span in self.image.code:
            for start in range(span.start, span.end, _CHUNK):
                size = min(_CHUNK, span.end - start)
                for match in _CANDIDATE.finditer(self.image.read(start, size + 2)):
                    if match.start() < size:
                        yield start + match.start()

    @cached_property
    def _survey(self) -> tuple[list[CodeSite], list[Undecoded]]:
        suspects: dict[Bounds, list[int]] = {}
        bounds = None
        for address in self._candidates():
            if bounds is None or address >= bounds.end:
                bounds = self.layout.bounds_at(address)
            if bounds is not None:
                suspects.setdefault(bounds, []).append(address)
        sites: list[CodeSite] = []
        undecoded: list[Undecoded] = []
        for bounds, addresses in suspects.items():
            if bounds.end - bounds.start > MAX_FUNCTION_SIZE:
                reason = f"over {MAX_FUNCTION_SIZE >> 20} MiB with no function boundary in it"
                undecoded.append(Undecoded(bounds.start, bounds.end, reason))
            elif self._may_hold_sites(bounds):
                function = self._functions(bounds)
                sites += (CodeSite(i, function) for i in function.instructions.values() if i.kind)
                addresses = [a for a in addresses if not self._was_replaced(a)]
                undecoded += _hiding_places(function, addresses)
        return sorted(sites, key=lambda site: site.address), sorted(undecoded)

    def _was_replaced(self, address: int) -> bool:
        """e9patch leaves the dead bytes of moved code where they were."""
        return any(address - prefixes in self._recorded_sites for prefixes in range(5))

    @cached_property
    def _recorded_sites(self) -> set[int]:
        record = self.layout.record
        return {site["address"] for site in record.sites} if record else set()

    def _may_hold_sites(self, bounds: Bounds) -> bool:
        """Most matches are parts of other instructions, which a clean sweep shows cheaply."""
        segment = self.image.segment_at(bounds.start)
        is_trampoline = segment in self.image.overlays and segment and not segment.physical
        if is_trampoline and self.layout.record and not bounds.is_moved_code:
            # e9patch maps one page at many addresses, and only the recorded copies run.
            return False
        data = self.image.read(bounds.start, bounds.end - bounds.start)
        if not bounds.starts_with_code or any(
            d.mnemonic in SITE_KINDS for d in decoder_at(data, 0)
        ):
            return True
        return not sweep(data, bounds.start).is_clean


def _hiding_places(function: Function, candidates: list[int]) -> Iterator[Undecoded]:
    for start, end in function.unreached:
        if start in function.invalid:
            yield Undecoded(start, end, "it starts with an instruction that bento does not know")
        elif bisect_left(candidates, start) < bisect_left(candidates, end):
            reason = function.opaque or "no known path reaches it, so it may be data"
            yield Undecoded(start, end, reason)
