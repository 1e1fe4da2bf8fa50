"""The engines that run a command and write its trace. Their native halves are in analysis/."""

from bento.running.tracers.engines import ENGINES, record
from bento.running.tracers.run import (
    FailedWithoutAsyncError,
    Marks,
    Run,
    SplitPoolError,
    TooManyStoresError,
    UnrecordableStoresError,
)

__all__ = [
    "ENGINES",
    "FailedWithoutAsyncError",
    "Marks",
    "Run",
    "SplitPoolError",
    "TooManyStoresError",
    "UnrecordableStoresError",
    "record",
]
