"""Debian's libpmem and libpmem2, on their clflush paths."""

import re
from functools import cache
from pathlib import Path

import pytest

import bento
from tests.rewriting.rewriter.building import PROGRAMS, sites_of, stepped_program, unconverted
from tests.rewriting.rewriter.execution import execute
from tests.rewriting.rewriter.guarantees import assert_kept
from tests.tools import compile_program, run

CLFLUSH_PATH = {
    "PMEM_IS_PMEM_FORCE": "1",
    "PMEM2_FORCE_GRANULARITY": "CACHE_LINE",
    "PMEM_NO_CLWB": "1",
    "PMEM_NO_CLFLUSHOPT": "1",
}
CODE_PATHS = {
    "widest": {},
    "sse2": {"PMEM_AVX": "0", "PMEM_AVX512F": "0"},
    "avx": {"PMEM_AVX": "1", "PMEM_AVX512F": "0"},
    "clflushopt": {"PMEM_NO_CLFLUSHOPT": "0"},
}
# An input is a size times 64, plus the offset in the line.
INPUTS = [0, 1 * 64, 7 * 64 + 56, 40 * 64 + 8, 64 * 64, 481 * 64 + 24, 4090 * 64 + 56]
LIBRARIES = ["pmem", "pmem2"]


def installed(name):
    return Path(run("gcc", f"-print-file-name=lib{name}.so.1").stdout.strip())


@pytest.fixture(scope="module")
def libraries(tmp_path_factory, backend):
    """The environment that selects the patched libraries, and the result for each."""
    folder = tmp_path_factory.mktemp("libraries")
    results = {
        name: bento.patch(installed(name), folder / f"lib{name}.so.1", backend=backend, cpu="intel")
        for name in LIBRARIES
    }
    return {**CLFLUSH_PATH, "LD_LIBRARY_PATH": str(folder)}, results


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    @cache
    def program(name):
        output = tmp_path_factory.mktemp(name) / "user"
        return stepped_program(output, PROGRAMS / "libpmem.c", f"-D{name.upper()}", f"-l{name}")

    return program


@pytest.mark.parametrize("name", LIBRARIES)
def test_every_clflush_is_converted(libraries, name):
    result = libraries[1][name]
    listing = run("objdump", "-d", installed(name)).stdout
    assert len(sites_of(result, "clflush")) == len(re.findall(r"\tclflush ", listing)) > 0
    assert not unconverted(result)


@pytest.mark.parametrize("path", CODE_PATHS)
@pytest.mark.parametrize("name", LIBRARIES)
def test_same_bytes_and_guarantees(libraries, user, name, path):
    before = execute(user(name), INPUTS, {**CLFLUSH_PATH, **CODE_PATHS[path]})
    after = execute(user(name), INPUTS, {**libraries[0], **CODE_PATHS[path]})
    assert_kept(before, after)
    assert not any(e.counts["clflush"] or e.counts["clflushopt"] for e in after.values())
    old, new = (executions["persist_eight_lines", 0].counts for executions in (before, after))
    assert old["clflushopt" if path == "clflushopt" else "clflush"] == new["clwb"] == 8
    # libpmem2 drains in a function of its own, which the flush loop reaches only by a pointer.
    drain = old["sfence"] if name == "pmem2" else 0
    assert new["sfence"] + new["mfence"] + new["lock"] <= 2 + drain


def test_pmempool_and_libpmemobj_work_on_top(libraries, tmp_path):
    env, pool = libraries[0], tmp_path / "pool"
    program = compile_program(tmp_path / "objects", PROGRAMS / "objects.c", "-lpmemobj")
    assert env["LD_LIBRARY_PATH"] in run("ldd", program, env=env).stdout
    run("pmempool", "create", "obj", pool, env=env)
    assert run(program, pool, env=env).stdout == "5050\n"
    assert run(program, pool, env=CLFLUSH_PATH).stdout == "10100\n"
    assert run(program, pool, env=env).stdout == "15150\n"
    run("pmempool", "check", pool, env=env)
    assert "PMEM OBJ Header" in run("pmempool", "info", pool, env=env).stdout
