"""Ordinary files and folders, and the parts of a change to them that persist one by one."""

import os
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from bento.judging.crash.recording.file_events import FileEvent
from bento.running.events import Kind
from bento.support.sparse import PAGE

SECTOR = 512
_NEAR = 1 << 20
_MOVING = (Kind.FILE_RENAME, Kind.FILE_LINK, Kind.FILE_EXCHANGE)


@dataclass(eq=False)
class Inode:
    """As it was when the run began, or when the run made it."""

    mode: int
    device: int = 0
    length: int = 0
    original: str | None = None  # the user's path
    status: os.stat_result | None = None  # of the user's
    content: Path | None = None  # a copy of the user's
    target: str = ""  # of a symbolic link
    owner: tuple[int, int] | None = None
    is_shared: bool = False  # a folder of the user's that stays in place, and needs no copy
    extended_attributes: dict[str, bytes] = field(default_factory=dict, repr=False)
    changes: list[int] = field(default_factory=list, repr=False)  # to its bytes and its length
    settings: list[int] = field(default_factory=list, repr=False)  # changes to its attributes

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


Attribute = Literal["mode", "owner", "time"]
Name = tuple[Inode, str]  # in a folder
# Indexes of changes in ascending order, each with the mask of its parts that a crash has lost.
Dropped = tuple[tuple[int, int], ...]


class Change(NamedTuple):
    """Its parts are bits of a mask: first one for each sector, then one for each stage. A stage
    is a length that the file passes through, or the whole of a change to folders or attributes."""

    event: FileEvent
    inode: Inode
    start: int = 0  # of the bytes that it writes, or zeroes
    stop: int = 0
    old_length: int = 0
    new_length: int = 0
    names: tuple[tuple[Name, Inode | None], ...] = ()  # and what each leads to afterwards
    sectors: int = 0
    stages: int = 0

    @property
    def parts(self) -> int:
        return (1 << self.sectors + self.stages) - 1

    @property
    def sector_parts(self) -> int:
        return (1 << self.sectors) - 1

    @property
    def stage_parts(self) -> int:
        return (1 << self.stages) - 1 << self.sectors

    @property
    def first_sector(self) -> int:
        return self.start // SECTOR

    @property
    def is_cut(self) -> bool:
        return self.new_length < self.old_length

    @property
    def attribute(self) -> Attribute | None:
        """What it sets to the event's `offset`."""
        if self.event.kind != Kind.FILE_ATTRIBUTE:
            return None
        call = self.event.call
        return "owner" if "chown" in call else "time" if "time" in call else "mode"

    @property
    def is_metadata(self) -> bool:
        return bool(self.names) or self.event.kind == Kind.FILE_ATTRIBUTE

    @property
    def folders(self) -> set[Inode]:
        return {folder for (folder, _), _ in self.names}

    @property
    def inodes(self) -> set[Inode]:
        """An exchange has two."""
        return {self.inode, *(new for _, new in self.names if new)}

    @property
    def paths(self) -> list[str]:
        event = self.event
        return [path for path in (event.path, event.new_path * (event.kind in _MOVING)) if path]

    def length_after(self, stages: int) -> int:
        if stages in (0, self.stages):
            return self.new_length if stages else self.old_length
        return (-(-self.new_length // SECTOR) - self.stages + stages) * SECTOR


class Sync(NamedTuple):
    event: FileEvent  # with a size, it covers only that range
    inode: Inode | None  # None for a whole file system, or all of them
    device: int | None = None


def writing(event: FileEvent, inode: Inode, start: int, stop: int, length: int) -> Change:
    """An append can be cut short at any sector."""
    sectors, stages = sectors_in(start, stop), 0
    if stop > length:
        stages = sectors_in(length if start - length < _NEAR else start, stop)
    return Change(event, inode, start, stop, length, max(length, stop), (), sectors, stages)


def resizing(event: FileEvent, inode: Inode, old: int, new: int) -> Change:
    """A cut also zeroes the rest of its last page, which may reach the disk before the length."""
    stop = max(new, min(old, -(-new // PAGE) * PAGE))
    return Change(event, inode, new, stop, old, new, (), sectors_in(new, stop), 1)


def sectors_in(start: int, stop: int) -> int:
    return -(-stop // SECTOR) - start // SECTOR if stop > start else 0


def lowest_bit(mask: int) -> int:
    return (mask & -mask).bit_length() - 1
