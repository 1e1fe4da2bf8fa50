"""The binaries behind a trace's sites, opened when they are first needed."""

from collections.abc import Iterator
from functools import cache

from bento.binary.facts.calls import Calls
from bento.binary.flow import Flow, Function, Instruction, Program
from bento.judging.findings.binaries import open_traced
from bento.running.events import Frame, Trace
from bento.support.errors import BentoError

_LONGEST_INSTRUCTION = 15


class Code:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.program = cache(self._open)

    def frames(self, site: int) -> list[Frame]:
        """The instruction, and then a byte within each call that led to it."""
        place = self._trace.sites[site]
        callers = (Frame(module, address - 1) for module, address in place.callers)
        return [Frame(place.module, place.address), *callers]

    def locate(self, frame: Frame) -> tuple[Program, Function, Instruction] | None:
        program = self.program(frame.module)
        function = program.function_at(frame.address) if program else None
        if program is None or function is None:
            return None
        for start in range(frame.address, frame.address - _LONGEST_INSTRUCTION, -1):
            if (found := function.instructions.get(start)) and found.end > frame.address:
                return program, function, found
        return None

    def _open(self, module: int) -> Program | None:
        entry = self._trace.modules[module]
        try:
            return Program(open_traced(entry.path, entry.sha256)) if entry.path else None
        except BentoError:
            return None


def callee_name(program: Program, call: Instruction) -> str:
    """A symbol or an import, or nothing if that is not known."""
    if call.target is not None:
        return program.layout.callee_name(call.target) or ""
    return Calls(program, can_move=True).imported(call) or ""


def calls_in(function: Function) -> Iterator[Instruction]:
    """Tail calls are among them."""
    for each in function.instructions.values():
        leaves = each.target is not None and each.target not in function
        is_through_slot = each.flow is Flow.COMPUTED_JUMP and each.rip_target is not None
        if each.flow is Flow.CALL or leaves or is_through_slot:
            yield each
