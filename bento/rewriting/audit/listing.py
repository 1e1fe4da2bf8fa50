"""Capstone's reading of code, and the text that each op must decode to."""

import re
from functools import cache
from typing import NamedTuple

import capstone

from bento.binary.flow import Instruction
from bento.binary.flow.instructions import signed
from bento.rewriting.rules import ops
from bento.rewriting.rules.ops import Op

_RIP_RELATIVE = re.compile(r"\[rip(?: ([+-]) (\w+))?\]")


class Line(NamedTuple):
    address: int
    size: int
    mnemonic: str
    operands: str  # RIP-relative ones name their target, so the text does not depend on the place

    @property
    def text(self) -> str:
        return f"{self.mnemonic} {self.operands}".strip()

    @property
    def target(self) -> int | None:
        is_direct = self.operands[:1].isdigit() and " " not in self.operands
        return signed(int(self.operands, 0)) if is_direct else None


@cache
def _capstone() -> capstone.Cs:
    return capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)


def read_line(data: bytes, address: int) -> Line:
    found = next(_capstone().disasm_lite(data, address % (1 << 64), 1), None) if data else None
    if found is None:
        return Line(address, 1, "(bad)", "")
    _, size, mnemonic, operands = found
    if "rip" in operands:
        operands = _RIP_RELATIVE.sub(
            lambda m: f"[rel {address + size + int((m[1] or '') + (m[2] or '0'), 0):#x}]", operands
        )
    return Line(address, size, mnemonic.removeprefix("bnd "), operands)


def original_line(instruction: Instruction) -> Line:
    return read_line(instruction.data, instruction.address)


def stack_slot(offset: int) -> str:
    size = abs(offset)
    if not size:
        return "[rsp]"
    return f"[rsp {'-' if offset < 0 else '+'} {size if size < 10 else hex(size)}]"


def expected_text(op: Op, instruction: Instruction) -> list[str]:
    """`jrcxz +N` stands for a branch over the next N instructions."""
    match op:
        case ops.Sfence():
            return ["sfence"]
        case ops.Mfence():
            return ["mfence"]
        case ops.FullFence():
            return ["sfence", f"lock not byte ptr {stack_slot(-ops.DEAD_BYTE)}"]
        case ops.Clwb():
            return [f"clwb {original_line(instruction).operands}"]
        case ops.HoldNothing():
            return [f"mov qword ptr {stack_slot(op.held)}, 0"]
        case ops.ReleaseLine():
            return _saving("rcx", op.spill, [_load("rcx", op.held), "jrcxz +1", _CLWB_RCX])
        case ops.CoalescedFlush():
            return _coalesced_flush(op, instruction)
        case ops.ReturnAddress():
            return [f"lea r11, [rel {op.address:#x}]", _store("r11", op.slot)]
    raise AssertionError(op)


_CLWB_RCX = "clwb byte ptr [rcx]"


def _coalesced_flush(op: ops.CoalescedFlush, instruction: Instruction) -> list[str]:
    operand = original_line(instruction).operands
    lines = [f"lea rdx, {operand[operand.index('[') :]}"]
    if op.compares:
        held = _load("rcx", op.held)
        compare = ["lea rcx, [rcx*4]", "mov cl, 0", "not rcx", "lea rcx, [rcx + rdx*4 + 1]"]
        guard = [held, "jrcxz +8", *compare, "mov cl, 0", "jrcxz +2", held, _CLWB_RCX]
        lines += _saving("rcx", op.spills[1], guard)
    lines.append(_store("rdx", op.held) if op.holds else "clwb byte ptr [rdx]")
    return _saving("rdx", op.spills[0], lines)


def _saving(register: str, offset: int, lines: list[str]) -> list[str]:
    return [_store(register, offset), *lines, _load(register, offset)]


def _store(register: str, offset: int) -> str:
    return f"mov qword ptr {stack_slot(offset)}, {register}"


def _load(register: str, offset: int) -> str:
    return f"mov {register}, qword ptr {stack_slot(offset)}"
