"""--only and --skip."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache

from bento.binary.elf import demangle
from bento.binary.flow import Function
from bento.support.names import short_name

SKIPPED, NOT_NAMED = "--skip names it", "--only does not name it"
_ADDRESS = re.compile(r"(0[xX])?([0-9a-fA-F]+)")


class Selection:
    def __init__(self, only: Iterable[str] = (), skip: Iterable[str] = ()) -> None:
        self.only, self.skip = list(only), list(skip)
        self.matched: set[str] = set()
        self._spellings = cache(_spellings)

    def is_named(self, address: int, functions: list[Function]) -> bool:
        return self._matches(self.only, address, functions)

    def exclusion(self, address: int, functions: list[Function]) -> str | None:
        """Why a site, reached through `functions`, is not to be edited."""
        is_named = self.is_named(address, functions)
        if self._matches(self.skip, address, functions):
            return SKIPPED
        return NOT_NAMED if self.only and not is_named else None

    def _matches(self, globs: list[str], address: int, functions: list[Function]) -> bool:
        if not globs:
            return False
        names = [name for function in functions for name in self._spellings(function)]
        addresses = [address, *(function.start for function in functions)]
        names += map(hex, addresses)
        hits = {
            glob
            for glob in globs
            if any(name == glob or fnmatchcase(name, glob) for name in names)
            or ((number := _ADDRESS.fullmatch(glob)) and int(number[2], 16) in addresses)
        }
        self.matched |= hits
        return bool(hits)


def _spellings(function: Function) -> set[str]:
    """`ns::f(int) [clone .cold]` also answers to its symbol, `ns::f(int)` and `ns::f`."""
    names = {function.name, *function.names}
    names |= {re.split("[.@]", name)[0] for name in names}
    names |= set(map(demangle, names))
    names |= set(map(short_name, names))
    return names | {name.rpartition("(")[0] for name in names if "(" in name}
