import pytest

import bento
from bento.running.events import Detail, Flag, Kind
from tests.running.tracers.tracing import PROGRAMS, play
from tests.tools import compile_program


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("loads") / "loads"
    return compile_program(path, "-O1", "-pthread", PROGRAMS / "loads.c")


def test_each_form_of_load_has_its_bytes(program, tmp_path):
    trace = play(program, "forms", tmp_path, detail=Detail.STORES, loads=True)
    loads = [(e.offset, e.size, e.flags) for e in trace.events() if e.kind == Kind.LOAD]
    assert loads == [
        (1, 1, 0),
        (8, 2, 0),
        (60, 16, 0),
        (128, 4, 0),
        (136, 8, Flag.LOCKED),
        (208, 8, 0),
        (256, 8, 0),
        (320, 4, 0),
        (384, 40, 0),
        (448, 4, 0),
        (512, 4, 0),
        (832, 3, Flag.KERNEL),
    ]
    assert (trace.outcome.status, trace.gaps) == (0, [])


def test_a_spin_is_recorded_once_before_the_store_and_once_after_it(program, tmp_path):
    trace = play(program, "spin", tmp_path, detail=Detail.STORES, loads=True)
    kinds = [event.kind for event in trace.events() if event.kind in (Kind.LOAD, Kind.STORE)]
    assert kinds in ([Kind.LOAD, Kind.STORE, Kind.LOAD], [Kind.STORE, Kind.LOAD])


def test_a_report_reads_past_loads(program, tmp_path):
    counts, reports = [], []
    for loads in (False, True):
        command, trace = [program, "forms", tmp_path / f"pool{loads:d}"], tmp_path / "trace"
        counts.append(bento.trace(command, trace, stores=True, loads=loads).counts.get("load"))
        reports.append([(each["kind"], each["count"]) for each in bento.report(trace).findings])
    assert counts == [None, 12]
    assert reports[0] == reports[1]


def test_only_the_probe_records_loads(program, tmp_path):
    with pytest.raises(bento.BentoError, match="only by the probe"):
        bento.trace([program, "forms", "pool"], tmp_path / "trace", engine="ptrace", loads=True)
