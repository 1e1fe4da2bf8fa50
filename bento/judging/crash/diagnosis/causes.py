"""The kinds of bug, and what is known of one."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from bento.judging.crash.recording.file_events import FileEvent
from bento.judging.crash.recording.run import State

KINDS = {
    "missing-flush": "A store is not flushed before something that relies on it.",
    "missing-fence": (
        "A store is flushed, but no fence completes that before something that relies on it."
    ),
    "wrong-order": "A store is persisted only after a later one that relies on it.",
    "not-atomic": "A crash between two stores breaks the data, in whichever order they persist.",
    "missing-log": "A store in a libpmemobj transaction was not added to it first.",
    "missing-sync": "A change to a file is not synced before something that relies on it.",
    "missing-directory-sync": (
        "A file is made, renamed or removed, and its folder is not synced before something that "
        "relies on that."
    ),
    "torn-write": "A write to a file breaks the data if it persists in part, and no sync can help.",
}


class Race(NamedTuple):
    """Indexes of writes. With no overtaker, an acknowledgement or an operation's end overtook
    it."""

    late: int
    overtaker: int | None
    flush_site: int = 0  # of the flush that lacks its fence
    is_fenced: bool = False  # a fence lies between the two
    is_in_one_operation: bool = True


@dataclass(eq=False)
class Cause:
    kind: str
    state: State
    races: list[Race]  # the first is the state's own
    is_mendable: bool  # by flushes and fences
    # Two causes are one bug if a key of either is a key or a neighbour of the other.
    keys: set[Hashable] = field(repr=False)
    neighbours: set[Hashable] = field(default_factory=set, repr=False)
    change: FileEvent | None = None  # to a file, if that is at fault and no store is
    mended_by: int | None = None  # the write with which the data is sound again
    span: tuple[int, int] | None = None  # the origins of the stores that break the data and mend it
    overtaking_change: FileEvent | None = None
    is_only_on_btrfs: bool = False  # as far as the state shows

    @property
    def lacks_sync(self) -> bool:
        return self.kind in ("missing-sync", "missing-directory-sync")

    def is_same_bug(self, other: "Cause") -> bool:
        return bool(self.keys & (other.keys | other.neighbours) or self.neighbours & other.keys)

    def absorb(self, other: "Cause") -> None:
        self.races += other.races
        self.keys |= other.keys
        self.neighbours |= other.neighbours
