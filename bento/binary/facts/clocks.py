"""Which calls read a clock, so that a fence before them may be there to end a measurement."""

from functools import cache

from iced_x86 import OpKind

from bento.binary.elf.library_names import CLOCK_FUNCTION
from bento.binary.elf.words import first_value
from bento.binary.facts.calls import Calls
from bento.binary.facts.graph import Node
from bento.binary.facts.semantics import TIMERS, Effect
from bento.binary.facts.windows import FORWARD, among, leads_to_a_delay, orders_a_timer, window
from bento.binary.flow import Flow, Function, Instruction, Program

# A wrapper such as `now()` is short, and gets to the clock within a few calls.
_MAX_WRAPPER_BYTES, _MAX_DEPTH = 512, 3
# `mov eax, 228` and `mov edi, 228`: the number of the system call clock_gettime.
_SYSTEM_CALL, _FIRST_ARGUMENT = bytes.fromhex("b8e4000000"), bytes.fromhex("bfe4000000")
_BEFORE_THE_READ = among(Effect.QUIET, Effect.LOAD, Effect.STORE)


class Clocks:
    def __init__(self, program: Program, calls: Calls) -> None:
        self._program = program
        self._calls = calls
        self._is_clock = cache(self._find_clock_at)
        self._holds_clock = cache(self._find_clock_in_variable)
        self._loads_clock = cache(self._find_clock_among_operands)

    def is_read_after(self, fence: Node) -> bool:
        """Whether some path goes on to ask for the time, with only plain loads and stores before.
        A timer counts only behind a store, and if it does not pace a delay loop."""
        ahead = window(fence, FORWARD, _BEFORE_THE_READ)
        timers = [n for n in ahead.inside if n.instruction and _is_timer(n.instruction)]
        if timers and not orders_a_timer(fence) and not any(map(leads_to_a_delay, timers)):
            return True
        return any(
            self._leads_to_a_clock(node.context.function, node.instruction, _MAX_DEPTH)
            for node in ahead.inside + ahead.ends
            if node.instruction and not node.callee and not node.targets
        )

    def _leads_to_a_clock(self, function: Function, instruction: Instruction, depth: int) -> bool:
        if instruction.flow in (Flow.NEXT, Flow.RETURN, Flow.STOP):
            return instruction.data == _SYSTEM_CALL
        name = self._calls.imported(instruction)
        if (name or self._program.layout.callee_name(instruction.target or 0)) == "syscall":
            return any(each.data == _FIRST_ARGUMENT for each in function.instructions.values())
        if (slot := self._calls.slot(instruction)) is not None:
            return self._holds_clock(slot, depth)
        if (target := instruction.target) is not None:
            return target not in function and self._is_clock(target, depth)
        is_call = instruction.address not in function.tables
        in_register = instruction.decoded.op0_kind == OpKind.REGISTER
        return is_call and in_register and self._loads_clock(function, depth)

    def _find_clock_among_operands(self, function: Function, depth: int) -> bool:
        """A function that is called twice may be kept in a register."""
        named = {each.rip_target for each in function.instructions.values()}
        return any(self._holds_clock(address, depth) for address in named if address)

    def _find_clock_in_variable(self, variable: int, depth: int) -> bool:
        if CLOCK_FUNCTION.fullmatch(self._program.layout.imports.get(variable, "")):
            return True
        target = first_value(self._program.image, variable)
        return self._program.image.is_code(target) and self._is_clock(target, depth)

    def _find_clock_at(self, address: int, depth: int) -> bool:
        layout = self._program.layout
        if CLOCK_FUNCTION.fullmatch(layout.callee_name(address) or ""):
            return True
        bounds = layout.bounds_at(address) if depth else None
        if bounds is None or bounds.start != address or bounds.end - address > _MAX_WRAPPER_BYTES:
            return False
        function = self._program.function_at(address)
        # A helper that flushes reads the clock to imitate the latency of PM.
        if function is None or any(
            each.kind and each.kind.is_flush for each in function.instructions.values()
        ):
            return False
        return any(
            _is_timer(each) or self._leads_to_a_clock(function, each, depth - 1)
            for each in function.instructions.values()
        )


def _is_timer(instruction: Instruction) -> bool:
    return instruction.decoded.mnemonic in TIMERS
