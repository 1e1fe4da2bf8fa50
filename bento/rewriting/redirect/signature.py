"""What a helper's code shows of its C signature, which the user does not give."""

from collections.abc import Iterator

from iced_x86 import Mnemonic, OpAccess, OpKind, Register, RegisterExt

from bento.binary.flow import Flow, Function, Instruction, Program
from bento.binary.flow.instructions import IMMEDIATES, INFO, Reg, full_register, writes_register

_MAX_DEPTH = 3
_READS = (OpAccess.READ, OpAccess.COND_READ, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)


def is_read(program: Program, helper: Function, argument: Reg) -> bool:
    """A compiler may drop a static function's constant argument, and keep its name."""
    return any(True for _ in _read_widths(program, helper, argument, _MAX_DEPTH))


def takes_32_bits(program: Program, helper: Function, argument: Reg) -> bool:
    """Whether an argument is an `int`, in which case callers may leave junk in its upper half."""
    widths = set(_read_widths(program, helper, argument, _MAX_DEPTH))
    return 4 in widths and 8 not in widths


def _read_widths(program: Program, function: Function, argument: Reg, depth: int) -> Iterator[int]:
    """The sizes in bytes of the reads of the value that `argument` has at the entry; 0 where it
    is passed on to unknown code."""
    waiting, seen = [function.start], set()
    while waiting:
        address = waiting.pop()
        if address in seen or address not in function.instructions:
            continue
        seen.add(address)
        instruction = function.instructions[address]
        yield from _widths_in(instruction, argument)
        if depth and (callee := _callee(program, function, instruction)):
            yield from _read_widths(program, callee, argument, depth - 1)
        elif _leaves(function, instruction):
            yield 0
        if instruction.flow is not Flow.CALL and not writes_register(instruction, argument):
            waiting += function.successors(instruction)


def _callee(program: Program, function: Function, instruction: Instruction) -> Function | None:
    target = instruction.target
    callee = None if target is None or target in function else program.function_at(target)
    return callee if callee and callee.start == target else None


def _widths_in(instruction: Instruction, argument: Reg) -> Iterator[int]:
    decoded = instruction.decoded
    for used in INFO.info(decoded).used_registers():
        if used.access in _READS and full_register(used.register) == argument:
            # `lea eax, [rsi - 1]` names the whole register and depends on half of it.
            is_sum = decoded.mnemonic == Mnemonic.LEA
            yield RegisterExt.size(decoded.op0_register if is_sum else used.register)


def keeps_rax(program: Program, helper: Function, depth: int = _MAX_DEPTH) -> bool:
    """Whether a caller that has seen the helper's code could count on rax staying as it is."""
    for instruction in helper.instructions.values():
        if writes_register(instruction, Register.RAX):
            return False
        if _leaves(helper, instruction):
            callee = _callee(program, helper, instruction)
            if not (depth and callee and keeps_rax(program, callee, depth - 1)):
                return False
    return True


def _leaves(function: Function, instruction: Instruction) -> bool:
    if instruction.flow is Flow.COMPUTED_JUMP:
        return instruction.address not in function.tables
    target = instruction.target
    return instruction.flow is Flow.CALL or (target is not None and target not in function)


def constant_result(helper: Function) -> int | None:
    """The 32-bit constant that the helper always returns, such as a status."""
    predecessors = helper.predecessors()
    instructions = helper.instructions.values()
    waiting = [
        i
        for i in instructions
        if i.flow is Flow.RETURN or (i.flow is not Flow.CALL and _leaves(helper, i))
    ]
    seen, results = set(), set[int | None]()
    while waiting:
        instruction = waiting.pop()
        if instruction.address in seen:
            continue
        seen.add(instruction.address)
        if _leaves(helper, instruction) or writes_register(instruction, Register.RAX):
            results.add(_constant(instruction))
        elif instruction.address == helper.start:
            results.add(None)
        else:
            waiting += predecessors[instruction.address]
    return results.pop() if len(results) == 1 else None


def _constant(instruction: Instruction) -> int | None:
    decoded = instruction.decoded
    if decoded.op0_kind != OpKind.REGISTER or decoded.op0_register not in (
        Register.EAX,
        Register.AL,
    ):
        return None
    if decoded.mnemonic == Mnemonic.XOR and decoded.op1_register == decoded.op0_register:
        return 0
    if decoded.mnemonic == Mnemonic.MOV and decoded.op1_kind in IMMEDIATES:
        return decoded.immediate(1) % (1 << 32)
    return None
