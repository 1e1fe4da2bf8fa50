"""Chooses which instructions move, and finds room for a jump at each way into them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise

from bento.binary.flow import Flow, Instruction
from bento.rewriting.backends.assembler import JUMP_SIZE, SHORT_JUMP_SIZE
from bento.rewriting.plan import FunctionPlan

_MAX_LOOP = 160
_MAX_BRIDGE = 10
REACH = 120


class Region:
    """The moved instructions of one function."""

    def __init__(self, plan: FunctionPlan, seeds: Iterable[int]) -> None:
        self.plan = plan
        self.function = function = plan.function
        self.instructions = function.instructions
        self.predecessors = function.predecessors()
        self._order = list(function.instructions)
        self.pinned = set(self._order) if function.opaque else function.entries | function.resumes
        for address in {*function.tables, *function.anchored}:
            if address in function.tables or address not in plan.edits:
                self.pinned.update(function.successors(self.instructions[address]))
        self.moved = set(seeds)
        for address in sorted(self.moved):
            if plan.edits[address].arrival:
                # Every other way in must bypass the code that is meant for arrivals.
                self.moved.update(i.address for i in self.predecessors[address] if self.can_move(i))
        if not function.opaque:
            self._add_loops()
            self._add_bridges()

    def can_move(self, instruction: Instruction) -> bool:
        edit = self.plan.edits.get(instruction.address)
        return self.function.can_move(instruction) or edit is not None

    def outside_sources(self, address: int) -> list[Instruction]:
        return [i for i in self.predecessors.get(address, ()) if i.address not in self.moved]

    def is_entry(self, address: int) -> bool:
        return address in self.pinned or bool(self.outside_sources(address))

    @property
    def entries(self) -> list[int]:
        return sorted(filter(self.is_entry, self.moved))

    def runs(self) -> list[list[Instruction]]:
        """The moved instructions, grouped where they are adjacent."""
        runs: list[list[Instruction]] = []
        for address in sorted(self.moved):
            if not runs or runs[-1][-1].end != address:
                runs.append([])
            runs[-1].append(self.instructions[address])
        return runs

    def between(self, start: int, end: int) -> list[int]:
        return self._order[bisect_left(self._order, start) : bisect_right(self._order, end)]

    def _add_loops(self) -> None:
        """A jump out and back on every round would cost more than the flush saves."""
        seeds = sorted(self.moved)
        for instruction in self.instructions.values():
            head, tail = instruction.target, instruction.address
            if (
                head is None
                or instruction.flow is Flow.CALL
                or not self.function.start <= head <= tail
            ):
                continue
            if bisect_left(seeds, head) < bisect_right(seeds, tail):
                body = self.between(head, tail)
                if len(body) <= _MAX_LOOP and self._all_can_move(body):
                    self.moved.update(body)

    def _add_bridges(self) -> None:
        runs = self.runs()
        for first, second in pairwise(runs):
            gap = self.between(first[-1].end, second[0].address - 1)
            if first[-1].flow not in (Flow.JUMP, Flow.RETURN) and len(gap) <= _MAX_BRIDGE:
                if self._all_can_move(gap) and all(map(self.is_only_fallen_into, gap)):
                    self.moved.update(gap)

    def _all_can_move(self, addresses: list[int]) -> bool:
        return all(self.can_move(self.instructions[address]) for address in addresses)

    def is_only_fallen_into(self, address: int) -> bool:
        sources = self.predecessors.get(address, ())
        return address not in self.pinned and len(sources) == 1 and sources[0].end == address


class Springboards:
    """Grows a region until each entry holds a jump, or a short jump to an island that does."""

    def __init__(self, region: Region, padding: set[int]) -> None:
        self._region = region
        self._padding = padding
        self.islands: dict[int, int] = {}
        self.homeless: list[int] = []
        # Short jumps of neighbouring functions whose islands lie here, and the other way round.
        self.guests: list[int] = []
        self.hosted_elsewhere: set[int] = set()

    def place(self) -> None:
        region = self._region
        while True:
            self.grow()
            self.islands, self.homeless = {}, []
            entries = region.entries
            cramped = [entry for entry in entries if self.room(entry)[0] < JUMP_SIZE]
            waiting = [entry for entry in cramped if entry not in self.hosted_elsewhere]
            if not waiting and not self.guests:
                return
            free = set(self._padding)
            for address in region.moved:
                free.update(range(address, region.instructions[address].end))
            for entry in entries:
                size = SHORT_JUMP_SIZE if entry in cramped else JUMP_SIZE
                free.difference_update(range(entry, entry + size))
            hopeless = [entry for entry in waiting if not self.holds_short_jump(entry)]
            waiting = [entry for entry in self.guests + waiting if entry not in hopeless]
            needy = [entry for entry in waiting if not self._find_island(entry, free)]
            if not any(map(self._evict_near, needy)):
                self.homeless = hopeless + needy
                return

    def holds_short_jump(self, entry: int) -> bool:
        return self.room(entry)[0] >= SHORT_JUMP_SIZE

    def host(self, guest: int) -> bool:
        """Try to find an island here for a neighbour's short jump."""
        moved, homeless = set(self._region.moved), self.homeless
        self.guests.append(guest)
        self.place()
        if set(self.homeless) <= set(homeless):
            return True
        self.guests.pop()
        self._region.moved = moved
        self.place()
        return False

    def room(self, entry: int) -> tuple[int, int]:
        """How many bytes a jump at `entry` may use, and the address that stops it."""
        region = self._region
        end = region.instructions[entry].end
        while end - entry < JUMP_SIZE:
            if end in self._padding:
                end += 1
            elif end in region.moved and not region.is_entry(end):
                end = region.instructions[end].end
            else:
                break
        return end - entry, end

    def grow(self) -> None:
        region, known = self._region, -1
        while known != len(region.moved):
            known = len(region.moved)
            for entry in region.entries:
                while region.is_entry(entry) and (room := self.room(entry))[0] < JUMP_SIZE:
                    more = next(self._ways_to_grow(entry, room[1]), None)
                    if more is None:
                        break
                    region.moved.update(instruction.address for instruction in more)

    def _ways_to_grow(self, entry: int, obstacle: int) -> Iterator[list[Instruction]]:
        """From the cheapest: take the next instruction, or whatever leads here, or to the next."""
        region = self._region
        following = region.instructions.get(obstacle)
        can_extend = following and region.can_move(following) and obstacle not in region.pinned
        if following and can_extend and not region.outside_sources(obstacle):
            yield [following]
        sources = region.outside_sources(entry)
        if entry not in region.pinned and all(map(region.can_move, sources)):
            if all(self._has_hope(source) for source in sources):
                yield sources
        if following and can_extend:
            sources = region.outside_sources(obstacle)
            if all(region.can_move(source) and self._has_hope(source) for source in sources):
                yield [following, *sources]

    def _has_hope(self, source: Instruction) -> bool:
        """Moving a pinned one-byte instruction is no use unless the next one goes with it."""
        return len(source.data) >= SHORT_JUMP_SIZE or source.end not in self._region.pinned

    def _find_island(self, entry: int, free: set[int]) -> bool:
        for start in range(entry + SHORT_JUMP_SIZE - 128, entry + SHORT_JUMP_SIZE + 128):
            if start in free and free.issuperset(range(start, start + JUMP_SIZE)):
                free.difference_update(range(start, start + JUMP_SIZE))
                self.islands[entry] = start
                return True
        return False

    def _evict_near(self, entry: int) -> bool:
        """Move a nearby straight run that is long enough for its own jump and an island."""
        region = self._region
        nearby = region.between(entry - REACH, entry + REACH - 2 * JUMP_SIZE)
        for start in sorted(nearby, key=lambda address: abs(address - entry)):
            run: list[int] = []
            address = start
            while (instruction := region.instructions.get(address)) and region.can_move(
                instruction
            ):
                if run and not region.is_only_fallen_into(address):
                    break
                run.append(address)
                address = instruction.end
                if address - start >= 2 * JUMP_SIZE and not region.moved.issuperset(run):
                    region.moved.update(run)
                    return True
                if address - start > 4 * JUMP_SIZE:
                    break
        return False
