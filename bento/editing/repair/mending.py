"""From the causes of ordering bugs to the flushes and fences that mend them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from iced_x86 import MemorySizeExt, OpKind

from bento.binary.elf import Record
from bento.binary.facts.calls import Calls
from bento.binary.flow import Flow, Instruction, Program
from bento.binary.flow.instructions import full_register, writes_register
from bento.editing.edits import Edit
from bento.judging.crash import Cause, Diagnoser, Race, Recording
from bento.judging.model import Route
from bento.rewriting.rules.ops import Clwb, FlushedCopy, FlushedString, Op, Sfence
from bento.running.events import LINE, Kind

_SIZED_WRITERS = ("memcpy", "memmove", "memset", "strncpy")

# A store's instruction, and a distance from its operand.
Flush = tuple[int, int]


class UnmendableError(Exception):
    """Says why no flush in this file can mend a bug."""


@dataclass
class Repairs:
    """Addresses are the original's."""

    flushes: set[Flush] = field(default_factory=set)
    copies: dict[int, str] = field(
        default_factory=dict
    )  # calls and string stores, with their names
    fences_before: set[int] = field(default_factory=set)
    fences_after: set[int] = field(default_factory=set)

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))

    def __or__(self, other: "Repairs") -> "Repairs":
        return Repairs(**{name: own | getattr(other, name) for name, own in vars(self).items()})

    def edits(self, program: Program) -> Iterator[Edit]:
        flushed = {address for address, _ in self.flushes}
        for address in sorted({*flushed, *self.copies, *self.fences_before, *self.fences_after}):
            store = instruction_at(program, address)
            after: list[Op] = [
                Clwb(store, offset) for at, offset in sorted(self.flushes) if at == address
            ]
            copy: Op | None = None
            if address in self.copies:
                copy = (
                    FlushedCopy("strcpy" in self.copies[address])
                    if store.flow is Flow.CALL
                    else FlushedString()
                )
            fence = (Sfence(),)
            before, last = (
                fence * (address in self.fences_before),
                fence * (address in self.fences_after),
            )
            yield Edit(store, before, copy is not None, copy, (*after, *last))


def _writes_range(instruction: Instruction) -> bool:
    return instruction.flow is Flow.CALL or instruction.decoded.is_string_instruction


def instruction_at(program: Program, address: int) -> Instruction:
    """The one that holds this byte."""
    function = program.function_at(address)
    for start in range(address, address - 15, -1) if function else ():
        if function and (found := function.instructions.get(start)) and found.end > address:
            return found
    raise UnmendableError("no known path reaches its code")


class Mender:
    """`record` is that of the build which was recorded, if that is a repaired one."""

    def __init__(
        self,
        program: Program,
        diagnoser: Diagnoser,
        recording: Recording,
        module: int,
        record: Record | None,
    ) -> None:
        self._program, self._recording, self._module, self._record = (
            program,
            recording,
            module,
            record,
        )
        self._diagnoser = diagnoser
        self._calls = Calls(program, can_move=True)

    def mend(self, cause: Cause, repairs: Repairs) -> None:
        """Flushes follow their stores, so that they overlap, and one fence waits for them all."""
        writes, size = self._recording.writes, len(repairs)
        for is_last_resort in (False, True):
            for race in cause.races:
                later = None if is_last_resort else self._overtaker(race)
                if (
                    race.flush_site or writes[race.late].route == Route.NON_TEMPORAL
                ) and not is_last_resort:
                    flushing = {
                        self._instruction(race.flush_site or writes[race.late].site).address
                    }
                else:
                    flushing = self._flush(
                        set(writes.site[self._diagnoser.record_of(race)].tolist()), repairs
                    )
                    if race.is_fenced and not is_last_resort:
                        continue
                if later is None:
                    repairs.fences_after |= flushing
                else:
                    repairs.fences_before.add(later)
            if len(repairs) > size:
                return
        raise UnmendableError("it still fails with a flush and a fence straight after the store")

    def _overtaker(self, race: Race) -> int | None:
        """Where a fence can wait until, if that is in this file and on the store's own thread."""
        writes = self._recording.writes
        if (
            race.overtaker is None
            or not race.is_in_one_operation
            or writes[race.overtaker].thread != writes[race.late].thread
        ):
            return None
        try:
            later, store = (self._instruction(writes[n].site) for n in (race.overtaker, race.late))
        except UnmendableError:
            return None
        return None if later is store and store.flow is Flow.CALL else later.address

    def _instruction(self, index: int) -> Instruction:
        """The store itself, or the file's innermost call that led to it."""
        site = self._recording.trace.sites[index]
        frames = [(site.module, site.address), *((module, at - 1) for module, at in site.callers)]
        address = next((at for module, at in frames if module == self._module), None)
        if address is None:
            library = self._recording.trace.modules[site.module].path
            raise UnmendableError(f"the store is in {library}, and this file does not call it")
        return instruction_at(
            self._program, self._record.origin_of(address) if self._record else address
        )

    def _flush(self, sites: set[int], repairs: Repairs) -> set[int]:
        """Returns the instructions that a flush now follows."""
        instructions = {site: self._instruction(site) for site in sites}
        stores = {site: each for site, each in instructions.items() if not _writes_range(each)}
        copies = {
            each.address: self._callee(each)
            for each in instructions.values()
            if _writes_range(each)
        }
        flushes = self._fewest(stores)
        repairs.copies |= copies
        repairs.flushes |= flushes
        return {address for address, _ in flushes} | copies.keys()

    def _callee(self, call: Instruction) -> str:
        if call.decoded.is_string_instruction:
            return "copy"
        name = self._calls.imported(call) or "a function"
        if name.removeprefix("__").removesuffix("_chk") not in (*_SIZED_WRITERS, "strcpy"):
            raise UnmendableError(
                f"the store is inside {name}, and bento cannot tell what that writes"
            )
        return name

    def _fewest(self, stores: dict[int, Instruction]) -> set[Flush]:
        """Drops each flush whose line, every time in this run, a later one covers as well.

        Only the stores of one unbroken run of these instructions help each other.
        """
        offsets = {each.address: self._offsets(each) for each in stores.values()}
        needs: set[frozenset[Flush]] = set()
        run: list[tuple[Flush, object]] = []

        def close_run() -> None:
            for flush, line in run:
                later = run[[each[0] for each, _ in run].index(flush[0]) :]
                needs.add(frozenset(each for each, other in later if other == line))
            run.clear()

        for event in self._recording.trace.events() if stores else ():
            store = stores.get(event.site) if event.kind == Kind.STORE else None
            if store is None or any(flush[0] == store.address for flush, _ in run):
                close_run()
            if store is not None:
                lines = {at: (event.offset + at) // LINE for at in offsets[store.address]}
                run.extend(
                    (
                        ((store.address, at), (event.mapping, event.thread, line))
                        for at, line in lines.items()
                    )
                )
        close_run()
        chosen = {flush for need in needs for flush in need}
        for flush in sorted(chosen):
            if all(need & (chosen - {flush}) for need in needs):
                chosen.remove(flush)
        return chosen

    def _offsets(self, store: Instruction) -> list[int]:
        """From the operand, as it is once the store has run, to the bytes that need a flush."""
        decoded = store.decoded
        size = MemorySizeExt.size(decoded.memory_size)
        operand = map(full_register, filter(None, (decoded.memory_base, decoded.memory_index)))
        has_operand = OpKind.MEMORY in map(decoded.op_kind, range(decoded.op_count))
        if (
            not has_operand
            or decoded.is_vsib
            or any(writes_register(store, each) for each in operand)
        ):
            raise UnmendableError("the store's address is gone once it has run")
        return sorted({0, max(size - 1, 0)})
