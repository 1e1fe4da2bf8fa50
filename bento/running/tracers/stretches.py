"""Finds code that the observer can let run where it would otherwise step.

From a start, the stretch takes in each instruction that can neither store outside the stack nor
jump to an unknown place. The observer puts a breakpoint on each of its exits.
"""

from collections import deque
from collections.abc import Callable

import iced_x86 as iced
from iced_x86 import FlowControl, OpKind

from bento.binary import isa
from bento.running.tracers.instructions import LONGEST_INSTRUCTION

MAX_EXITS = 8
_MAX_INSTRUCTIONS = 96
_DIRECT = (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.CONDITIONAL_BRANCH, FlowControl.CALL)


def _successors(decoded: iced.Instruction) -> list[int] | None:
    """None for an instruction that has to be watched."""
    flow = decoded.flow_control
    if flow in _DIRECT and decoded.op0_kind == OpKind.NEAR_BRANCH64:
        is_conditional = flow == FlowControl.CONDITIONAL_BRANCH
        return [decoded.near_branch_target, *([decoded.next_ip] if is_conditional else [])]
    is_watched = (
        flow != FlowControl.NEXT
        or isa.site_kind(decoded)
        or isa.is_locked(decoded)
        or isa.is_non_temporal(decoded)
        or isa.writes_beyond_stack(decoded)
    )
    return None if is_watched else [decoded.next_ip]


def stretch_exits(start: int, code: range, read: Callable[[int, int], bytes]) -> list[int]:
    """Empty if stepping is as good. Only addresses in `code` are entered."""
    waiting, seen, exits = deque([start]), {start}, list[int]()
    inside: list[range] = []
    while waiting and len(inside) < _MAX_INSTRUCTIONS:
        address = waiting.popleft()
        decoded = iced.Decoder(64, read(address, LONGEST_INSTRUCTION), ip=address).decode()
        following = _successors(decoded)
        new = [*dict.fromkeys(place for place in following or () if place not in seen)]
        if (
            following is None
            or not all(place in code for place in new)
            or len(exits) + len(waiting) + len(new) > MAX_EXITS
        ):
            exits.append(address)
        else:
            inside.append(range(address + 1, decoded.next_ip))
            seen.update(new)
            waiting += new
    exits += waiting
    overlaps = any(place in instruction for place in exits for instruction in inside)
    return [] if len(inside) < 2 or overlaps else exits
