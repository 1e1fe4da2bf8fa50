import io
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from bento import BentoError
from bento.running.events import (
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
    TraceWriter,
    layout,
    read_trace,
)

SAMPLE = Path(__file__).parent / "samples" / "version-1.trace"
HEADER = Header("ptrace", ("./store", "pool"), ("pool",), Detail.STORES, aslr=False)
SITE = Site(1, 0x1130, (Frame(1, 0x1205),))
EVENTS = [
    Event(Kind.STORE, 0, 1, 1, 66, 3, Flag.NON_TEMPORAL, b"new"),
    Event(Kind.CLWB, 0, 1, 1, 66),
    Event(Kind.CLFLUSH, 0, 1, 1, 64, flags=Flag.UNCHANGED),
    Event(Kind.SFENCE, 0, 1, flags=Flag.NON_TEMPORAL),
    Event(Kind.OUTPUT, 0, 1, 0, 3, 3),
]


def write_example(path):
    with TraceWriter(path, HEADER) as writer:
        for entry in (Module("/opt/store"), SITE, Thread(7, 8), Mapping("/pmem/pool")):
            writer.define(entry)
        writer.define(Area(7, 0x10000, 0x12000, "/pmem/pool", 0, 1))
        writer.add_content(1, 64, b"olddata")
        for event in EVENTS:
            writer.add(event)
            writer.flush()
        writer.define(Gap("exec", "an exec was not followed"))
        writer.define(Outcome(-9, 0.5))
    return path


def read_all(path):
    trace = read_trace(path)
    events = list(trace.events())
    for index in range(len(trace.mappings)):
        list(trace.initial_content(index))
    for event in events:
        assert trace.modules[trace.sites[event.site].module] and trace.threads[event.thread]
    return trace, events


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("traces") / "scratch.trace"


@pytest.mark.parametrize("stored", [True, False], ids=["the stored sample", "a new file"])
def test_everything_is_read_back(tmp_path, stored):
    trace, events = read_all(SAMPLE if stored else write_example(tmp_path / "t"))
    assert (trace.header, events, trace.damage) == (HEADER, EVENTS, None)
    assert (trace.sites[1], trace.threads, trace.extent(1)) == (SITE, [Thread(7, 8)], 0x2000)
    assert trace.totals == {event.kind: 1 for event in EVENTS}
    assert [gap.kind for gap in trace.gaps] == ["exec"]
    assert str(trace.outcome) == "was killed by SIGKILL"
    trace.replay(1, image := io.BytesIO())
    assert image.getvalue() == bytes(64) + b"olnewta"


def test_a_large_batch_is_split_with_its_data(tmp_path):
    count = 150_000
    zeros, numbers = np.zeros(count, np.uint32), np.arange(count, dtype="<u4")
    kinds = np.full(count, Kind.STORE, np.uint8)
    with TraceWriter(tmp_path / "t") as writer:
        writer.define(Thread(1, 1))
        writer.add_batch(
            Batch(kinds, zeros, zeros, zeros, numbers, zeros + 4, zeros, numbers.tobytes())
        )
    batches = list(read_trace(tmp_path / "t").batches())
    assert len(batches) == 3
    assert all(batch.data == batch.offset.astype("<u4").tobytes() for batch in batches)


def test_every_truncation_gives_a_prefix_and_a_warning(scratch):
    whole, lengths = SAMPLE.read_bytes(), set()
    for size in range(layout.SIGNATURE.size, len(whole)):
        scratch.write_bytes(whole[:size])
        trace, events = read_all(scratch)
        assert events == EVENTS[: len(events)] and "truncated" in trace.damage
        lengths.add(len(events))
    assert lengths == set(range(len(EVENTS) + 1))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not a bento trace"),
        (b"\x7fELF" + bytes(99), "not a bento trace"),
        (layout.SIGNATURE.pack(layout.MAGIC, layout.VERSION + 1), "newer bento"),
    ],
)
def test_foreign_and_newer_files_are_refused(scratch, content, cause):
    scratch.write_bytes(content)
    with pytest.raises(BentoError, match=cause):
        read_trace(scratch)


LOADS = [
    Event(Kind.HOLD, 0, 1),
    Event(Kind.LOAD, 0, 1, 1, 64, 8, Flag.LOCKED),
    *(Event(kind, 0, 1, 0, 99, 1) for kind in Kind if kind >= Kind.TRANSMIT),
]


def write_loads_example(path):
    with TraceWriter(path, HEADER) as writer:
        for entry in (Module("/opt/store"), SITE, Thread(7, 8), Mapping("/pmem/pool")):
            writer.define(entry)
        for event in LOADS:
            writer.add(event)
    return path


def test_loads_and_messages_are_read_back(tmp_path):
    for path in (SAMPLE.with_name("version-3-loads.trace"), write_loads_example(tmp_path / "t")):
        trace, events = read_all(path)
        assert (events, trace.damage) == (LOADS, None)


def test_what_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(BentoError, match="not a regular file"):
        read_trace(tmp_path)
    with pytest.raises(BentoError, match="No such file"):
        read_trace(tmp_path / "absent")


@settings(max_examples=300)
@given(st.data())
def test_damaged_bytes_never_become_wrong_events(scratch, data):
    content = bytearray(SAMPLE.read_bytes())
    place = data.draw(st.integers(layout.SIGNATURE.size, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    scratch.write_bytes(content)
    trace, events = read_all(scratch)
    assert events == EVENTS[: len(events)] and trace.damage


VALUES = st.recursive(
    st.integers(-3, 3)
    | st.integers()
    | st.text(max_size=3)
    | st.booleans()
    | st.none()
    | st.floats(),
    lambda inner: st.lists(inner, max_size=3),
)
ROWS = st.builds(
    lambda name, values: json.dumps([[name, *values]]).encode(),
    st.sampled_from("header module site thread mapping area gap outcome other".split()),
    st.lists(VALUES, max_size=6),
)
ONE_EVENT = st.binary(min_size=20, max_size=30).map(layout.COUNT.pack(1).__add__)


@settings(max_examples=400)
@given(st.integers(0, 5), ROWS | ONE_EVENT | st.binary())
def test_nonsense_with_a_right_checksum_is_survived(scratch, chunk, plain):
    stored = zstandard.compress(plain)
    head = layout.CHUNK.pack(chunk, len(stored), len(plain), zlib.crc32(stored, chunk))
    scratch.write_bytes(SAMPLE.read_bytes() + head + stored)
    assert read_all(scratch)[1][: len(EVENTS)] == EVENTS


FILE_EVENTS = [
    Event(Kind.FILE_WRITE, 0, 0, 1, 10, 5, data=b"entry"),
    Event(Kind.STORE, 0, 0, 3, 0, 2, data=b"pm"),
    Event(Kind.FILE_RENAME, 0, 0, 1, 2),
    Event(Kind.SEND, 0, 0, 0, 0, 3, data=b"OK\n"),
]


def write_files_example(path):
    with TraceWriter(path, HEADER) as writer:
        writer.define(Thread(7, 8))
        for name in ("/log.new", "/log", "/pool"):
            writer.define(Mapping(name, pm=name == "/pool"))
        for event in FILE_EVENTS:
            writer.add(event)
    return path


@pytest.mark.parametrize("stored", [True, False], ids=["the stored sample", "a new file"])
def test_payloads_are_kept_apart_from_stores(tmp_path, stored):
    path = SAMPLE.with_name("version-2.trace") if stored else write_files_example(tmp_path / "t")
    trace, events = read_all(path)
    assert (events, trace.damage) == (FILE_EVENTS, None)
    assert [batch.data for batch in trace.batches()] == [b"pm"]


NUMBERED_FILES = [Mapping("", False, False, 1), Mapping("/log", False, False, 0)]
SYNC_EVENTS = [
    Event(Kind.FILE_CREATE, 0, 0, 1, 0o100644),
    Event(Kind.FILE_ZERO, 0, 0, 1, 0, 512),
    Event(Kind.FILE_SYNC, 0, 0, 1, flags=Flag.DATA_ONLY),
    Event(Kind.SYNC_TIME, offset=1500),
    Event(Kind.FILE_LINK, 0, 0, 1, 2),
]


def write_syncs_example(path):
    with TraceWriter(path, HEADER) as writer:
        for entry in (Thread(7, 8), *NUMBERED_FILES):
            writer.define(entry)
        for event in SYNC_EVENTS:
            writer.add(event)
    return path


def test_files_have_numbers(tmp_path):
    for path in (SAMPLE.with_name("version-3.trace"), write_syncs_example(tmp_path / "t")):
        trace, events = read_all(path)
        assert (trace.mappings[1:], events, trace.damage) == (NUMBERED_FILES, SYNC_EVENTS, None)
