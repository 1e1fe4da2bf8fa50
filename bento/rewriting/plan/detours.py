"""Where a jump to new code may be written.

The detour at a function's start may cover several instructions. Any other lies within one, so that
a jump which no analysis saw still finds a whole instruction wherever it lands.
"""

from collections.abc import Container, Iterable
from functools import cached_property
from itertools import pairwise

from bento.binary.facts.analyser import Analyser
from bento.binary.flow import Flow, Function, Instruction
from bento.binary.flow.function import padding_length
from bento.binary.flow.instructions import ENDBR64
from bento.rewriting.plan.plans import Detour

DETOUR_SIZE = 5
_ENDS_FLOW = (Flow.JUMP, Flow.RETURN, Flow.COMPUTED_JUMP)


class Detours:
    def __init__(
        self, analyser: Analyser, function: Function, refused: Container[int], fits_anywhere: bool
    ) -> None:
        """With `fits_anywhere`, the back end finds its own room for a jump, and has no gate."""
        self._analyser = analyser
        self._function = function
        self._refused = refused
        self._fits_anywhere = fits_anywhere

    def groups(self, ways_back: Iterable[int], goals: set[int]) -> list[list[Detour]]:
        """The detours for calls, and those for other ways in. Each group gets its own copy, so that
        what is known of a call is not lost among the others."""
        if self._function.pinned:
            return []
        start = self.at_start()
        first = [start] if start else self._on_the_way([self._function.start], goals, [])
        return [
            detours for detours in (first, self._on_the_way(ways_back, goals, first)) if detours
        ]

    def at_start(self, *, is_replaced: bool = False) -> Detour | None:
        """No copy of a function that `is_replaced` ever goes back to the original."""
        function = self._function
        if function.pinned or function.body not in function.instructions:
            return None
        if is_replaced and self._fits_anywhere and function.body not in self._refused:
            return Detour(function.body, (function.instructions[function.body],))
        if detour := self._within(function.instructions[function.body]):
            return detour
        if self._fits_anywhere or function.opaque or function.body in self._refused:
            return None
        displaced = self._first_instructions()
        is_usable = displaced and self._analyser.liveness.are_flags_dead_at(
            function.body, function.start
        )
        return Detour(function.body, displaced) if is_usable else None

    def _on_the_way(
        self, starts: Iterable[int], goals: set[int], taken: list[Detour]
    ) -> list[Detour]:
        """The first detour on each path from `starts` that can still reach one of `goals`."""
        function, detours = self._function, []
        useful = self._leading_to(goals) - {i.address for detour in taken for i in detour.displaced}
        waiting = sorted(useful.intersection(starts))
        useful.difference_update(waiting)
        while waiting:
            instruction = function.instructions[waiting.pop()]
            if detour := self._within(instruction):
                detours.append(detour)
            else:
                waiting += (onward := useful.intersection(function.successors(instruction)))
                useful -= onward
        return sorted(detours, key=lambda detour: detour.address)

    def _leading_to(self, goals: set[int]) -> set[int]:
        before, found, waiting = self._function.predecessors(), set(goals), list(goals)
        while waiting:
            for instruction in before[waiting.pop()]:
                if instruction.address not in found:
                    found.add(instruction.address)
                    waiting.append(instruction.address)
        return found

    def _within(self, instruction: Instruction) -> Detour | None:
        address, function = instruction.address, self._function
        if len(instruction.data) < DETOUR_SIZE and not self._fits_anywhere:
            return None
        if address in self._refused or instruction.data == ENDBR64 or self._stays(instruction):
            return None
        if address in self._overlapped or self._is_read(address, instruction.end):
            return None
        is_usable = self._fits_anywhere or self._analyser.liveness.are_flags_dead_at(
            address, function.start
        )
        return Detour(address, (instruction,)) if is_usable else None

    def _first_instructions(self) -> tuple[Instruction, ...]:
        function, found = self._function, list[Instruction]()
        address, end = function.body, function.body + DETOUR_SIZE
        if self._is_read(address, end) or not self._targets.isdisjoint(range(address + 1, end)):
            return ()
        while address < end:
            instruction = function.instructions.get(address)
            if instruction is None or self._stays(instruction) or address in self._overlapped:
                return ()
            found.append(instruction)
            address = instruction.end
            if address < end and instruction.flow is Flow.CALL:
                return ()
            if address < end and instruction.flow in _ENDS_FLOW:
                return tuple(found) if self._is_padding(address, end) else ()
        return tuple(found)

    def _stays(self, instruction: Instruction) -> bool:
        return self._analyser.calls.stays(self._function, instruction)

    def _is_read(self, start: int, end: int) -> bool:
        return not self._function.read_as_data.isdisjoint(range(start - 7, end))

    def _is_padding(self, start: int, end: int) -> bool:
        layout = self._analyser.program.layout
        is_filler = padding_length(layout.image.read(start, DETOUR_SIZE + 15)) >= end - start
        after = layout.bounds_at(end - 1)
        is_owned = after is not None and after.starts_with_code and after.start >= start
        return (
            is_filler
            and after is not None
            and not is_owned
            and not layout.is_referenced(start, end)
        )

    @cached_property
    def _targets(self) -> set[int | None]:
        function = self._function
        found = {instruction.target for instruction in function.instructions.values()}
        return found.union(function.entries, function.taken, *function.tables.values())

    @cached_property
    def _overlapped(self) -> set[int]:
        """Instructions that share bytes, as after a jump over a lock prefix."""
        ordered = list(self._function.instructions.values())
        pairs = pairwise(ordered)
        return {i.address for pair in pairs if pair[0].end > pair[1].address for i in pair}
