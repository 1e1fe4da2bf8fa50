"""The e9patch back end: sends the plan to the user's e9patch as JSON-RPC messages.

The copies are carried in a reserved segment, and e9patch makes the ways into them. It is never
told about calls or anchored instructions, so it cannot evict them.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from bento.binary.elf import Image, Record, abi, load_image
from bento.binary.flow import Flow, Program
from bento.binary.flow.instructions import ENDBR64, decode_one
from bento.rewriting.backends.assembler import assemble
from bento.rewriting.backends.emitter import Addresses
from bento.rewriting.backends.gates import function_code
from bento.rewriting.backends.placed import FUNCTION_ALIGNMENT, Placed, Written
from bento.rewriting.output import Piece, write_record
from bento.rewriting.plan import FunctionPlan
from bento.support.documents import read_toml
from bento.support.errors import BentoError
from bento.support.files import shipped

NO_STRIP = "e9patch's output stops working if it is stripped, and runs with CET off"
STATIC_PIE = (
    "e9patch's loader now and then aborts a static PIE at start-up, with its whole process group; "
    "the native back end does not"
)
_NEIGHBOURHOOD = 140
_MAX_HOPS = 6
_ESCAPE = re.compile(r"\\(?:u(00..)|.)")
Message = tuple[str, dict[str, Any]]


def find_e9patch() -> str | None:
    return shutil.which(os.environ.get("E9PATCH") or "e9patch")


def _is_pie(image: Image) -> bool:
    return bool(image.interpreter or image.dynamic_value(abi.DT_FLAGS_1) & abi.DF_1_PIE)


class E9patchBackend:
    has_gates = False

    def __init__(self, program: Program) -> None:
        self._image = program.image
        found = find_e9patch()
        if found is None:
            raise BentoError(
                "e9patch was not found: build it from https://github.com/GJDuck/e9patch, "
                "then put it on PATH or set E9PATCH to it"
            )
        if abi.DT_TEXTREL in self._image.dynamic:
            raise BentoError(
                f"{self._image.path}: it has relocations in its code, which e9patch's loader "
                "would undo; use the native back end"
            )
        self._command = found
        self._version = (self._run("--version").split() or [""])[-1]
        self._addresses = Addresses.IMMEDIATE if program.has_low_addresses else Addresses.LEA
        top = max(load.address + load.memory_size for load in self._image.loads)
        self._address = abi.round_up(top, abi.PAGE)
        self._code = bytearray()
        self._lengths: dict[int, int] = {}
        self._targets: dict[int, int] = {}

    def write(self, plans: list[FunctionPlan], record: Record, path: Path) -> Written:
        self._code, self._lengths, self._targets = bytearray(), {}, {}
        placed = [self._place(plan) for plan in plans]
        self._run(stream=self.stream(path))
        # e9patch leaves a site as it was when none of its tactics applies.
        output = load_image(path)
        missed = [
            (plan, detours)
            for plan in plans
            if (
                detours := [
                    d.address for d in plan.detours if not self._leads_in(output, d.address)
                ]
            )
        ]
        is_static_pie = _is_pie(self._image) and not self._image.interpreter
        written = Written(placed, [NO_STRIP, STATIC_PIE] if is_static_pie else [NO_STRIP], missed)
        written.describe_in(record)
        write_record(path, record)
        return written

    def stream(self, output: Path) -> str:
        messages = (
            {"jsonrpc": "2.0", "method": method, "params": params, "id": number}
            for number, (method, params) in enumerate(self._messages(output))
        )
        text = "".join(json.dumps(message, ensure_ascii=False) + "\n" for message in messages)
        # e9patch rejects \u escapes, and takes any character as it is.
        return _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else found[0], text)

    def _place(self, plan: FunctionPlan) -> Placed:
        self._code += b"\xcc" * (-len(self._code) % FUNCTION_ALIGNMENT)
        address = self._address + len(self._code)
        items, entrances = function_code(plan, self._addresses, has_gates=False)
        code, labels, origins = assemble(items, address, {})
        self._code += code
        instructions, end = plan.function.instructions, 0
        near = {a // _NEIGHBOURHOOD + step for a in entrances for step in (-1, 0, 1)}
        for at, instruction in instructions.items():
            stays = instruction.flow is Flow.CALL or instruction.is_anchored
            can_move = at >= end and not stays and instruction.data != ENDBR64
            if at in entrances or (can_move and at // _NEIGHBOURHOOD in near):
                self._lengths[at] = len(instruction.data)
            elif at < end:
                self._lengths.pop(max(self._lengths, default=0), None)
            end = max(end, instruction.end)
        self._targets |= {detour: labels[label] for detour, label in entrances.items()}
        return Placed(plan, Piece(plan.function.name, address, code, origins))

    def _leads_in(self, output: Image, detour: int) -> bool:
        address: int | None = detour
        for _ in range(_MAX_HOPS):
            if address is None or address == self._targets[detour]:
                break
            instruction = decode_one(output.read(address, 15), address)
            address = instruction.target if instruction.flow is Flow.JUMP else None
        return address == self._targets[detour]

    def _messages(self, output: Path) -> list[Message]:
        image = self._image
        is_library = image.is_position_independent and (
            abi.DT_SONAME in image.dynamic or not _is_pie(image)
        )
        binary = {
            "version": self._version,
            "filename": os.path.abspath(image.path),
            "mode": "elf.dso" if is_library else "elf.exe",
        }
        messages: list[Message] = [("binary", binary)]
        # Its short cuts between trampolines would hide whether a detour leads anywhere.
        messages.append(("options", {"argv": ["-Opeephole=false"]}))
        if self._code:
            code = {"address": hex(self._address), "bytes": list(self._code)}
            messages.append(("reserve", {"protection": "r-x", **code}))
        templates = read_toml(shipped("rules/e9patch/templates.toml"))
        messages += [("trampoline", {"name": n, "template": t}) for n, t in templates.items()]
        # e9patch wants both kinds of message from the highest address down.
        for address, length in sorted(self._lengths.items(), reverse=True):
            place = {"length": length, "offset": image.offset_of(address)}
            messages.append(("instruction", {"address": hex(address), **place}))
        for address, target in sorted(self._targets.items(), reverse=True):
            patch = {"trampoline": "$enter", "metadata": {"$target": {"rel32": hex(target)}}}
            messages.append(("patch", {**patch, "offset": image.offset_of(address)}))
        return [*messages, ("emit", {"filename": os.path.abspath(output), "format": "binary"})]

    def _run(self, *arguments: str, stream: str = "") -> str:
        try:
            done = subprocess.run(
                [self._command, *arguments], input=os.fsencode(stream), capture_output=True
            )
        except OSError as error:
            raise BentoError(f"cannot run {self._command}: {error.strerror}") from error
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines()
            raise BentoError(
                f"e9patch failed: {lines[-1] if lines else f'status {done.returncode}'}"
            )
        return done.stdout.decode(errors="replace")
