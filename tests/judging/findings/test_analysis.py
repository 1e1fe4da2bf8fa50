import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bento.judging.findings import unpersisted
from bento.judging.findings.analysis import Analysis
from bento.judging.findings.histogram import Histogram
from bento.running.events import Event, Kind, Mapping, Thread, TraceWriter, read_trace
from bento.running.events.records import Detail, Header
from tests.judging.findings.traces import write_trace


@pytest.fixture(scope="module")
def analyse(tmp_path_factory):
    path = tmp_path_factory.mktemp("findings") / "trace"
    return lambda script, **options: Analysis(read_trace(write_trace(path, script, **options)))


def counts(analysis, kind):
    return [finding.count for finding in analysis.findings if finding.kind == kind]


@pytest.mark.parametrize("batch", [1, None])
@pytest.mark.parametrize(
    ("script", "redundant"),
    [
        ("WB a; SF", 0),
        ("SF; WB a; SF; MF", 2),
        ("FL= a; MF", 0),
        ("WB a; 1:SF; SF", 1),
        ("WB a; 1:WB b; SF; 1:SF; 1:SF", 1),
    ],
)
def test_a_fence_is_redundant_without_a_flush_of_its_own_thread(analyse, script, redundant, batch):
    assert analyse(script, batch=batch).totals["redundant_fences"] == redundant


@pytest.mark.parametrize(
    ("script", "lines"),
    [
        ("st a; FL a", 0),
        ("st a; WB a", 1),
        ("st a; WB a; 1:SF", 1),
        ("st a; 1:WB a; 1:SF", 0),
        ("st a; WB a; st a; SF", 1),
        ("st a; WB a; lock", 0),
        ("st a; WB a; xchg b; FL b", 0),
        ("nt a; FL a", 0),
        ("nt a; SF", 0),
        ("st a; st 64; msync a", 1),
        ("st a; st b; st b; FL c; MF", 2),
    ],
)
def test_stores_that_were_never_persisted(analyse, script, lines):
    assert sum(counts(analyse(script), "unpersisted-store")) == lines


def unpersisted_by_the_book(steps):
    lost = set()
    for index, (thread, name, line) in enumerate(steps):
        later = steps[index + 1 :]
        fenced = [(t, "SF") in [s[:2] for s in later[n:]] for n, (t, _, _) in enumerate(later)]
        flushed = any(
            what == line and (how == "FL" or (how == "WB" and fenced[n]))
            for n, (_, how, what) in enumerate(later)
        )
        drained = name == "nt" and (thread, "SF") in [s[:2] for s in later]
        if name in ("st", "nt") and not (flushed or drained):
            lost.add((name, line))
        elif name in ("st", "nt"):
            lost -= {
                ("st", line),
                ("nt", line),
            }  # It has overwritten the earlier stores to its word.
    return lost


STEP = st.tuples(
    st.sampled_from("01"), st.sampled_from(["st", "nt", "FL", "WB", "SF"]), st.sampled_from("abc")
)


@settings(max_examples=80)
@given(st.lists(STEP, min_size=1, max_size=25), st.integers(1, 5))
def test_the_array_passes_agree_with_the_definition_however_a_trace_is_cut(analyse, steps, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unpersisted, "_ROWS_PER_PASS", 1)
        found = analyse("; ".join(f"{t}:{name} {line}" for t, name, line in steps), batch=batch)
    assert sum(counts(found, "unpersisted-store")) == len(unpersisted_by_the_book(steps))


def test_a_long_store_is_unpersisted_in_each_line_that_was_not_flushed(tmp_path):
    with TraceWriter(tmp_path / "t", Header(detail=Detail.STORES)) as writer:
        writer.define(Thread(1, 1))
        pool = writer.define(Mapping("pool"))
        writer.add(Event(Kind.STORE, mapping=pool, offset=60, data=bytes(70)))
        writer.add(Event(Kind.CLFLUSH, mapping=pool, offset=64))
    assert counts(Analysis(read_trace(tmp_path / "t")), "unpersisted-store") == [2]


@pytest.mark.parametrize("batch", [7, None])
def test_a_log_header_is_persisted_again_and_again_but_its_entries_are_not(analyse, batch):
    log = analyse("".join(f"WB {n}; SF; FL 0; SF;" for n in range(4, 104)), batch=batch)
    (finding,) = (f for f in log.findings if f.kind == "repeated-line")
    assert (finding.count, finding.rows[0].kind) == (92, "clflush")
    assert "pool+0x0" in finding.message


@pytest.mark.parametrize("batch", [7, None])
@pytest.mark.parametrize(("stride", "partial"), [(1, []), (2, [100]), (4, [200])])
def test_partly_written_blocks(analyse, stride, partial, batch):
    script = "".join(f"WB {n * stride}; SF;" for n in range(200))
    assert counts(analyse(script, batch=batch), "partial-block") == partial


def test_lost_data_ranks_first_and_the_rest_by_cost(analyse):
    found = analyse("st z; WB a; SF; SF;" + "WB= a;" * 3 + "FL stack;" * 5).findings
    kinds = ["unpersisted-store", "flush-outside-pm", "redundant-flush", "redundant-fence"]
    assert [finding.kind for finding in found] == kinds


@given(st.lists(st.lists(st.integers(0, 1 << 40), max_size=9), max_size=6))
def test_a_histogram_that_widens_keeps_every_position_in_its_cell(batches):
    histogram = Histogram(8, 1)
    for positions in batches:
        histogram.add(np.array(positions, np.int64), np.zeros(len(positions), np.int64))
    cells = [(at - histogram.start) // histogram.width for batch in batches for at in batch]
    assert histogram.rows == [[cells.count(n)] for n in range(max(cells, default=-1) + 1)]
