"""What a caller of `record` can ask for while the command runs."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from bento.running.events import Detail, Kind
from bento.running.tracers import Marks, Run, TooManyStoresError, record
from tests.running.tracers.tracing import gaps, play


def test_marks_fall_between_the_commands_events(tmp_path):
    marks, (read_end, write_end) = Marks(), os.pipe()
    os.mkfifo(requests := tmp_path / "requests")
    command = ["sh", "-c", f"while read line; do echo $line; done < {requests}"]
    run = Run(command, detail=Detail.STORES, marks=marks, stdout=write_end, timeout=60)
    with ThreadPoolExecutor() as pool, open(read_end) as replies, open(write_end):
        recording = pool.submit(record, run, tmp_path / "trace")
        with requests.open("w", buffering=1) as lines:
            for _ in range(50):
                marks.mark()
                print("line", file=lines)
                replies.readline()
        events = list(recording.result().events())
    marks.mark()
    writes = [e.kind for e in events if e.kind == Kind.INPUT or e[::4] == (Kind.SYSCALL, 1)]
    assert writes == [Kind.INPUT, Kind.SYSCALL] * 50


def test_a_run_is_stopped_when_it_has_stored_too_much(build, tmp_path):
    with pytest.raises(TooManyStoresError, match="more than 100 words"):
        play(build(), "stores", tmp_path, detail=Detail.STORES, most_stored_words=100)
    assert not play(build(), "basic", tmp_path, detail=Detail.STORES, most_stored_words=100).gaps


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("echo > /dev/full", ["space"]),
        ("ulimit -f 1; dd if=/dev/zero of=short bs=5000 count=1", ["space"]),
        ("dd if=/dev/zero of=whole bs=5000 count=1", []),
    ],
)
def test_a_call_that_finds_no_space_is_stated(engine, tmp_path, script, expected):
    run = Run(["sh", "-c", script], cwd=tmp_path, engine=engine)
    assert gaps(record(run, tmp_path / "trace")) == expected
