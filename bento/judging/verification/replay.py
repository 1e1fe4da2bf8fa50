"""From a trace to the history of each thread."""

from collections import defaultdict
from collections.abc import Callable

from bento.judging.verification.addresses import AddressSpace, Name
from bento.judging.verification.clearing import Zeroing
from bento.judging.verification.history import History, line_of
from bento.running.events import FENCES, FLUSHES, Event, Flag, Kind, Trace
from bento.running.syscalls import Trait, calls_with
from bento.support.assumptions import (
    PERSISTENT_CACHES,
    SINGLE_THREADED,
    Assumptions,
)

# The system calls that publish something. They are matched one to one between the runs.
PUBLISHING = calls_with(Trait.PUBLISHES)
# Those whose number depends on the file's layout or on scheduling, and that publish no data.
_INCIDENTAL = calls_with(Trait.INCIDENTAL)


def is_locked(event: Event) -> bool:
    return event.kind == Kind.LOCKED or bool(event.flags & Flag.LOCKED.value)


def flushed_lines(trace: Trace, space: AddressSpace) -> set[Name]:
    """The private memory that a run persists. Under `--pm all`, the rest is ordinary memory."""
    private = {n for n, memory in enumerate(trace.mappings) if memory.pm and not memory.shared}
    return {
        line_of(space.locate(event.mapping, event.offset))
        for event in (trace.events() if private else ())
        if event.mapping in private and (event.kind in FLUSHES or event.flags & Flag.NON_TEMPORAL)
    }


def replay(
    trace: Trace,
    space: AddressSpace,
    emulated_pm: set[Name],
    cleared: dict[Name, int],
    assumed: Assumptions,
    lock_is_fence: Callable[[Event], bool],
) -> list[History]:
    """The threads, in order of creation."""
    histories = [History(PERSISTENT_CACHES in assumed) for _ in trace.threads]
    zeroing = Zeroing()
    unflushed: dict[Name, dict[int, Event]] = defaultdict(dict)

    def pm_place(event: Event) -> Name | None:
        memory = trace.mappings[event.mapping]
        place = space.locate(event.mapping, event.offset) if memory.pm else None
        if place is None or memory.shared:
            return place
        last = (place[0], place[1] + max(event.size, 1) - 1)
        return place if emulated_pm & {line_of(place), line_of(last)} else None

    for event in trace.events():
        history, kind = histories[event.thread], event.kind
        if kind in FENCES or (is_locked(event) and lock_is_fence(event)):
            history.fence(event)
        if kind in FLUSHES and (place := pm_place(event)):
            line = line_of(place)
            writers = unflushed.pop(line, {})
            if own := writers.pop(event.thread, None):
                unflushed[line][event.thread] = own  # Until its fence, others may still help.
            helped = (store for n, store in writers.items() if histories[n].is_pending(line))
            history.flush(event, line, next(helped, None))
        elif kind == Kind.STORE and (place := pm_place(event)):
            history.store(event, place, zeroing.followed(event, place, cleared))
            unflushed[line_of(place)][event.thread] = event
        elif kind in (Kind.STORE, Kind.VISIBLE_STORE) and SINGLE_THREADED not in assumed:
            history.see(event)
        elif kind == Kind.SYSCALL and event.offset not in _INCIDENTAL:
            history.see(event)
            if event.offset in PUBLISHING:
                history.point(PUBLISHING[event.offset], event)
        elif kind == Kind.MSYNC:
            history.sync(event, space.locate(event.mapping, event.offset))
        elif kind == Kind.UNWATCHED:
            history.lose_sight()
        elif kind == Kind.CALL_ENTER:
            history.enter(event)
        elif kind == Kind.CALL_RETURN:
            history.leave(event)
    for history in histories:
        history.finish()
    return histories
