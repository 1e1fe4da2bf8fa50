"""The work of the rules and the proof on one function grows no faster than its flushes."""

import cProfile
import pstats
import re

import pytest

import bento
from tests.judging.proof.pairs import patched_function

COUNTED = re.compile(r"bento/(rewriting/rules|judging/proof|binary/facts/(windows|waits|liveness))")
SHAPES = {
    "lines": "clflush [rdi+{line}]",
    "words": "clflush [rdi+{word}]",
    "optional": "test byte ptr [rsi+{word}], 1; jz 1f; clflush [rdi+{line}]; 1:",
}


def calls_to_patch(folder, shape, count):
    folder.mkdir()
    run = "\n".join(shape.format(line=64 * n, word=8 * n) for n in range(count))
    program, _ = patched_function(folder, f"mov [rdi], rsi; {run}; sfence; ret")
    with cProfile.Profile() as profile:
        result = bento.patch(program, cpu="intel")
    assert not [warning for warning in result.warnings if "not proved" in warning]
    calls = pstats.Stats(profile).stats.items()
    return sum(count for (file, *_), (count, *_) in calls if COUNTED.search(file))


@pytest.mark.parametrize("shape", SHAPES)
def test_five_times_the_flushes_take_about_five_times_the_calls(tmp_path, shape):
    few, many = (calls_to_patch(tmp_path / str(n), SHAPES[shape], n) for n in (60, 300))
    assert many < 6 * few
