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
DATA_SECTION = ".bento.data"
UNWIND_SECTION = ".bento.unwind"  # in format 1 only
RECORD_FORMAT = 2
_OWNER = b"bento\0"
# Tools that ignore the owner would take a small number for one of the standard notes.
_RECORD_TYPE = 0x6F746E62
_ADDED_IN_FORMAT_2: dict[str, Any] = {"original_build_id": "", "functions": []}
_GNU_BUILD_ID = (b"GNU\0", 3)


class Moved(NamedTuple):
    """A run of new code, and the place in the original that it stands for."""

    start: int
    size: int
    origin: int
    caller: int  # the call that an inlined helper replaced, or 0
    role: str = ""  # empty for copied bytes; otherwise what bento wrote, such as "gate"

    def origin_of(self, address: int) -> int:
        return self.origin if self.role else self.origin + address - self.start


class PatchedFunction(NamedTuple):
    """A function of the original, and the new code that its jumps lead to."""

    name: str
    start: int
    end: int
    detours: list[int]  # where a jump to the new code replaced original bytes
    code: tuple[int, int]  # start and size


class Note(NamedTuple):
    owner: bytes
    type: int
    offset: int  # of the body, in the file
    body: bytes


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
    functions: list[PatchedFunction] = field(default_factory=list)
    original_build_id: str = ""
    format: int = RECORD_FORMAT  # the one that was read; the newest is always written

    def moved_at(self, address: int) -> Moved | None:
        index = bisect_right(self.moved, address, key=lambda run: run.start)
        run = self.moved[index - 1] if index else None
        return run if run and address < run.start + run.size else None

    def origin_of(self, address: int) -> int:
        """The address in the original file that `address` stands for."""
        # Code that was repaired and then patched has moved twice.
        while (run := self.moved_at(address)) and run.origin < run.start:
            address = run.origin_of(address)
        return run.origin_of(address) if run else address

    @property
    def has_only_repairs(self) -> bool:
        """Whether no rule has run, so that `patch` still has all its work to do."""
        return self.rules == "none" and self.extra.keys() == {"repaired"}

    def to_note(self) -> bytes:
        stored = {"format": 0, **vars(self), "functions": [f._asdict() for f in self.functions]}
        text = json.dumps(stored | {"format": RECORD_FORMAT}, separators=(",", ":"))
        body = text.encode().ljust(abi.round_up(len(text), 4))
        return abi.NOTE.pack(len(_OWNER), len(body), _RECORD_TYPE) + _OWNER + b"\0\0" + body


def notes_in(image: Image, offset: int, size: int, align: int) -> Iterator[Note]:
    data, position = image.file_bytes(offset, size, "a note"), 0
    align = 8 if align == 8 else 4
    while position + abi.NOTE.size <= size:
        name_size, body_size, kind = abi.NOTE.unpack_from(data, position)
        name = position + abi.NOTE.size
        body = abi.round_up(name + name_size, align)
        owner = bytes(data[name : name + name_size])
        yield Note(owner, kind, offset + body, bytes(data[body : body + body_size]))
        position = abi.round_up(body + body_size, align)


def _notes(image: Image, section_name: str) -> Iterator[bytes]:
    section = image.section(section_name)
    if section is not None and section.type == abi.SHT_NOTE:
        yield from (note.body for note in notes_in(image, section.offset, section.size, 4))


def build_id_note(image: Image) -> Note | None:
    # Go's linker leaves this note out of its PT_NOTE, and a file may lack section headers.
    places = [(s.offset, s.file_size, s.align) for s in image.segments if s.type == abi.PT_NOTE]
    section = image.section(".note.gnu.build-id")
    if section is not None and section.type == abi.SHT_NOTE:
        places.append((section.offset, section.size, section.align))
    notes = (note for place in places for note in notes_in(image, *place))
    return next((note for note in notes if (note.owner, note.type) == _GNU_BUILD_ID), None)


def build_id(image: Image) -> str:
    """In hexadecimal; empty if the file has none."""
    note = build_id_note(image)
    return note.body.hex() if note else ""


def _moved(row: list[Any]) -> Moved:
    start, size, origin, caller, role = row if len(row) == 5 else (*row, "")
    return Moved(int(start), int(size), int(origin), int(caller), "" + role)


def _patched_function(stored: dict[str, Any]) -> PatchedFunction:
    start, size = map(int, stored["code"])
    return PatchedFunction(
        "" + stored["name"],
        int(stored["start"]),
        int(stored["end"]),
        [int(detour) for detour in stored["detours"]],
        (start, size),
    )


def read_record(image: Image) -> Record | None:
    """The record in a file that bento wrote; None for any other."""
    body = next(_notes(image, RECORD_SECTION), None)
    if body is None:
        return None
    try:
        stored = json.loads(body)
        if stored["format"] > RECORD_FORMAT:
            raise BentoError(f"{image.path}: a newer bento patched it; upgrade bento to read it")
        if stored["format"] == 1:
            stored |= _ADDED_IN_FORMAT_2
        record = Record(**{f.name: stored[f.name] for f in fields(Record)})
        record.moved = sorted(map(_moved, stored["moved"]))
        record.functions = [_patched_function(function) for function in stored["functions"]]
        record.extra = dict(record.extra)
        bytes.fromhex(record.original_build_id)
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
