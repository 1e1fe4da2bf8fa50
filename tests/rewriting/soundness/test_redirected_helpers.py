"""A redirected helper is not quite what `--redirect` says. The output works, or is refused."""

import pytest

import bento
from tests.rewriting.soundness import checking
from tests.tools import run


@pytest.mark.parametrize(
    "redirect", ["same_length=persist", "same_start=persist", "copy_same_length=copy-persist"]
)
def test_an_argument_that_the_compiler_dropped(tmp_path, redirect):
    program, output = checking.build(tmp_path, "changed_arguments.c", "clang -O2"), tmp_path / "out"
    try:
        bento.patch(program, output, redirect=[redirect])
    except bento.BentoError as refusal:
        assert redirect.partition("=")[0] in str(refusal)
        assert not output.exists()
    else:
        assert run(output).stdout == "ok\n"


@pytest.mark.parametrize(
    "redirect", ["persist=persist", "persist=flush", "copy=copy", "copy=copy-persist"]
)
def test_an_empty_range_touches_nothing(tmp_path, redirect):
    program = checking.build(tmp_path, "empty_range.c", "gcc -O2")
    assert bento.patch(program, tmp_path / "out", redirect=[redirect]).redirects
    assert run(tmp_path / "out").stdout == "ok\n"
