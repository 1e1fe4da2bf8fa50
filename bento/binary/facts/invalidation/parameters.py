"""Which registers a call takes its arguments from. What the others hold is only left over."""

from bento.binary.elf import Image
from bento.binary.facts.semantics import R8, R9, RCX, RDI, RDX, RSI, semantics_of
from bento.binary.flow import Flow
from bento.binary.flow.instructions import decode_one

ARGUMENTS = (RDI, RSI, RDX, RCX, R8, R9)
_MAX_STEPS = 2000


def unread_arguments(image: Image, start: int) -> frozenset[int]:
    """The argument registers that no path from `start` reads or hands on to another function."""
    unread, waiting = set(ARGUMENTS), [(start, frozenset(ARGUMENTS))]
    seen = set(waiting)
    while waiting and unread:
        address, held = waiting.pop()
        if len(seen) > _MAX_STEPS:
            unread -= held
            continue
        instruction = decode_one(image.read(address, 15), address)
        meaning = semantics_of(instruction.data)
        in_addresses = (number for each in meaning.accesses for number in each.place[:2])
        unread -= held.intersection([*meaning.read, *in_addresses])
        if instruction.flow in (Flow.CALL, Flow.COMPUTED_JUMP):
            unread -= held
        held = held.difference(meaning.written) & unread
        onward = [instruction.end] if instruction.flow in (Flow.NEXT, Flow.BRANCH) else []
        if instruction.target is not None:
            onward.append(instruction.target)
        for state in ((each, held) for each in onward if held):
            if state not in seen:
                seen.add(state)
                waiting.append(state)
    return frozenset(unread)
