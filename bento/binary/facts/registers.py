"""Which registers are free: the original overwrites them before any use, call or exit, on every
path. No calling convention is assumed, since the code out of sight may follow any."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import iced_x86 as iced
from iced_x86 import Mnemonic, OpAccess, Register, RegisterExt

from bento.binary.facts.graph import Graph, Node
from bento.binary.facts.semantics import (
    R8,
    R9,
    R10,
    R11,
    RAX,
    RBX,
    RCX,
    RDI,
    RDX,
    RSI,
    Effect,
    semantics_of,
)
from bento.binary.flow import Flow
from bento.binary.flow.instructions import INFO, full_register

_EVERY = (1 << 16) - 1
# rsp and rbp are never free, since an unwinder may need them at any instruction. A fault that is
# thrown as an exception reaches its landing pad with the registers that calls keep.
_VOLATILE = (R11, R10, R9, R8, RCX, RDX, RAX, RSI, RDI)
_KEPT_BY_CALLS = (RBX, 12, 13, 14, 15)
# A CPU that lacks these runs them as bsf and bsr, which may leave their result as it was.
_MAY_KEEP = (Mnemonic.TZCNT, Mnemonic.LZCNT)


class RegisterUse(NamedTuple):
    """A bit for each general register."""

    needed: int
    overwritten: int


def register_use(node: Node) -> RegisterUse:
    instruction = node.instruction
    if node.is_call or node.targets or not node.successors:
        return RegisterUse(_EVERY, 0)
    if instruction is None or instruction.flow in (Flow.CALL, Flow.RETURN, Flow.COMPUTED_JUMP):
        return RegisterUse(0, 0)  # it only leads into an inlined helper, or out of one
    return _use_of(instruction.data)


def named_registers(node: Node) -> set[int]:
    needed, overwritten = register_use(node)
    return {number for number in range(16) if (needed | overwritten) >> number & 1}


@lru_cache(maxsize=1 << 16)
def _use_of(data: bytes) -> RegisterUse:
    if semantics_of(data).effect is Effect.UNKNOWN:
        return RegisterUse(_EVERY, 0)
    decoded, needed, overwritten = iced.Decoder(64, data).decode(), 0, 0
    for use in INFO.info(decoded).used_registers():
        if RegisterExt.is_gpr(use.register):
            bit = 1 << full_register(use.register) - Register.RAX
            is_whole = use.access == OpAccess.WRITE and RegisterExt.size(use.register) >= 4
            if is_whole and decoded.mnemonic not in _MAY_KEEP:
                overwritten |= bit
            else:
                needed |= bit
    return RegisterUse(needed, overwritten & ~needed)


class FreeRegisters:
    """For the nodes that a graph has when this is made."""

    def __init__(self, graph: Graph, also_reads: Callable[[Node], Iterable[int]]) -> None:
        self._usable = _VOLATILE + _KEPT_BY_CALLS * (not graph.function.landing_pads)
        uses = {node: register_use(node) for node in graph.nodes}
        self._live = live = {
            node: use.needed | sum({1 << number for number in also_reads(node)})
            for node, use in uses.items()
        }
        waiting = list(graph.nodes)
        while waiting:
            node = waiting.pop()
            for before in node.predecessors:
                if more := live[node] & ~uses[before].overwritten & ~live[before]:
                    live[before] |= more
                    waiting.append(before)

    def before(self, *nodes: Node) -> list[int]:
        """Those that are free before each of the nodes."""
        live = 0
        for node in nodes:
            while node not in self._live:  # it was added since
                (node,) = node.successors
            live |= self._live[node]
        return [number for number in self._usable if not live >> number & 1]
