"""Puts litmus statements to the proof, as the old and the new body of a function.

A pair of files is written once, with one function for each new body. The old bodies are then
overwritten in both files, so a further pair costs only its proof.
"""

import struct

from bento.binary.elf import load_image
from bento.binary.flow import Program
from bento.editing.writing import new_record
from bento.judging.model.notation import is_private, parse_program
from bento.judging.proof import prove
from bento.rewriting.backends.native import NativeBackend
from bento.rewriting.plan import Detour, EntryRoute, FunctionPlan, Version
from tests.rewriting.rewriter.building import assembly_file, function
from tests.tools import compile_program

LOCKED_NO_OP = "xchg s2=0"
# `and rdi, -4096` tells the proof which places share a line, and has room for the detour.
_ALIGN = bytes.fromhex("4881e700f0ffff")
_BODY_SIZE = 144
_REGISTERS = {"r": 1, "r2": 2, "r7": 6}  # rcx, rdx and rsi
_STORE, _STACK_STORE, _LOCKED_NO_OP = map(bytes.fromhex, ["48c787", "48c74424f8", "f0830c2400"])
_WITH_PLACE = {"FL": "0faebf", "WB": "660faeb7", "nt": "480fc387", "xchg": "488787"}
_FENCES = {"SF": "0faef8", "MF": "0faef0"}


def _encoded(statement):
    operation, location, value, register = statement
    if operation in _FENCES:
        return bytes.fromhex(_FENCES[operation])
    if operation == "if":  # cmp REGISTER, value; je past; ret
        return bytes([0x48, 0x83, 0xF8 | _REGISTERS[register], value, 0x74, 1, 0xC3])
    number = struct.pack("<i", value)
    if is_private(location):
        return _LOCKED_NO_OP if operation == "xchg" else _STACK_STORE + number
    word = int(location[1:]) if location[1:].isdigit() else 0
    place = struct.pack("<i", 128 * (ord(location[0]) - ord("a")) + 8 * word)
    if operation == "load":
        return bytes([0x48, 0x8B, 0x87 | _REGISTERS[register] << 3]) + place
    if operation in ("store", "copy"):
        return _STORE + place + number
    in_rax = b"\x8d\x04\x25" + number if operation in ("nt", "xchg") else b""
    return in_rax + bytes.fromhex(_WITH_PLACE[operation]) + place


def machine_code(thread):
    return b"".join(map(_encoded, parse_program(thread)[0]))


class Bodies:
    def __init__(self, folder, new_threads, assume):
        body = f".byte {', '.join(map(str, _ALIGN))}\n.fill {_BODY_SIZE - 1}, 1, 0x90\nret"
        names = [f"pair{n}" for n in range(len(new_threads))]
        text = "".join(function(name, body) for name in names)
        calls = "".join(f"call {name}\n" for name in names)
        text += ".globl main\n" + function("main", f"{calls}xor eax, eax\nret")
        self._old = compile_program(folder / "old", assembly_file(folder / "old.s", text))
        self._new = folder / "new"
        program = Program(load_image(self._old))
        code = bytes(program.image.data)
        self._offsets = [at for at in range(len(code)) if code.startswith(_ALIGN + b"\x90", at)]
        version = Version.PERSISTENT_CACHES if "persistent-caches" in assume else Version.DEFAULT
        plans = []
        for offset, thread in zip(self._offsets, new_threads, strict=True):
            home = program.function_at(offset)  # a PIE's code lies at its offset
            detour = Detour(home.start, (home.instructions[home.start],))
            route = EntryRoute([detour], {version: _ALIGN + machine_code(thread)})
            plans.append(FunctionPlan(home, [route]))
        record = new_record("safe")
        record.assume = list(assume)
        NativeBackend(program).write(plans, record, self._new)

    def proved(self, old_codes):
        """Whether each new body is proved to stand for the old one of the same number."""
        for path in (self._old, self._new):
            data = bytearray(path.read_bytes())
            for offset, code in zip(self._offsets, old_codes, strict=True):
                start = offset + len(_ALIGN)
                assert len(code) < _BODY_SIZE
                data[start : start + _BODY_SIZE] = code.ljust(_BODY_SIZE, b"\xc3")
            path.unlink()
            path.write_bytes(data)
        proof = prove(self._old, self._new)
        assert not (proof.faults or proof.cause), proof.to_json()
        return [each.proved for each in proof.functions]
