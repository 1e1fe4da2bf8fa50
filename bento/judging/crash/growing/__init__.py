"""`--explore`: grows the user's script until it reaches the code that the given lines miss."""

from bento.judging.crash.growing.grower import Growth, grow, ungrown
from bento.judging.crash.growing.series import Series, with_script

__all__ = ["Growth", "Series", "grow", "ungrown", "with_script"]
