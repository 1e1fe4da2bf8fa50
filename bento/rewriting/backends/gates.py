"""A function's whole new code: a gate for each detour, which picks a version, and the copies."""

from bento.binary import startup
from bento.binary.flow import Flow
from bento.binary.flow.instructions import ENDBR64
from bento.rewriting.backends.assembler import Fixed, Item, Jump, Label, Raw
from bento.rewriting.backends.emitter import Addresses, Emitter
from bento.rewriting.backends.encoding import (
    EQUAL,
    NOT_EQUAL,
    RETURN,
    branch,
    move_stack,
    relocated,
)
from bento.rewriting.output import Origin
from bento.rewriting.plan import Detour, EntryRoute, FunctionPlan, Version

DATA_FIELDS = {"cpu": startup.CPU, "caches": startup.CACHES, "vectors": startup.VECTORS}
_COMPARE_BYTE, _COMPARE_WORD = b"\x80\x3d\0\0\0\0", b"\x83\x3d\0\0\0\0"
# Each version's test, and the conditions under which it is chosen and is not.
_TESTS = {
    Version.PERSISTENT_CACHES: (Raw(_COMPARE_WORD + b"\x01", Fixed("caches"), 2), EQUAL, NOT_EQUAL),
    Version.AMD: (Raw(_COMPARE_BYTE + b"\x02", Fixed("cpu"), 2), EQUAL, NOT_EQUAL),
    Version.DEFAULT: (Raw(_COMPARE_BYTE + b"\x00", Fixed("cpu"), 2), NOT_EQUAL, EQUAL),
}
_ENTER_DEEP = Raw(b"\xf0\x83\x05\0\0\0\0\x02", Fixed("caches"), 3)  # lock add dword [...], 2
_LEAVE_DEEP = Raw(b"\xf0\x83\x2d\0\0\0\0\x02", Fixed("caches"), 3)
_CALL_PAST_RETURN = b"\xe8\x0e\0\0\0"


def function_code(
    plan: FunctionPlan, addresses: Addresses, has_gates: bool
) -> tuple[list[Item], dict[int, Label]]:
    """Returns the code, and the label that each detour leads to."""
    items: list[Item] = []
    entrances: dict[int, Label] = {}
    for route in plan.routes:
        code, entries = _copies(route, addresses)
        if not has_gates:
            items += code
            entrances |= entries[Version.DEFAULT]
            continue
        later: list[Item] = []
        for detour in route.detours:
            head, rest = _gate(detour, route, entries)
            if plan.is_deep_flush:
                head = _deep_flush(detour) + head
            if not detour.displaced and plan.function.instructions[detour.address].data == ENDBR64:
                head = [head[0], Raw(ENDBR64), *head]
            entrances[detour.address] = Label()
            # The first gate runs straight into the first copy.
            (items if detour is route.detours[0] else later).extend(
                [entrances[detour.address], *head]
            )
            later += rest
        items += code + later
    return items, entrances


def _copies(
    route: EntryRoute, addresses: Addresses
) -> tuple[list[Item], dict[Version, dict[int, Label]]]:
    items: list[Item] = []
    entries = {}
    for version in Version:
        copy = route.copies.get(version)
        if isinstance(copy, bytes):
            (detour,), label = route.detours, Label()
            items += [label, Origin(detour.address, role="replaced"), Raw(copy + RETURN)]
            entries[version] = {detour.address: label}
        elif copy is not None:
            emitter = Emitter(copy, addresses)
            items += emitter.emit()
            entries[version] = emitter.entries
    return items, entries


def _gate(
    detour: Detour, route: EntryRoute, entries: dict[Version, dict[int, Label]]
) -> tuple[list[Item], list[Item]]:
    """The first test, and the rest: the other tests and the way on through the original."""
    origin, otherwise, original = Origin(detour.address, role="gate"), Label(), Label()
    head: list[Item] = [origin, Jump(otherwise)]
    rest: list[Item] = [otherwise, origin]
    for number, version in enumerate(v for v in _TESTS if v in route.copies):
        test, chosen, not_chosen = _TESTS[version]
        target = entries[version][detour.address] if version in entries else original
        if number == 0:
            head = [origin, test, Jump(otherwise, not_chosen), Jump(target)]
        else:
            rest += [test, Jump(target, chosen)]
    rest.append(original)
    if Version.WITHOUT_CLWB in entries:
        return head, [*rest, Jump(entries[Version.WITHOUT_CLWB][detour.address])]
    if not detour.displaced:
        return head, [*rest, Jump(detour.address)]
    for instruction in detour.displaced:
        rest.append(Origin(instruction.address, role="gate"))
        if instruction.flow is Flow.BRANCH and instruction.target is not None:
            rest += branch(instruction, instruction.target)
        else:
            rest.append(relocated(instruction))
    if instruction.flow in (Flow.NEXT, Flow.BRANCH, Flow.CALL):
        rest += [Origin(instruction.end, role="jump"), Jump(instruction.end)]
    return head, rest


def _deep_flush(detour: Detour) -> list[Item]:
    """While the count is raised, no gate in the file picks the version without flushes."""
    origin = Origin(detour.address, role="deep")
    return [
        *(origin, _ENTER_DEEP, move_stack(-8)),
        *(origin._replace(stack=8), Raw(_CALL_PAST_RETURN), move_stack(8)),
        *(origin, _LEAVE_DEEP, Raw(RETURN)),
    ]
