"""Running a command under an engine, to a trace file."""

import os
from contextlib import ExitStack
from importlib import import_module

from bento.running.events import Gap, Header, Trace, TraceWriter, read_trace
from bento.running.tracers.run import Run, UnrecordableStoresError
from bento.running.tracers.session import Session
from bento.support.errors import BentoError
from bento.support.files import StrPath, atomic_output

# Each is loaded on demand.
ENGINES = {"probe": "ProbeSession", "ptrace": "PtraceSession", "pin": "PinSession"}


def record(run: Run, output: StrPath) -> Trace:
    """Run the command, and wait for all that it starts.

    An interrupted run still leaves its trace. `output` is untouched if the command never starts.
    """
    try:
        return _record(run, output)
    finally:
        if run.marks:
            run.marks.close()


def _record(run: Run, output: StrPath) -> Trace:
    if run.engine not in ENGINES:
        raise BentoError(f"there is no engine {run.engine!r}: choose from {', '.join(ENGINES)}")
    if run.detail and run.engine == "pin":
        raise UnrecordableStoresError(
            "the pin engine records no stores: use the probe or the ptrace engine"
        )
    if run.loads and (run.engine != "probe" or "all" in run.pm):
        raise BentoError("loads are recorded only by the probe engine, and not with --pm all")
    program = run.resolve().program
    if os.path.exists(output) and os.path.samefile(output, program):
        raise BentoError(f"the trace would overwrite the program, {output}")
    command = tuple(os.fspath(word) for word in run.command)
    header = Header(run.engine, command, tuple(run.pm), run.detail, run.aslr)
    engine = getattr(import_module(f"bento.running.tracers.{run.engine}"), ENGINES[run.engine])
    interruption = None
    with atomic_output(output) as draft, TraceWriter(draft, header) as writer, ExitStack() as stack:
        session: Session = engine(run, writer)
        stack.callback(session.pools.close)
        try:
            session.trace()
        except (KeyboardInterrupt, SystemExit) as error:
            if session.outcome is None:
                raise
            interruption = error
            session.add_gap(Gap("interrupted", "the command was stopped before it had finished"))
        if os.path.realpath(output) in session.pool_paths():
            raise BentoError(f"the trace would overwrite the command's pool, {output}")
        session.conclude()
    if interruption:
        raise interruption
    trace = read_trace(output)
    trace.totals = writer.totals  # counted during the run, which spares a pass over the file
    return trace
