"""Joins a function with its split-off cold parts, and its calls with their landing pads. A flush
may stand in one of these, and the load that it serves in another."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cache

from bento.binary.flow import Flow, Function, Instruction, Program
from bento.binary.flow.layout import SPLIT_OFF


class _Joined(Function):
    def __init__(self, parts: list[Function], pads: dict[int, int]) -> None:
        """The first part is the owner. `pads` has the landing pad for each return address."""
        owner = parts[0]
        super().__init__(owner.start, owner.end, owner.names)
        self._parts, self._pads = parts, pads
        entered = {target for part in parts for target in _jumps_out(part)}
        for part in parts:
            self.instructions |= part.instructions
            self.entries |= part.entries
            self.dead_ends |= part.dead_ends
            self.tables |= part.tables
        entered.update(pads.values(), *self.tables.values())
        self.entries -= entered - {owner.start}

    def __contains__(self, address: int) -> bool:
        return any(address in part for part in self._parts)

    def successors(self, instruction: Instruction) -> list[int]:
        pad = self._pads.get(instruction.end)
        return super().successors(instruction) + ([pad] if pad else [])


class Parts:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._joined = cache(self._join)
        self._sole_partner = cache(self._find_sole_partner)
        self._jumps_out = cache(_jumps_out)

    def owner(self, part: Function) -> Function:
        """The function that it was split off, or itself."""
        partner = self._sole_partner(part)
        if partner is None or (beyond := self._sole_partner(partner)) is None:
            return partner or part
        # With no symbols and no calls, the two look alike. Linkers put cold code first.
        return partner if beyond is part and part.start < partner.start else part

    def whole(self, function: Function) -> Function:
        return self._joined(self.owner(function))

    def _join(self, owner: Function) -> Function:
        reached = filter(None, map(self._function_at, self._jumps_out(owner)))
        parts = [owner, *(each for each in dict.fromkeys(reached) if self.owner(each) is owner)]
        pads = {end: pad for part in parts for end, pad in self._pads(part)}
        return _Joined(parts, pads) if pads or len(parts) > 1 else owner

    def _pads(self, part: Function) -> Iterator[tuple[int, int]]:
        unwind = self._program.layout.unwind
        entry, _ = unwind.around(part.start)
        table = unwind.exception_table(entry) if entry and part.landing_pads else None
        sites = sorted(table.call_sites) if table else []
        for end in part.return_addresses if table else ():
            index = bisect_right(sites, end - 1, key=lambda site: site.start)
            if table and index and end <= sites[index - 1].end and sites[index - 1].pad:
                yield end, table.base + sites[index - 1].pad

    def _function_at(self, address: int) -> Function | None:
        """Most jumps out are tail calls, whose targets need not be decoded."""
        bounds = self._program.layout.bounds_at(address)
        # The linkage table has one unwind entry, so its stubs lie in the middle of a function.
        if bounds is None or self._program.layout.stub_slot(address) is not None:
            return None
        is_other = address == bounds.start and self._is_callable(address)
        return None if is_other else self._program.function_at(address)

    def _is_callable(self, start: int) -> bool:
        layout = self._program.layout
        if names := [symbol.name for symbol in layout.symbols.at(start) if symbol.is_function]:
            return not any(map(SPLIT_OFF.search, names))
        return layout.is_called(start) or layout.stub_slot(start) is not None

    def _find_sole_partner(self, part: Function) -> Function | None:
        """The one function that jumps into it, or into whose middle it jumps."""
        program = self._program
        if self._is_callable(part.start):
            return None
        partners = set(map(program.function_at, program.jumps_into(part)))
        for target in self._jumps_out(part):
            if (other := self._function_at(target)) and other.start != target:
                partners.add(other)
        return partners.pop() if len(partners) == 1 and not program.is_taken(part) else None


def _jumps_out(function: Function) -> list[int]:
    targets = [each.target for each in function.instructions.values() if each.flow is not Flow.CALL]
    targets += (target for table in function.tables.values() for target in table)
    return sorted({each for each in targets if each is not None and each not in function})
