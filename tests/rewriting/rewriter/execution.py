"""Executes a program built with programs/stepper.c, and turns its steps into memory events."""

import struct
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from iced_x86 import (
    Decoder,
    InstructionInfoFactory,
    MemorySizeExt,
    Mnemonic,
    OpAccess,
    Register,
    RegisterExt,
)

from tests.tools import run

POOL = range(0xE0000000, 0xE0004000)
STACK = range(0xE1000000, 0xE1040000)
LINE = 64
PAGE = 4096
FLUSHES = ("clflush", "clflushopt", "clwb")

_HEADER = struct.Struct("<96s5Q")
_STEP = struct.Struct("<17Q16s")
_SHARED_SIZE = 512
_REGISTERS = [f"R{n}" for n in range(8, 16)] + ["RDI", "RSI", "RBP", "RBX", "RDX", "RAX", "RCX"]
_SLOT = {getattr(Register, name): slot for slot, name in enumerate([*_REGISTERS, "RSP", "RIP"])}
_RIP = _SLOT[Register.RIP]
_RESULTS = ["RAX", "RBX", "RBP", "RSP", "R12", "R13", "R14", "R15"]
_NAMED = {getattr(Mnemonic, name.upper()): name for name in (*FLUSHES, "sfence", "mfence")}
_NAMED[Mnemonic.SYSCALL] = "syscall"
_NON_TEMPORAL = {
    value for name, value in vars(Mnemonic).items() if "MOVNT" in name or "MASKMOVDQU" in name
}
_READS = {OpAccess.READ, OpAccess.COND_READ, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE}
_WRITES = {OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE}


class Event(NamedTuple):
    """A flush, a fence, `lock`, `syscall`, or a `load`, `store`, `rep` or `nt` that others can see.

    Outside the pool and the stack, an address is its offset in the page, which ASLR keeps.
    """

    kind: str
    address: int = 0
    size: int = 0

    def __str__(self):
        return f"{self.kind} {self.address:x}" if self.size else self.kind


@dataclass
class Execution:
    """One call of one case."""

    result: tuple
    events: list[Event]
    timeline: list[Event]  # the events, with each `prefetch` among them

    @property
    def counts(self):
        return Counter(event.kind for event in self.events)

    def __str__(self):
        return "; ".join(map(str, self.events))


def execute(program, inputs=(0,), env=None, launcher=()):
    """Returns {(case, input): Execution}."""
    log = program.with_name(program.name + ".steps")
    run(*launcher, program, log, *inputs, env={"LD_BIND_NOW": "1", **(env or {})})
    data, position, executions = memoryview(log.read_bytes()), 0, {}
    log.unlink()
    while position < len(data):
        name, value, count, shared, fs_base, digest = _HEADER.unpack_from(data, position)
        start = position + _HEADER.size
        position = start + count * _STEP.size
        steps = list(_STEP.iter_unpack(data[start:position]))
        registers = [steps[-1][_SLOT[getattr(Register, name)]] for name in _RESULTS]
        timeline = _Observer(shared, fs_base).events(steps[:-1])
        events = [event for event in timeline if event.kind != "prefetch"]
        execution = Execution((digest, *registers), events, timeline)
        executions[name.rstrip(b"\0").decode(), value] = execution
    return executions


class _Effects(NamedTuple):
    instruction: object
    name: str | None
    locked: bool
    repeated: bool
    accesses: list


@cache
def _effects(address, code):
    instruction = Decoder(64, code, ip=address).decode()
    assert not instruction.is_invalid, code.hex()
    accesses = InstructionInfoFactory().info(instruction).used_memory()
    exchanges = instruction.mnemonic == Mnemonic.XCHG and bool(accesses)
    return _Effects(
        instruction,
        _NAMED.get(instruction.mnemonic),
        instruction.has_lock_prefix or exchanges,
        instruction.is_string_instruction and instruction.has_rep_prefix,
        accesses,
    )


def _value(step, register):
    if register == Register.NONE:
        return 0
    return step[_SLOT[RegisterExt.full_register(register)]] % 256 ** RegisterExt.size(register)


class _Observer:
    def __init__(self, shared, fs_base):
        self.shared = range(shared, shared + _SHARED_SIZE)
        self.fs_base = fs_base
        self.escaped = set()

    def events(self, steps):
        events, previous = [], None
        for step in steps:
            effects = _effects(step[_RIP], step[-1])
            if not (effects.repeated and step[_RIP] == previous):
                events += self._events_of(step, effects)
            previous = step[_RIP]
        return events

    def _events_of(self, step, effects):
        instruction = effects.instruction
        if effects.name in FLUSHES:
            address = self._address(step, effects.accesses[0])
            yield Event(effects.name, _stable(address) & -LINE, LINE)
            return
        if instruction.mnemonic == Mnemonic.PREFETCHW:
            address = instruction.memory_displacement
            if not instruction.is_ip_rel_memory_operand:
                address += _value(step, instruction.memory_base)
                address += _value(step, instruction.memory_index) * instruction.memory_index_scale
            address %= 2**64
            yield Event("prefetch", _stable(address) & -LINE, LINE)
        if effects.name:
            yield Event(effects.name)
        if effects.locked:
            yield Event("lock")
        for access in effects.accesses:
            address = self._address(step, access)
            size = MemorySizeExt.size(access.memory_size)
            kind = "nt" if instruction.mnemonic in _NON_TEMPORAL else "store"
            if effects.repeated:
                size = MemorySizeExt.size(instruction.memory_size) * _value(step, Register.RCX)
                kind = "rep"
            if not size or (address in STACK and address not in self.escaped):
                continue
            mutable = address in POOL or address in STACK or address in self.shared
            if access.access in _READS and mutable:
                yield Event("load", _stable(address), size)
            if access.access in _WRITES:
                self._note_escape(step, instruction)
                yield Event(kind, _stable(address), size)
        if effects.locked:
            yield Event("unlock")

    def _note_escape(self, step, instruction):
        """A stack slot is visible from the moment that its address is stored outside the stack."""
        if instruction.mnemonic == Mnemonic.MOV and instruction.op1_register in _SLOT:
            stored = _value(step, instruction.op1_register)
            if stored in STACK:
                self.escaped.add(stored)

    def _address(self, step, access):
        address = access.displacement + _value(step, access.base)
        address += _value(step, access.index) * access.scale
        narrow = RegisterExt.is_gpr32(access.base) or RegisterExt.is_gpr32(access.index)
        address %= 2 ** (32 if narrow else 64)
        return (address + (self.fs_base if access.segment == Register.FS else 0)) % 2**64


def _stable(address):
    return address if address in POOL or address in STACK else address % PAGE
