"""How long a flush that the original has made may stay unmade.

It may wait while straight code runs, or a loop that only counts. A loop is seen where a path comes
to one meeting twice. That round must have had a branch, and no shared load, clock or `pause`.
A debt that passes to a flush further along its line, always in one direction, starts afresh: a line
has room for only so many of those.
"""

from collections.abc import Hashable
from typing import NamedTuple

from bento.judging.proof.results import Risk, Unproved

_UP, _DOWN = 1, 2


class Delay(NamedTuple):
    passed: frozenset[Hashable] = frozenset()  # the meetings that it has waited at
    polled: frozenset[Hashable] = frozenset()  # those of them that a load or the like has followed
    unbranched: frozenset[Hashable] = frozenset()  # those that no branch has followed
    directions: int = 0

    def merged(self, other: "Delay") -> "Delay":
        if other == self:
            return self
        return Delay(
            self.passed | other.passed,
            self.polled | other.polled,
            self.unbranched | other.unbranched,
            self.directions | other.directions,
        )

    def at_meeting(self, meeting: Hashable) -> "Delay":
        if meeting in self.polled or meeting in self.unbranched:
            raise Unproved(Risk.DURABILITY, "a flush is put off until a wait ends")
        return self._replace(passed=self.passed | {meeting}, unbranched=self.unbranched | {meeting})

    def after_poll(self) -> "Delay":
        return self._replace(polled=self.passed)

    def after_branch(self) -> "Delay":
        return self._replace(unbranched=frozenset())

    def handed_on(self, distance: int) -> "Delay":
        """To a later flush of the same line, this many bytes further on."""
        directions = self.directions | _UP * (distance > 0) | _DOWN * (distance < 0)
        if distance and directions != _UP | _DOWN:
            return Delay(directions=directions)
        return self._replace(directions=directions)


NO_DELAY = Delay()
