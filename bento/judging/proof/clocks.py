"""Which calls of the original ask for the time, which an mfence before them may order."""

from functools import cache

from bento.binary.elf.library_names import CLOCK_FUNCTION
from bento.binary.elf.words import first_value
from bento.judging.proof.instructions import NONE, RIP, ControlFlow, Operand
from bento.judging.proof.original import Original
from bento.judging.proof.semantics import CLOCKS

_LONGEST_WRAPPER, _DEEPEST = 256, 2
_DIRECT = (ControlFlow.CALL, ControlFlow.JUMP)
# It puts the number of the system call clock_gettime into eax.
_SYSTEM_CALL = bytes.fromhex("b8e4000000")


class ClockCalls:
    def __init__(self, original: Original) -> None:
        self._original, self._code = original, original.code
        self._reads_clock = cache(self._look_into)

    def asks_for_the_time(self, transfer: int, depth: int = _DEEPEST) -> bool:
        instruction, pointer = self._code[transfer], self._original.pointer(transfer)
        if isinstance(pointer, Operand):
            return self._holds_a_clock(pointer, depth)
        if pointer is not None and instruction.flow is ControlFlow.INDIRECT_CALL:
            # The register may have been loaded anywhere in the function.
            function = self._original.function_around(transfer) or range(0)
            operands = ((at, self._code[at].memory) for at in self._original.sweep(function))
            return any(
                self._holds_a_clock(operand.at(at), depth)
                for at, operand in operands
                if operand and operand.base == RIP
            )
        is_direct = instruction.flow in _DIRECT
        return is_direct and self._reads_clock(transfer + instruction.distance, depth)

    def _holds_a_clock(self, variable: Operand, depth: int) -> bool:
        if variable[:2] not in ((RIP, NONE), (NONE, NONE)):
            return False
        if CLOCK_FUNCTION.fullmatch(self._original.import_in(variable.displacement)):
            return True
        return self._reads_clock(first_value(self._original.image, variable.displacement), depth)

    def _look_into(self, start: int, depth: int) -> bool:
        original = self._original
        if not original.image.is_code(start):
            return False
        if any(CLOCK_FUNCTION.fullmatch(each.name) for each in original.symbols.at(start)[:1]):
            return True
        function = original.function_around(start) if depth else None
        if not function or function.start != start or len(function) > _LONGEST_WRAPPER:
            return False
        code = {at: self._code[at] for at in original.sweep(function)}
        # One that flushes reads the clock to imitate the latency of PM.
        return not any(each.is_flush for each in code.values()) and any(
            each.mnemonic in CLOCKS
            or each.data == _SYSTEM_CALL
            or self.asks_for_the_time(at, depth - 1)
            for at, each in code.items()
        )
