"""Turns moved instructions and their edits into code for the assembler."""

from collections.abc import Collection, Iterable
from itertools import zip_longest
from typing import NamedTuple

from iced_x86 import Mnemonic

from bento.binary.facts.semantics import semantics_of
from bento.binary.flow import Flow, Function, Instruction
from bento.binary.flow.instructions import ENDBR64, NEXT
from bento.rewriting.backends.assembler import Item, Jump, Label, Origin
from bento.rewriting.backends.encoding import encode, move_stack, relocatable
from bento.rewriting.plan import Edit, FunctionPlan, Inline
from bento.rewriting.plan.edits import Ops
from bento.rewriting.rules.ops import Raw

_CALLEE_SAVED = {3, 4, 5, 12, 13, 14, 15}


class _Scope(NamedTuple):
    """The function itself, or one inlined copy of a helper."""

    calls: tuple[int, ...]
    function: Function
    edits: dict[int, Edit]
    moved: Collection[int]
    resume: Label | int | None = None
    caller: Origin | None = None  # what the whole of an inlined copy stands for

    def origin_of(self, address: int) -> Origin:
        return self.caller or Origin(address)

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
        for address, following in zip_longest(addresses, addresses[1:]):
            instruction = scope.function.instructions[address]
            label = Label((*scope.calls, address))
            origin = scope.origin_of(address)
            self.items.append(origin)
            is_plain = instruction.flow is NEXT and address not in scope.edits
            if is_plain and following == instruction.end and not _does_nothing(instruction):
                self.items += [label] if scope.calls else [entry_label(address), label]
                self.items.append(relocatable(instruction.data, instruction.rip_target))
                previous_end = following
                continue
            edit = scope.edits.get(address) or Edit(instruction)
            if not scope.calls:
                arrival = [origin, entry_label(address), *_code(edit.arrival, instruction, origin)]
                if edit.arrival and previous_end == address:
                    self.stubs += [*arrival, Jump(label)]
                else:
                    self.items += arrival
            self.items += [label, *_code(edit.before, instruction, origin)]
            self._emit_instruction(scope, edit)
            previous_end = instruction.end

    def _emit_instruction(self, scope: _Scope, edit: Edit) -> None:
        instruction, items = edit.instruction, self.items
        origin = scope.origin_of(instruction.address)
        after = _code(edit.after, instruction, scope.origin_of(instruction.end))
        taken = _code(edit.taken, instruction, origin)
        if edit.inline is not None:
            inline, resume = edit.inline, scope.resume
            if instruction.flow is Flow.CALL:
                # The helper's frame keeps its layout; the return address is just not written.
                items.append(move_stack(-8))
                resume = scope.place_of(instruction.end)
                origin = origin._replace(stack=origin.stack + 8)
            origin = origin if _has_no_frame(inline) else Origin(None)
            calls = (*scope.calls, instruction.address)
            inner = _Scope(
                calls, inline.function, inline.edits, set(inline.addresses), resume, origin
            )
            items += _code(edit.after, instruction, origin)
            self.emit_scope(inner, inline.addresses)
        elif instruction.flow is Flow.CALL:
            # Only a helper's call to abort gets here, and the original makes it.
            items.append(Jump(instruction.address))
        elif instruction.flow is Flow.RETURN and scope.resume is not None:
            after = _code(edit.after, instruction, origin._replace(stack=origin.stack - 8))
            items += [move_stack(8), *after, Jump(scope.resume)]
        elif instruction.target is not None and instruction.flow is Flow.JUMP:
            items += [*taken, Jump(scope.place_of(instruction.target))]
        elif instruction.target is not None:
            self._emit_branch(scope, instruction, scope.place_of(instruction.target), taken)
            items += [*after, Jump(scope.place_of(instruction.end))]
        else:
            if edit.body is not None:
                items += _code(edit.body, instruction, origin)
            elif not _does_nothing(instruction):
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
        has_code = any(isinstance(item, Raw) for item in taken)
        if has_code:
            self.stubs += [stub, *taken, Jump(target)]
        self.items.append(Jump(stub if has_code else target, bytes([0x70 | condition])))


def _does_nothing(instruction: Instruction) -> bool:
    return instruction.decoded.mnemonic == Mnemonic.NOP or instruction.data == ENDBR64


def _code(ops: Ops, instruction: Instruction, origin: Origin) -> list[Item]:
    if any(isinstance(op, Raw) for op in ops):
        return [Origin(None), *(raw for op in ops for raw in encode(op, instruction)), origin]
    return [origin, *(raw for op in ops for raw in encode(op, instruction))]


def _has_no_frame(inline: Inline) -> bool:
    """Whether the caller's registers are intact throughout, so that its unwind entry applies."""
    return all(
        _CALLEE_SAVED.isdisjoint(semantics_of(instruction.data).written)
        for instruction in map(inline.function.instructions.__getitem__, inline.addresses)
        if instruction.flow is Flow.NEXT
    )
