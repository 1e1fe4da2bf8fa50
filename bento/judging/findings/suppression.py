"""Findings that the user has declared to be meant."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Suppression:
    kind: str
    function: str  # a name or a glob
    reason: str = ""

    def covers(self, kind: str, function: str) -> bool:
        """A C++ function may be named without its parameters."""
        names = function, function.partition("(")[0] or function
        return kind == self.kind and any(
            name == self.function or fnmatchcase(name, self.function) for name in names
        )


def is_suppressed(suppressions: Iterable[Suppression], kind: str, function: str) -> bool:
    return any(each.covers(kind, function) for each in suppressions)
