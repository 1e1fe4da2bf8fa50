"""Every primitive under `bento crashtest`, and with each of its barriers taken away."""

import re

import pytest

import bento
from tests.pmruntime.library import CELLS, LEGACY, SOURCES, SUBJECTS, TUNED, HookedLibrary, new_pool
from tests.tools import BUILD, run

CACHED = {"PMR_STREAM": "0"}
DYING = {"DIE_EVERY": "5", **CACHED}
MSYNC = {"WORKLOAD_MSYNC": "1"}


# The primitive that needs each function's barriers. Recovery's are for a process that has died.
NEEDED_BY = {
    "pmri_region_commit": ("cells-cow-16", {}),
    "pmr_pool_erase": ("cells-fam-16", {}),
    "poplog_write": ("log-poplog-padded", {}),
    "rawl_write": ("log-rawl-padded", {}),
    "classic_write": ("log-classic-padded", {}),
    "header_write": ("log-dancing-padded", {}),
    "empty": ("log-poplog-packed", {}),
    "pmri_log_recover": ("log-poplog-padded", DYING),
    "pmri_pages_copy": ("pages-cow", {}),
    "pmri_pages_log": ("pages-microlog", {}),
    "pmri_pages_apply": ("pages-microlog", {}),
    "recover": ("pages-cow", DYING),
    "fam_write": ("cells-fam-16", {}),
    "cow_write": ("cells-cow-64", {}),
    "apply": ("cells-log-16", {}),
    "persist_all_cells": ("cells-fam-16", DYING),
}


def barrier_sites():
    """FUNCTION:LINE of each barrier in the sources, so that a new one cannot go untested."""
    for source in sorted(SOURCES.glob("*.c")):
        for number, line in enumerate(source.read_text().splitlines(), 1):
            if definition := re.match(r"\w[\w *]*?(\w+)\(", line):
                function = definition[1]
            # pmr_pool_persist() is the caller's barrier, and no primitive's.
            if re.search(r"\bbarrier\(", line) and function != "pmr_pool_persist":
                yield f"{function}:{number}"


@pytest.fixture(scope="module")
def hooked(tmp_path_factory):
    return HookedLibrary(tmp_path_factory.mktemp("hooked")).workload()


def crashtest(program, subject, pool, steps=10, history="", budget=120, **options):
    command = [program, "run", subject, pool, str(steps), history]
    checker = [TUNED, "check", subject, "{}", history]
    keep = pool.parent / "failures"
    return bento.crashtest(command, checker, pm=[pool], budget=budget, keep=keep, **options)


def require_pass(result):
    assert result.passed, result.to_json()
    assert result.tried > 0


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_primitive_survives_a_crash_and_another_in_its_recovery(tmp_path, subject):
    pool, kept = new_pool(tmp_path, subject), tmp_path / "kept"
    require_pass(crashtest(TUNED, subject, pool, keep_all=kept))

    def changed_by_recovery(image):
        pool.write_bytes(image.read_bytes())
        run(TUNED, "run", subject, pool, 0, (image.parent / "output").read_text())
        # The first lines hold the mark that closing a log leaves.
        return pool.read_bytes()[4096 + 128 :] != image.read_bytes()[4096 + 128 :]

    images = sorted(kept.glob(f"*/{pool.name}"))
    # Some primitives recover without writing; for them, any image will do.
    image = next(filter(changed_by_recovery, images[::5]), images[-1])
    history = (image.parent / "output").read_text()
    require_pass(crashtest(TUNED, subject, pool, 2, history, budget=60, start_from=image))


@pytest.mark.parametrize(
    "subject", ["log-poplog-packed", "log-header-padded", "pages-hybrid", *CELLS[1::2]]
)
def test_a_power_cut_after_a_death_loses_nothing_that_recovery_showed(hooked, tmp_path, subject):
    require_pass(crashtest(hooked, subject, new_pool(tmp_path, subject), env=DYING))


@pytest.mark.parametrize(
    ("subject", "fences"),
    [
        ("log-poplog-padded", 1),
        ("log-classic-padded", 2),
        ("pages-cow", 2),
        ("pages-microlog", 4),
        ("cells-fam-64", 1),
    ],
)
def test_a_barrier_is_one_executed_fence(tmp_path, subject, fences):
    def executed(steps):
        command = [TUNED, "run", subject, new_pool(tmp_path, subject), str(steps)]
        bento.trace(command, tmp_path / "trace", engine="ptrace")
        return bento.report(tmp_path / "trace").totals["fences"]

    assert executed(3) - executed(2) == fences


@pytest.mark.parametrize("site", list(barrier_sites()))
def test_no_barrier_can_go(hooked, tmp_path, site):
    subject, env = NEEDED_BY[site.partition(":")[0]]
    pool = new_pool(tmp_path, subject)
    env = {**env, "DROP_BARRIER": site}
    steps = 17 if site.startswith("pmr_pool_erase") else 10
    assert not crashtest(hooked, subject, pool, steps, budget=1000, env=env).passed


@pytest.mark.parametrize("subject", ["log-poplog-packed", "pages-hybrid", "cells-fam-16"])
def test_msync_is_enough_on_an_ordinary_file(tmp_path, subject):
    pool = new_pool(tmp_path, subject)
    require_pass(crashtest(TUNED, subject, pool, env=MSYNC))


@pytest.mark.parametrize(
    ("subject", "stream"),
    [
        ("log-poplog-padded", "1"),
        ("log-classic-packed", "0"),
        ("pages-hybrid", "0"),
        ("cells-fam-64", "1"),
    ],
)
def test_the_legacy_flavour_is_patched_verified_and_crash_tested(
    patched_legacy, tmp_path, monkeypatch, subject, stream
):
    monkeypatch.setenv("PMR_STREAM", stream)
    pool = new_pool(tmp_path, subject)
    verified = bento.verify(LEGACY, patched_legacy, ["run", subject, pool, "3"])
    assert verified.passed, verified.to_json()
    assert verified.before["clwb"] == verified.before["sfence"] == 0
    assert verified.after["clflush"] == 0 < verified.after["clwb"]
    require_pass(crashtest(patched_legacy, subject, pool))


@pytest.fixture(scope="module")
def patched_legacy(tmp_path_factory):
    output = tmp_path_factory.mktemp("legacy") / "patched"
    bento.patch(LEGACY, output, cpu="intel")
    return output


KVSTORE_CHECKER = """#!/bin/sh
found=$("$1" "$2" list) || exit 1
found=${found#key }
done=$((BENTO_OUTPUT_BYTES / 3 + 62))
[ "$found" = "$done" ] || [ "$found" = "$((done + 1))" ]
"""


def test_the_example_survives_a_crash_in_its_checkpoint(tmp_path):
    store, pool, checker = BUILD / "pmruntime" / "kvstore", tmp_path / "pool", tmp_path / "check"
    checker.write_text(KVSTORE_CHECKER)
    puts = [word for number in range(1, 67) for word in ("put", "key", str(number))]
    env = {"PMR_ASSUME_PM": "1"}
    run(store, pool, *puts[: 3 * 62], env=env)
    command = [store, pool, *puts[3 * 62 :]]
    check = ["sh", checker, store, "{}"]
    require_pass(bento.crashtest(command, check, budget=100, keep=tmp_path / "kept", env=env))
