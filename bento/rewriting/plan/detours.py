"""Where a jump to new code may be written.

A detour lies within one instruction where it can, so that a jump which no analysis saw still finds
a whole instruction wherever it lands. One that covers several stands only at a function's entry,
and only if nothing in the file may lead under it.
"""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from functools import cached_property
from itertools import pairwise

from bento.binary.facts.analyser import Analyser
from bento.binary.flow import Flow, Function, Instruction
from bento.binary.flow.function import padding_length
from bento.binary.flow.instructions import ENDBR64
from bento.binary.flow.references import JUMP
from bento.rewriting.plan.plans import Detour, Version
from bento.rewriting.rules.draft import Draft

DETOUR_SIZE = 5
Drafts = Callable[[tuple[Detour, ...]], Mapping[Version, Draft]]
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

    def groups(
        self, ways_back: Iterable[int], goals: set[int], drafts: Drafts | None = None
    ) -> list[list[Detour]]:
        """The detours for calls, and those for other ways in. Each group gets its own copy, so that
        what is known of a call is not lost among the others. `drafts` shows what a group gains."""
        if self._function.pinned:
            return []
        first, others = self._for_calls(goals, drafts), set(ways_back)
        later = self.on_the_way(others, goals, first)
        if not self._fits_anywhere:
            unguarded = self._leading_to(goals, {detour.address for detour in first + later})
            starts = sorted(unguarded & {self._function.start, *others})
            later += filter(None, map(self._diversion, starts))
        return [detours for detours in (first, later) if detours]

    def _for_calls(self, goals: set[int], drafts: Drafts | None) -> list[Detour]:
        """Less is known behind the entry, so detours further on are taken if they gain as much."""
        inner, start = self.on_the_way([self._function.start], goals, []), self._fitting_start()
        if start is None:
            return inner
        # Where nothing changes, no jump is written, and the whole file need not be searched.
        if self._is_in_one(start) or (drafts and not any(d.ops for d in drafts((start,)).values())):
            return [start]
        if inner and self._cut_off(inner, goals):
            if not drafts or _edits(drafts((start,))) == _edits(drafts(tuple(inner))):
                return inner
        return [start] if self._is_only_way_in(start) else inner

    def _cut_off(self, detours: list[Detour], goals: set[int]) -> bool:
        """Whether each path from the start meets a detour before any goal or fence."""
        function, waiting = self._function, [self._function.start]
        seen = {detour.address for detour in detours}
        while waiting:
            if (address := waiting.pop()) not in seen and address in function.instructions:
                instruction = function.instructions[address]
                if address in goals or instruction.kind:
                    return False
                seen.add(address)
                waiting += function.successors(instruction)
        return True

    def at_start(self, *, is_replaced: bool = False) -> Detour | None:
        """No copy of a function that `is_replaced` ever goes back to the original."""
        detour = self._fitting_start(is_replaced)
        is_usable = detour and (self._is_in_one(detour) or self._is_only_way_in(detour))
        return detour if is_usable else None

    def _fitting_start(self, is_replaced: bool = False) -> Detour | None:
        function = self._function
        if function.pinned or function.body not in function.instructions:
            return None
        if is_replaced and self._fits_anywhere and function.body not in self._refused:
            return Detour(function.body, (function.instructions[function.body],))
        if detour := self._within(function.instructions[function.body]):
            return detour
        if self._fits_anywhere or function.opaque or function.body in self._refused:
            return None
        displaced, liveness = self._first_instructions(), self._analyser.liveness
        is_usable = displaced and liveness.are_flags_dead_at(function.body, function.start)
        return Detour(function.body, displaced) if is_usable else None

    def _is_in_one(self, detour: Detour) -> bool:
        return self._fits_anywhere or len(detour.displaced[0].data) >= DETOUR_SIZE

    def on_the_way(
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

    def _leading_to(self, goals: set[int], detours: Collection[int] = ()) -> set[int]:
        """The instructions from which a path reaches a goal, without passing one of `detours`."""
        waiting = list(found := goals.difference(detours))
        while waiting:
            for instruction in self._predecessors[waiting.pop()]:
                if instruction.address not in found and instruction.address not in detours:
                    found.add(instruction.address)
                    waiting.append(instruction.address)
        return found

    def _diversion(self, address: int) -> Detour | None:
        """Where no jump fits, the ways there can be changed: a landing pad's exception table, or
        the long jumps from the function's other parts."""
        function, program = self._function, self._analyser.program
        if address == function.start and program.entrances.is_entry(address):
            return None
        if not self._analyser.liveness.are_flags_dead_at(address, function.start):
            return None
        references = program.layout.references.from_code(address, address + 1)
        sources = (r.source for r in references if r.kind == JUMP and r.source not in function)
        jumps = tuple(sorted(filter(self._may_divert, sources)))
        return Detour(address, (), jumps) if jumps or address in function.landing_pads else None

    def _may_divert(self, source: int) -> bool:
        owner = self._analyser.program.function_at(source)
        jump = owner.instructions.get(source) if owner else None
        if owner is None or jump is None or jump.flow is not Flow.JUMP or owner.pinned:
            return False
        # The owner may have a detour of its own at its start, or on a tail call to a helper.
        entrances = self._analyser.program.entrances
        return (
            (source >= owner.body + DETOUR_SIZE or not entrances.is_entry(owner.start))
            and not self._analyser.persists_at(jump.target or 0)
            and owner.read_as_data.isdisjoint(range(source - 7, jump.end))
        )

    @cached_property
    def _predecessors(self) -> dict[int, list[Instruction]]:
        return self._function.predecessors()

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

    def _is_only_way_in(self, detour: Detour) -> bool:
        entrances, displaced = self._analyser.program.entrances, detour.displaced
        covered = range(detour.address + 1, detour.address + DETOUR_SIZE)
        starts = {instruction.end for instruction in displaced}.intersection(covered)
        # Behind the last instruction there may be padding, in which anything could start.
        starts.update(range(displaced[-1].end, covered.stop))
        return entrances.is_entry(self._function.start) and not entrances.is_entered(
            covered.start, covered.stop, starts
        )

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


def _edits(drafts: Mapping[Version, Draft]) -> Counter[tuple[object, ...]]:
    """What the copies change and inline, in a form that can be compared between graphs."""
    return Counter(
        (version, node.position[0], node.context.key, type(draft.ops.get(node, node)), node.targets)
        for version, draft in drafts.items()
        for node in draft.graph.nodes
        if node in draft.ops or node.targets or node.context.call
    )
