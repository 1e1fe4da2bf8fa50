"""Tracing the test programs, and describing traces in terms that hold from run to run."""

from collections import Counter, defaultdict
from pathlib import Path

from bento.binary.elf import Symbols, load_image
from bento.running.events import Kind
from bento.running.tracers import Run, record

PROGRAMS = Path(__file__).parent / "programs"


def play(program, scene, folder, *arguments, **options):
    """The trace of a scene on a new pool. What it printed is in `folder / "output"`."""
    (folder / "pool").unlink(missing_ok=True)
    command = [program, scene, folder / "pool", *map(str, arguments)]
    with (folder / "output").open("w") as output:
        trace = record(Run(command, stdout=output, **{"timeout": 100, **options}), folder / "trace")
    assert trace.damage is None
    return trace


def counts(trace):
    return Counter(event.kind.name.lower() for event in trace.events())


def gaps(trace):
    return [gap.kind for gap in trace.gaps]


def story(trace):
    """Each thread's flushes and fences, with their call paths and their places in PM."""
    threads = defaultdict(list)
    for event in trace.events():
        if event.kind <= Kind.MFENCE:
            site, mapping = trace.sites[event.site], trace.mappings[event.mapping]
            frames = [(site.module, site.address), *site.callers]
            path = [(trace.modules[module].path, address) for module, address in frames]
            place = (mapping.path, event.offset, event.flags) if mapping.pm else ()
            flags = event.flags if event.kind >= Kind.SFENCE else 0
            threads[event.thread].append((event.kind, path, place, flags))
    return sorted(threads.values())


def functions(trace, event):
    """The names along an event's call path, innermost first."""
    site = trace.sites[event.site]
    frames = [(site.module, site.address + 1), *site.callers]
    found = [Symbols(load_image(trace.modules[m].path)).containing(at - 1) for m, at in frames]
    return [symbol and symbol.name for symbol in found]
