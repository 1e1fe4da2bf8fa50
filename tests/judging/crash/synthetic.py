"""Recordings made from litmus programs, with no tracer."""

import random

from bento.judging.crash.recording.exchange import Transcript
from bento.judging.crash.recording.pools import Pools
from bento.judging.crash.recording.run import Recording
from bento.judging.model import parse_program
from bento.running.events import (
    Area,
    Event,
    Flag,
    Kind,
    Mapping,
    Module,
    Site,
    Thread,
    TraceWriter,
    read_trace,
)

NAMES = ["a", "a2", "a3", "b", "b2", "c"]
KINDS = {"FL": Kind.CLFLUSH, "WB": Kind.CLWB, "SF": Kind.SFENCE, "MF": Kind.MFENCE}
FLAGS = {"store": Flag.NONE, "nt": Flag.NON_TEMPORAL, "xchg": Flag.LOCKED}


def offset_of(name):
    """Each line is on a page of its own."""
    return (ord(name[0]) - ord("a")) * 4096 + 8 * int(name[1:] or 0)


def random_program(seed, length=9):
    rng = random.Random(seed)
    forms = ["{}={}"] * 6 + ["nt {}={}"] * 2 + ["WB {}"] * 3 + ["FL {}", "SF", "SF", "MF"]
    steps = [
        rng.choice([*forms, "xchg {}={}"]).format(rng.choice(NAMES), value)
        for value in range(1, length)
    ]
    # In the model, unlike in a system call, a later non-temporal store may pass the output.
    streams = [at + 1 for at, step in enumerate(steps) if step.startswith("nt")]
    steps.insert(rng.randint(max(streams, default=0), len(steps)), "out=1")
    return "; ".join(steps)


def as_model_state(image, output):
    content = image.read_bytes()
    values = {n: int.from_bytes(content[offset_of(n) :][:8], "little") for n in NAMES}
    values["out"] = output.stat().st_size
    return tuple(sorted(item for item in values.items() if item[1]))


def events_of(program):
    """The site of each instruction is its position, from 1."""
    written = 0
    for site, (operation, name, value, _) in enumerate(parse_program(program)[0], 1):
        if name == "out":
            written += 1
            yield Event(Kind.OUTPUT, 0, site, offset=written, size=1)
        elif operation in FLAGS:
            data = value.to_bytes(8, "little")
            yield Event(Kind.STORE, 0, site, 1, offset_of(name), 8, FLAGS[operation], data)
        else:
            yield Event(KINDS[operation], 0, site, *((1, offset_of(name)) if name else ()))


def recording_of(events, folder, size=4 * 4096, initial=b"", pools=("pool",)):
    events = list(events_of(events) if isinstance(events, str) else events)
    with TraceWriter(folder / "trace") as writer:
        module = writer.define(Module("program"))
        for address in range(max(event.site for event in events)):
            writer.define(Site(module, address + 1))
        for thread in (1, 2):
            writer.define(Thread(1, thread))
        for name in pools:
            mapping = writer.define(Mapping(name))
            writer.define(Area(1, mapping << 40, (mapping << 40) + size, name, 0, mapping))
            writer.add_content(mapping, 0, initial)
        for event in events:
            writer.add(event)
    trace = read_trace(folder / "trace")
    return Recording(trace, Transcript(b"." * len(events)), Pools(trace, folder, {}))
