"""The functions that call through a pointer, and whether any keeps r11 across such a call."""

import re
from collections.abc import Iterator

import iced_x86 as iced
from iced_x86 import FlowControl, OpAccess, Register, RegisterExt

from bento.binary.flow import Program
from bento.binary.flow.instructions import INFO, decoder_at, full_register
from bento.binary.flow.layout import MAX_FUNCTION_SIZE

_MAX_SEARCHED_CODE = 8 << 20
_POINTER_CALL = re.compile(rb"\xff[\x10-\x17\x50-\x57\x90-\x97\xd0-\xd7]")
# `mov [rsp], REGISTER; ret`
_RETPOLINE = re.compile(rb"[\x48\x4c]\x89[\x04\x0c\x14\x1c\x24\x2c\x34\x3c]\x24\xc3")
_GOES_ON = (FlowControl.NEXT, FlowControl.CONDITIONAL_BRANCH, FlowControl.INDIRECT_CALL)


def is_searchable(program: Program) -> bool:
    return sum(end - start for start, end in program.image.code) <= _MAX_SEARCHED_CODE


def pointer_callers(program: Program) -> Iterator[list[iced.Instruction]]:
    """The instructions of each, as a linear sweep finds them."""
    image = program.image
    found = dict.fromkeys(
        program.layout.bounds_at(start + match.start())
        for start, end in image.code
        for match in _POINTER_CALL.finditer(image.read(start, end - start))
    )
    for bounds in filter(None, found):
        if bounds.end - bounds.start <= MAX_FUNCTION_SIZE and bounds.starts_with_code:
            code = list(
                decoder_at(image.read(bounds.start, bounds.end - bounds.start), bounds.start)
            )
            if any(decoded.is_call_near_indirect for decoded in code):
                yield code


def may_keep_r11_across_pointers(program: Program) -> bool:
    """gcc does that where it knows the callee, as in the large code model."""
    image = program.image
    return (
        not is_searchable(program)
        or any(_RETPOLINE.search(image.read(start, end - start)) for start, end in image.code)
        or any(map(_reads_r11_after_a_pointer_call, pointer_callers(program)))
    )


def use_of_r11(decoded: iced.Instruction) -> tuple[bool, bool]:
    """Whether it reads r11, and whether it names it at all."""
    uses = [
        u for u in INFO.info(decoded).used_registers() if full_register(u.register) == Register.R11
    ]
    is_set = all(u.access == OpAccess.WRITE and RegisterExt.size(u.register) >= 4 for u in uses)
    return not is_set, bool(uses)


def _reads_r11_after_a_pointer_call(code: list[iced.Instruction]) -> bool:
    """Code that calls known functions through registers makes no direct call."""
    unvisited = {decoded.ip: decoded for decoded in code}
    waiting = [
        d.next_ip for d in code if d.is_call_near_indirect and not d.is_ip_rel_memory_operand
    ]
    while waiting:
        if (decoded := unvisited.pop(waiting.pop(), None)) is None:
            continue
        reads, names = use_of_r11(decoded)
        if reads:
            return True
        if names:
            continue
        if decoded.is_jmp_near_indirect and not any(d.is_call_near for d in code):
            waiting += (d.next_ip for d in code if d.flow_control not in _GOES_ON)  # a jump table
        if decoded.flow_control in _GOES_ON:
            waiting.append(decoded.next_ip)
        if decoded.near_branch_target and not decoded.is_call_near:
            waiting.append(decoded.near_branch_target)
    return False
