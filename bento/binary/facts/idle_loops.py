"""Loops that do nothing but count up to a limit."""

from typing import NamedTuple

from iced_x86 import Code, ConditionCode, Mnemonic, OpKind, Register

from bento.binary.facts.loops import SimpleLoop
from bento.binary.facts.numbering import Numbering
from bento.binary.facts.semantics import Move, semantics_of
from bento.binary.flow import Flow, Instruction

_COMPARISONS = (Code.CMP_RM64_R64, Code.CMP_R64_RM64, Code.CMP_RM64_IMM8, Code.CMP_RM64_IMM32)
_OPPOSITES = {"B": "AE", "BE": "A", "NE": "E", "L": "GE", "LE": "G"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
_CONDITIONS = {getattr(ConditionCode, name): name for name in _OPPOSITES}
# The conditions that hold while the first operand, or the second, is below the other.
_WHILE_BELOW = (("B", "BE", "NE", "L", "LE"), ("A", "AE", "NE", "G", "GE"))


class Counting(NamedTuple):
    counter: int  # a register
    comparison: Instruction
    stride: int
    is_signed: bool


def counting(loop: SimpleLoop, code: list[Instruction], values: Numbering) -> Counting | None:
    """`code` is what is left of a round. One counter must be all that it hands on to the next."""
    branch = loop.again.source.instruction
    assert branch is not None
    counters = _carried(code)
    setters = [i for i in code[: code.index(branch)] if i.decoded.rflags_modified]
    if counters is None or len(counters) != 1 or not setters:
        return None
    (counter,), comparison = counters, setters[-1].decoded
    updates = [i for i in code if counter in semantics_of(i.data).written]
    stride = loop.stride(values.before(loop.again.source)[counter], values)
    if len(updates) != 1 or not stride or stride & (stride - 1) or not 0 < stride < 1 << 30:
        return None
    # The last round may leave at its test, so nothing after that may be left stale by the skip.
    late = code[code.index(branch) :]
    if code.index(updates[0]) < code.index(setters[-1]) and any(
        semantics_of(i.data).written for i in late
    ):
        return None
    if comparison.code not in _COMPARISONS or comparison.op0_kind != OpKind.REGISTER:
        return None
    compared = [comparison.op0_register - Register.RAX, comparison.op1_register - Register.RAX]
    written = {number for i in code for number in semantics_of(i.data).written}
    condition = _CONDITIONS.get(branch.decoded.condition_code)
    if [number for number in compared if number in written] != [counter] or condition is None:
        return None
    if not branch.decoded.is_jcc_short_or_near:
        return None
    if loop.again.source.successors[0] is loop.again.target:
        condition = _OPPOSITES[condition]
    if condition not in _WHILE_BELOW[compared.index(counter)]:
        return None
    return Counting(counter, setters[-1], stride, is_signed=condition[0] in "LG")


def _carried(code: list[Instruction]) -> set[int] | None:
    """The registers that a round reads before it sets them; None if it does more than count."""
    read: set[int] = set()
    written: set[int] = set()
    for instruction in code:
        meaning = semantics_of(instruction.data)
        if instruction.flow in (Flow.BRANCH, Flow.JUMP):
            continue
        if instruction.decoded.mnemonic in (Mnemonic.CMP, Mnemonic.NOP) and not meaning.accesses:
            read |= set(meaning.read) - written
            continue
        if meaning.move is Move.OTHER or meaning.accesses:
            return None
        read |= set(meaning.read) - written
        written.update(meaning.written)
    return read & written
