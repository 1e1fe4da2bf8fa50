"""Px86 for small programs: every execution, every crash state, and a verdict on a rewrite."""

from bento.judging.model.machine import Behaviours, CrashState, Reading, behaviours, crash_states
from bento.judging.model.notation import parse_program, parse_rewrite
from bento.judging.model.verdict import OK, LitmusTest, litmus_tests, verdict

__all__ = [
    "OK",
    "Behaviours",
    "CrashState",
    "LitmusTest",
    "Reading",
    "behaviours",
    "crash_states",
    "litmus_tests",
    "parse_program",
    "parse_rewrite",
    "verdict",
]
