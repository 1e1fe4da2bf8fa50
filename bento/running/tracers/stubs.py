"""The code that calls the probe before an instruction. analysis/probe/entry.c reads its frame."""

import re
from collections.abc import Container, Iterator
from enum import IntEnum

import iced_x86 as iced
from iced_x86 import Code, Mnemonic, OpKind, Register

from bento.binary.flow import Function, Instruction
from bento.binary.flow.instructions import writes_register
from bento.rewriting.plan import Edit
from bento.rewriting.rules.ops import Raw
from bento.running.events import FLUSHES, Kind
from bento.running.tracers.modules import Binary
from bento.running.tracers.syscalls import Number


class Probe(IntEnum):
    """Continues the numbers of the flushes and fences."""

    NON_TEMPORAL = 16
    SYSCALL = 17
    AFTER_SYSCALL = 18
    DLOPEN = 19
    DLCLOSE = 20


_SEGMENTS = {Register.FS: 32, Register.GS: 64}
_ENTER = bytes.fromhex("488d642480 57")  # lea rsp, [rsp-128]; push rdi
_ENTER_DEPTH = 136
_LEA_RDI = bytes.fromhex("488d3d00000000")
_PUSH_RDI, _PUSH_BYTE, _CALL = b"\x57", b"\x6a", b"\xe8\0\0\0\0"
_LEAVE = bytes.fromhex("488b7c2418 488da424a0000000")  # mov rdi, [rsp+24]; lea rsp, [rsp+160]

_REMAPPING = {Number.MMAP, Number.MPROTECT, Number.MUNMAP, Number.MREMAP}
_HOOKED = _REMAPPING | {
    Number.EXECVE,
    Number.EXECVEAT,
    Number.EXIT_GROUP,
    Number.SETUID,
    Number.SETREUID,
    Number.SETRESUID,
}
_HOOKED_NUMBER = re.compile(
    b"|".join(re.escape(number.to_bytes(4, "little")) for number in sorted(_HOOKED))
)
_SYSCALL = re.compile(rb"\x0f\x05")
_SYSCALL_FUNCTION = bytes.fromhex("4c8b4c2408")  # syscall(3) loads its last argument
_LOOK_BACK = 48


def _call(kind: int, site: int, address: tuple[Raw, ...] = ()) -> tuple[Raw, ...]:
    return (
        Raw(_ENTER),
        *address,
        Raw(_PUSH_RDI + _LEA_RDI, target=site),
        Raw(_PUSH_RDI + _PUSH_BYTE + bytes([kind]) + _CALL, target=0, in_blob=True),
        Raw(_LEAVE),
    )


def _load_address(flush: Instruction) -> Raw:
    if flush.rip_target is not None:
        return Raw(_LEA_RDI, target=flush.rip_target)
    lea = flush.decoded.copy()
    lea.code, lea.segment_prefix = Code.LEA_R64_M, Register.NONE
    lea.op0_kind, lea.op0_register, lea.op1_kind = OpKind.REGISTER, Register.RDI, OpKind.MEMORY
    if lea.memory_base in (Register.RSP, Register.ESP):
        is_wide = lea.memory_base == Register.RSP
        lea.memory_displacement = (lea.memory_displacement + _ENTER_DEPTH) % (
            1 << 32 + 32 * is_wide
        )
        lea.memory_displ_size = 8 if is_wide else 4
    encoder = iced.Encoder(64)
    encoder.encode(lea, 0)
    return Raw(encoder.take_buffer())


def recording_edits(binary: Binary) -> list[Edit]:
    edits = []
    for instruction in binary.traced:
        kind = Kind[instruction.kind.name] if instruction.kind else Probe.NON_TEMPORAL
        if kind in FLUSHES:
            segment = _SEGMENTS.get(instruction.decoded.memory_segment, 0)
            stub = _call(kind | segment, instruction.address, (_load_address(instruction),))
        else:
            stub = _call(kind, instruction.address)
        edits.append(Edit(instruction, before=stub))
    return edits


def shift_edits(binary: Binary, edits: list[Edit], failed: Container[int]) -> list[Edit]:
    """Where a flush or a fence had no room for a jump, probe the instruction after it instead.

    They change no register, so the probe sees the same there, if nothing else leads to it.
    """
    taken, shifted = {edit.instruction.address for edit in edits}, []
    for edit in edits:
        site = edit.instruction
        function = binary.program.function_at(site.address) if site.address in failed else None
        if function and site.kind and site.end not in taken | function.entries:
            following = function.instructions.get(site.end)
            if following and function.predecessors()[site.end] == [site]:
                edit = Edit(following, before=edit.before)
        shifted.append(edit)
    return shifted


def hooking_edits(binary: Binary) -> list[Edit]:
    """Those through which the collector learns of changes to the address space."""
    edits = []
    for function in _functions_with_hooked_calls(binary):
        for instruction, number in _syscalls(function):
            if number is None or number in _HOOKED:
                remaps = number is None or number in _REMAPPING
                after = _call(Probe.AFTER_SYSCALL, instruction.address) if remaps else ()
                edits.append(
                    Edit(instruction, before=_call(Probe.SYSCALL, instruction.address), after=after)
                )
    for name, probe in (("dlopen", Probe.DLOPEN), ("dlclose", Probe.DLCLOSE)):
        for entry in _entries(binary, name):
            edits.append(Edit(entry, before=_call(probe, entry.address)))
    return edits


def _functions_with_hooked_calls(binary: Binary) -> list[Function]:
    found = {}
    for span in binary.image.code:
        code = binary.image.read(span.start, span.end - span.start)
        for match in _SYSCALL.finditer(code):
            before = code[max(match.start() - _LOOK_BACK, 0) : match.start()]
            if _HOOKED_NUMBER.search(before) or before.endswith(_SYSCALL_FUNCTION):
                address = span.start + match.start()
                function = binary.program.function_at(address)
                if function and address in function.instructions:
                    found[function.start] = function
    return list(found.values())


def _syscalls(function: Function) -> Iterator[tuple[Instruction, int | None]]:
    """Each with its number, if the code just before it sets a constant."""
    ordered = list(function.instructions.values())
    for index, instruction in enumerate(ordered):
        if instruction.decoded.mnemonic == Mnemonic.SYSCALL:
            earlier = (i for i in reversed(ordered[:index]) if writes_register(i, Register.RAX))
            setter = next(earlier, instruction).decoded
            is_constant = setter.code in (Code.MOV_R32_IMM32, Code.MOV_RM64_IMM32)
            yield instruction, setter.immediate(1) if is_constant else None


def _entries(binary: Binary, name: str) -> Iterator[Instruction]:
    """The first instruction of each function of that name, after any landing pad."""
    symbols = binary.program.layout.symbols
    if not symbols.defines(name):
        return
    code = binary.image.code
    for address in {
        s.address for s in symbols.between(code[0].start, code[-1].end) if s.name == name
    }:
        function = binary.program.function_at(address)
        if function and (entry := function.instructions.get(address)):
            is_pad = entry.decoded.code == Code.ENDBR64
            yield function.instructions[entry.end] if is_pad else entry
