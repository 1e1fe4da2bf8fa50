"""The calls on ordinary files that lead up to a crash, and the words for them."""

import os
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from bento.judging.crash.diagnosis.causes import Cause
from bento.judging.crash.recording.file_events import STORE, FileEvent
from bento.judging.crash.recording.run import Recording
from bento.judging.findings.places import Place
from bento.running.events import Kind

Fate = Literal["persisted", "lost", "torn", "sync", "not run"]

_LATEST_CALLS, _MOST_LOST = 12, 12


@dataclass(frozen=True)
class FileCall:
    path: str
    call: str  # the system call, or "store" for a mapped file
    action: str  # such as "rename of tmp to config"
    offset: int | None  # of a write, or of a sync of a range
    size: int | None
    fate: Fate
    place: Place
    is_at_fault: bool = False

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "place"}
        return {**fields, **self.place.to_json()}


def file_calls(
    recording: Recording, cause: Cause, place_of: Callable[[int], Place]
) -> list[FileCall]:
    """In the run's order: those that were lost, the last before the crash, and the next."""
    history, state = recording.files, cause.state
    executed = history.changes_before(state.step)
    fates: dict[FileEvent, Fate] = {}
    for change in history.changes[max(executed - 8 * _LATEST_CALLS, 0) : executed]:
        if change.event.call not in ("", STORE):
            fates[change.event] = "persisted"
    syncs = history.syncs
    synced = bisect_left(syncs, state.step, key=lambda sync: sync.event.step)
    fates |= {sync.event: "sync" for sync in syncs[max(synced - _LATEST_CALLS, 0) : synced]}
    shown = set(sorted(fates)[-_LATEST_CALLS:])
    for event in filter(None, (cause.change, cause.overtaking_change)):
        fates[event] = "persisted" if event.step < state.step else "not run"
        shown.add(event)
    for number, (index, mask) in enumerate(state.dropped):
        change = history.changes[index]
        fates[change.event] = "lost" if mask == change.parts else "torn"
        shown |= {change.event} if number < _MOST_LOST else set()
    if cause.kind == "not-atomic":
        for change in history.changes[executed : executed + 1]:
            fates[change.event] = "not run"
            shown.add(change.event)
    return [
        FileCall(
            event.path,
            event.call,
            action_of(event),
            event.offset if event.size else None,
            event.size or None,
            fates[event],
            place_of(event.site),
            event == cause.change,
        )
        for event in sorted(shown)
    ]


def action_of(event: FileEvent) -> str:
    call, name = event.call or "mapping", short_path(event.path)
    if event.kind == Kind.SYNC_ALL:
        return call
    if event.kind in (Kind.FILE_RENAME, Kind.FILE_LINK, Kind.FILE_EXCHANGE):
        return f"{call} of {name} to {short_path(event.new_path)}"
    if call.startswith(("open", "creat")):
        return f"{call} that {'creates' if event.kind == Kind.FILE_CREATE else 'empties'} {name}"
    return f"{call} {'to' if event.kind == Kind.FILE_WRITE else 'of'} {name}"


def remedy(cause: Cause, where: str, later: str) -> str:
    """The change to make in the source. `where` is the place of the call at fault."""
    event = cause.change
    assert event is not None
    after = f"after the {event.call} at {where}"
    if cause.kind == "missing-sync":
        name = short_path(event.path)
        sync = f"msync {name} with MS_SYNC" if event.call == STORE else f"fsync {name}"
        return f"{sync} {after}, and before {later}"
    if cause.kind == "missing-directory-sync":
        is_moved = event.kind in (Kind.FILE_RENAME, Kind.FILE_LINK)
        folder = os.path.dirname(event.new_path if is_moved else event.path)
        why = "; btrfs can leave this image, though not ext4 or XFS" * cause.is_only_on_btrfs
        return f"open the folder {short_path(folder)} and fsync it {after}, and before {later}{why}"
    if cause.kind == "wrong-order":
        return f"make the {event.call} at {where}, and sync it, before {later}"
    mend = (
        "let recovery find a partial write, by a checksum, and drop it"
        if cause.kind == "torn-write"
        else "let recovery finish or undo the update"
    )
    return f"no sync can mend this: {mend}; or write a new file, fsync it, and rename it into place"


def short_path(path: str) -> str:
    here = os.getcwd()
    if not path:
        return "a file with no name"
    return "." if path == here else path.removeprefix(here.rstrip("/") + "/")
