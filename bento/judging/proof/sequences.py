"""Recognises the fixed sequences that only new code has. Any other code gives None."""

from typing import NamedTuple

import iced_x86 as iced
from iced_x86 import ConditionCode, Mnemonic, OpKind, Register

from bento.binary import routines, startup
from bento.binary.startup import Startup
from bento.judging.proof.instructions import (
    NONE,
    RIP,
    RSP,
    Code,
    ControlFlow,
    DecodedInstruction,
    Operand,
    whole,
)
from bento.judging.proof.listings import LINE_MASK, REGISTERS, end_of_listing
from bento.judging.proof.state import PathState
from bento.judging.proof.values import CONSTANT, LINE, Base, Value, add, plus

R10, R11 = 10, 11
LOCKED_NO_OP = bytes.fromhex("f0830c2400")
TIMER_BARRIER = bytes.fromhex("f083042400 0faee8")  # lock add dword [rsp], 0; lfence
POP_RETURN_ADDRESS, PUSH_NOTHING = bytes.fromhex("488d642408"), bytes.fromhex("488d6424f8")
_TEST_R11, _CLEAR_R11 = bytes.fromhex("4d85db"), bytes.fromhex("4531db")
_COMPARE_SIZES = bytes.fromhex("4839ca")


class GuardedFlush(NamedTuple):
    end: int
    address: Value
    where: int  # the residues at which it happens


class HeldFlush(NamedTuple):
    end: int
    register: int
    following: Value | None = None  # the address whose line it holds afterwards


class StreamedFlush(NamedTuple):
    end: int
    address: Value
    scratch: int | None


class TargetTest(NamedTuple):
    end: int
    pointer: Operand | int
    target: int
    pushes: bool = False
    reuses: int | None = None  # the register whose popped value it takes from below the stack


class Skip(NamedTuple):
    end: int
    counter: int
    limit: tuple[int | None, int | None]  # a register, or an immediate
    stride: int
    is_signed: bool


class Alternative(NamedTuple):
    """A call to one of the routines, with the original's call as the other choice."""

    end: int
    call: int
    routine: str
    checks_size: bool = False


class Sequences:
    def __init__(self, code: Code, start_up: Startup, is_fixed: bool) -> None:
        self._code = code
        self._startup = start_up
        self._is_fixed = is_fixed

    def field(self, address: int) -> int | None:
        """The offset in bento's data that an instruction's operand names."""
        operand = self._code[address].memory
        if operand is None or operand[:2] != (RIP, NONE) or operand.segment:
            return None
        return operand.at(address).displacement - self._startup.data_address

    def constant(self, address: int, number: int, has_words: bool) -> int | None:
        """The address in the original that an instruction's 64-bit operand holds."""
        instruction, offset = self._code[address], self.field(address)
        if instruction.decoded.op_kind(number) != OpKind.MEMORY:
            return instruction.immediate(number) if self._is_fixed else None
        if offset is None or not has_words or instruction.memory_size != 8:
            return None
        index, rest = divmod(offset - startup.WORDS, 8)
        words = self._startup.words
        return words[index] if 0 <= index < len(words) and not rest else None

    def pushed(self, address: int, has_words: bool) -> int | None:
        decoded = self._code[address].decoded
        is_push = decoded.mnemonic == Mnemonic.PUSH and decoded.stack_pointer_increment == -8
        return self.constant(address, 0, has_words) if is_push else None

    def target_test(self, address: int, has_words: bool) -> TargetTest | None:
        (_, first), (at, load), (compare_at, compare), (last, pop) = self._code.run(address, 4)
        if first.mnemonic == Mnemonic.CMP:
            pointer, target = _whole(first, 0, address), self.constant(address, 1, has_words)
            if pointer is None or target is None:
                return None
            return TargetTest(address + first.length, pointer, target)
        register = pop.register(0)
        shape = (
            load.mnemonic,
            compare.mnemonic,
            pop.mnemonic,
            load.register(0),
            compare.register(0),
        )
        if shape != (Mnemonic.MOV, Mnemonic.CMP, Mnemonic.POP, register, register):
            return None
        pointer, target = _whole(load, 1, at), self.constant(compare_at, 1, has_words)
        pushes = first.mnemonic == Mnemonic.PUSH and first.register(0) == register
        if register in (None, RSP) or target is None or not isinstance(pointer, Operand):
            return None
        if pointer.base == RSP:
            pointer = pointer._replace(displacement=pointer.displacement - 8)
        if not (pushes or first.data == PUSH_NOTHING):
            return None
        return TargetTest(last + pop.length, pointer, target, pushes, None if pushes else register)

    def guarded_flush(self, address: int, state: PathState) -> GuardedFlush | None:
        (_, lea), (_, test), (_, skip), (at, flush) = self._code.run(address, 4)
        register, mask, line = lea.register(0), test.immediate(1), flush.memory
        shape = (lea.mnemonic, test.mnemonic, skip.condition, flush.mnemonic)
        if shape != (Mnemonic.LEA, Mnemonic.TEST, ConditionCode.NE, Mnemonic.CLWB):
            return None
        if register is None or register == RSP or lea.memory is None or not lea.memory.is_plain:
            return None
        tested = test.decoded.op0_register
        if not tested or whole(tested) != register or Register.AH <= tested <= Register.BH:
            return None
        if mask is None or not 0 <= mask < LINE or skip.distance != skip.length + flush.length:
            return None
        if line is None or line[:2] != (register, NONE) or line.segment:
            return None
        end = self._restores(at + flush.length, register, lea.memory.at(address), state)
        where = sum(1 << (n + line.displacement) % LINE for n in range(LINE) if not n & mask)
        flushed = plus(state.address(lea.memory, address), line.displacement)
        return None if end is None else GuardedFlush(end, flushed, where)

    def _restores(
        self, address: int, register: int, loaded: Operand, state: PathState
    ) -> int | None:
        """Where the instructions end that undo a `lea`, whatever the registers hold."""
        trial = PathState(state.memory, state.ordering, [(Base(), 0) for _ in range(16)])
        before = trial.registers[register]
        trial.registers[register] = trial.address(loaded, 0)
        for at, instruction in self._code.run(address, 3):
            if instruction.register(0) != register:
                return None
            if instruction.mnemonic == Mnemonic.NEG:
                trial.registers[register] = add((CONSTANT, 0), trial.registers[register], -1)
            elif instruction.mnemonic == Mnemonic.LEA and instruction.memory:
                trial.registers[register] = plus(trial.address(instruction.memory, at), 0)
            else:
                return None
            if trial.registers[register] == before:
                return at + instruction.length
        return None

    def overwritten_register(self, address: int) -> tuple[int, int] | None:
        """The register that gets a 32-bit constant, and that constant."""
        decoded = self._code[address].decoded
        is_move = decoded.code == iced.Code.MOV_R32_IMM32
        return (whole(decoded.op0_register), decoded.immediate(1)) if is_move else None

    def release_line(self, address: int) -> HeldFlush | None:
        """Flushes the line whose negated address a register holds, unless that is zero."""
        register = self._code[address].register(0)
        if register is None or self._code[address].mnemonic != Mnemonic.NEG:
            return None
        listing = ["je @done", f"clwb [{REGISTERS[register]}]", "done:"]
        end = end_of_listing(self._code, address + self._code[address].length, listing)
        return None if end is None else HeldFlush(end, register)

    def hold_line(self, address: int, state: PathState) -> HeldFlush | None:
        """The same, unless that is an operand's line; and then it holds the operand's."""
        (_, test), _, (at, _) = self._code.run(address, 3)
        register = test.register(0)
        if register is None or test.mnemonic != Mnemonic.TEST:
            return None
        trial = PathState(state.memory, state.ordering, [(Base(), 0) for _ in range(16)])
        held, name = trial.registers[register], REGISTERS[register]
        at, first_sum = self._leas(at, register, trial)
        distance = trial.registers[register]
        trial.registers[register] = add((CONSTANT, 0), distance, -1)
        at, second_sum = self._leas(self._code.run(at, 4)[-1][0], register, trial)
        hold, load = self._code.run(at, 2)[-1]
        operand = load.memory
        if (load.mnemonic, load.register(0)) != (Mnemonic.LEA, register) or operand is None:
            return None
        listing = [
            *(f"test {name}, {name}", "je @hold", *first_sum, f"cmp {name}, 40h", "jb @hold"),
            *(f"neg {name}", *second_sum, f"clwb [{name}]"),
            *("hold:", load.text(hold), f"and {name}, {LINE_MASK}", f"neg {name}"),
        ]
        end = end_of_listing(self._code, address, listing)
        is_right = trial.registers[register] == add((CONSTANT, 0), held, -1)
        is_right &= distance == add(held, trial.address(operand, hold))
        if end is None or not is_right or register in operand[:2]:
            return None
        return HeldFlush(end, register, state.address(operand, hold))

    def _leas(self, address: int, register: int, trial: PathState) -> tuple[int, list[str]]:
        """Runs those that set a register, and returns where they end and their listing."""
        listing = []
        for at, instruction in self._code.run(address, 3):
            if (instruction.mnemonic, instruction.register(0)) != (Mnemonic.LEA, register):
                break
            assert instruction.memory is not None
            trial.registers[register] = plus(trial.address(instruction.memory, at), 0)
            address += instruction.length
            listing.append(instruction.text(at))
        return address, listing

    def prefetches(self, address: int) -> int | None:
        """The end of a run that only compares, prefetches, and skips forward within itself."""
        (_, compare), (at, skip) = self._code.run(address, 2)
        end, starts, targets = at + skip.distance, set[int](), set[int]()
        if compare.mnemonic != Mnemonic.CMP or not skip.condition or skip.distance <= 0:
            return None
        while address < end:
            instruction = self._code[address]
            is_compare = instruction.mnemonic == Mnemonic.CMP and instruction.memory is None
            if instruction.condition and instruction.distance > 0:
                targets.add(address + instruction.distance)
            elif not is_compare and instruction.mnemonic != Mnemonic.PREFETCHW:
                return None
            starts.add(address)
            address += instruction.length
        return end if address == end and targets <= {*starts, end} else None

    def streamed_flush(self, address: int, state: PathState) -> StreamedFlush | None:
        """A flush that is skipped from r10 to r11."""
        lea, scratch = self._code[address], None
        if lea.mnemonic == Mnemonic.LEA and lea.memory and lea.register(0) is not None:
            scratch, tested = lea.register(0), lea.memory.at(address)
            address += lea.length
        run = self._code.run(address, 5)
        (_, low), (below_at, below), (_, high), (inside_at, inside), (at, flush) = run
        register, end = low.register(0), at + flush.length
        shape = (low.mnemonic, low.register(1), high.mnemonic, high.register(0), high.register(1))
        jumps = (
            below.condition,
            below_at + below.distance,
            inside.condition,
            inside_at + inside.distance,
        )
        if shape != (Mnemonic.CMP, R10, Mnemonic.CMP, register, R11) or register is None:
            return None
        if jumps != (ConditionCode.B, at, ConditionCode.B, end) or flush.mnemonic != Mnemonic.CLWB:
            return None
        assert flush.memory is not None
        if scratch is None:
            tested = Operand(register)
        elif scratch != register or scratch in tested[:2]:
            return None
        is_same = flush.memory.at(at) == tested
        return StreamedFlush(end, state.address(flush.memory, at), scratch) if is_same else None

    def skip(self, address: int) -> Skip | None:
        """counter = limit - 1 - (limit - 1 - counter) % stride, if it is below the limit."""
        run = self._code.run(address, 7)
        compare, done, invert, first, mask, again, second = (each for _, each in run)
        end, counter = run[-1][0] + second.length, compare.register(0)
        mnemonics = [each.mnemonic for each in (compare, invert, first, mask, again, second)]
        if mnemonics != [getattr(Mnemonic, name) for name in "CMP NOT ADD AND NOT ADD".split()]:
            return None
        limits = {(each.register(1), each.immediate(1)) for each in (compare, first, second)}
        (limit, *others), stride = limits, (mask.immediate(1) or 0) + 1
        if counter is None or others or limit in ((None, None), (counter, None)):
            return None
        if {each.register(0) for each in (invert, first, mask, again, second)} != {counter}:
            return None
        if mask.immediate(1) is None or stride < 1 or stride & stride - 1:
            return None
        if done.condition not in (ConditionCode.AE, ConditionCode.GE):
            return None
        is_signed = done.condition == ConditionCode.GE
        return (
            Skip(end, counter, limit, stride, is_signed)
            if run[1][0] + done.distance == end
            else None
        )

    def streaming_copy(self, address: int) -> Alternative | None:
        (_, compare), (above_at, above), (rest, _) = self._code.run(address, 3)
        checks_size = compare.data == _COMPARE_SIZES and above.condition == ConditionCode.A
        run = self._code.run(rest if checks_size else address, 6)
        (load_at, load), (call_at, _), (_, test), (done_at, done), (old, _), (last, clear) = run
        end, routine = last + clear.length, self._routine(call_at, ControlFlow.CALL)
        is_load = (
            load.decoded.code == iced.Code.MOVZX_R32_RM8 and whole(load.decoded.op0_register) == 0
        )
        if not is_load or self.field(load_at) != startup.VECTORS or routine is None:
            return None
        if (test.data, done.condition, clear.data) != (_TEST_R11, ConditionCode.NE, _CLEAR_R11):
            return None
        if done_at + done.distance != end or (checks_size and above_at + above.distance != old):
            return None
        return Alternative(end, old, routine, checks_size)

    def persist_unstreamed(self, address: int, is_tail_call: bool) -> Alternative | None:
        (_, test), (zero_at, zero), (at, _), (after, jump) = self._code.run(address, 4)
        old = zero_at + zero.distance
        end = old + self._code[old].length
        if (test.data, zero.condition) != (_TEST_R11, ConditionCode.E):
            return None
        if not is_tail_call and (jump.flow is not ControlFlow.JUMP or after + jump.distance != end):
            return None
        routine = self._routine(at, ControlFlow.JUMP if is_tail_call else ControlFlow.CALL)
        return Alternative(end, old, routine) if routine == "persist_rest" else None

    def _routine(self, address: int, flow: ControlFlow) -> str | None:
        instruction, image = self._code[address], self._code.image
        for name, offset in routines.OFFSETS.items() if instruction.flow is flow else ():
            start = address + instruction.distance - offset
            if image.read(start, len(routines.CODE)) == routines.CODE and image.is_read_only(start):
                return name
        return None


def _whole(instruction: DecodedInstruction, number: int, address: int) -> Operand | int | None:
    """An operand of 64 bits that is a register or memory."""
    if instruction.decoded.op_kind(number) != OpKind.MEMORY or instruction.memory is None:
        return instruction.register(number)
    return instruction.memory.at(address) if instruction.memory_size == 8 else None
