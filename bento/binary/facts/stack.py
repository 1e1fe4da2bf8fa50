"""What is known at one point of a graph, and when the stack stops being private.

A stack address is followed through registers and private slots. It escapes when it is stored
anywhere else, is left where unknown code could pick it up, or is used in a way that is not
followed. After that the function's own slots are treated like any other memory.
"""

from typing import NamedTuple

from bento.binary.facts.graph import Node
from bento.binary.facts.semantics import RBP, RSP, Move, Semantics
from bento.binary.facts.values import Value

_ORDINARY_REGISTERS = [number for number in range(16) if number not in (RSP, RBP)]


class StackState(NamedTuple):
    registers: list[Value]
    slots: dict[Value, Value]  # 8-byte private slots, by address; never changed once shared
    escaped: bool
    is_loose: bool = False  # whether a register besides rsp and rbp may hold a stack address


def is_private_slot(node: Node, address: Value, size: int, escaped: bool) -> bool:
    if not size or not address.is_stack:
        return False
    end, floor = address.offset + size, node.frame_floor
    if floor is not None and floor.terms == address.terms and end <= floor.offset:
        # Below the outermost frame lies a helper's, which is known not to escape.
        if node.context.call is not None:
            return True
    return not escaped and end <= 0


def holds_loose_pointer(registers: list[Value]) -> bool:
    return any(registers[number].may_be_stack for number in _ORDINARY_REGISTERS)


def is_exposed(state: StackState) -> bool:
    """Whether unknown code could pick up a stack address, from a register or as an argument."""
    return state.is_loose or any(value.may_be_stack for value in state.slots.values())


def loses_track(
    meaning: Semantics,
    registers: list[Value],
    changes: dict[int, Value | None],
    stored: Value | None,
) -> bool:
    """Whether an instruction makes something of a stack address that is not followed."""
    if RSP in meaning.written and not ((stack := changes.get(RSP)) and stack.is_stack):
        return True
    if meaning.move is not Move.OTHER:
        if any(value and value.may_be_stack for value in (stored, *changes.values())):
            return False
    return any(registers[number].may_be_stack for number in meaning.read)


def without(slots: dict[Value, Value], address: Value, size: int) -> dict[Value, Value]:
    """The slots that a store cannot have touched."""
    return {
        place: value
        for place, value in slots.items()
        if size
        and place.terms == address.terms
        and not place.offset - size < address.offset < place.offset + 8
    }


def above(slots: dict[Value, Value], stack: Value) -> dict[Value, Value]:
    """The slots that a callee's frame cannot have touched."""
    return {
        place: value
        for place, value in slots.items()
        if place.terms == stack.terms and place.offset >= stack.offset
    }
