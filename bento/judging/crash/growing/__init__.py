"""`--explore`: grows the user's script until it reaches the code that the given lines miss."""

from bento.judging.crash.growing.grower import Growth, grow, ungrown
from bento.judging.crash.growing.series import EXPLORING_FACTOR, Series, with_script

__all__ = ["EXPLORING_FACTOR", "Growth", "Series", "grow", "ungrown", "with_script"]
