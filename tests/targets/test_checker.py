"""The checker must be able to fail, or passing a crash test would mean nothing."""

import pytest

from bench.ycsb.crash_script import crash_steps, write_script
from tests.targets.programs import INDEXES, answers, target
from tests.tools import run

STEPS = [("put", 5, 1), ("put", 6, 2), ("put", 5, 3), ("remove", 6), ("put", 7, 4)]


def check(index, folder, performed, acknowledged, script=STEPS):
    (folder / "pool").unlink(missing_ok=True)
    answers(target(index), folder / "pool", performed, "--keys", 200)
    (folder / "output").write_text("ok\n" * acknowledged)
    command = [target(index), "check", folder / "pool", write_script(folder / "script", script)]
    return run(*command, status=None, env={"BENTO_OUTPUT": str(folder / "output")})


@pytest.mark.parametrize("index", INDEXES)
def test_accepts_just_the_acknowledged_operations_and_perhaps_the_next(index, tmp_path):
    for performed in range(len(STEPS) + 1):
        for acknowledged in range(len(STEPS) + 1):
            status = check(index, tmp_path, STEPS[:performed], acknowledged).returncode
            assert status == (0 if performed - acknowledged in (0, 1) else 1)


@pytest.mark.parametrize("index", INDEXES)
def test_rejects_a_key_that_nobody_wrote(index, tmp_path):
    done = check(index, tmp_path, [*STEPS, ("put", 99, 0)], len(STEPS))
    assert (done.returncode, done.stderr) == (1, "after the crash, there are 3 pairs, not 2\n")


@pytest.mark.parametrize("index", INDEXES)
def test_the_crash_script_passes_from_start_and_end(index, tmp_path):
    steps = crash_steps()
    for done in [0, len(steps)]:
        assert check(index, tmp_path, steps[:done], done, steps).returncode == 0
