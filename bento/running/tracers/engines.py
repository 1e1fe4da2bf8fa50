"""Running a command under an engine, to a trace file."""

import os
from dataclasses import replace
from importlib import import_module

from bento.running.events import Header, Trace, TraceWriter, read_trace
from bento.running.tracers.run import Run
from bento.running.tracers.session import Session
from bento.support.errors import BentoError
from bento.support.files import StrPath, atomic_output

# Loaded on demand: the observer must not depend on the rewriter, which the probe engine imports.
ENGINES = {"probe": "ProbeSession", "ptrace": "PtraceSession", "pin": "PinSession"}


def record(run: Run, output: StrPath) -> Trace:
    """Run the command, and wait for all that it starts.

    An interrupted run still leaves its trace. `output` is untouched if the command never starts.
    """
    if run.engine is None:
        run = replace(run, engine="ptrace")
    if run.engine is None or run.engine not in ENGINES:
        raise BentoError(f"there is no engine {run.engine!r}: choose from {', '.join(ENGINES)}")
    if run.detail and run.engine != "ptrace":
        raise BentoError("only the ptrace engine records stores: add --engine ptrace")
    program = run.launch().program
    if os.path.exists(output) and os.path.samefile(output, program):
        raise BentoError(f"the trace would overwrite the program, {output}")
    command = tuple(os.fspath(word) for word in run.command)
    header = Header(run.engine, command, tuple(run.pm), run.detail, run.aslr)
    engine = getattr(import_module(f"bento.running.tracers.{run.engine}"), ENGINES[run.engine])
    interruption = None
    with atomic_output(output) as draft, TraceWriter(draft, header) as writer:
        session: Session = engine(run, writer)
        try:
            session.trace()
        except (KeyboardInterrupt, SystemExit) as error:
            if session.outcome is None:
                raise
            interruption = error
        if os.path.realpath(output) in session.pool_paths():
            raise BentoError(f"the trace would overwrite the command's pool, {output}")
        session.conclude()
    if interruption:
        raise interruption
    trace = read_trace(output)
    trace.totals = writer.totals  # counted during the run, which spares a pass over the file
    return trace
