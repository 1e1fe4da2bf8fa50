"""ELF notes: bento's record of a patch, and what other tools' notes say about the code."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from bento.binary.elf import abi
from bento.binary.elf.image import Image
from bento.support.errors import BentoError

RECORD_SECTION = ".note.bento"
CODE_SECTION = ".bento.text"
UNWIND_SECTION = ".bento.unwind"
UNWIND_INDEX_SECTION = ".bento.unwind_index"
RECORD_FORMAT = 1
_OWNER = b"bento\0"
# Tools that ignore the owner would take a small number for one of the standard notes.
_RECORD_TYPE = 0x6F746E62


class Moved(NamedTuple):
    """A run of new code. Its byte at `start + n` stands for the original's at `origin + n`."""

    start: int
    size: int
    origin: int
    caller: int  # the call that an inlined helper replaced, or 0


@dataclass
class Record:
    """What bento did to a file. docs/formats.md describes each field."""

    version: str
    rules: str
    backend: str
    cpu: str = "intel"
    assume: list[str] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    sites: list[dict[str, Any]] = field(default_factory=list)
    moved: list[Moved] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)

    def moved_at(self, address: int) -> Moved | None:
        index = bisect_right(self.moved, address, key=lambda run: run.start)
        run = self.moved[index - 1] if index else None
        return run if run and address < run.start + run.size else None

    def origin_of(self, address: int) -> int:
        """The address in the original file that `address` stands for."""
        run = self.moved_at(address)
        return run.origin + address - run.start if run else address

    def to_note(self) -> bytes:
        text = json.dumps({"format": RECORD_FORMAT, **vars(self)}, separators=(",", ":"))
        body = text.encode().ljust(abi.round_up(len(text), 4))
        return abi.NOTE.pack(len(_OWNER), len(body), _RECORD_TYPE) + _OWNER + b"\0\0" + body


def _notes(image: Image, section_name: str) -> Iterator[bytes]:
    section = image.section(section_name)
    if section is None or section.type != abi.SHT_NOTE:
        return
    data, position = image.file_bytes(section.offset, section.size, section_name), 0
    while position + abi.NOTE.size <= len(data):
        name_size, body_size, _ = abi.NOTE.unpack_from(data, position)
        position += abi.NOTE.size + abi.round_up(name_size, 4)
        yield bytes(data[position : position + body_size])
        position += abi.round_up(body_size, 4)


def read_record(image: Image) -> Record | None:
    """The record in a file that bento wrote; None for any other."""
    body = next(_notes(image, RECORD_SECTION), None)
    if body is None:
        return None
    try:
        stored = json.loads(body)
        if stored["format"] > RECORD_FORMAT:
            raise BentoError(f"{image.path}: a newer bento patched it; upgrade bento to read it")
        record = Record(**{f.name: stored[f.name] for f in fields(Record)})
        record.moved = sorted(Moved(*map(int, run)) for run in record.moved)
        record.sites = [{**site, "address": int(site["address"])} for site in record.sites]
        for words in ([record.version, record.rules, record.backend], record.assume):
            "".join(words)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise image.damaged(f"{RECORD_SECTION} cannot be read") from error
    return record


def probe_points(image: Image) -> set[int]:
    """The no-ops of SystemTap probes, on which debuggers set breakpoints."""
    return {int.from_bytes(body[:8], "little") for body in _notes(image, ".note.stapsdt")}


def is_go_program(image: Image) -> bool:
    return any(
        section.name in (".gopclntab", ".go.buildinfo", ".note.go.buildid")
        for section in image.sections
    )
