"""Fits a repair's flushes to their place, so that they fault and clobber nothing."""

from dataclasses import replace

from bento.binary.facts.graph import Node
from bento.binary.facts.registers import named_registers
from bento.binary.facts.semantics import R9, R10, R11, RSP, address_registers, semantics_of
from bento.binary.isa import mask_of, wraps_at_32_bits
from bento.rewriting.rules.draft import Draft
from bento.rewriting.rules.ops import Clwb, FlushMasked, Op, ScratchWriteBack


def fitted(draft: Draft, node: Node, op: Op) -> Op | str:
    """The op as it can stand for a store or just after it, or the reason why it cannot."""
    store = node.instruction
    assert store is not None
    if isinstance(op, Clwb) and op.of is store and semantics_of(store.data).is_masked:
        place = semantics_of(store.data).accesses[0].place
        if mask_of(store.decoded) is None or place.base < 0 or RSP in address_registers(store.data):
            return "which bytes the store writes is decided at run time, so a flush could fault"
        op = FlushMasked(store, is_last=op.offset > 0, evicts=op.evicts)
    if not isinstance(op, ScratchWriteBack):
        return op
    if wraps_at_32_bits(store.decoded):
        return "the store's address has only 32 bits"
    (following,), named = node.successors, named_registers(node)
    for register in draft.free_registers().before(node, following):
        if register not in named:
            op = replace(op, register=register, saves_register=False)
            break
    else:
        if node.stack is None:
            return "no register is free after the store, and rsp may not point to a stack"
        op = replace(op, register=next(n for n in (R11, R10, R9) if n not in named))
    return op if draft.has_room_for(op, following) else "the flags are in use after the store"
