import pytest

import bento
from bento.support.errors import BentoError
from tests.rewriting.rewriter.building import ALONE, PROGRAMS, patched, unconverted
from tests.tools import compile_program, run


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    output = tmp_path_factory.mktemp("threads") / "threads"
    return compile_program(output, "-O2", "-pthread", PROGRAMS / "threads.c")


def test_threads_give_the_same_results(program, backend):
    output, result = patched(program, backend)
    assert result.sites and not unconverted(result)
    assert run(output).stdout == run(program).stdout == "4000 4000000\n"


def test_one_thread_is_not_assumed_of_a_program_that_starts_more(program, tmp_path):
    output = tmp_path / "out"
    with pytest.raises(BentoError, match="pthread_create"):
        bento.patch(program, output, assume=ALONE)
    assert not output.exists()
    result = bento.patch(program, output, assume=ALONE, force=True)
    assert "single-threaded" in str(result.to_json())
    assert b"single-threaded" in output.read_bytes()


def test_nor_of_a_static_one(tmp_path):
    program = compile_program(tmp_path / "static", "-static", "-pthread", PROGRAMS / "threads.c")
    with pytest.raises(BentoError, match="thread"):
        patched(program, assume=ALONE)
