"""The litmus notation, such as `x=1; [FL x > WB x; SF]; y=1 || r=y; if r==1; z=1`.

`||` separates threads, and `[a > b]` is `a` in the original and `b` in the rewritten program.

    x=1       store                 FL x   clflush                SF   sfence
    nt x=1    non-temporal store    WB x   clwb or clflushopt     MF   mfence
    xchg x=1  locked store          r=x    load into register r
    rep x=1   string store          MS x   msync of the line
    copy x=1  a store of memcpy, in no order with the copy's other stores
    if r==1   the thread stops unless this holds

A name's first letter is its cache line. Lines `u` and `v` are shared DRAM, `s` is the thread's own
stack, `o` is output, and all others are PM. Everything starts at zero.
"""

import re
from typing import Literal, NamedTuple

from bento.support.errors import BentoError

Operation = Literal[
    "store", "rep", "copy", "nt", "xchg", "load", "if", "FL", "WB", "MS", "SF", "MF"
]


class Statement(NamedTuple):
    operation: Operation
    location: str = ""
    value: int = 0
    register: str = ""


Thread = tuple[Statement, ...]
Program = tuple[Thread, ...]

_LOCATION = r"(?P<location>[a-z]\w*)"
_REGISTER = r"(?P<register>[a-z]\w*)"
_VALUE = r"(?P<value>\d{1,19})"
_FORMS: dict[Operation, str] = {
    "store": rf"{_LOCATION}\s*=\s*{_VALUE}",
    "nt": rf"nt\s+{_LOCATION}\s*=\s*{_VALUE}",
    "rep": rf"rep\s+{_LOCATION}\s*=\s*{_VALUE}",
    "copy": rf"copy\s+{_LOCATION}\s*=\s*{_VALUE}",
    "xchg": rf"xchg\s+{_LOCATION}\s*=\s*{_VALUE}",
    "load": rf"{_REGISTER}\s*=\s*{_LOCATION}",
    "if": rf"if\s+{_REGISTER}\s*==\s*{_VALUE}",
    "FL": rf"FL\s+{_LOCATION}",
    "WB": rf"WB\s+{_LOCATION}",
    "MS": rf"MS\s+{_LOCATION}",
    "SF": "SF",
    "MF": "MF",
}
_EDIT = re.compile(r"\[([^][>]*)>([^][>]*)\]")


def line_of(location: str) -> str:
    return location[0]


def is_private(location: str) -> bool:
    return line_of(location) == "s"


def is_output(location: str) -> bool:
    return line_of(location) == "o"


def is_persistent(location: str) -> bool:
    return line_of(location) not in "uvso"


def parse_program(text: str) -> Program:
    return tuple(_parse_thread(part, number) for number, part in enumerate(text.split("||")))


def parse_rewrite(text: str) -> tuple[Program, Program]:
    """The original and the rewritten program of a text with `[a > b]` edits."""
    return parse_program(_EDIT.sub(r"\1", text)), parse_program(_EDIT.sub(r"\2", text))


def _parse_thread(text: str, number: int) -> Thread:
    thread: list[Statement] = []
    for statement in filter(None, map(str.strip, text.split(";"))):
        instruction = _parse_instruction(statement)
        if instruction.operation == "if" and all(
            earlier.register != instruction.register for earlier in thread
        ):
            raise BentoError(f"litmus program: {statement!r} tests a register that was not loaded")
        if instruction.location and is_private(instruction.location):
            instruction = instruction._replace(location=f"{instruction.location}@{number}")
        thread.append(instruction)
    return tuple(thread)


def _parse_instruction(statement: str) -> Statement:
    for operation, form in _FORMS.items():
        if match := re.fullmatch(form, statement):
            parts = match.groupdict()
            value = int(parts.get("value", 0))
            return Statement(operation, parts.get("location", ""), value, parts.get("register", ""))
    raise BentoError(f"litmus program: {statement!r} is not an instruction")
