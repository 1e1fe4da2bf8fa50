"""Branches in a helper that a constant argument decides, such as `flush(p, n, fence=false)`."""

from dataclasses import replace

import iced_x86 as iced
from iced_x86 import Mnemonic, OpKind, Register

from bento.binary.facts.graph import Graph, Node
from bento.binary.facts.numbering import Numbering
from bento.binary.facts.values import Value
from bento.binary.flow import Flow, Function, Instruction
from bento.binary.flow.instructions import IMMEDIATES, decode_one, full_register, nops

# For each copy of a helper, by its context's key, whether each decided branch in it is taken.
Decisions = dict[tuple[int, ...], dict[int, bool]]
_LOOK_BACK = 8


def decided_branches(graph: Graph, values: Numbering) -> Decisions:
    decisions: Decisions = {}
    for node in graph.nodes:
        branch = node.instruction
        if (
            node.context.call
            and node.stack
            and branch
            and branch.flow is Flow.BRANCH
            and len(branch.data) <= 7
        ):
            if branch.decoded.mnemonic in (Mnemonic.JE, Mnemonic.JNE):
                is_zero = _zero_flag(node, values)
                if is_zero is not None:
                    is_taken = is_zero == (branch.decoded.mnemonic == Mnemonic.JE)
                    decisions.setdefault(node.context.key, {})[branch.address] = is_taken
    return decisions


def _zero_flag(node: Node, values: Numbering) -> bool | None:
    for _ in range(_LOOK_BACK):
        if len(node.predecessors) != 1:
            return None
        (node,) = node.predecessors
        if node.instruction is None or node.is_call or node.targets:
            return None
        if node.instruction.decoded.rflags_modified:
            return _compares_equal(node.instruction.decoded, values.after(node))
    return None


def _compares_equal(decoded: iced.Instruction, registers: list[Value]) -> bool | None:
    if decoded.mnemonic not in (Mnemonic.TEST, Mnemonic.CMP) or decoded.op0_kind != OpKind.REGISTER:
        return None
    register = decoded.op0_register
    value = registers[full_register(register) - Register.RAX]
    if value.terms or Register.AH <= register <= Register.BH:
        return None
    if decoded.op1_kind in IMMEDIATES:
        other = decoded.immediate(1)
    elif decoded.op1_kind == OpKind.REGISTER and decoded.op1_register == register:
        other = value.offset
    else:
        return None
    result: int = (
        value.offset & other if decoded.mnemonic == Mnemonic.TEST else value.offset - other
    )
    return not result % (1 << 8 * iced.RegisterExt.size(register))


def specialised(helper: Function, decisions: dict[int, bool]) -> Function:
    """A copy in which each decided branch is a jump or a no-op."""
    instructions = dict(helper.instructions)
    for address, is_taken in decisions.items():
        instructions[address] = _straightened(instructions[address], is_taken)
    return replace(helper, instructions=instructions)


def _straightened(branch: Instruction, is_taken: bool) -> Instruction:
    assert branch.target is not None
    jump = b"\xe9" + (branch.target - branch.address - 5).to_bytes(4, "little", signed=True)
    return decode_one(jump if is_taken else nops(len(branch.data)), branch.address)
