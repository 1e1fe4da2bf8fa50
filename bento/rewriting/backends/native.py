"""The native back end: edits in place where the code fits, and one added segment for the rest."""

from pathlib import Path
from typing import NamedTuple

from bento.binary.elf import Span
from bento.binary.facts.semantics import semantics_of
from bento.binary.flow import Flow, Function, Instruction, Program
from bento.binary.flow.function import padding_length
from bento.binary.flow.instructions import nops
from bento.rewriting.backends.assembler import (
    Jump,
    OutOfReachError,
    assemble,
    jump,
    short_jump,
)
from bento.rewriting.backends.emitter import emit, entry_label
from bento.rewriting.backends.encoding import encode
from bento.rewriting.backends.regions import REACH, Region, Springboards
from bento.rewriting.backends.writer import AddedCode, write_output
from bento.rewriting.plan import Edit, FunctionPlan, Unfit

NO_ROOM = "there is no room for a jump, even to a nearby island"
OUT_OF_REACH = "the added code would lie more than 2 GiB away"
_TRAP = 0xCC
_MAX_PADDING = 64
_MAX_SLIDE = 8
_ENDS_FLOW = (Flow.JUMP, Flow.RETURN, Flow.COMPUTED_JUMP)


class _Placement(NamedTuple):
    region: Region
    boards: Springboards


class NativeBackend:
    def __init__(self, program: Program, blob: bytes = b"") -> None:
        self._program = program
        self._blob = blob
        self.added = AddedCode(program.image, blob)
        # Functions with no edits, from which something moved to make room for an island.
        self.bystanders: list[FunctionPlan] = []
        self._writes: dict[int, int] = {}
        self._padding: set[int] = set()
        # None for a function that has grown into its padding.
        self._placements: dict[Function, _Placement | None] = {}

    def prepare(self, plans: list[FunctionPlan]) -> list[Unfit]:
        self.added = AddedCode(self._program.image, self._blob)
        self.bystanders, self._writes, self._placements = [], {}, {}
        by_function = {plan.function: plan for plan in plans}
        for plan in plans:
            self._edit_in_place(plan)
        failures = []
        for region, boards in list(filter(None, self._placements.values())):
            homeless = [e for e in boards.homeless if not self._lodge(e, boards, by_function)]
            culprits = sorted(set(map(region.plan.nearest_edit, homeless)))
            failures += [Unfit(region.plan, address, NO_ROOM) for address in culprits]
        placements = [] if failures else list(filter(None, self._placements.values()))
        islands = {entry: at for _, boards in placements for entry, at in boards.islands.items()}
        jumps = []
        for region, _ in placements:
            try:
                jumps += self._move(region, islands)
            except OutOfReachError:
                far = sorted(region.moved & region.plan.edits.keys())
                failures += [Unfit(region.plan, address, OUT_OF_REACH) for address in far]
        for address, code in jumps:
            self._put(address, code)
        self._finish_padding()
        return failures

    def write(self, path: Path) -> list[str]:
        return write_output(self._program.image, path, self._writes, self.added)

    def _put(self, address: int, code: bytes) -> None:
        self._writes.update(enumerate(code, address))

    def _finish_padding(self) -> None:
        """The rest of a no-op that was partly overwritten would put a disassembler out of step."""
        waiting = list(self._padding & self._writes.keys())
        while waiting:
            address = waiting.pop()
            for near in {address - 1, address + 1} & self._padding:
                if near not in self._writes:
                    self._writes[near] = _TRAP
                    waiting.append(near)

    def _edit_in_place(self, plan: FunctionPlan) -> None:
        """Make the edits that fit, and find a place for the rest."""
        seeds = []
        for address, edit in plan.edits.items():
            code = self._in_place(plan, edit)
            if code is None:
                seeds.append(address)
            else:
                self._put(address, code)
        if seeds:
            self._place(plan, seeds)

    def _place(self, plan: FunctionPlan, seeds: list[int]) -> None:
        region, padding = Region(plan, seeds), _padding(self._program, plan.function)
        self._padding |= padding
        if self._slide(region, padding):
            self._placements[plan.function] = None
        else:
            boards = Springboards(region, padding)
            boards.place()
            self._placements[plan.function] = _Placement(region, boards)

    def _lodge(self, entry: int, boards: Springboards, plans: dict[Function, FunctionPlan]) -> bool:
        """Find an island in a neighbouring function, or in the padding after it."""
        if not boards.holds_short_jump(entry):
            return False
        nearby = sorted(range(entry - REACH, entry + REACH, 4), key=lambda near: abs(near - entry))
        for function in dict.fromkeys(filter(None, map(self._program.function_at, nearby))):
            if entry in function:
                continue
            if function not in self._placements:
                if function not in plans:
                    self.bystanders.append(FunctionPlan(function))
                self._place(plans.get(function) or self.bystanders[-1], [])
            placement = self._placements[function]
            if placement is not None and placement.boards.host(entry):
                boards.hosted_elsewhere.add(entry)
                return True
        return False

    def _in_place(self, plan: FunctionPlan, edit: Edit) -> bytes | None:
        instruction = edit.instruction
        if instruction.flow is not Flow.NEXT or edit.arrival:
            return None
        new_ops = (*edit.before, *(edit.body or ()), *edit.after)
        size = sum(len(raw.data) for op in new_ops for raw in encode(op, instruction))
        if size > len(instruction.data):
            return None
        return self._fitted(plan, [instruction], instruction.end)

    def _fitted(self, plan: FunctionPlan, run: list[Instruction], limit: int) -> bytes | None:
        """A run's new code, if it fits between the run's start and `limit`."""
        start, end = run[0].address, run[-1].end
        items = emit(plan, [instruction.address for instruction in run])
        falls_out = items[-1] == Jump(end)
        try:
            code = assemble(items[:-1] if falls_out else items, start, self.added.address).code
        except OutOfReachError:
            return None
        if len(code) > (end if falls_out else limit) - start:
            return None
        filler = max(end - start - len(code), 0)
        return code + (nops(filler) if falls_out else bytes([_TRAP]) * filler)

    def _slide(self, region: Region, padding: set[int]) -> bool:
        """A function whose one moved run ends near padding can grow into it, and move nothing."""
        runs = region.runs()
        if len(runs) != 1 or region.function.opaque:
            return False
        (run,) = runs
        for _ in range(_MAX_SLIDE):
            following = region.instructions.get(run[-1].end)
            if following is None or not region.can_move(following):
                break
            run = [*run, following]
        addresses, limit = {instruction.address for instruction in run}, run[-1].end
        while limit in padding:
            limit += 1
        for instruction in run[1:]:
            sources = {source.address for source in region.predecessors[instruction.address]}
            if instruction.address in region.pinned or not sources <= addresses:
                return False
        edits = region.plan.edits
        if any(edits[address].inline for address in addresses & edits.keys()):
            return False
        # The function's unwind entry must stay true of instructions that have shifted.
        bounds = self._program.layout.bounds_at(run[0].address)
        frame = bounds.frame if bounds else None
        if frame and (frame.exception_table or any(map(_changes_frame, run[:-1]))):
            return False
        code = self._fitted(region.plan, run, limit)
        if code is not None:
            self._put(run[0].address, code)
            end = run[0].address + len(code)
            if frame and end > frame.end:
                self._put(frame.size_field, (end - frame.start).to_bytes(4, "little"))
        return code is not None

    def _move(self, region: Region, islands: dict[int, int]) -> list[tuple[int, bytes]]:
        """Returns the jumps into the moved code, which may lie in bytes that another move frees."""
        if not region.moved:
            return []
        labels = self.added.append(region.function, emit(region.plan, region.moved))
        for address in region.moved:
            self._put(address, bytes([_TRAP]) * len(region.instructions[address].data))
        pieces = []
        for entry in region.entries:
            source = islands.get(entry, entry)
            pieces.append((source, jump(source, labels[entry_label(entry)])))
            if source != entry:
                pieces.append((entry, short_jump(entry, source)))
        return pieces


def _changes_frame(instruction: Instruction) -> bool:
    return instruction.flow in _ENDS_FLOW or semantics_of(instruction.data).uses_frame


def _padding(program: Program, function: Function) -> set[int]:
    """The bytes of filler that nothing runs, inside a function and straight after it."""
    layout, image = program.layout, program.image
    last = {i.end: i for i in function.instructions.values() if i.flow in _ENDS_FLOW}
    spans = [] if function.opaque else [span for span in function.unreached if span.start in last]
    gap = layout.bounds_at(function.end)
    if gap is not None and not gap.starts_with_code and function.end in last:
        spans.append(Span(function.end, min(gap.end, function.end + _MAX_PADDING)))
    found: set[int] = set()
    for start, end in spans:
        data = image.read(start, end - start)
        is_read = any(start <= address < end for address in function.read_as_data)
        if (
            padding_length(data) == len(data)
            and not is_read
            and not layout.is_referenced(start, end)
        ):
            found.update(range(start, end))
    return found
