"""Findings that the user has declared to be meant."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from bento.support.names import rust_spelling, short_name


@dataclass(frozen=True)
class Suppression:
    kind: str
    function: str  # a name or a glob
    reason: str = ""

    def covers(self, kind: str, function: str) -> bool:
        """A C++ function may be named without its parameters, or as reports shorten it."""
        names = [function, function.partition("(")[0] or function, short_name(function)]
        if self.function.endswith("::h*"):  # A Rust function, with any hash.
            names.append(f"{function}::h")
        globs = self.function, rust_spelling(self.function)
        return kind == self.kind and any(
            name == glob or fnmatchcase(name, glob) for name in names for glob in globs
        )


def is_suppressed(suppressions: Iterable[Suppression], kind: str, function: str) -> bool:
    return any(each.covers(kind, function) for each in suppressions)
