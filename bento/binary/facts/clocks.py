"""Which calls read a clock, so that a fence before them may be there to end a measurement."""

from functools import cache

from bento.binary.elf.library_names import CLOCK_FUNCTION
from bento.binary.facts.calls import Calls
from bento.binary.facts.graph import Node
from bento.binary.facts.semantics import TIMERS, Effect
from bento.binary.facts.windows import FORWARD, window
from bento.binary.flow import Flow, Instruction, Program

# A wrapper such as `now()` is short, and gets to the clock within a few calls.
_MAX_WRAPPER_BYTES, _MAX_DEPTH = 512, 3


class Clocks:
    def __init__(self, program: Program, calls: Calls) -> None:
        self._program = program
        self._calls = calls
        self._is_wrapper = cache(self._find_clock_in)

    def is_read_after(self, fence: Node) -> bool:
        """Whether the next thing that some path does is to call for the time."""
        ahead = window(fence, FORWARD, _may_precede_the_call)
        return any(
            self._leads_to_a_clock(node.instruction, _MAX_DEPTH)
            for node in ahead.inside + ahead.ends
            if node.instruction and not node.callee and not node.targets
            if (node.instruction.target or 0) not in node.context.function
        )

    def _leads_to_a_clock(self, transfer: Instruction, depth: int) -> bool:
        if transfer.flow in (Flow.NEXT, Flow.RETURN, Flow.STOP):
            return False
        layout, target = self._program.layout, transfer.target
        name = self._calls.imported(transfer) or (layout.callee_name(target) if target else None)
        if name and CLOCK_FUNCTION.fullmatch(name):
            return True
        own = layout.functions_named(name) if name else []
        target = own[0].address if own else target
        return bool(target and depth and self._is_wrapper(target, depth - 1))

    def _find_clock_in(self, address: int, depth: int) -> bool:
        bounds = self._program.layout.bounds_at(address)
        if bounds is None or bounds.start != address or bounds.end - address > _MAX_WRAPPER_BYTES:
            return False
        function = self._program.function_at(address)
        # A helper that flushes reads the clock to imitate the latency of PM.
        if function is None or any(
            each.kind and each.kind.is_flush for each in function.instructions.values()
        ):
            return False
        return any(
            each.decoded.mnemonic in TIMERS
            or ((each.target or 0) not in function and self._leads_to_a_clock(each, depth))
            for each in function.instructions.values()
        )


def _may_precede_the_call(node: Node) -> bool:
    """The frame escapes, since the clock is read into it, so a spill counts as a store."""
    base = node.address.base if node.address else None
    is_spill = node.effect is Effect.STORE and base is not None and base.is_stack
    return is_spill or node.effect in (Effect.QUIET, Effect.LOAD)
