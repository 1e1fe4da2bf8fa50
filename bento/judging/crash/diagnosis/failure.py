"""A rejected crash state, told in terms of the program's stores."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from bento.judging.crash.diagnosis.causes import Cause
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.recording.pools import SCRIPT_NAME
from bento.judging.crash.recording.run import Recording
from bento.judging.crash.storage.images import save_image
from bento.judging.findings.places import Place
from bento.judging.model import WORD

_MAX_LOST = 32
_MAX_PERSISTED = 4
_SHOWN_BYTES = 64
_NEARBY_WORDS = 1 << 14


@dataclass(frozen=True)
class CrashStore:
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

    @property
    def origin(self) -> Place:
        return self.caller or self.place

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "place"}
        return {**fields, **self.place.to_json(), "caller": self.caller and self.caller.to_json()}


@dataclass(frozen=True)
class Fault:
    kind: str
    store: CrashStore
    overtaken_by: CrashStore | None
    operation: dict[str, Any] | None  # its line in the script, and its text
    mendable: bool
    image: Path | None

    @property
    def place(self) -> Place:
        return self.store.origin

    @property
    def summary(self) -> str:
        later = (
            f"the store at {self.overtaken_by.origin}"
            if self.overtaken_by
            else "the acknowledgement"
        )
        if self.kind == "not-atomic" and self.overtaken_by:
            return f"the store at {self.place} can persist in part"
        return {
            "missing-flush": f"the store at {self.place} is not flushed before {later}",
            "missing-fence": f"no fence makes the store at {self.place} durable before {later}",
            "wrong-order": (
                f"the store at {self.place} is {'persisted' if self.mendable else 'made'} only "
                f"after {later}"
            ),
            "not-atomic": f"the data is broken from the store at {self.place} until a later one",
        }[self.kind]

    def to_json(self) -> dict[str, Any]:
        overtaker = self.overtaken_by
        return {
            **vars(self),
            **self.place.to_json(),
            "summary": self.summary,
            "store": self.store.to_json(),
            "overtaken_by": overtaker
            and {**overtaker.to_json(), **overtaker.origin.to_json(), "caller": None},
            "image": self.image and str(self.image),
        }


@dataclass(frozen=True)
class Failure:
    reason: str
    message: str
    output_bytes: int
    persisted: list[CrashStore]  # the last ones before the crash
    not_persisted: list[CrashStore]
    words_lost: int
    next_store: CrashStore | None  # the first that had not run yet
    image: Path | None
    reproduce: str | None
    judge: str  # who did what `reason` says
    cause: Fault
    known: bool = False  # to the baseline

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "cause": self.cause.to_json(),
            "persisted": [store.to_json() for store in self.persisted],
            "not_persisted": [store.to_json() for store in self.not_persisted],
            "next_store": self.next_store and self.next_store.to_json(),
            "image": self.image and str(self.image),
        }


def explain(oracle: Oracle, cause: Cause, folder: Path | None) -> Failure:
    """Describe a state that the oracle rejects, and keep its image in `folder` if one is given."""
    recording, state = oracle.recording, cause.state
    rejection = oracle.rejection(state)
    assert rejection is not None
    executed, lost = recording.writes_before(state.step), set(state.lost)

    def stores(indexes: Sequence[int], shown: slice) -> list[CrashStore]:
        return [_store(recording, run) for run in _runs(recording, indexes)[shown]]

    kept = (index for index in reversed(range(executed)) if index not in lost)
    upcoming = stores(range(executed, len(recording.writes))[:_NEARBY_WORDS], slice(1))
    files = save_image(recording, state, folder) if folder else None
    reproduce = operation = None
    if oracle.restarts and (position := recording.position(state.step)):
        oracle.restarts.require_repeat(position)
        index = max(position.done - (not position.interrupted), 0)
        operation = {"line": index + 1, "text": oracle.restarts.script.operation(index)}
        if folder:
            (folder / SCRIPT_NAME).write_bytes(b"".join(oracle.restarts.rest(position)))
            reproduce = _restart_line(recording, folder)
    if files and oracle.checker and rejection.subject == "checker":
        reproduce = oracle.checker.command_line(*files)
    late, overtaker = (None if n is None else _store(recording, [n]) for n in cause.races[0][:2])
    assert late is not None
    return Failure(
        reason=rejection.reason,
        message=rejection.message,
        output_bytes=recording.output_before(state.step),
        persisted=stores(sorted(islice(kept, _NEARBY_WORDS)), slice(-_MAX_PERSISTED, None)),
        not_persisted=stores(state.lost, slice(_MAX_LOST)),
        words_lost=len(lost),
        next_store=upcoming[0] if upcoming else None,
        image=files[0] if files else None,
        reproduce=reproduce,
        judge=rejection.subject,
        cause=Fault(
            cause.kind, late, overtaker, operation, cause.is_mendable, files[0] if files else None
        ),
    )


def _restart_line(recording: Recording, folder: Path) -> str | None:
    """The command on the kept image, if its arguments name the pool and it reads the script."""
    images = {pool.path: str(folder / pool.name) for pool in recording.pools.all}
    command = list(recording.trace.header.command)
    words = [images.get(os.path.realpath(word), word) for word in command]
    if words == command or recording.is_served:
        return None
    return f"{shlex.join(words)} < {shlex.quote(str(folder / SCRIPT_NAME))}"


def _runs(recording: Recording, indexes: Sequence[int]) -> list[list[int]]:
    def run_of(item: tuple[int, int]) -> tuple[int, int]:
        write = recording.writes[item[1]]
        return write.step, write.word - item[0]

    return [[index for _, index in run] for _, run in groupby(enumerate(indexes), run_of)]


def _store(recording: Recording, run: list[int]) -> CrashStore:
    first = recording.writes[run[0]]
    pool = recording.pools.containing(first.word * WORD)
    old, new = (
        values[run].tobytes()[:_SHOWN_BYTES].hex()
        for values in (recording.writes.old, recording.writes.new)
    )
    offset, size = first.word * WORD - pool.start, len(run) * WORD
    place, caller = recording.places.of(first.site)

    def named(place: Place) -> Place:
        return replace(place, module=recording.aliases.get(place.module, place.module))

    place, caller = named(place), caller and named(caller)
    return CrashStore(
        pool.path, offset, size, first.route.noun, first.thread, old, new, place, caller
    )
