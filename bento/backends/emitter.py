"""Turns moved instructions and their edits into code for the assembler."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from iced_x86 import Mnemonic

from bento.backends.assembler import Item, Jump, Label
from bento.backends.encoding import encode, move_stack, relocatable
from bento.flow import Flow, Function, Instruction
from bento.flow.instructions import ENDBR64
from bento.plan import Edit, FunctionPlan
from bento.plan.edits import Ops


class _Scope(NamedTuple):
    """The function itself, or one inlined copy of a helper."""

    calls: tuple[int, ...]
    function: Function
    edits: dict[int, Edit]
    moved: Collection[int]
    resume: Label | int | None = None

    def place_of(self, address: int) -> Label | int:
        return Label((*self.calls, address)) if address in self.moved else address


def entry_label(address: int) -> Label:
    """Where control that comes to the original `address` continues."""
    return Label(("entry", address))


def emit(plan: FunctionPlan, moved: Iterable[int]) -> list[Item]:
    emitter, addresses = _Emitter(), sorted(moved)
    emitter.emit_scope(_Scope((), plan.function, plan.edits, set(addresses)), addresses)
    return emitter.items + emitter.stubs


class _Emitter:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.stubs: list[Item] = []

    def emit_scope(self, scope: _Scope, addresses: list[int]) -> None:
        previous_end = None
        for address in addresses:
            instruction = scope.function.instructions[address]
            edit = scope.edits.get(address) or Edit(instruction)
            label = Label((*scope.calls, address))
            if not scope.calls:
                arrival: list[Item] = [entry_label(address), *_code(edit.arrival, instruction)]
                if edit.arrival and previous_end == address:
                    self.stubs += [*arrival, Jump(label)]
                else:
                    self.items += arrival
            self.items += [label, *_code(edit.before, instruction)]
            self._emit_instruction(scope, edit)
            previous_end = instruction.end

    def _emit_instruction(self, scope: _Scope, edit: Edit) -> None:
        instruction, items = edit.instruction, self.items
        after, taken = _code(edit.after, instruction), _code(edit.taken, instruction)
        if edit.inline is not None:
            inline, resume = edit.inline, scope.resume
            if instruction.flow is Flow.CALL:
                # The helper's frame keeps its layout; the return address is just not written.
                items.append(move_stack(-8))
                resume = scope.place_of(instruction.end)
            calls = (*scope.calls, instruction.address)
            inner = _Scope(calls, inline.function, inline.edits, set(inline.addresses), resume)
            items += after
            self.emit_scope(inner, inline.addresses)
        elif instruction.flow is Flow.CALL:
            # Only a helper's call to abort gets here, and the original makes it.
            items.append(Jump(instruction.address))
        elif instruction.flow is Flow.RETURN and scope.resume is not None:
            items += [move_stack(8), *after, Jump(scope.resume)]
        elif instruction.target is not None and instruction.flow is Flow.JUMP:
            items += [*taken, Jump(scope.place_of(instruction.target))]
        elif instruction.target is not None:
            self._emit_branch(scope, instruction, scope.place_of(instruction.target), taken)
            items += [*after, Jump(scope.place_of(instruction.end))]
        else:
            if edit.body is not None:
                items += _code(edit.body, instruction)
            elif instruction.decoded.mnemonic != Mnemonic.NOP and instruction.data != ENDBR64:
                items.append(relocatable(instruction.data, instruction.rip_target))
            if instruction.flow is Flow.NEXT:
                items += [*after, Jump(scope.place_of(instruction.end))]

    def _emit_branch(
        self, scope: _Scope, branch: Instruction, target: Label | int, taken: list[Item]
    ) -> None:
        stub = Label(("taken", *scope.calls, branch.address))
        if not branch.decoded.is_jcc_short_or_near:
            # jrcxz and loop have no long form, so they hop to a jump that has.
            past = Label(("past", *scope.calls, branch.address))
            self.items += [
                Jump(stub, branch.data[:-1]),
                Jump(past),
                stub,
                *taken,
                Jump(target),
                past,
            ]
            return
        condition = branch.data[-2 if branch.decoded.is_jcc_short else -5] & 15
        if taken:
            self.stubs += [stub, *taken, Jump(target)]
        self.items.append(Jump(stub if taken else target, bytes([0x70 | condition])))


def _code(ops: Ops, instruction: Instruction) -> list[Item]:
    return [raw for op in ops for raw in encode(op, instruction)]
