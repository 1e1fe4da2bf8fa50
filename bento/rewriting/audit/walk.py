"""Walks a function's plan and the written code side by side, from every way in.

Jumps and no-ops may differ freely. Everything else that the new code does must be what the plan
says, in order, on every path; and calls and anchored instructions must be where they were.
"""

from typing import NamedTuple

from iced_x86 import Mnemonic

from bento.binary.elf import Image
from bento.binary.flow import Flow, Function, Instruction
from bento.binary.flow.instructions import ENDBR64
from bento.rewriting.audit.listing import Line, expected_text, original_line, read_line, stack_slot
from bento.rewriting.backends.encoding import relocatable
from bento.rewriting.plan import Edit, FunctionPlan
from bento.rewriting.plan.edits import Ops
from bento.rewriting.rules.ops import Raw

_MAX_HOPS = 256
_MAX_INSTRUCTION = 15


class MismatchError(Exception):
    def __init__(self, address: int, problem: str) -> None:
        super().__init__(problem)
        self.address = address


class Placed(NamedTuple):
    """A line of the new code, and the original instruction that it stands for."""

    line: Line
    origin: int
    call: int  # the call that its inlined helper replaced, or 0
    is_edited: bool


class _Scope:
    def __init__(
        self,
        function: Function,
        edits: dict[int, Edit],
        call: int = 0,
        resume: "_Place | None" = None,
    ) -> None:
        self.function, self.edits, self.call, self.resume = function, edits, call, resume


class _Place(NamedTuple):
    scope: _Scope
    address: int


class Walk:
    def __init__(self, output: Image, plan: FunctionPlan, blob_address: int = 0) -> None:
        self._output = output
        self._blob_address = blob_address
        function = plan.function
        self._root = _Scope(function, plan.edits)
        self._bytes = output.read(function.start, function.end - function.start)
        self._inlined: dict[_Place, _Scope] = {}
        self._current = _Place(self._root, function.start)
        self._is_edited = False
        self.placed: dict[int, Placed] = {}
        self.mismatches: list[MismatchError] = []
        starts = function.instructions if function.opaque else function.entries | function.resumes
        # Each is a place in the plan, the new code's address, and whether the edge is a fixed one.
        self._waiting = [(self._root, address, address, True) for address in sorted(starts)]
        seen = set()
        while self._waiting:
            state = self._waiting.pop()
            if state not in seen:
                seen.add(state)
                try:
                    self._step(*state)
                except MismatchError as mismatch:
                    self.mismatches.append(mismatch)
                    self._resume_after(state[0], state[1])

    def _resume_after(self, scope: _Scope, address: int) -> None:
        """Carry on in the original code, to find the other sites that a back end missed."""
        instruction = scope.function.instructions.get(address)
        if scope is self._root and instruction and self._is_unchanged(instruction):
            successors = scope.function.successors(instruction)
            self._waiting += [(scope, after, after, False) for after in successors]

    def _is_unchanged(self, instruction: Instruction) -> bool:
        return self._bytes.startswith(
            instruction.data, instruction.address - self._root.function.start
        )

    def _step(self, scope: _Scope, address: int, pc: int, is_fixed: bool) -> None:
        function = scope.function
        instruction, edit = function.instructions.get(address), scope.edits.get(address)
        if instruction is None:
            self._leave(pc, address)
            return
        if edit is None and scope is self._root:
            stays = not function.can_move(instruction)
            if stays and pc != address:
                self._current = _Place(scope, address)
                pc = self._leave(pc, address)
            if pc == address and self._is_unchanged(instruction):
                is_fixed = stays or instruction.flow is Flow.COMPUTED_JUMP
                self._waiting += [(scope, a, a, is_fixed) for a in function.successors(instruction)]
                return
            if stays:
                raise MismatchError(address, "an instruction that must stay was changed")
        self._current, self._is_edited = _Place(scope, address), False
        edit = edit or Edit(instruction)
        pc = self._match_ops((edit.arrival if is_fixed else ()) + edit.before, instruction, pc)
        self._match_instruction(scope, edit, pc)

    def _match_instruction(self, scope: _Scope, edit: Edit, pc: int) -> None:
        instruction, onward = edit.instruction, _Place(scope, edit.instruction.end)
        if edit.inline is not None:
            resume = scope.resume
            if instruction.flow is Flow.CALL:
                pc, resume = self._match_text([f"lea rsp, {stack_slot(-8)}"], pc), onward
            helper, call = edit.inline.function, scope.call or instruction.address
            inner = _Scope(helper, edit.inline.edits, call, resume)
            onward = _Place(self._inlined.setdefault(self._current, inner), helper.start)
        elif instruction.flow is Flow.CALL:
            self._leave(pc, instruction.address)
            return
        elif instruction.flow is Flow.RETURN and scope.resume is not None:
            pc, onward = self._match_text([f"lea rsp, {stack_slot(8)}"], pc), scope.resume
        elif edit.body is not None:
            pc = self._match_ops(edit.body, instruction, pc)
        elif instruction.target is not None:
            taken = pc
            if instruction.flow is Flow.BRANCH:
                line = self._next_line(pc)
                if line.mnemonic != original_line(instruction).mnemonic or line.target is None:
                    raise self._mismatch(line, original_line(instruction).text)
                self._note(line)
                taken, pc = line.target, line.address + line.size
            taken = self._match_ops(edit.taken, instruction, taken)
            self._waiting.append((scope, instruction.target, taken, False))
            if instruction.flow is not Flow.BRANCH:
                return
        elif instruction.decoded.mnemonic != Mnemonic.NOP and instruction.data != ENDBR64:
            pc = self._match_copy(instruction, pc)
            if instruction.flow is not Flow.NEXT:
                self._waiting += [
                    (scope, a, a, True) for a in scope.function.successors(instruction)
                ]
                return
        self._waiting.append((*onward, self._match_ops(edit.after, instruction, pc), False))

    def _match_copy(self, instruction: Instruction, pc: int) -> int:
        line = self._next_line(pc)
        if instruction.rip_target is not None and line.mnemonic != "(bad)":
            return self._match_text([original_line(instruction).text], line.address)
        # Capstone does not know every instruction, and equal bytes need no decoder.
        copy = relocatable(instruction.data, instruction.rip_target)
        if not self._holds(copy, line.address):
            raise self._mismatch(line, original_line(instruction).text)
        self._note(line._replace(size=len(copy.data)))
        return line.address + len(copy.data)

    def _match_ops(self, ops: Ops, instruction: Instruction, pc: int) -> int:
        self._is_edited = True
        for op in ops:
            if isinstance(op, Raw):
                pc = self._match_raw(op, pc)
            else:
                pc = self._match_text(expected_text(op, instruction), pc)
        self._is_edited = False
        return pc

    def _match_raw(self, raw: Raw, pc: int) -> int:
        for _ in range(_MAX_HOPS):
            line = self._line(pc)
            if self._holds(raw, pc):
                self._note(line._replace(size=len(raw.data)))
                return pc + len(raw.data)
            if (hop := self._hop(line)) is None:
                break
            pc = hop
        raise self._mismatch(line, f"the bytes {raw.data.hex()}")

    def _holds(self, raw: Raw, pc: int) -> bool:
        found = self._output.read(pc, len(raw.data))
        if raw.target is None:
            return found == raw.data
        field = raw.field % len(raw.data)
        aimed = pc + len(found) + int.from_bytes(found[field : field + 4], "little", signed=True)
        rest_agrees = found[:field] + found[field + 4 :] == raw.data[:field] + raw.data[field + 4 :]
        return rest_agrees and aimed == raw.target + raw.in_blob * self._blob_address

    def _match_text(self, texts: list[str], pc: int) -> int:
        lines = [self._next_line(pc)]
        for _ in texts[1:]:
            lines.append(self._line(lines[-1].address + lines[-1].size))
        for index, (line, text) in enumerate(zip(lines, texts, strict=True)):
            if text.startswith("jrcxz +"):
                text = f"jrcxz {lines[index + 1 + int(text[7:])].address % (1 << 64):#x}"
            if line.text != text:
                raise self._mismatch(line, text)
            self._note(line)
        return lines[-1].address + lines[-1].size

    def _line(self, pc: int) -> Line:
        return read_line(self._output.read(pc, _MAX_INSTRUCTION), pc)

    def _hop(self, line: Line) -> int | None:
        """Where control goes, if the line does nothing but take it there."""
        target = line.target if line.mnemonic == "jmp" else None
        if line.mnemonic == "nop":
            target = line.address + line.size
        if target is not None:
            self._note(line, is_edited=False)
        return target

    def _next_line(self, pc: int) -> Line:
        for _ in range(_MAX_HOPS):
            line = self._line(pc)
            if (hop := self._hop(line)) is None:
                break
            pc = hop
        return line

    def _leave(self, pc: int, destination: int) -> int:
        for _ in range(_MAX_HOPS):
            if pc == destination:
                return pc
            line = self._line(pc)
            if (hop := self._hop(line)) is None:
                break
            pc = hop
        raise self._mismatch(line, f"a jump to {destination:#x}")

    def _note(self, line: Line, *, is_edited: bool = True) -> None:
        scope, address = self._current
        placed = Placed(line, address, scope.call, is_edited and self._is_edited)
        self.placed.setdefault(line.address, placed)

    def _mismatch(self, line: Line, expected: str) -> MismatchError:
        scope, address = self._current
        problem = f"{line.address:#x} holds `{line.text}` where the plan has `{expected}`"
        return MismatchError(scope.call or address, problem)
