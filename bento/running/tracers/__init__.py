"""The engines that run a command and write its trace. Their native halves are in analysis/."""

from bento.running.tracers.engines import ENGINES, record
from bento.running.tracers.run import Run

__all__ = ["ENGINES", "Run", "record"]
