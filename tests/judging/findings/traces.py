"""Traces written from a short notation, for tests of what reads them.

`st a` stores to line a, `nt a` does so past the cache, and `FL a`, `WB a`, `SF` and `MF` are
clflush, clwb, sfence and mfence. `FL= a` finds its line unchanged. A line is a number or a letter;
`stack` is outside PM. `1:SF` runs on thread 1. Each sort of step is a site of its own.
"""

from bento.running.events import (
    LINE,
    Area,
    Detail,
    Event,
    Flag,
    Header,
    Kind,
    Mapping,
    Module,
    Site,
    Thread,
    TraceWriter,
)

BASE, SIZE = 0x7F0000000000, 1 << 20
STEPS = {
    "st": (Kind.STORE, Flag.NONE),
    "nt": (Kind.STORE, Flag.NON_TEMPORAL),
    "xchg": (Kind.STORE, Flag.LOCKED),
    "FL": (Kind.CLFLUSH, Flag.NONE),
    "FL=": (Kind.CLFLUSH, Flag.UNCHANGED),
    "WB": (Kind.CLWB, Flag.NONE),
    "WB=": (Kind.CLWB, Flag.UNCHANGED),
    "SF": (Kind.SFENCE, Flag.NONE),
    "MF": (Kind.MFENCE, Flag.NONE),
    "lock": (Kind.LOCKED, Flag.NONE),
    "msync": (Kind.MSYNC, Flag.NONE),
}


def write_trace(path, script, *, detail=Detail.STORES, batch=None, module="", pool="/mnt/pool"):
    """`batch` is how many events share a chunk."""
    with TraceWriter(path, Header(command=("program",), detail=detail)) as writer:
        program = writer.define(Module(module))
        pm, stack = writer.define(Mapping(pool)), writer.define(Mapping("[stack]", False, False))
        writer.define(Area(1, BASE, BASE + SIZE, pool, 0, pm))
        for thread in range(3):
            writer.define(Thread(1, thread + 1))
        sites = {}
        for number, step in enumerate(filter(None, map(str.strip, script.split(";"))), 1):
            thread, _, action = step.rpartition(":")
            name, _, line = action.partition(" ")
            kind, flags = STEPS[name]
            if name not in sites:
                sites[name] = writer.define(Site(program, 0x1000 + len(sites)))
            mapping = 0 if not line else stack if line == "stack" else pm
            offset = LINE * (int(line) if line.isdigit() else ord((line or "a")[0]) - ord("a"))
            data = number.to_bytes(8, "little") if kind == Kind.STORE else b""
            size = 4096 if kind == Kind.MSYNC else len(data)
            where = int(thread or 0), sites[name], mapping, offset
            writer.add(Event(kind, *where, size, flags, data))
            if batch and number % batch == 0:
                writer.flush()
    return path
