"""What the user knows about a program, and its binary cannot show. docs/rules.md explains each."""

from collections.abc import Collection, Iterable
from enum import Enum

from bento.support.documents import unknown_name
from bento.support.errors import BentoError


class Assumption(str, Enum):
    SINGLE_THREADED = "single-threaded"
    LINE_ORDER = "line-order"
    FENCES_FOR_FLUSHES = "fences-for-flushes"
    PERSISTENT_CACHES = "persistent-caches"
    UNORDERED_COPIES = "unordered-copies"

    def __str__(self) -> str:
        return self.value


Assumptions = frozenset[Assumption]

SINGLE_THREADED, LINE_ORDER, FENCES_FOR_FLUSHES, PERSISTENT_CACHES, UNORDERED_COPIES = Assumption


def parse_assumptions(
    words: Iterable[str],
    allowed: Collection[Assumption] = tuple(Assumption),
    already: Assumptions = frozenset(),
) -> Assumptions:
    """The arguments of `--assume`, added to those `already` made."""
    given = {words} if isinstance(words, str) else set(words)
    for word in sorted(given - set(allowed)):
        raise BentoError(unknown_name("assumption", word, names_of(allowed)))
    assumed = already | frozenset(map(Assumption, given))
    if LINE_ORDER in assumed and SINGLE_THREADED not in assumed:
        raise BentoError(f"--assume {LINE_ORDER} needs --assume {SINGLE_THREADED} as well")
    return assumed


def recorded_assumptions(names: Collection[str]) -> Assumptions:
    """Those that a stored record names. A name that this bento does not know excuses nothing."""
    assumed = frozenset(each for each in Assumption if each.value in names)
    return assumed if SINGLE_THREADED in assumed else assumed - {LINE_ORDER}


def names_of(assumed: Collection[Assumption]) -> list[str]:
    return [each.value for each in Assumption if each in assumed]
