import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

import bento
from tests import tools
from tests.surface.reporting import habits
from tests.surface.reporting.sarif_schema import valid_sarif


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return habits.build(tmp_path_factory.mktemp("habits") / "habits")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bento.toml").write_text('baseline = "pm.json"\nengine = "ptrace"\n')


def workload(program, count=50, habit="entry_and_token"):
    return [program, "pool", habit, str(count)]


def failed(result):
    return [check.rule for check in result.checks if not check.passed]


def test_a_baseline_survives_a_rebuild(program, tmp_path):
    assert bento.check(workload(program), update=True).updated
    recorded = Path("pm.json").read_text()
    assert json.loads(recorded)["functions"] == {
        "entry_and_token": {"clflush": 150, "mfence": 50, "redundant_flushes": 100}
    }
    rebuilt = habits.build(tmp_path / "rebuilt", "-O0", "-no-pie")
    assert bento.check(workload(rebuilt)).passed
    bento.check(workload(rebuilt), update=True)
    assert Path("pm.json").read_text() == recorded


def test_growth_fails_in_every_report(program):
    bento.check(workload(program), update=True)
    reports = ["--junit", "out/j.xml", "--sarif", "out/s.sarif", "--markdown", "out/m.md"]
    done = tools.bento("check", *reports, "--json", "--", *workload(program, 60), status=1)
    assert json.loads(done.stdout)["totals"]["flushes"] == 180
    message = "flushes: 150 -> 180 (+20%), and the tolerance is 2%; +30 in entry_and_token"
    suite = ElementTree.parse("out/j.xml").find("testsuite")
    assert suite.find("testcase[@name='flushes']/failure").get("message") == message
    assert int(suite.get("failures")) == len(suite.findall("testcase/failure"))
    result = valid_sarif(Path("out/s.sarif").read_text())["results"][0]
    assert result["message"]["text"] == message
    assert result["locations"][0]["physicalLocation"]["region"]["startLine"] > 1
    assert "| flushes | 150 | 180 | +20% |" in Path("out/m.md").read_text()
    assert bento.check(workload(program, 60), tolerance="20%").passed


def test_what_a_patch_adds_is_not_shown_as_growth(program):
    tools.bento("patch", program, "-o", "patched")
    tools.bento("check", "--update", "--", *workload("./patched"))
    shown = tools.bento("check", "--markdown", "m.md", "--", *workload("./patched")).stdout
    for text in (shown, Path("m.md").read_text()):
        assert "Not counted, since bento added them" in text
        assert "same" in text and "%" not in text


def test_a_limit_fails_even_an_update(program):
    done = tools.bento("check", "--update", "--limit", "clflush=0", *workload(program), status=1)
    assert "clflush: 150 executed, and the limit is 0" in done.stdout
    assert not Path("pm.json").exists()
    assert bento.check(workload(program, habit="tidy"), update=True, limits={"clflush": 0}).passed


def test_a_failing_or_idle_command_is_never_a_pass(program, monkeypatch):
    bento.check(workload(program), update=True)
    recorded = Path("pm.json").read_text()
    assert failed(bento.check(workload(program, 0))) == ["no-flush"]
    monkeypatch.setenv("FAIL", "1")
    for update in (False, True):
        assert failed(bento.check(workload(program, 9), update=update)) == ["command-failed"]
    assert Path("pm.json").read_text() == recorded


def test_flushes_in_a_loaded_plugin_count(tmp_path):
    (tmp_path / "plugin.c").write_text('void flush(void *p) { asm("clflush (%0)" :: "r"(p)); }')
    (tmp_path / "host.c").write_text("""
        #include <dlfcn.h>
        int main(int count, char **words) {
            asm("clwb (%0)" :: "r"(&count));
            ((void (*)(void *))dlsym(dlopen(words[1], RTLD_NOW), "flush"))(&count);
        }""")
    plugin = tools.compile_program(tmp_path / "plugin.so", "-shared", "-fPIC", "plugin.c")
    command = [tools.compile_program(tmp_path / "host", "host.c"), plugin]
    for engine in ("probe", "ptrace"):
        result = bento.check(command, update=True, limits={"clflush": 0}, engine=engine)
        assert failed(result) == ["limit"]


def test_nothing_runs_or_is_lost_when_the_baseline_is_wrong(program):
    with pytest.raises(bento.BentoError, match="record one with --update"):
        bento.check(workload(program))
    with pytest.raises(bento.BentoError, match="will not replace it"):
        bento.check(workload(program), "bento.toml", update=True)
    assert not Path("pool").exists()


@pytest.mark.parametrize("durability", [False, True])
def test_a_patch_for_persistent_caches_passes_the_originals_baseline(durability):
    Path("main.c").write_text("""
        #include <immintrin.h>
        long cell;
        static void drain(void) { _mm_sfence(); }
        void (*volatile finish)(void) = drain;
        int main(void) {
            for (int i = 0; i < 20; i++) { cell = i; _mm_clwb(&cell); finish(); }
        }""")
    tools.compile_program(Path("main").absolute(), "-O1", "-mclwb", "main.c")
    bento.check(["./main"], update=True, durability=durability)
    bento.patch("main", "fast", assume=["persistent-caches"])
    result = bento.check(["./fast"], durability=durability)
    assert (result.totals["flushes"], result.totals["fences"], failed(result)) == (0, 20, [])
