"""A rejected crash state, told in terms of the program's stores."""

import os
import shlex
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from bento.judging.crash.diagnosis.causes import Cause
from bento.judging.crash.diagnosis.file_calls import FileCall, action_of, file_calls, remedy
from bento.judging.crash.diagnosis.origins import Origins
from bento.judging.crash.diagnosis.syncs import FileOrigins
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.recording.file_events import FileEvent
from bento.judging.crash.recording.pools import FILES_NAME, SCRIPT_NAME
from bento.judging.crash.recording.run import Recording
from bento.judging.crash.storage.images import namesakes, save_image
from bento.judging.findings.places import Place
from bento.judging.model import WORD
from bento.running.events import Kind

_ONLY_THE_ORDER = (
    "; only the order of the words differs: if that is free, as in a hash table's listing, look "
    "the keys up instead, or leave the listing out with --ignore-lines"
)
_MAX_LOST = 32
_MAX_PERSISTED = 4
_SHOWN_BYTES = 64
_NEARBY_WORDS = 1 << 14
_UNLISTED = ("is_callers_bug", "overtakers_callers")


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
    action: str | None = None  # the words for a change to an ordinary file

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
    callers: tuple[Place, ...] = ()  # of the setter that makes the store
    is_callers_bug: bool = False  # so that the setter's other callers may have bugs of their own
    overtakers_callers: tuple[Place, ...] = ()
    other_stores: tuple[Place, ...] = ()  # of the same bug
    sound_after: Place | None = None  # the store that ends what a not-atomic one began
    is_in_file: bool = False  # the `store` is a system call's change to a file
    during_start_up: bool = False
    after_exit: bool = False
    fix: str | None = None  # the change to make in the source, for a bug in a file

    @property
    def where(self) -> str:
        if not self.is_in_file:
            return _called_from(self.place, self.callers)
        # Wrappers can lie many deep, and the outermost caller is where a sync belongs.
        known = [each for each in self.callers if each.own_frame.line]
        known = known or [each for each in self.callers if each.own_frame.function]
        return f"{self.place}, reached from {known[-1]}" if known else str(self.place)

    @property
    def later(self) -> str:
        """What relies on the store."""
        if overtaker := self.overtaken_by:
            where = _called_from(overtaker.origin, self.overtakers_callers)
            return f"the {overtaker.action or 'store'} at {where}"
        return "the exit" if self.after_exit else "the acknowledgement"

    @property
    def place(self) -> Place:
        return self.store.origin

    @property
    def blamed_caller(self) -> Place | None:
        return self.callers[0] if self.is_callers_bug else None

    @property
    def summary(self) -> str:
        where, later = self.where + "," * (self.where != str(self.place)), self.later
        if self.is_in_file:
            change = f"the {self.store.action} at {where}"
            return {
                "not-atomic": f"the data is broken from {change} until a later change",
                "wrong-order": f"{change} is made only after {later}",
                "missing-sync": f"{change} is not synced before {later}",
                "missing-directory-sync": f"no sync of its folder follows {change} before {later}",
                "torn-write": f"{change} can persist in part",
            }[self.kind]
        until = f"the store at {self.sound_after}" if self.sound_after else "a later one"
        if self.kind == "not-atomic" and self.overtaken_by:
            return f"the store at {where} can persist in part"
        return {
            "missing-flush": f"the store at {where} is not flushed before {later}",
            "missing-fence": f"no fence makes the store at {where} durable before {later}",
            "wrong-order": (
                f"the store at {where} is {'persisted' if self.mendable else 'made'} only "
                f"after {later}"
            ),
            "not-atomic": f"the data is broken from the store at {where} until {until}",
            "missing-log": f"the store at {where} is not added to its transaction first",
        }[self.kind]

    def to_json(self) -> dict[str, Any]:
        overtaker = self.overtaken_by
        return {
            **{name: value for name, value in vars(self).items() if name not in _UNLISTED},
            **self.place.to_json(),
            "summary": self.summary,
            "store": self.store.to_json(),
            "path": self.store.pool,
            "call": self.store.kind if self.is_in_file else None,
            "caller": self.callers[0].to_json() if self.callers else None,
            "callers": [place.to_json() for place in self.callers],
            "other_stores": [place.to_json() for place in self.other_stores],
            "sound_after": self.sound_after and self.sound_after.to_json(),
            "overtaken_by": overtaker
            and {
                **overtaker.to_json(),
                **overtaker.origin.to_json(),
                "caller": next((place.to_json() for place in self.overtakers_callers), None),
            },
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
    ignore_lines: tuple[str, ...] = ()  # patterns, if only additional lines of output differ
    script: Path | None = None  # that shows it, if that is not the user's own
    calls: list[FileCall] = field(default_factory=list)  # on ordinary files, up to the crash

    @property
    def identity(self) -> Hashable:
        """The same for one bug in two runs of one build."""
        cause = self.cause
        family = "ordering" if cause.mendable else cause.kind
        return family, *(place.source_line for place in (cause.place, cause.blamed_caller) if place)

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "cause": self.cause.to_json(),
            "calls": [call.to_json() for call in self.calls],
            "ignore_lines": list(self.ignore_lines),
            "script": self.script and str(self.script),
            "persisted": [store.to_json() for store in self.persisted],
            "not_persisted": [store.to_json() for store in self.not_persisted],
            "next_store": self.next_store and self.next_store.to_json(),
            "image": self.image and str(self.image),
        }


def explain(
    oracle: Oracle, cause: Cause, folder: Path | None, origins: Origins | None = None
) -> Failure:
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
    message, reproduce, operation = rejection.message, None, None
    if oracle.restarts and (position := recording.position(state.step)):
        index = max(position.done - (not position.interrupted), 0)
        if not recording.is_starting(state.step):
            operation = {"line": index + 1, "text": oracle.restarts.script.operation(index)}
        is_answered = rejection.answers is not None and rejection.subject != "observer"
        if is_answered and (wrong := oracle.first_wrong_answer(state)):
            line, wanted, seen = wrong
            message = f"the answer to line {line:,} of the script is {seen}"
            message += f", and a clean run gives {wanted}"
        if rejection.is_reordered:
            message += _ONLY_THE_ORDER
        if folder:
            (folder / SCRIPT_NAME).write_bytes(b"".join(oracle.restarts.rest(position)))
            reproduce = _restart_line(recording, folder)
    if files and oracle.checker and rejection.subject == "checker":
        reproduce = oracle.checker.command_line(*files)
    if files and oracle.observer and rejection.subject == "observer":
        reproduce = oracle.observer.command_line(files[0], recording.home)
    origins = origins or Origins(recording)
    file_origins, image = FileOrigins(recording, origins), files[0] if files else None
    calls = file_calls(recording, cause, lambda site: _named(recording, file_origins.path(site)[0]))
    return Failure(
        reason=rejection.reason,
        message=message,
        output_bytes=recording.output_before(state.step),
        persisted=stores(sorted(islice(kept, _NEARBY_WORDS)), slice(-_MAX_PERSISTED, None)),
        not_persisted=stores(state.lost, slice(_MAX_LOST)),
        words_lost=len(lost),
        next_store=upcoming[0] if upcoming else None,
        image=image,
        reproduce=reproduce,
        judge=rejection.subject,
        cause=(
            _file_fault(recording, file_origins, cause, operation, image)
            if cause.change
            else _fault(recording, origins, cause, operation, image)
        ),
        calls=calls if cause.change or state.dropped else [],
        ignore_lines=rejection.ignore_lines,
    )


def _fault(
    recording: Recording,
    origins: Origins,
    cause: Cause,
    operation: dict[str, Any] | None,
    image: Path | None,
) -> Fault:
    late, overtaker = cause.races[0][:2]
    is_starting = recording.is_starting(cause.state.step)

    def callers_of(write: int) -> tuple[Place, ...]:
        return tuple(_named(recording, p) for p in origins.callers(recording.writes[write].site))

    is_own_bug = origins.place(late).source_line in cause.keys
    places = {(place := origins.place(race.late)).source_line: place for race in cause.races}
    del places[origins.place(late).source_line]
    return Fault(
        cause.kind,
        _store(recording, [late]),
        None if overtaker is None else _store(recording, [overtaker]),
        operation,
        cause.is_mendable,
        image,
        callers_of(late),
        bool(callers_of(late)) and not is_own_bug,
        () if overtaker is None else callers_of(overtaker),
        tuple(_named(recording, place) for place in places.values()),
        None if cause.mended_by is None else _named(recording, origins.place(cause.mended_by)),
        during_start_up=is_starting,
        after_exit=recording.has_exited(cause.state.step),
    )


def _called_from(place: Place, callers: Sequence[Place]) -> str:
    return ", called from ".join(map(str, (place, *callers)))


def _file_fault(
    recording: Recording,
    origins: FileOrigins,
    cause: Cause,
    operation: dict[str, Any] | None,
    image: Path | None,
) -> Fault:
    assert cause.change is not None
    overtaker, store = None, cause.races[0].overtaker
    if cause.overtaking_change:
        overtaker = _file_change(recording, origins, cause.overtaking_change)
    elif store is not None:
        overtaker = _store(recording, [store])
    fault = Fault(
        cause.kind,
        _file_change(recording, origins, cause.change),
        overtaker,
        operation,
        False,
        image,
        tuple(_named(recording, place) for place in origins.places(cause.change.site)[1:]),
        is_in_file=True,
        is_callers_bug=len(origins.places(cause.change.site)) > 1,
        during_start_up=recording.is_starting(cause.state.step),
        after_exit=recording.has_exited(cause.state.step),
    )
    return replace(fault, fix=remedy(cause, fault.where, fault.later))


def _restart_line(recording: Recording, folder: Path) -> str | None:
    """The command on the kept image, if its arguments name the pool and it reads the script."""
    images = {pool.path: str(folder / pool.name) for pool in reversed(recording.pools.all)}
    images |= {str(name): str(folder / pool.name) for name, pool in namesakes(recording).items()}
    command = list(recording.trace.header.command)
    if not recording.writes and not recording.is_served:
        return _restart_in_folder(recording, folder.absolute(), command)
    words = [images.get(os.path.realpath(word), word) for word in command]
    if words == command or recording.is_served:
        return None
    return f"{shlex.join(words)} < {shlex.quote(str(folder / SCRIPT_NAME))}"


def _restart_in_folder(recording: Recording, folder: Path, command: list[str]) -> str | None:
    """With no pool, the kept files stand for the working folder."""
    files, home = folder / FILES_NAME, recording.home
    if home != os.getcwd():
        return None

    def moved(word: str) -> str:
        if word.startswith(f"{home}/") and (files / word[len(home) + 1 :]).exists():
            return word[len(home) + 1 :]
        is_left_behind = os.path.isfile(word) and not (files / word).exists()
        return os.path.abspath(word) if is_left_behind and word not in made else word

    made = {os.path.relpath(path) for path in recording.file_paths}
    if any(word.startswith("/") and word in recording.file_paths for word in map(moved, command)):
        return None
    line = f"{shlex.join(map(moved, command))} < ../{SCRIPT_NAME}"
    return f"(cd {shlex.quote(str(files))} && {line})"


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
    places = _places(recording, first.site)
    return CrashStore(pool.path, offset, size, first.route.noun, first.thread, old, new, *places)


def _file_change(recording: Recording, origins: FileOrigins, event: FileEvent) -> CrashStore:
    size = event.size if event.kind == Kind.FILE_WRITE else 0
    new = recording.files.spool.read(event.source, min(size, _SHOWN_BYTES)).hex()
    place, offset = _named(recording, origins.path(event.site)[0]), event.offset if size else 0
    return CrashStore(
        event.path, offset, size, event.call, event.thread, "", new, place, None, action_of(event)
    )


def _places(recording: Recording, site: int) -> tuple[Place, Place | None]:
    place, caller = recording.places.of(site)
    return _named(recording, place), caller and _named(recording, caller)


def _named(recording: Recording, place: Place) -> Place:
    return replace(place, module=recording.aliases.get(place.module, place.module))
