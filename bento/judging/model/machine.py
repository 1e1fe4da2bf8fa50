"""An operational Px86 machine, explored exhaustively.

Each thread has a buffer of stores, flushes and sfences, which leave it in any order that
`_must_wait` allows. A store that leaves is visible, and joins the unpersisted stores. A flush that
leaves makes its line durable. Loads run in program order, so a flush never passes an older load.
With persistent caches, a store is durable as it leaves.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from bento.judging.model.durability import Reading, Route, keeps_line_order
from bento.judging.model.notation import (
    Program,
    Statement,
    Thread,
    is_output,
    is_persistent,
    is_private,
    line_of,
    parse_program,
)
from bento.support.errors import BentoError

# The names that are not zero, sorted. Registers keep their zeros, to show that the load ran.
Values = tuple[tuple[str, int], ...]
CrashState = Values
Outcome = tuple[tuple[Values, ...], Values]

MAX_STATES = 1_000_000

ROUTES = {
    "store": Route.CACHED,
    "xchg": Route.CACHED,
    "rep": Route.STRING,
    "copy": Route.STRING,
    "nt": Route.NON_TEMPORAL,
}

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Behaviours:
    crashes: frozenset[CrashState]  # PM and output
    outcomes: frozenset[Outcome]  # each thread's registers, and shared memory, at the end


class _Core(NamedTuple):
    position: int = 0
    registers: Values = ()
    buffer: tuple[Statement, ...] = ()
    # Non-temporal stores that are visible, but that only this thread's next fence makes durable.
    draining: tuple[Statement, ...] = ()


class _Memory(NamedTuple):
    visible: Values = ()
    durable: Values = ()
    unpersisted: tuple[Statement, ...] = ()


_State = tuple[tuple[_Core, ...], _Memory]


class _Platform(NamedTuple):
    reading: Reading
    persistent_caches: bool


def crash_states(
    program: str, reading: Reading = "px86", persistent_caches: bool = False
) -> frozenset[CrashState]:
    return behaviours(parse_program(program), reading, persistent_caches).crashes


def behaviours(
    program: Program, reading: Reading = "px86", persistent_caches: bool = False
) -> Behaviours:
    platform = _Platform(reading, persistent_caches)
    start: _State = tuple(_issue(thread, _Core()) for thread in program), _Memory()
    seen, frontier = {start}, [start]
    outcomes: set[Outcome] = set()
    while frontier:
        cores, memory = frontier.pop()
        finished = True
        for number, thread in enumerate(program):
            for core, after in _steps(thread, cores[number], memory, platform):
                finished = False
                state = _replaced(cores, number, _issue(thread, core)), after
                if state not in seen:
                    seen.add(state)
                    frontier.append(state)
        if finished:
            shared = tuple(item for item in memory.visible if not is_private(item[0]))
            outcomes.add((tuple(core.registers for core in cores), shared))
        if len(seen) > MAX_STATES:
            raise BentoError(f"litmus program: more than {MAX_STATES:,} machine states")
    cuts = {(memory.durable, memory.unpersisted) for _, memory in seen}
    crashes = {state for cut in cuts for state in _after_power_cut(*cut, reading)}
    return Behaviours(frozenset(crashes), frozenset(outcomes))


def _issue(thread: Thread, core: _Core) -> _Core:
    """Run on to the next load or full fence. No other thread can tell when that happened."""
    position, registers, buffer, draining = core
    while position < len(thread):
        instruction = thread[position]
        if instruction.operation in ("load", "MF", "xchg"):
            break
        position += 1
        if instruction.operation != "if":
            buffer += (instruction,)
        elif dict(registers)[instruction.register] != instruction.value:
            position = len(thread)
    return _Core(position, registers, buffer, draining)


def _steps(
    thread: Thread, core: _Core, memory: _Memory, platform: _Platform
) -> Iterator[tuple[_Core, _Memory]]:
    position, registers, buffer, draining = core
    for index, entry in enumerate(buffer):
        if any(_must_wait(entry, older) for older in buffer[:index]):
            continue
        if entry.operation == "SF" and draining:
            continue
        drains = entry.operation == "nt" and is_persistent(entry.location)
        streamed = (entry,) if drains and not platform.persistent_caches else ()
        rest = _Core(position, registers, _without(buffer, index), draining + streamed)
        yield rest, _perform(entry, memory, platform)
    for index, store in enumerate(draining):
        word = [other.location == store.location for other in memory.unpersisted]
        rest = _Core(position, registers, buffer, _without(draining, index))
        yield rest, _persist(memory, word, platform.reading)
    if position == len(thread):
        return
    instruction = thread[position]
    if instruction.operation == "load":
        value = _load(instruction.location, buffer, memory)
        loaded = tuple(sorted({**dict(registers), instruction.register: value}.items()))
        yield _Core(position + 1, loaded, buffer, draining), memory
    elif not buffer and not draining:
        yield _Core(position + 1, registers), _perform(instruction, memory, platform)


def _must_wait(younger: Statement, older: Statement) -> bool:
    kinds = younger.operation, older.operation
    if "SF" in kinds:
        return True
    if older.operation == "WB":
        return False
    if younger.operation == "WB":
        return older.operation in ROUTES and line_of(older.location) == line_of(younger.location)
    if "FL" in kinds or "MS" in kinds:
        return True
    is_weak = "nt" in kinds or kinds == ("copy", "copy")
    return not is_weak or older.location == younger.location


def _load(location: str, buffer: tuple[Statement, ...], memory: _Memory) -> int:
    for entry in reversed(buffer):
        if entry.operation in ROUTES and entry.location == location:
            return entry.value
    return dict(memory.visible).get(location, 0)


def _perform(entry: Statement, memory: _Memory, platform: _Platform) -> _Memory:
    if entry.operation in ("SF", "MF"):
        return memory
    if entry.operation in ("FL", "WB", "MS"):
        line = [line_of(store.location) == line_of(entry.location) for store in memory.unpersisted]
        return _persist(memory, line, platform.reading)
    visible, durable, unpersisted = memory
    if is_output(entry.location) or (platform.persistent_caches and is_persistent(entry.location)):
        durable = _written(durable, entry)
    elif is_persistent(entry.location):
        # Order matters only within a line, so sorting by line merges equivalent states.
        unpersisted = tuple(sorted((*unpersisted, entry), key=lambda s: line_of(s.location)))
    return _Memory(_written(visible, entry), durable, unpersisted)


def _persists_first(older: Statement, younger: Statement, reading: Reading) -> bool:
    return older.location == younger.location or (
        line_of(older.location) == line_of(younger.location)
        and all(keeps_line_order(ROUTES[store.operation], reading) for store in (older, younger))
    )


def _persist(memory: _Memory, chosen: list[bool], reading: Reading) -> _Memory:
    """Make the chosen unpersisted stores durable, with those that must persist before them."""
    visible, durable, stores = memory
    for index in reversed(range(len(stores))):
        if chosen[index]:
            for older in range(index):
                chosen[older] |= _persists_first(stores[older], stores[index], reading)
    left = []
    for store, persists in zip(stores, chosen, strict=True):
        if persists:
            durable = _written(durable, store)
        else:
            left.append(store)
    return _Memory(visible, durable, tuple(left))


def _after_power_cut(
    durable: Values, unpersisted: tuple[Statement, ...], reading: Reading
) -> set[CrashState]:
    choices: list[tuple[Values, tuple[Statement, ...]]] = [(durable, ())]
    for store in unpersisted:
        kept = [
            (_written(values, store), lost)
            for values, lost in choices
            if not any(_persists_first(older, store, reading) for older in lost)
        ]
        choices = kept + [(values, (*lost, store)) for values, lost in choices]
    return {values for values, _ in choices}


def _written(values: Values, store: Statement) -> Values:
    updated = {**dict(values), store.location: store.value}
    return tuple(sorted(item for item in updated.items() if item[1]))


def _without(items: tuple[_Item, ...], index: int) -> tuple[_Item, ...]:
    return items[:index] + items[index + 1 :]


def _replaced(items: tuple[_Item, ...], index: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:index], item, *items[index + 1 :])
