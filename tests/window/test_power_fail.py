"""Power fails at a random moment, and a new process gets only what programs/disk.c kept."""

import os
import random
import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from bench.ycsb.crash_script import write_script
from tests.targets.programs import INDEXES, target
from tests.tools import run

MODES = ["transparent", "user-directed", "static"]
LOG_KINDS = range(5)
POOL_BYTES = 4 << 20
WINDOW = 128 << 10
# A static save writes the whole pool, and the header's mark twice.
STATIC_WINDOW = POOL_BYTES + 16


@dataclass
class Aftermath:
    disk: Path
    output: bytes
    status: int
    final_bytes: int


def cut_power(disk_library, pool, command, notice, after_bytes, **variables):
    disk, final = shutil.copy(pool, pool.with_name("disk")), pool.with_name("final")
    env = {**os.environ, "LD_PRELOAD": disk_library, "DISK": disk, "DISK_FINAL": final, **variables}
    pipe = subprocess.PIPE
    with subprocess.Popen(list(map(str, command)), stdin=pipe, stdout=pipe, env=env) as process:
        try:
            output = process.stdout.read(after_bytes)
            if notice == "call":
                process.stdin.write(b"!")
                process.stdin.flush()
            else:
                process.send_signal(signal.SIGUSR1 if notice == "signal" else signal.SIGKILL)
            output += process.stdout.read()
            process.wait()
        finally:
            process.kill()
    pool.unlink()
    return Aftermath(disk, output, process.returncode, int.from_bytes(final.read_bytes(), "little"))


@pytest.fixture
def interrupt_writers(disk_library, writers, tmp_path, request):
    chance = random.Random(request.node.name)

    def interrupt(workload, mode, notice):
        pool, window = tmp_path / "pool", STATIC_WINDOW if mode == "static" else WINDOW
        run(writers, "create", pool, POOL_BYTES)
        command = [writers, "run", pool, workload, MODES.index(mode), window]
        after = cut_power(disk_library, pool, command, notice, chance.randrange(1000, 4000))
        counts = [after.output.count(digit) for digit in b"012"]
        assert after.final_bytes <= window
        return after, run(writers, "check", after.disk, workload, *counts, status=None)

    return interrupt


@pytest.mark.parametrize("notice", ["call", "signal"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("workload", ["scatter", *LOG_KINDS])
def test_every_acknowledged_write_survives(interrupt_writers, workload, mode, notice):
    for _ in range(3 if workload == "scatter" else 1):
        after, check = interrupt_writers(workload, mode, notice)
        assert after.status == (0 if notice == "call" else -signal.SIGPWR)
        assert after.final_bytes > 0
        assert check.returncode == 0, check.stderr


@pytest.mark.parametrize(
    ("mode", "complaint"), [("transparent", "PMR_ERR_UNSAVED"), ("static", "memcmp")]
)
def test_a_crash_with_no_notice_loses_writes(interrupt_writers, mode, complaint):
    _, check = interrupt_writers("scatter", mode, "none")
    assert check.returncode == 1
    assert complaint in check.stderr


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("index", [*INDEXES, "fptree"])
def test_targets_keep_every_acknowledged_pair(disk_library, tmp_path, index, mode):
    program, pool, chance = (
        target(f"{index}-window"),
        tmp_path / "pool",
        random.Random(index + mode),
    )
    # More answers than a pipe holds, so that the run cannot end before the notice.
    steps = [("put", chance.randrange(1, 20_000) * 0x10001, value) for value in range(40_000)]
    script = write_script(tmp_path / "script", steps)
    run(program, "run", "--keys", 20_000, pool, write_script(tmp_path / "empty", []))
    window = pool.stat().st_size if mode == "static" else WINDOW
    after = cut_power(
        disk_library,
        pool,
        [program, "run", pool, script],
        "signal",
        chance.randrange(15_000, 25_000),
        WINDOW_MODE=mode,
        WINDOW_BYTES=str(window),
    )
    assert after.status == -signal.SIGPWR
    assert 0 < after.final_bytes <= window
    (tmp_path / "output").write_bytes(after.output)
    run(program, "check", after.disk, script, env={"BENTO_OUTPUT": str(tmp_path / "output")})
