"""Finds the helpers that SYMBOL=PRIMITIVE names."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from bento.binary.elf import abi, demangle
from bento.binary.elf.symbols import Symbol, imported_names
from bento.binary.flow import Function, Program
from bento.rewriting.redirect.routines import PRIMITIVES
from bento.support.documents import unknown_name
from bento.support.errors import BentoError

_ADDRESS = re.compile(r"0[xX][0-9a-fA-F]+")


class Redirect(NamedTuple):
    helper: Function
    primitive: str

    @property
    def symbol(self) -> str:
        return demangle(self.helper.name)

    def to_json(self) -> dict[str, Any]:
        return {"symbol": self.symbol, "address": self.helper.start, "primitive": self.primitive}


def find_redirects(program: Program, requests: Iterable[str]) -> list[Redirect]:
    found: dict[int, Redirect] = {}
    for request in [requests] if isinstance(requests, str) else requests:
        symbol, _, primitive = (part.strip() for part in request.rpartition("="))
        if not symbol:
            raise BentoError(f"--redirect {request}: expected SYMBOL=PRIMITIVE")
        if primitive not in PRIMITIVES:
            raise BentoError(unknown_name("primitive", primitive, PRIMITIVES))
        for address in _addresses(program, symbol):
            helper = program.function_at(address)
            if helper is None or helper.start != address or address not in helper.instructions:
                raise BentoError(f"--redirect {symbol}: no function starts at {address:#x}")
            if found.setdefault(address, Redirect(helper, primitive)).primitive != primitive:
                raise BentoError(f"--redirect gives {symbol} two different primitives")
    return [found[address] for address in sorted(found)]


def _addresses(program: Program, wanted: str) -> list[int]:
    """Several, if it is a static function that several source files have."""
    if _ADDRESS.fullmatch(wanted):
        return [int(wanted, 16)]
    functions = [s for s in program.layout.symbols.between(0, 1 << 62) if s.is_function]
    matches = [symbol for symbol in functions if wanted in _spellings(symbol.name)]
    if not matches:
        raise BentoError(f"--redirect {wanted}: {_why_missing(program, wanted, functions)}")
    if any(symbol.type == abi.STT_GNU_IFUNC for symbol in matches):
        raise BentoError(f"--redirect {wanted}: it is an ifunc; name the functions that it chooses")
    overloads = sorted({demangle(symbol.name.partition("@")[0]) for symbol in matches})
    if len(overloads) > 1:
        raise BentoError(f"--redirect {wanted} is ambiguous: {'; '.join(overloads)}")
    return sorted({symbol.address for symbol in matches})


def _spellings(name: str) -> set[str]:
    """A compiler's clone, such as `f.constprop.0`, has other arguments, so `f` does not name it."""
    name = name.partition("@")[0]
    if "." in name:
        return {name}
    readable = demangle(name)
    return {name, readable, readable.rpartition("(")[0]}


def _why_missing(program: Program, wanted: str, functions: list[Symbol]) -> str:
    if wanted in imported_names(program.image):
        return "it is imported; patch the library that defines it"
    clones = [s.name for s in functions if wanted in _spellings(s.name.partition(".")[0])]
    if clones:
        return f"only the compiler's copy {clones[0]} exists, whose arguments may differ"
    return "no function has this name; in a stripped file, give its address as 0x..."
