"""The persistency model, Px86: what is durable, and which crash states a small program has."""

from bento.judging.model.bulk import (
    NEVER,
    WORDS_PER_LINE,
    BarrierColumns,
    WriteColumns,
    durable_steps,
    routes_of,
)
from bento.judging.model.durability import (
    FENCING,
    PERSISTS_AT_FENCE,
    PERSISTS_AT_ONCE,
    WORD,
    PendingWrites,
    Reading,
    Route,
    is_fence,
    keeps_line_order,
    route_of,
)
from bento.judging.model.machine import Behaviours, CrashState, behaviours, crash_states
from bento.judging.model.notation import parse_program, parse_rewrite
from bento.judging.model.verdict import OK, LitmusTest, litmus_tests, verdict

__all__ = [
    "FENCING",
    "NEVER",
    "OK",
    "PERSISTS_AT_FENCE",
    "PERSISTS_AT_ONCE",
    "WORD",
    "WORDS_PER_LINE",
    "BarrierColumns",
    "Behaviours",
    "CrashState",
    "LitmusTest",
    "PendingWrites",
    "Reading",
    "Route",
    "WriteColumns",
    "behaviours",
    "crash_states",
    "durable_steps",
    "is_fence",
    "keeps_line_order",
    "litmus_tests",
    "parse_program",
    "parse_rewrite",
    "route_of",
    "routes_of",
    "verdict",
]
