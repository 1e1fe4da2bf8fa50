import os

from bento.running.events import Detail
from bento.running.tracers import Run, record
from tests.running.tracers.tracing import PROGRAMS, counts, gaps, story
from tests.tools import compile_program, run


def test_the_engines_agree_on_libpmemobj(tmp_path):
    program = compile_program(tmp_path / "program", "-O2", PROGRAMS / "transactions.c", "-lpmemobj")
    run("pmempool", "create", "obj", pool := tmp_path / "pool")
    run(program, pool)
    fresh, stories = pool.read_bytes(), []
    env = {**os.environ, "PMEM_IS_PMEM_FORCE": "1"}
    for engine, detail in [("probe", Detail.FLUSHES), ("ptrace", Detail.STORES)]:
        pool.write_bytes(fresh)
        trace = record(
            Run([program, pool], engine=engine, detail=detail, env=env), tmp_path / "trace"
        )
        assert (trace.outcome.status, gaps(trace)) == (0, [])
        stories.append(story(trace))
    assert stories[0] == stories[1] and counts(trace)["sfence"] > 10
