"""The native back end: edits in place where the code fits, and one added segment for the rest."""

from pathlib import Path

from bento.backends.assembler import (
    Jump,
    OutOfReachError,
    assemble,
    jump,
    short_jump,
)
from bento.backends.emitter import emit, entry_label
from bento.backends.encoding import nops
from bento.backends.regions import Region, Springboards
from bento.backends.writer import AddedCode, write_output
from bento.elf import Span
from bento.flow import Flow, Function, Instruction, Program
from bento.flow.function import padding_length
from bento.plan import Edit, FunctionPlan, Unfit

NO_ROOM = "there is no room for a jump, even to a nearby island"
OUT_OF_REACH = "the added code would lie more than 2 GiB away"
_TRAP = 0xCC
_MAX_PADDING = 64
_MAX_SLIDE = 8
_ENDS_FLOW = (Flow.JUMP, Flow.RETURN, Flow.COMPUTED_JUMP)


class NativeBackend:
    name = "native"

    def __init__(self, program: Program, blob: bytes = b"") -> None:
        self._program = program
        self._blob = blob
        self.added = AddedCode(program.image, blob)
        self._writes: dict[int, int] = {}

    def prepare(self, plans: list[FunctionPlan]) -> list[Unfit]:
        self.added, self._writes = AddedCode(self._program.image, self._blob), {}
        failures = []
        for plan in plans:
            try:
                homeless = self._place(plan)
            except OutOfReachError:
                far = [a for a, edit in plan.edits.items() if self._in_place(plan, edit) is None]
                failures += [Unfit(plan, address, OUT_OF_REACH) for address in far]
                continue
            culprits = set(map(plan.nearest_edit, homeless))
            failures += [Unfit(plan, address, NO_ROOM) for address in sorted(culprits)]
        return failures

    def write(self, path: Path) -> list[str]:
        return write_output(self._program.image, path, self._writes, self.added)

    def _place(self, plan: FunctionPlan) -> list[int]:
        """Returns the entries that have no room for a jump; then nothing is placed."""
        in_place = {address: self._in_place(plan, edit) for address, edit in plan.edits.items()}
        seeds = [address for address, code in in_place.items() if code is None]
        pieces = [(address, code) for address, code in in_place.items() if code is not None]
        if seeds:
            region, padding = Region(plan, seeds), _padding(self._program, plan.function)
            slid = self._slide(region, padding)
            boards = Springboards(region, padding)
            boards.place()
            if boards.homeless:
                return boards.homeless
            pieces += slid + self._move(region, boards.islands)
        for address, code in pieces:
            self._writes.update(enumerate(code, address))
        return []

    def _in_place(self, plan: FunctionPlan, edit: Edit) -> bytes | None:
        instruction = edit.instruction
        if instruction.flow is not Flow.NEXT or edit.arrival:
            return None
        return self._fitted(plan, [instruction], instruction.end)

    def _fitted(self, plan: FunctionPlan, run: list[Instruction], limit: int) -> bytes | None:
        """A run's new code, if it fits between the run's start and `limit`."""
        start, end = run[0].address, run[-1].end
        items = emit(plan, [instruction.address for instruction in run])
        falls_out = items[-1] == Jump(end)
        code = assemble(items[:-1] if falls_out else items, start, self.added.address).code
        if len(code) > (end if falls_out else limit) - start:
            return None
        filler = max(end - start - len(code), 0)
        return code + (nops(filler) if falls_out else bytes([_TRAP]) * filler)

    def _slide(self, region: Region, padding: set[int]) -> list[tuple[int, bytes]]:
        """A function whose one moved run ends near padding can grow into it, and move nothing."""
        runs = region.runs()
        if len(runs) != 1 or region.function.opaque:
            return []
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
                return []
        edits = region.plan.edits
        if any(edits[address].inline for address in addresses & edits.keys()):
            return []
        code = self._fitted(region.plan, run, limit)
        if code is None:
            return []
        region.moved.clear()
        return [(run[0].address, code)]

    def _move(self, region: Region, islands: dict[int, int]) -> list[tuple[int, bytes]]:
        if not region.moved:
            return []
        labels = self.added.append(region.function, emit(region.plan, region.moved))
        pieces = [
            (address, bytes([_TRAP]) * len(region.instructions[address].data))
            for address in region.moved
        ]
        for entry in region.entries:
            source = islands.get(entry, entry)
            pieces.append((source, jump(source, labels[entry_label(entry)])))
            if source != entry:
                pieces.append((entry, short_jump(entry, source)))
        return pieces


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
        if padding_length(data) == len(data) and not layout.is_referenced(start, end):
            found.update(range(start, end))
    return found
