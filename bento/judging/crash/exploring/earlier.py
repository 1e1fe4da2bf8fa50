"""What the scripts that were tested earlier have shown, so that no bug is worked out twice."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from bento.judging.crash.diagnosis.causes import Cause


class Mend(NamedTuple):
    """Flush what one origin stores: at once, or else just before another one stores."""

    late: int
    overtaker: int | None


@dataclass
class Earlier:
    # All runs number the origins of their stores alike, so the keys of their causes compare.
    origins: dict[Hashable, int] = field(default_factory=dict)
    causes: list[Cause] = field(default_factory=list)
    mends: list[Mend] = field(default_factory=list)
    has_hung: bool = False  # a restart, for the whole of its time-out

    def has_shown(self, cause: Cause) -> bool:
        return any(map(cause.is_same_bug, self.causes))
