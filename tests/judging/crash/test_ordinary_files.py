"""The files beside a pool, however the program writes them."""

from pathlib import Path

import pytest

import bento
from tests import tools


@pytest.fixture
def sidecar(program):
    Path("script").write_text("five\nsix\nlist\n")
    Path("old/inner").mkdir(parents=True)
    Path("old/inner/value-1").write_text("the user's")

    def test(way, **options):
        command = [program("sidecar"), "pool", way]
        return bento.crashtest(command, script="script", budget=20, pm=["*/pool"], **options)

    return test


@pytest.mark.parametrize("way", ["copy", "sendfile", "tmpfile", "symlink", "syncfs", "renamed"])
def test_a_correct_program_passes(sidecar, way):
    result = sidecar(way, lose_unsynced=True, checker=["true", "{}"])
    assert (result.passed, result.warnings) == (True, [])
    assert sorted(map(str, Path().iterdir())) == ["old", "script"]


def test_a_missing_sync_is_found_unless_the_test_keeps_it(sidecar):
    assert sidecar("unsynced", lose_unsynced=False).passed
    cause = sidecar("unsynced").failure.cause
    assert (cause.kind, cause.overtaken_by.pool) == ("missing-sync", str(Path("pool").absolute()))


def test_a_change_that_was_not_recorded_is_named(sidecar):
    assert any("value0, which bento could not record" in w for w in sidecar("mapped").warnings)


def test_a_pool_on_standard_input_stays_private(program):
    Path("pool").write_bytes(bytes(40))
    command = f"echo five | {program('sidecar')} /dev/fd/7 plain"
    with Path("pool").open("r+b") as pool:
        words = ["--checker", "true {}", "--", "sh", "-c", f"exec 7<&0; {command}"]
        tools.bento("crashtest", *words, stdin=pool)
    assert Path("pool").read_bytes() == bytes(40)
