"""The trace format that all engines write. docs/formats.md describes the bytes."""

from bento.running.events.reader import Trace, read_trace
from bento.running.events.records import (
    FENCES,
    FLUSHES,
    LINE,
    WITH_PAYLOAD,
    Area,
    Batch,
    Detail,
    Event,
    Flag,
    Frame,
    Gap,
    Header,
    Kind,
    Mapping,
    Module,
    Outcome,
    Site,
    Thread,
)
from bento.running.events.writer import TraceWriter

__all__ = [
    "FENCES",
    "FLUSHES",
    "LINE",
    "WITH_PAYLOAD",
    "Area",
    "Batch",
    "Detail",
    "Event",
    "Flag",
    "Frame",
    "Gap",
    "Header",
    "Kind",
    "Mapping",
    "Module",
    "Outcome",
    "Site",
    "Thread",
    "Trace",
    "TraceWriter",
    "read_trace",
]
