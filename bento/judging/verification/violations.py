"""Breaches in the user's terms: the sites, and the crash state that became possible."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bento.judging.findings.places import Place, Places, describe
from bento.judging.findings.sites import name_memory
from bento.judging.verification.guarantees import Breach
from bento.judging.verification.history import Flush, SeenWrite, Store
from bento.judging.verification.replay import PUBLISHING
from bento.running.events import Event, Kind, Trace

Where = tuple[Place, Place | None]


@dataclass
class Violation:
    kind: str
    message: str
    crash_state: str | None = None
    sites: dict[str, Where] = field(default_factory=dict)
    """By role. The first is the site to look at."""
    count: int = 1

    def site_lines(self) -> list[str]:
        return [f"{role}: {describe(*where)}" for role, where in self.sites.items()]

    def to_json(self) -> dict[str, Any]:
        sites = [
            {"role": role, **place.to_json(), "caller": caller.to_json() if caller else None}
            for role, (place, caller) in self.sites.items()
        ]
        return {
            "kind": self.kind,
            "message": self.message,
            "crash_state": self.crash_state,
            "count": self.count,
            "site": sites[0] if sites else None,
            "sites": sites,
        }


def explain(breaches: Sequence[Breach], old: Trace, new: Trace) -> list[Violation]:
    """One violation for each fault in the code, however often it was executed."""
    roles = [_roles(breach) for breach in breaches]
    places = {
        is_old: Places(trace, {e.site for each in roles for _, o, e in each if o == is_old})
        for is_old, trace in ((True, old), (False, new))
    }
    found: dict[object, Violation] = {}
    for breach, each in zip(breaches, roles, strict=True):
        sites = {role: places[is_old].of(event.site) for role, is_old, event in each if event.site}
        key = breach.kind, next(iter(sites.values()), None)
        if key in found:
            found[key].count += 1
        else:
            found[key] = Violation(breach.kind, *_wording(breach, old, new), sites)
    return list(found.values())


def _roles(breach: Breach) -> list[tuple[str, bool, Event]]:
    """(role, whether it is from the original's trace, event), the most telling first."""
    old, new, trigger = breach.old, breach.new, breach.trigger
    events: list[tuple[str, bool, Event | None]]
    if breach.kind == "different-store":
        events = [
            ("store", False, new.event if new else None),
            ("original store", True, old.event if old else None),
        ]
    elif breach.kind == "missing-leading-fence":
        events = [("flush", False, new.event if new else None), ("older store", False, trigger)]
    else:
        was_flushed = new is not None and breach.kind != "missing-flush"
        events = [
            ("flush", False, new.flush if new and was_flushed else None),
            ("original flush", True, old.flush if old and not was_flushed else None),
            ("original fence", True, old.fence if old and old.fence is not old.flush else None),
            ("store", False, new.event if isinstance(new, Store) else None),
            ("store", True, old.helps if isinstance(old, Flush) else None),
            ("too early", False, trigger),
        ]
    return [(role, is_old, event) for role, is_old, event in events if event]


def _wording(breach: Breach, old_trace: Trace, new_trace: Trace) -> tuple[str, str | None]:
    old, new = breach.old, breach.new
    lost = _target(old_trace, old) if old else _target(new_trace, new) if new else ""
    if breach.kind == "different-store":
        first, second = (
            f"stores {write.data.hex(' ')}" if isinstance(write, Store) else "makes no such store"
            for write in (old, new)
        )
        return f"at {lost}, the first run {first}, and the second {second}", None
    assert breach.trigger is not None
    moment, effect = _moment(new_trace, breach.trigger)
    if breach.kind == "missing-leading-fence":
        return (
            f"no fence keeps the flush of {lost} behind {moment}, as in the original; "
            "with one thread that is harmless: say --assume single-threaded",
            f"another thread misses {moment} and writes to {lost}, and that write is lost "
            "although what follows the flush persists",
        )
    cause = {
        "missing-flush": "it is not flushed in time; the flush is gone, late, or of the wrong line",
        "missing-fence": "it is flushed, but its own fence is gone or comes too late",
        "early-acknowledgement": "its fence comes after that",
    }.get(breach.kind)
    if cause is None:
        message = f"the store to {lost} had to persist before {moment}, and now need not"
    else:
        message = f"the original made {lost} durable before {moment}; now {cause}"
    return message, f"{effect}, but the store to {lost} is lost"


def _target(trace: Trace, write: SeenWrite) -> str:
    offset = write.offset if isinstance(write, Store) else write.event.offset
    return name_memory(trace, write.event.mapping, offset)


def _moment(trace: Trace, event: Event) -> tuple[str, str]:
    """A point in the run, and what a crash just after it can leave."""
    if event.kind in (Kind.STORE, Kind.VISIBLE_STORE):
        store = f"the store to {name_memory(trace, event.mapping, event.offset)}"
        durable = event.kind == Kind.STORE
        return store, f"{store} {'has persisted' if durable else 'has been seen'}"
    if event.kind != Kind.SYSCALL:
        edge = f"the redirected call's {'entry' if event.kind == Kind.CALL_ENTER else 'return'}"
        return edge, f"the program is past {edge}"
    if event == Event(Kind.SYSCALL):
        return "the exit", "the program has finished"
    name = PUBLISHING.get(event.offset)
    call = f"the {name} system call" if name else f"system call {event.offset}"
    return call, f"{call} has taken effect"
