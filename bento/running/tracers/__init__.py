"""The engines that run a command and write its trace. Their native halves are in analysis/."""

from bento.running.tracers.engines import ENGINES, record
from bento.running.tracers.run import (
    FailedWithoutAsyncError,
    Marks,
    Run,
    TooManyStoresError,
    UnrecordableStoresError,
)

__all__ = [
    "ENGINES",
    "FailedWithoutAsyncError",
    "Marks",
    "Run",
    "TooManyStoresError",
    "UnrecordableStoresError",
    "record",
]
