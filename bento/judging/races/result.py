"""A race, and the result of a search for them."""

from dataclasses import dataclass, field
from typing import Any, Literal

from bento.judging.crash import Failure
from bento.judging.findings.places import CallPath, Place

Memory = Literal["coherent", "non-coherent"]


@dataclass(frozen=True)
class Race:
    kind: str
    store_path: CallPath
    load_path: CallPath  # of a second store, if `is_between_stores`
    pool: str
    offset: int  # of the word
    run: int  # in which it happened; the first, which holds nobody, is 0
    is_between_stores: bool = False
    next_action: Literal["store", "output"] | None = None  # of the reader's
    next_place: Place | None = None
    persisted_at: Place | None = None  # where the writer goes on to persist the value, if it does
    seen: Place | None = None  # the writer's later event, on memory that is not coherent
    failure: Failure | None = None
    known: bool = False  # to the baseline

    @property
    def store(self) -> Place:
        return self.store_path.accessor

    @property
    def load(self) -> Place:
        return self.load_path.accessor

    @property
    def summary(self) -> str:
        store, load = f"the store at {self.store}", f"the load at {self.load}"
        if self.kind == "unpersisted-read":
            return f"{load} reads {store} before that is durable"
        if self.kind == "shared-line":
            return f"{store} and another host's at {self.load} dirty one line, so one can be undone"
        if self.is_between_stores:
            return f"the store at {self.load} changes a stale line, and so can undo {store}"
        if self.kind == "missing-write-back":
            return f"{load} can miss {store}, which its host had not written back"
        return f"{load} can miss {store}, since the reader has not invalidated the line"

    @property
    def story(self) -> list[str]:
        """What else happened, in order."""
        if self.kind != "unpersisted-read":
            return [f"the reader had seen a later event: {self.seen}"] if self.seen else []
        acts = "gives output" if self.next_action == "output" else "makes its own store durable"
        return [
            f"the reader then {acts}, at {self.next_place}",
            f"the writer persists the value only later, at {self.persisted_at}"
            if self.persisted_at
            else "the writer does not persist the value",
        ]

    def to_json(self) -> dict[str, Any]:
        def place(each: Place | None) -> dict[str, Any] | None:
            return each.to_json() if each else None

        return {
            "kind": self.kind,
            "summary": self.summary,
            "store": place(self.store),
            "load": place(self.load),
            "store_path": list(map(place, self.store_path.places)),
            "load_path": list(map(place, self.load_path.places)),
            "between_stores": self.is_between_stores,
            "pool": self.pool,
            "offset": self.offset,
            "run": self.run,
            "next": self.next_place and {"action": self.next_action, **self.next_place.to_json()},
            "persisted_at": place(self.persisted_at),
            "seen": place(self.seen),
            "failure": self.failure and self.failure.to_json(),
            "known": self.known,
        }


@dataclass(frozen=True)
class RacesResult:
    command: list[str]
    memory: Memory
    seed: int
    pools: list[str]
    runs: int  # with holds, after the first
    loads: int  # in all runs
    pairs: int  # of source lines
    pairs_tried: int
    races: list[Race]
    suppressed: list[Race]
    unconfirmed: int | None  # races whose images the checker accepted; None without a checker
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stopped: str | None = None  # why it ended early

    @property
    def passed(self) -> bool:
        return self.stopped != "interrupted" and all(race.known for race in self.races)

    def to_json(self) -> dict[str, Any]:
        return {
            "schema": 1,
            "passed": self.passed,
            **vars(self),
            "races": [race.to_json() for race in self.races],
            "suppressed": [race.to_json() for race in self.suppressed],
        }
