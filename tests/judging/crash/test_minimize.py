import json
import os
import shlex
from pathlib import Path

import pytest

import bento
from bench.ycsb.crash_script import crash_steps, write_script
from bento.binary.elf import load_image, read_record
from bento.editing.minimize import minimizer
from tests import tools

SINGLE = ["single-threaded"]


@pytest.fixture
def minimize(program):
    def run(*modes, **options):
        path = program("wasteful")
        workloads = [[mode, "pool"] for mode in modes]
        return bento.minimize(path, "out", [path, "check", "{}"], workloads, **options)

    return run


@pytest.fixture
def site(line_of):
    def find(result, comment):
        line = line_of("wasteful", comment)
        there = [each for each in result.sites if each.place.own_frame.line == line]
        alike = [each for each in there if ("fence" in each.kind) == ("fence" in comment)]
        return max(alike, key=lambda each: each.executed)

    return find


def test_sites_are_removed_weakened_or_kept(minimize, site):
    result = minimize("append", rules="none")
    actions = {
        "key flush": "removed",
        "key fence": "removed",
        "value flush": "weakened",
        "value fence": "kept",
        "count flush": "weakened",
        "count fence": "kept",
        "rare statistics flush": "kept",
    }
    assert {name: site(result, name).action for name in actions} == actions
    assert site(result, "key flush").evidence[0].exhaustive
    assert site(result, "count fence").needed_by.message == "an acknowledged entry is missing"
    assert "orders threads" in site(result, "value fence").reason
    assert site(result, "rare statistics flush").reason == "no workload executed it"
    assert (result.executed_flushes_before, result.executed_flushes_after) == (12, 8)
    assert (result.executed_fences_before, result.executed_fences_after) == (12, 8)
    assert os.listdir() == ["out"]
    assert tools.run("./out", "append", "pool").stdout == "...."
    record = read_record(load_image("out"))
    assert "only as good as the checker" in record.extra["minimized"]["caveat"]
    assert record.requires == ["clwb"]


def test_an_mfence_is_weakened_only_for_one_thread(minimize, site):
    result = minimize("append", rules="none", assume=SINGLE)
    assert site(result, "value fence").action == "weakened"
    assert read_record(load_image("out")).assume == SINGLE


def test_an_mfence_beside_a_flush_is_weakened_if_it_is_there_for_the_flush(minimize, site):
    result = minimize("append", rules="none", assume=["fences-for-flushes"])
    assert site(result, "value fence").action == "weakened"


def test_the_per_word_reading_tries_more_states(minimize):
    strict, usual = (minimize("append", rules="none", reading=r) for r in ("per-word", "px86"))
    assert strict.tests[0].states > usual.tests[0].states


def test_every_workload_counts(minimize, site):
    result = minimize("append", "rare", keep="states")
    assert site(result, "key flush").action == "removed"
    assert site(result, "rare statistics flush").action == "removed"
    needed = site(result, "rare entry flush")
    assert (needed.action, needed.workload) == ("kept", 1)
    assert "incomplete" in tools.run("sh", "-c", needed.needed_by.reproduce, status=1).stdout
    assert [test.passed for test in result.tests] == [True, True]


def test_an_original_that_fails_stops_it(minimize):
    Path("out").write_text("earlier")
    result = minimize("append", "broken")
    assert (result.failed, result.failure.message) == ("original", "an entry is incomplete")
    assert Path("out").read_text() == "earlier"


def test_the_written_binary_is_tested_afresh(minimize, monkeypatch):
    def remove_everything(program, _choices, *rest, write=minimizer.write_edited):
        return write(program, dict.fromkeys(site.address for site in program.sites), *rest)

    monkeypatch.setattr(minimizer, "write_edited", remove_everything)
    assert minimize("append").failed == "minimized"
    assert not Path("out").exists()


def test_a_library_is_swapped_in(program):
    library = Path(program("wasteful", "-shared", "-fPIC"))
    user = tools.compile_program(Path("user").absolute(), library)
    result = bento.minimize(library, "out.so", [user, "check", "{}"], [[user, "append", "pool"]])
    assert (result.executed_flushes_before, result.executed_flushes_after) == (12, 8)
    with pytest.raises(bento.BentoError, match="minimize that library"):
        bento.minimize(user, "out", [user, "check", "{}"], [["append", "pool"]])


def test_the_command(program):
    path = program("wasteful")
    words = ["minimize", path, "-o", "out", "--checker", f"{shlex.quote(str(path))} check {{}}"]
    text = tools.bento(*words, "--", "append", "pool").stdout
    for part in ("removed", "not persisted:", "12 -> 8", "only as good as the checker"):
        assert part in text
    document = json.loads(tools.bento(*words, "--json", "--workload", "rare pool").stdout)
    assert (document["schema"], len(document["tests"])) == (1, 1)
    assert "fails its own" in tools.bento(*words, "--", "broken", "pool", status=1).stdout
    error = tools.bento(*words, "--checker", "true {}", "--", "append", "pool", status=2).stderr
    assert "one checker for all" in error


@pytest.mark.parametrize("variant", ["levelhash-sff", "fastfair-unaware"])
def test_the_wasteful_variants_lose_flushes_and_the_rest_are_needed(variant):
    target, script = tools.BUILD / "targets" / variant, write_script(Path("s"), crash_steps(24))
    result = bento.minimize(
        target, "out", [target, "check", "{}", script], [["run", "pool", script]], budget=200
    )
    assert result.passed
    assert result.executed_flushes_after < 0.6 * result.executed_flushes_before
    flushes = [site for site in result.sites if site.executed and "fence" not in site.kind]
    assert all(site.needed_by for site in flushes if site.action != "removed")


def test_the_pool_is_not_taken_for_the_output(program):
    path = program("wasteful")
    with pytest.raises(bento.BentoError, match="also an input"):
        bento.minimize(path, "pool", [path, "check", "{}"], [["append", "pool"]])
    assert not os.listdir()


def test_a_call_that_feeds_replicas_stays_though_the_workload_has_none(program, monkeypatch):
    monkeypatch.setenv("PMEM_IS_PMEM_FORCE", "1")
    path = program("replicated", "-Wl,--no-as-needed", "-lpmemobj")
    tools.run("pmempool", "create", "obj", "pool")
    tools.run(path, "pool", input="")
    Path("script").write_text("get\nset\nget\n")
    result = bento.minimize(path, "out", None, [["pool"]], script="script", budget=40)
    flushes = [site for site in result.sites if site.kind == "pmemobj_flush"]
    assert [(site.action, "replicas" in site.reason) for site in flushes] == [("kept", True)] * 2
    drains = sorted(site.action for site in result.sites if site.kind == "pmemobj_drain")
    assert drains == ["kept", "removed"]
    here = Path.cwd()
    Path("set").write_text(f"PMEMPOOLSET\n8M {here}/primary\nREPLICA\n8M {here}/replica\n")
    tools.run("pmempool", "create", "obj", "set")
    tools.run("./out", "set", input="set\n")
    Path("primary").unlink()
    tools.run("pmempool", "sync", "set")
    assert tools.run(path, "set", input="get\n").stdout == "key 11 value 22\n"
