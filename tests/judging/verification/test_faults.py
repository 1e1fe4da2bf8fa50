"""Verification of builds that bento did not make: one source, compiled with and without a fault."""

import json
from pathlib import Path

import pytest

import bento
from tests import tools

ORIGINAL = "-DORIGINAL"


def kinds(result):
    return {violation.kind for violation in result.violations}


@pytest.mark.parametrize("flags", [(), ("-DLOCKED_FENCES",), (ORIGINAL,)])
def test_a_sound_conversion_is_verified(ledger, pool, flags):
    result = bento.verify(ledger(ORIGINAL), ledger(*flags), [pool])
    assert result.verdict == "verified", result.to_json()
    assert result.before["clflush"] == result.after["flushes"] == 10
    assert result.points > 20
    assert not pool.exists()


@pytest.mark.parametrize(
    ("fault", "kind", "moment"),
    [
        ("NO_FENCE", "missing-fence", "the store to pool+0x0 has persisted"),
        ("NO_FLUSH", "missing-flush", "the store to pool+0xc0 is lost"),
        ("WRONG_LINE", "missing-flush", "the store to pool+0xc0 is lost"),
        ("FENCE_BEFORE_FLUSH", "missing-fence", "the store to pool+0xc0 is lost"),
        ("FENCE_AFTER_STORE", "missing-fence", "the store to pool+0x0 has persisted"),
        ("NO_LAST_FENCE", "missing-fence", "the program has finished"),
        ("NO_STREAM_FENCE", "missing-fence", "the store to pool+0x40 is lost"),
        ("WRITE_BEFORE_FENCE", "missing-fence", "the write system call has taken effect"),
        ("STORE_BEFORE_FENCE", "early-acknowledgement", "has been seen"),
        ("STORE_BEFORE_FLUSH", "early-acknowledgement", "has been seen"),
        ("NO_LEAD", "missing-leading-fence", "another thread misses the store to pool+0xc0"),
        ("NO_LEAD_AFTER_DRAM", "missing-leading-fence", "another thread misses"),
        ("SWAPPED_IN_LINE", "reordered-store", "the store to pool+0x80 is lost"),
        ("STREAMED_IN_LINE", "reordered-store", "the store to pool+0x80 is lost"),
    ],
)
def test_a_lost_guarantee_is_caught(ledger, pool, fault, kind, moment):
    result = bento.verify(ledger(ORIGINAL), ledger(f"-DFAULT={fault}"), [pool])
    assert kinds(result) == {kind}, result.to_json()
    assert moment in result.violations[0].crash_state
    assert result.to_json()["violations"][0]["site"]["file"].endswith(("ledger.c", "pm.h"))


@pytest.mark.parametrize(
    ("statistics", "fault"),
    [
        (3, "STORE_BEFORE_FLUSH"),
        (1, "TRADED_WITH_STATISTIC"),
        (100, "STORE_BEFORE_FENCE"),
    ],
)
def test_other_stores_hide_no_early_acknowledgement(ledger, pool, statistics, fault):
    flags = f"-DSTATISTICS={statistics}", "-DLATE_STATISTICS"
    assert bento.verify(ledger(*flags), ledger(*flags), [pool]).passed
    result = bento.verify(ledger(*flags), ledger(*flags, f"-DFAULT={fault}"), [pool])
    assert kinds(result) == {"early-acknowledgement"}


def test_a_window_too_long_to_follow_is_stated(ledger, pool):
    build = ledger("-DSTATISTICS=6000", "-DLATE_STATISTICS", "-DENTRIES=1")
    assert "too late to follow for 1 store" in bento.verify(build, build, [pool]).warnings[0]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("OTHER_VALUE", {"different-store", "different-pool"}),
        ("OTHER_OUTPUT", {"different-output"}),
        ("OTHER_FILE", {"different-output"}),
        ("OTHER_STATUS", {"different-status"}),
    ],
)
def test_a_different_result_is_caught(ledger, pool, fault, expected):
    assert kinds(bento.verify(ledger(ORIGINAL), ledger(f"-DFAULT={fault}"), [pool])) == expected


@pytest.mark.parametrize(
    ("fault", "passes"), [("NO_LEAD", True), ("STORE_BEFORE_FENCE", True), ("NO_FENCE", False)]
)
def test_one_thread_excuses_only_what_other_threads_would_see(ledger, pool, fault, passes):
    builds = ledger(ORIGINAL), ledger(f"-DFAULT={fault}")
    assert bento.verify(*builds, [pool], assume=["single-threaded"]).passed == passes


def test_a_thread_must_still_persist_what_another_stored(ledger, pool, monkeypatch):
    monkeypatch.setenv("HELPER", "1")
    assert bento.verify(ledger(ORIGINAL), ledger(), [pool]).passed
    faulty = ledger("-DFAULT=NO_HELP")
    result = bento.verify(ledger(ORIGINAL), faulty, [pool], assume=["single-threaded"])
    assert (kinds(result), result.assume) == ({"missing-flush"}, [])


@pytest.mark.parametrize("mode", ["", "recreate"])
def test_both_runs_start_from_the_users_pool_and_leave_it_alone(ledger, pool, mode):
    tools.run(ledger(ORIGINAL), pool)
    before = pool.read_bytes()
    result = bento.verify(ledger(ORIGINAL), ledger("-DFAULT=NO_FLUSH"), [pool, mode])
    assert kinds(result) == {"missing-flush"}
    assert ("pool+0xc0" if mode else "pool+0x240") in result.violations[0].message
    assert pool.read_bytes() == before
    assert list(pool.parent.iterdir()) == [pool]


@pytest.mark.parametrize(
    ("mode", "cause"),
    [("idle", "no flush was seen"), ("heap", "--pm all")],
)
def test_a_run_that_proves_nothing_is_inconclusive(ledger, pool, mode, cause):
    done = tools.bento("verify", ledger(ORIGINAL), ledger(), "--", pool, mode, status=2)
    assert "inconclusive" in done.stderr and cause in done.stderr
    assert "verified" not in done.stdout


def test_timings_in_the_output_hide_no_fault(ledger, pool):
    original, arguments = ledger(ORIGINAL), [pool, "timed"]
    assert bento.verify(original, ledger(), arguments).passed
    assert bento.verify(original, ledger(), arguments, ignore_output=True).passed
    assert kinds(bento.verify(original, ledger("-DFAULT=NO_FENCE"), arguments)) == {"missing-fence"}


def test_pm_on_the_heap(ledger, pool):
    original, sound, faulty = (ledger("-static", f) for f in (ORIGINAL, "-O1", "-DFAULT=NO_FENCE"))
    assert bento.verify(original, sound, [pool, "heap"], pm=["all"]).passed
    assert "missing-fence" in kinds(bento.verify(original, faulty, [pool, "heap"], pm=["all"]))


def test_the_command_line_gives_each_run_its_input_and_prints_the_counts(ledger, pool):
    done = tools.bento("verify", ledger(ORIGINAL), ledger(), "--", pool, "input", input="41\n")
    assert ["clflush", "10", "0", "-100%"] in [line.split() for line in done.stdout.splitlines()]
    faulty = ledger("-DFAULT=NO_FENCE")
    done = tools.bento("verify", "--json", ledger(ORIGINAL), faulty, "--", pool, status=1)
    assert json.loads(done.stdout)["violations"][0]["site"]["function"] == "append"


@pytest.mark.parametrize("soname", [(), ("-Wl,-soname,libledger.so",)])
def test_a_library_is_swapped_in(ledger, pool, tmp_path, soname):
    def library(*flags):
        return ledger("-DLIBRARY", "-shared", "-fPIC", *soname, *flags, name="libledger.so")

    original = library(ORIGINAL)
    source = Path(__file__).parent / "programs" / "ledger_main.c"
    link = [f"-L{original.parent}", "-lledger", f"-Wl,-rpath,{original.parent}"]
    command = [tools.compile_program(tmp_path / "main", source, *link), pool]
    assert bento.verify(original, library(), command).passed
    assert kinds(bento.verify(original, library("-DFAULT=NO_FENCE"), command)) == {"missing-fence"}
    unrelated = bento.verify(original, library(), [ledger(ORIGINAL), pool])
    assert "ran no flush or fence of" in unrelated.cause
    with pytest.raises(bento.BentoError, match="whole command"):
        bento.verify(original, library())


def test_one_varying_word_does_not_mask_its_whole_site(tmp_path, pool):
    source = Path(__file__).parent / "programs/stamped.c"
    builds = [tools.compile_program(tmp_path / n, f"-DSTEP={n}", source) for n in "17"]
    same = bento.verify(builds[0], builds[0], [pool])
    assert (same.verdict, same.masked["pm_bytes"]) == ("verified", 8)
    assert same.points < 400  # although the program zeroes 32,768 words
    assert "different-store" in kinds(bento.verify(*builds, [pool]))
