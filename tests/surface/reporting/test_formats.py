"""The writers, on traces that need no program."""

import csv
import io
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bento
from bento.running.events import (
    WITH_TWO_PATHS,
    Detail,
    Event,
    Flag,
    Header,
    Kind,
    Mapping,
    Module,
    Site,
    Thread,
)
from bento.running.events import TraceWriter as Writer
from bento.surface.commands.report import FORMATS
from tests import tools
from tests.judging.findings.traces import BASE, SIZE, write_trace
from tests.surface.reporting.sarif_schema import valid_sarif

WASTEFUL = "st a; FL a; FL= a; MF; MF; st b; WB b; SF; st c; FL stack"


@pytest.fixture
def trace(tmp_path):
    return write_trace(tmp_path / "run.trace", WASTEFUL)


def test_json_has_the_documented_totals(trace):
    document = json.loads(tools.bento("report", trace, "--format", "json").stdout)
    assert document["schema"] == 1
    assert document["totals"] == {
        **{"clflush": 3, "clflushopt": 0, "clwb": 1, "sfence": 1, "mfence": 2},
        **{"flushes": 4, "fences": 3, "flushes_outside_pm": 1},
        **{"redundant_flushes": 1, "redundant_fences": 1},
    }
    assert sum(site["count"] for site in document["sites"]) == 7


def test_the_advice_on_a_redundant_fence_is_careful(trace):
    (finding,) = (f for f in bento.report(trace).findings if f["kind"] == "redundant-fence")
    assert "may still order other things" in finding["advice"]


def test_sarif_is_valid_and_the_schema_can_object(trace):
    text = bento.report(trace).render("sarif")
    run = valid_sarif(text)
    rules = {rule["id"] for rule in run["tool"]["driver"]["rules"]}
    assert (
        {"redundant-flush", "unpersisted-store"} <= {r["ruleId"] for r in run["results"]} <= rules
    )
    with pytest.raises(jsonschema.ValidationError):
        valid_sarif(text.replace('"warning"', '"loud"'))


def test_against_shows_before_and_after(trace, tmp_path):
    result = bento.report(write_trace(tmp_path / "after", "st a; WB a; SF"), against=trace)
    assert result.to_json()["against"]["totals"]["flushes"] == 4
    assert ["flushes", "4", "1", "-75%"] in [line.split() for line in result.render().splitlines()]
    assert len({row["trace"] for row in csv.DictReader(io.StringIO(result.render("csv")))}) == 2
    with pytest.raises(bento.BentoError, match="leave out --against"):
        result.render("sarif")


@pytest.mark.parametrize("name", ["=1+2", "+a", "-a", "@SUM(A1)", " =a"])
def test_a_name_is_no_formula_in_csv(tmp_path, name):
    trace = write_trace(tmp_path / "t", "FL a", module=name + '",\n\x1b[2J')
    (row,) = csv.DictReader(io.StringIO(bento.report(trace).render("csv")))
    assert row["module"] == f"'{name}" + '",\\n\\x1b[2J'


def test_the_store_log_is_pmemchecks(tmp_path):
    trace = write_trace(tmp_path / "t", "st a; FL a; st b; WB b; FL stack; SF; nt c; MF")
    a, b, c = (f"{BASE + 64 * line:#x}" for line in range(3))
    assert bento.report(trace).render("pmemcheck").split("|") == [
        *("START", f"REGISTER_FILE;/mnt/pool;{BASE:#x};{SIZE:#x};0x0"),
        *(f"STORE;{a};0x1;0x8", f"FLUSH;{a};0x40", "FENCE"),
        *(f"STORE;{b};0x3;0x8", f"FLUSH;{b};0x40", "FENCE"),
        *(f"STORE;{c};0x7;0x8", f"FLUSH;{c};0x40", "FENCE", "STOP\n"),
    ]


def test_a_store_log_needs_stores_and_leaves_no_file_without_them(tmp_path):
    trace = write_trace(tmp_path / "t", "FL a", detail=Detail.FLUSHES)
    done = tools.bento("report", trace, "--format", "pmemcheck", "-o", tmp_path / "log", status=2)
    assert "--stores" in done.stderr
    assert list(tmp_path.iterdir()) == [trace]


def test_the_trace_is_not_overwritten_by_its_report(trace):
    with pytest.raises(bento.BentoError, match="also an input"):
        bento.report(trace).write(trace)


def test_a_truncated_trace_is_reported_up_to_the_damage(tmp_path):
    trace = write_trace(tmp_path / "t", "WB a; SF;" * 100, batch=20)
    trace.write_bytes(trace.read_bytes()[: trace.stat().st_size * 2 // 3])
    done = tools.bento("report", trace, "--json")
    document = json.loads(done.stdout)
    assert document["truncated"] and 0 < document["totals"]["clwb"] < 100
    assert "warning:" in done.stderr and "truncated" in done.stderr


def test_a_foreign_file_gets_one_line():
    done = tools.bento("report", __file__, status=2)
    assert done.stderr == f"bento: {__file__} is not a bento trace\n"


NAMES = st.text(st.characters(), max_size=6) | st.just("\udcff\0/bin/sh")
HUGE = st.sampled_from([0, 63, 64, 1 << 47, 1 << 63, (1 << 64) - 1])
EVENTS = st.builds(
    Event,
    kind=st.sampled_from(Kind),
    thread=st.just(0),
    data=st.just(b""),
    site=st.integers(0, 2),
    mapping=st.integers(0, 1),
    offset=HUGE,
    size=st.sampled_from([0, 8, (1 << 32) - 1]),
    flags=st.sampled_from(Flag),
)


@settings(max_examples=40)
@given(NAMES, HUGE, st.lists(EVENTS, max_size=12))
def test_no_readable_trace_breaks_a_writer(tmp_path_factory, name, address, events):
    path = tmp_path_factory.getbasetemp() / "odd.trace"
    with Writer(path, Header(command=(name,), detail=Detail.STORES)) as writer:
        writer.define(Site(writer.define(Module(name)), address))
        writer.define(Site(writer.define(Module("/bin/true")), address))
        writer.define(Thread(1, 1))
        writer.define(Mapping(name))
        for event in events:
            event = event._replace(offset=0) if event.kind in WITH_TWO_PATHS else event
            writer.add(event._replace(data=bytes(9)) if event.kind == Kind.STORE else event)
    result = bento.report(path)
    assert result.totals["clwb"] == sum(event.kind == Kind.CLWB for event in events)
    for format in set(FORMATS) - {"pmemcheck"}:
        assert b"\x1b" not in result.render(format).encode()
