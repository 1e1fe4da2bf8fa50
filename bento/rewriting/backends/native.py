"""The native back end: a jump at each detour, and one added segment for the new code."""

from collections.abc import Hashable
from pathlib import Path

from bento.binary import routines, startup
from bento.binary.elf import Record, abi
from bento.binary.flow import Program
from bento.rewriting.backends.assembler import (
    Fixed,
    Item,
    Jump,
    Raw,
    Word,
    assemble,
    jump,
)
from bento.rewriting.backends.emitter import Addresses
from bento.rewriting.backends.gates import DATA_FIELDS, function_code
from bento.rewriting.backends.placed import FUNCTION_ALIGNMENT, Placed, Written
from bento.rewriting.output import Added, Piece, find_room, write_output
from bento.rewriting.plan import FunctionPlan, Version


class NativeBackend:
    has_gates = True

    def __init__(self, program: Program, search_path: str | None = None) -> None:
        self.search_path = search_path
        self._image = program.image
        self._addresses = Addresses.IMMEDIATE if program.has_low_addresses else Addresses.WORD

    def write(
        self,
        plans: list[FunctionPlan],
        record: Record,
        path: Path,
        in_place: dict[int, bytes] | None = None,
    ) -> Written:
        """`in_place` gives further bytes to write over the original's."""
        written, added, detours = self._lay_out(plans)
        written.describe_in(record)
        warnings = write_output(self._image, path, (in_place or {}) | detours, added, record)
        return written._replace(warnings=warnings)

    def _lay_out(self, plans: list[FunctionPlan]) -> tuple[Written, Added | None, dict[int, bytes]]:
        if not plans and self.search_path is None:
            return Written([]), None, {}
        emitted = {plan: function_code(plan, self._addresses, has_gates=True) for plan in plans}
        targets = {
            item.target: None
            for items, _ in emitted.values()
            for item in items
            if isinstance(item, Raw | Jump) and isinstance(item.target, Word | Fixed)
        }
        words = [target for target in targets if isinstance(target, Word)]
        room = find_room(self._image, len(words))
        symbols: dict[Hashable, int] = {
            **{Fixed(name): room.data_address + at for name, at in DATA_FIELDS.items()},
            **{Fixed(name): room.code_address + at for name, at in routines.OFFSETS.items()},
            **{word: room.data_address + startup.WORDS + 8 * n for n, word in enumerate(words)},
        }
        pieces, placed, detours, address = [], [], dict[int, bytes](), room.code_address
        if any(Fixed(name) in targets for name in routines.OFFSETS):
            pieces.append(Piece("routines", address, routines.CODE, []))
            address += len(routines.CODE)
        diverted = {d.address: d.jumps[0] for plan in plans for d in plan.detours if d.jumps}
        for plan, (items, entrances) in emitted.items():
            address = abi.round_up(address, FUNCTION_ALIGNMENT)
            code, labels, origins = assemble(_by_way_of(items, diverted, plan), address, symbols)
            gates = {detour: labels[entrances[detour.address]] for detour in plan.detours}
            detours |= {at: jump(at, gate) for each, gate in gates.items() for at in each.places}
            is_pad = plan.function.landing_pads.__contains__
            pads = {
                d.address: at for d, at in gates.items() if not d.displaced and is_pad(d.address)
            }
            pieces.append(Piece(plan.function.name, address, code, origins, pads))
            placed.append(Placed(plan, pieces[-1]))
            address += len(code)
        asks_kernel = any(Version.PERSISTENT_CACHES in r.copies for p in plans for r in p.routes)
        added = Added(room, pieces, [word.address for word in words], asks_kernel, self.search_path)
        return Written(placed), added, detours


def _by_way_of(items: list[Item], diverted: dict[int, int], plan: FunctionPlan) -> list[Item]:
    """A copy that leaves for another part takes the original's jump, which leads to its copy."""
    return [
        item._replace(target=diverted[item.target])
        if isinstance(item, Jump)
        and isinstance(item.target, int)
        and item.target in diverted
        and item.target not in plan.function
        else item
        for item in items
    ]
