"""The engines that run a command and write its trace. Their native halves are in analysis/."""

from bento.tracers.engines import ENGINES, record
from bento.tracers.run import Run

__all__ = ["ENGINES", "Run", "record"]
