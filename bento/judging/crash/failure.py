"""A rejected crash state, told in terms of the program's stores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from bento.judging.crash.images import save_image
from bento.judging.crash.oracle import Oracle
from bento.judging.crash.pools import WORD
from bento.judging.crash.recording import Recording
from bento.judging.crash.timeline import State
from bento.judging.findings.places import Place, Places

_MAX_LOST = 32
_MAX_PERSISTED = 4
_SHOWN_BYTES = 64
_NEARBY_WORDS = 1 << 14


@dataclass(frozen=True)
class Store:
    """Adjacent words of one store. Its other words may have met another fate."""

    pool: str
    offset: int
    size: int
    kind: str
    thread: int
    old: str  # hexadecimal, in memory order
    new: str
    place: Place
    caller: Place | None  # of a helper, such as memcpy

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "place"}
        return {**fields, **self.place.to_json(), "caller": self.caller and self.caller.to_json()}


@dataclass(frozen=True)
class Failure:
    reason: str
    message: str
    output_bytes: int
    persisted: list[Store]  # the last ones before the crash
    not_persisted: list[Store]
    words_lost: int
    next_store: Store | None  # the first that had not run yet
    image: Path | None
    reproduce: str | None

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "persisted": [store.to_json() for store in self.persisted],
            "not_persisted": [store.to_json() for store in self.not_persisted],
            "next_store": self.next_store and self.next_store.to_json(),
            "image": self.image and str(self.image),
        }


def store_places(recording: Recording) -> Places:
    return Places(recording.trace, {write.site for write in recording.writes})


def explain(oracle: Oracle, state: State, places: Places, folder: Path | None) -> Failure:
    """Describe a state that the oracle rejects, and keep its image in `folder` if one is given."""
    recording = oracle.recording
    rejection = oracle.rejection(state)
    assert rejection is not None
    executed, lost = recording.writes_before(state.step), set(state.lost)

    def stores(indexes: Sequence[int], shown: slice) -> list[Store]:
        return [_store(recording, run, places) for run in _runs(recording, indexes)[shown]]

    kept = (index for index in reversed(range(executed)) if index not in lost)
    upcoming = stores(range(executed, len(recording.writes))[:_NEARBY_WORDS], slice(1))
    files = save_image(recording, state, folder) if folder else None
    return Failure(
        reason=rejection.reason,
        message=rejection.message,
        output_bytes=recording.output_before(state.step),
        persisted=stores(sorted(islice(kept, _NEARBY_WORDS)), slice(-_MAX_PERSISTED, None)),
        not_persisted=stores(state.lost, slice(_MAX_LOST)),
        words_lost=len(lost),
        next_store=upcoming[0] if upcoming else None,
        image=files[0] if files else None,
        reproduce=oracle.checker.command_line(*files) if files else None,
    )


def _runs(recording: Recording, indexes: Sequence[int]) -> list[list[int]]:
    def run_of(item: tuple[int, int]) -> tuple[int, int]:
        write = recording.writes[item[1]]
        return write.step, write.word - item[0]

    return [[index for _, index in run] for _, run in groupby(enumerate(indexes), run_of)]


def _store(recording: Recording, run: list[int], places: Places) -> Store:
    first = recording.writes[run[0]]
    pool = recording.pools.containing(first.word * WORD)
    old, new = (
        values[run].tobytes()[:_SHOWN_BYTES].hex()
        for values in (recording.old_values, recording.new_values)
    )
    offset, size = first.word * WORD - pool.start, len(run) * WORD
    place, caller = places.of(first.site)

    def named(place: Place) -> Place:
        return replace(place, module=recording.aliases.get(place.module, place.module))

    place, caller = named(place), caller and named(caller)
    return Store(pool.path, offset, size, first.route.value, first.thread, old, new, place, caller)
