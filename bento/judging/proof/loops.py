"""Whether the rounds of a loop that new code skips would have done nothing but count."""

from iced_x86 import ConditionCode, Mnemonic, OpAccess, RegisterExt

from bento.judging.proof.instructions import INFO, RSP, Code, ControlFlow, DecodedInstruction, whole
from bento.judging.proof.semantics import WRITES, action_of
from bento.judging.proof.sequences import Skip
from bento.judging.proof.state import PathState
from bento.judging.proof.values import CONSTANT, Base, plus

_MAX_ROUND = 128
_ARITHMETIC = {getattr(Mnemonic, name) for name in "ADD SUB AND SHL LEA MOV MOVZX XOR CMP".split()}
_C = ConditionCode
_OPPOSITES = {_C.O: _C.NO, _C.B: _C.AE, _C.E: _C.NE, _C.BE: _C.A}
_OPPOSITES |= {_C.S: _C.NS, _C.P: _C.NP, _C.L: _C.GE, _C.LE: _C.G}
OPPOSITES = _OPPOSITES | {second: first for first, second in _OPPOSITES.items()}
# What holds while the counter is below the limit: by signedness, and by whether it comes first.
_WHILE_BELOW = {
    (False, True): (_C.B, _C.BE, _C.NE),
    (False, False): (_C.A, _C.AE, _C.NE),
    (True, True): (_C.L, _C.LE, _C.NE),
    (True, False): (_C.G, _C.GE, _C.NE),
}


def idle_round(
    code: Code, head: int, skip: Skip, state: PathState
) -> list[DecodedInstruction] | None:
    """The flushes and fences of a round, if the loop at `head` is as idle as `skip` needs.

    Every skipped round starts at least a stride below the last value under the limit, so its test
    sees a counter below the limit, whether it comes before the step or after.
    """
    for is_taken in (True, False):
        found = _round(code, head, is_taken)
        if found and _only_counts(found, is_taken, skip, state):
            return [instruction for instruction in found if instruction.is_silent]
    return None


def _round(code: Code, head: int, is_taken: bool) -> list[DecodedInstruction] | None:
    found, address = list[DecodedInstruction](), head
    while len(found) < _MAX_ROUND and code[address].flow in (ControlFlow.NEXT, ControlFlow.BRANCH):
        found.append(instruction := code[address])
        jumps = is_taken and instruction.flow is ControlFlow.BRANCH
        address = code.landing(address + (instruction.distance if jumps else instruction.length))
        if address == head:
            return found if sum(each.flow is ControlFlow.BRANCH for each in found) == 1 else None
    return None


def _only_counts(
    round_: list[DecodedInstruction], is_taken: bool, skip: Skip, state: PathState
) -> bool:
    trial = PathState(state.memory, state.ordering.copy(), [(Base(), 0) for _ in range(16)])
    counter, (register, immediate) = trial.registers[skip.counter], skip.limit
    limit = (CONSTANT, immediate or 0) if register is None else trial.registers[register]
    carried, written, written_late = set(), set[int](), set()
    compared: list[object] | None = None
    operands, condition = compared, None
    for instruction in (each for each in round_ if not each.is_silent):
        if instruction.flow is ControlFlow.BRANCH:
            condition = instruction.condition if is_taken else OPPOSITES.get(instruction.condition)
            operands = compared
            continue
        info = INFO.info(instruction.decoded)
        if instruction.mnemonic not in _ARITHMETIC or info.used_memory():
            return False
        uses = [(whole(use.register), use.access) for use in info.used_registers()]
        carried |= {number for number, access in uses if access != OpAccess.WRITE} - written
        changed = {number for number, access in uses if access in WRITES}
        if changed and not _is_whole(instruction):
            return False
        written |= changed
        written_late |= changed if condition else set()
        if instruction.decoded.rflags_modified:
            sides = [instruction.register(0), instruction.register(1)]
            other = (
                None if instruction.immediate(1) is None else (CONSTANT, instruction.immediate(1))
            )
            values: list[object] = [
                other if number is None else trial.registers[number] for number in sides
            ]
            compared = (
                values if instruction.mnemonic == Mnemonic.CMP and sides[0] is not None else None
            )
        if action := action_of(instruction):
            action(trial, 0)
    stepped = plus(counter, skip.stride)
    if not condition or not operands or limit not in operands or RSP in written:
        return False
    comes_first = operands[1] == limit
    # A test after the step may end the first round that runs, before its late results are made.
    tested = (counter,) if written_late else (counter, stepped)
    return (
        trial.registers[skip.counter] == stepped
        and carried & written == {skip.counter}
        and register not in written
        and operands[not comes_first] in tested
        and condition in _WHILE_BELOW[skip.is_signed, comes_first]
    )


def _is_whole(instruction: DecodedInstruction) -> bool:
    """Whether it leaves nothing of its register's old value."""
    return instruction.register(0) is not None or RegisterExt.is_gpr32(
        instruction.decoded.op0_register
    )
