"""A baseline of the races that a project knows, so that only new ones fail its CI."""

from collections.abc import Sequence

from bento.judging.crash.diagnosis.known_bugs import Bug, BugList
from bento.judging.races.result import Race

_FUNCTIONS = ("kind", "store_function", "load_function")
_FIELDS = (*_FUNCTIONS, "store_line", "load_line")

KNOWN_RACES = BugList(
    "bento race baseline", 1, "races", lambda stored, _: {name: stored[name] for name in _FIELDS}
)


def entry_of(race: Race) -> Bug:
    places = [race.store, race.load]
    if race.kind == "shared-line":  # either store may come first
        places.sort(key=lambda place: (place.owner, place.own_frame.line))
    lines = (place.own_frame.line or None for place in places)
    return dict(zip(_FIELDS, (race.kind, *(p.owner for p in places), *lines), strict=True))


def which_are_known(races: Sequence[Race], bugs: Sequence[Bug]) -> list[bool]:
    """Lines move as a file is edited, so each entry excuses one race between its two functions."""
    left, known = list(bugs), [False] * len(races)
    for names in (_FIELDS, _FUNCTIONS):
        for index, entry in enumerate(map(entry_of, races)):
            match = next((bug for bug in left if all(bug[n] == entry[n] for n in names)), None)
            if match and not known[index]:
                left.remove(match)
                known[index] = True
    return known
