"""The library under ASan and UBSan: its C cases, damaged files, and stored samples."""

import re
import shutil
from pathlib import Path

import pytest

from tests.pmruntime.library import PROGRAMS, SANITIZERS, SUBJECTS, HookedLibrary, new_pool
from tests.tools import run

CASES = [
    (program, case)
    for program in ("pool_test", "log_test", "pages_test", "cells_test")
    for case in re.findall(r"^CASE\((\w+)\)", (PROGRAMS / f"{program}.c").read_text(), re.M)
]
SAMPLES = sorted((Path(__file__).parent / "samples").glob("*.tar.xz"))


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    return HookedLibrary(tmp_path_factory.mktemp("sanitized"), *SANITIZERS)


@pytest.mark.parametrize(("program", "case"), CASES)
def test_case(sanitized, tmp_path, program, case):
    done = run(sanitized.link(PROGRAMS / f"{program}.c"), case, cwd=tmp_path)
    assert done.stdout == done.stderr == ""


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_process_may_die_at_any_barrier(sanitized, tmp_path, subject):
    pool = new_pool(tmp_path, subject)
    history = run(sanitized.workload(), "run", subject, pool, 200, env={"DIE_EVERY": "11"}).stdout
    assert "+" in history
    run(sanitized.workload(), "check", subject, pool, history)


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_damaged_file_opens_or_is_refused_unchanged(sanitized, tmp_path, subject):
    pool = new_pool(tmp_path, subject)
    run(sanitized.workload(), "run", subject, pool, 10)
    output = run(sanitized.link(PROGRAMS / "damage_fuzzer.c"), pool, SUBJECTS.index(subject)).stdout
    opened, refused = map(int, output.split())
    assert opened > 50 and refused > 50


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_pools_of_every_format_version_still_open(sanitized, tmp_path, sample):
    """Each pool in a sample is what `pmr_workload run SUBJECT POOL 10` left."""
    shutil.unpack_archive(sample, tmp_path)
    for subject in SUBJECTS:
        run(sanitized.workload(), "check", subject, tmp_path / f"{subject}.pool", "-" + 10 * ".")


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_stored_region_whose_magic_is_zeroed_is_damaged(sanitized, tmp_path, sample):
    shutil.unpack_archive(sample, tmp_path)
    for subject in SUBJECTS:
        pool = tmp_path / f"{subject}.pool"
        damaged = bytearray(pool.read_bytes())
        damaged[4096:4104] = bytes(8)
        pool.write_bytes(damaged)
        done = run(sanitized.workload(), "run", subject, pool, 1, status=1)
        assert "PMR_ERR_DAMAGED" in done.stderr and pool.read_bytes() == damaged


@pytest.mark.parametrize("setting", ["PMR_FLUSH=clwbb", "PMR_SIMD=avx", "PMR_STREAM=yes"])
def test_a_misspelt_setting_is_an_error(sanitized, tmp_path, setting):
    name, value = setting.split("=")
    command = [sanitized.workload(), "init", "pages-cow", tmp_path / "pool"]
    assert "PMR_ERR_UNSUPPORTED" in run(*command, env={name: value}, status=1).stderr
    assert not (tmp_path / "pool").exists()
