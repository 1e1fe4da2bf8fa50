"""The e9patch back end: sends the plan to the user's e9patch as JSON-RPC messages.

An edit of one instruction becomes a trampoline. A loop or an inlined helper is carried whole in a
reserved segment, and e9patch only makes the ways into it. e9patch is never told about calls or
anchored instructions, so it cannot evict them.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from bento.binary.elf import abi
from bento.binary.flow import Flow, Function, Instruction, Program
from bento.rewriting.backends.assembler import OutOfReachError
from bento.rewriting.backends.emitter import emit, entry_label
from bento.rewriting.backends.encoding import encode, relocatable
from bento.rewriting.backends.native import OUT_OF_REACH
from bento.rewriting.backends.regions import Region, Springboards
from bento.rewriting.backends.writer import AddedCode
from bento.rewriting.plan import Edit, FunctionPlan, Unfit
from bento.rewriting.plan.edits import Ops
from bento.rewriting.rules import ops
from bento.rewriting.rules.ops import Raw
from bento.support.documents import read_toml
from bento.support.errors import BentoError
from bento.support.files import shipped

NO_STRIP = "e9patch's output stops working if it is stripped, and runs with CET off"
_TEMPLATES: dict[type, str] = {
    ops.Sfence: "$sfence",
    ops.Mfence: "$mfence",
    ops.FullFence: "$full_fence",
}
_LONGEST_INSTRUCTION = 15
_NEIGHBOURHOOD = 140
Message = tuple[str, dict[str, Any]]


def find_e9patch() -> str | None:
    return shutil.which(os.environ.get("E9PATCH") or "e9patch")


class E9patchBackend:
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
        self.added = AddedCode(self._image)
        self.bystanders: list[FunctionPlan] = []
        self._carried: set[Function] = set()
        self._lengths: dict[int, int] = {}
        self._patches: dict[int, dict[str, Any]] = {}

    def prepare(self, plans: list[FunctionPlan]) -> list[Unfit]:
        self.added, self._lengths, self._patches = AddedCode(self._image), {}, {}
        failures = []
        for plan in plans:
            try:
                self._place(plan)
            except OutOfReachError:
                failures += [Unfit(plan, address, OUT_OF_REACH) for address in plan.edits]
        return failures

    def write(self, path: Path) -> list[str]:
        self._run(stream=self.stream(path))
        return [NO_STRIP]

    def stream(self, output: Path) -> str:
        return "".join(
            json.dumps({"jsonrpc": "2.0", "method": method, "params": params, "id": number}) + "\n"
            for number, (method, params) in enumerate(self._messages(output))
        )

    def _place(self, plan: FunctionPlan) -> None:
        is_carried = plan.function in self._carried
        region = Region(plan, [a for a, e in plan.edits.items() if is_carried or not _is_simple(e)])
        boards = Springboards(region, padding=set())
        boards.grow()
        patches = {
            address: {"trampoline": "$site", "metadata": _metadata(edit)}
            for address, edit in plan.edits.items()
            if address not in region.moved
        }
        if region.moved:
            labels = self.added.append(plan.function, emit(plan, region.moved))
            for entry in region.entries:
                target = {"rel32": hex(labels[entry_label(entry)])}
                patches[entry] = {"trampoline": "$enter", "metadata": {"$target": target}}
        self._patches |= patches
        for address in patches:
            for near in region.between(address - _NEIGHBOURHOOD, address + _NEIGHBOURHOOD):
                instruction = region.instructions[near]
                if region.can_move(instruction):
                    self._lengths[near] = len(instruction.data)
        # The instructions after an entry are dead, so they count as its bytes and a jump fits.
        for entry in region.entries:
            size, end = boards.room(entry)
            for address in region.between(entry, end - 1):
                self._lengths.pop(address, None)
            self._lengths[entry] = min(size, _LONGEST_INSTRUCTION)

    def try_harder(self, missed: list[Unfit]) -> list[Unfit]:
        """Carry those functions' edits instead. Returns what has been tried that way already."""
        tried = [unfit for unfit in missed if unfit.plan.function in self._carried]
        self._carried.update(unfit.plan.function for unfit in missed)
        return tried

    def _messages(self, output: Path) -> list[Message]:
        image = self._image
        is_pie = image.interpreter or image.dynamic_value(abi.DT_FLAGS_1) & abi.DF_1_PIE
        is_library = image.is_position_independent and (
            abi.DT_SONAME in image.dynamic or not is_pie
        )
        binary = {
            "version": self._version,
            "filename": os.path.abspath(image.path),
            "mode": "elf.dso" if is_library else "elf.exe",
        }
        messages: list[Message] = [("binary", binary)]
        # Its short cuts between trampolines skip the addresses at which the audit joins functions.
        messages.append(("options", {"argv": ["-Opeephole=false"]}))
        if self.added.code:
            code = {"address": hex(self.added.address), "bytes": list(self.added.code)}
            messages.append(("reserve", {"protection": "r-x", **code}))
        templates = read_toml(shipped("rules/e9patch/templates.toml"))
        messages += [("trampoline", {"name": n, "template": t}) for n, t in templates.items()]
        # e9patch wants both kinds of message from the highest address down.
        for address, length in sorted(self._lengths.items(), reverse=True):
            place = {"length": length, "offset": image.offset_of(address)}
            messages.append(("instruction", {"address": hex(address), **place}))
        for address, patch in sorted(self._patches.items(), reverse=True):
            messages.append(("patch", {**patch, "offset": image.offset_of(address)}))
        return [*messages, ("emit", {"filename": os.path.abspath(output), "format": "binary"})]

    def _run(self, *arguments: str, stream: str = "") -> str:
        try:
            done = subprocess.run(
                [self._command, *arguments], input=stream.encode(), capture_output=True
            )
        except OSError as error:
            raise BentoError(f"cannot run {self._command}: {error.strerror}") from error
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines()
            raise BentoError(
                f"e9patch failed: {lines[-1] if lines else f'status {done.returncode}'}"
            )
        return done.stdout.decode(errors="replace")


def _is_simple(edit: Edit) -> bool:
    return edit.instruction.flow is Flow.NEXT and not edit.arrival


def _metadata(edit: Edit) -> dict[str, list[object]]:
    instruction = edit.instruction
    body = edit.body
    if body is None:
        body = (relocatable(instruction.data, instruction.rip_target),)
    parts = {"$before": edit.before, "$body": body, "$after": edit.after}
    return {name: _template(part, instruction) for name, part in parts.items()}


def _template(part: Ops, instruction: Instruction) -> list[object]:
    template: list[object] = []
    for op in part:
        if type(op) in _TEMPLATES:
            template.append(_TEMPLATES[type(op)])
        else:
            template += (element for raw in encode(op, instruction) for element in _elements(raw))
    return template


def _elements(raw: Raw) -> list[object]:
    if raw.target is None:
        return [*raw.data]
    field = raw.field % len(raw.data)
    tail = raw.data[field + 4 :]
    # e9patch measures from the end of the field, and the processor from the instruction's.
    return [*raw.data[:field], {"rel32": hex(raw.target - len(tail))}, *tail]
