"""What kind of call an instruction is: one that must not move, or one to a known library."""

import re
from functools import cache, cached_property

from iced_x86 import Mnemonic

from bento.binary.elf import abi
from bento.binary.facts.semantics import NO_REGISTER, RSP, semantics_of
from bento.binary.flow import Flow, Function, Instruction, Program
from bento.binary.flow.instructions import decode_one

PMEM_FLUSHES = frozenset(("pmem_flush", "pmem_persist"))
PMEM_CALLS = PMEM_FLUSHES | {"pmem_drain"}
COPY_CALLS = frozenset(
    spelling for name in ("memcpy", "memmove", "memset") for spelling in (name, f"__{name}_chk")
)
_RETURNS_TWICE = re.compile(r"_*((sig)?setjmp|vfork|getcontext|savectx)")
_ENDS_PROCESS = re.compile(r"_*(abort|exit|Exit|assert_fail|stack_chk_fail|v?errx?)")
# GNU_PROPERTY_X86_FEATURE_1_AND, of four bytes, with the bit for shadow stacks.
_FEATURES, _SHADOW_STACK = bytes.fromhex("020000c004000000"), 2
_PROLOGUE = 32
_SLOT = 8


class Calls:
    def __init__(self, program: Program, can_move: bool) -> None:
        self._program = program
        self._can_move = can_move
        self._uses_return_address = cache(self._find_use_of_return_address)
        self.checks_return_addresses = cache(_checks_return_addresses)

    def stays(self, function: Function, instruction: Instruction) -> bool:
        """Whether only the original may run it, since its address or return address matters."""
        if instruction.flow is not Flow.CALL:
            return instruction.is_anchored
        following, target = function.instructions.get(instruction.end), instruction.target
        return (
            instruction.is_anchored
            or not self._can_move
            or following is None
            or instruction.address in function.dead_ends
            or instruction.end in function.taken
            # With split stacks, the callee runs the code after that `ret` as the function's body.
            or following.flow is Flow.RETURN
            or (target is not None and target != function.start and target in function)
            or (target is not None and self._uses_return_address(target))
            or self.checks_return_addresses(function)
        )

    def slot(self, instruction: Instruction) -> int | None:
        """The fixed word of memory that holds a call's or a jump's target."""
        if instruction.flow is Flow.BRANCH:
            return None
        if instruction.target is not None:
            return self._program.layout.stub_slot(instruction.target)
        decoded = instruction.decoded
        is_absolute = not (decoded.memory_base or decoded.memory_index or decoded.op0_register)
        return decoded.memory_displacement if is_absolute else instruction.rip_target

    def imported(self, instruction: Instruction) -> str | None:
        return self._program.layout.imports.get(self.slot(instruction) or 0)

    def may_unwind_shadow_stack(self, call: Instruction) -> bool:
        """An inlined call has a frame, but no entry on CET's stack, so it cannot be unwound."""
        image = self._program.image
        note = image.segment(abi.PT_GNU_PROPERTY)
        features = image.read(note.address, note.file_size).partition(_FEATURES)[2] if note else b""
        name = self._program.layout.callee_name(call.target) if call.target else self.imported(call)
        return bool(features and features[0] & _SHADOW_STACK) and not _ENDS_PROCESS.fullmatch(
            name or ""
        )

    def may_return_twice(self, call: Instruction) -> bool:
        name = self._program.layout.callee_name(call.target) if call.target else None
        return bool(_RETURNS_TWICE.fullmatch(name or self.imported(call) or ""))

    @cached_property
    def has_libpmem(self) -> bool:
        """Another library's `pmem_persist` has no known contract."""
        image = self._program.image
        names = image.needed + image.dynamic_strings(abi.DT_SONAME)
        return any(name.rpartition("/")[2].startswith("libpmem.so") for name in names)

    def _find_use_of_return_address(self, address: int) -> bool:
        """As setjmp does, or assembly that keeps its arguments after the call."""
        depth = 0
        for _ in range(_PROLOGUE):
            instruction = decode_one(self._program.image.read(address, 15), address)
            if instruction.flow is Flow.JUMP and instruction.target is not None:
                address = instruction.target
                continue
            if instruction.flow is not Flow.NEXT:
                break
            meaning = semantics_of(instruction.data)
            for access in meaning.accesses:
                base, index, _, displacement = access.place
                if (base, index) == (RSP, NO_REGISTER) and 0 <= displacement - depth < _SLOT:
                    # `lock or [rsp], 0` is gcc's full barrier.
                    if not instruction.decoded.has_lock_prefix:
                        return True
            if RSP in meaning.written and not meaning.stack_change:
                break
            depth, address = depth - meaning.stack_change, instruction.end
        return False


def _checks_return_addresses(function: Function) -> bool:
    """Speculative load hardening reads the one that each call leaves below the stack."""
    for address in function.return_addresses & function.instructions.keys():
        instruction = function.instructions[address]
        if instruction.decoded.mnemonic == Mnemonic.MOV:
            for access in semantics_of(instruction.data).accesses:
                if access.reads and access.place == (RSP, NO_REGISTER, 1, -_SLOT):
                    return True
    return False
