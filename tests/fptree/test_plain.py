import gzip
import random
from pathlib import Path

import pytest

import bento
from bench.ycsb.crash_script import crash_steps, write_script
from tests.targets import test_indexes as shared
from tests.targets.programs import answers, reference_answers, target


@pytest.mark.parametrize("shape", shared.KEY_SHAPES)
@pytest.mark.parametrize("build", ["fptree", "fptree-expert"])
def test_matches_a_dictionary_across_reopenings(build, shape, tmp_path):
    chance, pairs = random.Random(1), {}
    keys = shared.KEY_SHAPES[shape](chance, 5000)
    for phases in [[(1, 0), (0, 1), (1, 0)], [(1, 1)], [(0, 1), (3, 1)]]:
        steps = []
        for weights in phases:
            steps += shared.churn(chance, keys, weights, scans=True)
            chance.shuffle(keys)
        assert answers(target(build), tmp_path / "pool", steps) == reference_answers(pairs, steps)


def test_a_queue_reuses_its_emptied_leaves(tmp_path):
    steps = []
    for key in range(1, 30_000):
        steps += [("put", key + 1000, key), ("remove", key), ("get", key + 500)]
    found = answers(target("fptree"), tmp_path / "pool", steps, "--keys", 1000)
    assert found == reference_answers({}, steps)


def test_a_full_pool_loses_nothing(tmp_path):
    shared.test_a_full_pool_is_an_error_that_loses_nothing_and_space_is_reused("fptree", tmp_path)


def test_a_damaged_pool_never_crashes_or_hangs_the_program(tmp_path):
    shared.test_a_damaged_pool_never_crashes_or_hangs_the_program("fptree", tmp_path)


def test_a_pool_of_format_1_opens(tmp_path):
    sample = Path(__file__).parent / "samples/fptree-1.pool.gz"
    (tmp_path / "pool").write_bytes(gzip.decompress(sample.read_bytes()))
    found = answers(target("fptree"), tmp_path / "pool", [("scan", 1, 200)])
    assert found == [" ".join(f"{key**3}={key}" for key in range(1, 101))]


@pytest.mark.parametrize("build", ["fptree", "fptree-expert"])
def test_every_crash_state_recovers(build, tmp_path):
    program, script = str(target(build)), str(write_script(tmp_path / "script", crash_steps(70)))
    command = [program, "run", str(tmp_path / "pool"), script]
    checker = [program, "check", "{}", script]
    result = bento.crashtest(command, checker, budget=500, keep=tmp_path / "kept")
    assert result.passed, result.failure
    assert result.tried > 100
