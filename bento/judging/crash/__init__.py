"""Crash testing. Each room imports only from those before it.

recording -> storage (what a crash can lose) -> judges -> diagnosis -> exploring -> result
"""

from bento.judging.crash.diagnosis.causes import KINDS, Cause, Race
from bento.judging.crash.diagnosis.diagnoser import Diagnoser
from bento.judging.crash.diagnosis.failure import CrashStore, Failure, explain
from bento.judging.crash.diagnosis.file_calls import FileCall
from bento.judging.crash.diagnosis.keeping import (
    DEFAULT_FOLDER,
    default_folder,
    new_folder,
    require_usable,
)
from bento.judging.crash.exploring.trial import (
    DEFAULT_BUDGET,
    DEFAULT_BUDGET_FOR_ALL,
    MAX_COUNT,
    Coverage,
    try_states,
)
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.recording.capture import captured
from bento.judging.crash.recording.run import Recording, State
from bento.judging.crash.result import CrashTestResult, crash_test
from bento.judging.crash.script import Script
from bento.judging.crash.session import recorded
from bento.judging.crash.storage.timeline import Timeline
from bento.judging.crash.workload import (
    DEFAULT_TIMEOUT,
    CheckerCommand,
    FileSystem,
    Promise,
    Sampling,
    Workload,
)

__all__ = [
    "DEFAULT_BUDGET",
    "DEFAULT_BUDGET_FOR_ALL",
    "DEFAULT_FOLDER",
    "DEFAULT_TIMEOUT",
    "KINDS",
    "MAX_COUNT",
    "Cause",
    "CheckerCommand",
    "Coverage",
    "CrashStore",
    "CrashTestResult",
    "Diagnoser",
    "Failure",
    "FileCall",
    "FileSystem",
    "Oracle",
    "Promise",
    "Race",
    "Recording",
    "Sampling",
    "Script",
    "State",
    "Timeline",
    "Workload",
    "captured",
    "crash_test",
    "default_folder",
    "explain",
    "new_folder",
    "recorded",
    "require_usable",
    "try_states",
]
