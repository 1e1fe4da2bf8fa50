import json
from dataclasses import replace
from pathlib import Path

import pytest

import bento
from bento.binary.elf import load_image, read_record
from bento.judging.tuning import runner
from bento.judging.tuning.runner import Runner
from tests import tools

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture
def program(tmp_path):
    """A program with a flush, which finds a library through $ORIGIN."""
    sources = [PROGRAMS / "main.c", PROGRAMS / "persist.c"]
    library = ["-shared", "-fPIC", "-Wl,-soname,libpersist.so"]
    tools.compile_program(tmp_path / "libpersist.so", "-O2", *library, sources[1])
    linking = [f"-L{tmp_path}", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-lpersist"]
    tools.compile_program(tmp_path / "client", sources[0], *linking)
    return tools.compile_program(tmp_path / "program", "-O2", *sources, *linking)


def tune(program, *arguments, status=0):
    return tools.bento("tune", program, "--rounds=6", *arguments, status=status, cwd=program.parent)


def set_clock(monkeypatch, seconds_for):
    """The programs really run, but their times are made up from how they were patched."""
    run = Runner.run

    def timed(self, build):
        return replace(run(self, build), seconds=seconds_for(read_record(load_image(build))))

    monkeypatch.setattr(Runner, "run", timed)


@pytest.mark.parametrize("assume", [[], ["single-threaded"]])
def test_writes_the_fastest_that_the_assumptions_allow(program, assume, monkeypatch, tmp_path):
    set_clock(monkeypatch, lambda record: 3 if not record else 1 if record.assume else 2)
    result = bento.tune(program, tmp_path / "out", assume=assume, rounds=6)
    assert result.speedup.median == (3 if assume else 1.5)
    assert list(read_record(load_image(result.output)).assume) == assume
    assert assume or not any("paper" in each.name for each in result.candidates)
    tools.run(result.output)
    assert not list(tmp_path.glob(".bento*"))


def test_keeps_the_original_on_a_tie(program, monkeypatch):
    set_clock(monkeypatch, lambda record: 1)
    result = bento.tune(program, rounds=6)
    assert (result.chosen, result.output.read_bytes()) == ("original", program.read_bytes())


@pytest.mark.parametrize("tuned", [["program"], ["libpersist.so", "./client"]])
def test_the_candidates_really_run_and_a_changed_output_is_a_finding(program, tuned):
    binary = program.parent / tuned[0]
    done = tune(binary, "--json", "--", *tuned[1:], "introspect", status=1)
    document = json.loads(done.stdout)
    assert (document["schema"], document["chosen"]) == (1, "original")
    assert all("printed" in each["rejection"] for each in document["candidates"][1:])


def test_every_run_is_prepared_and_gets_the_input(program):
    assert "use --prepare" in tune(program, "--in-place", "--", "create", status=2).stderr
    assert (program.parent / "pool").is_dir()
    assert "speed-up" in tune(program, "--prepare", "rmdir pool", "--", "create").stdout
    assert (program.parent / "pool").is_dir()
    (program.parent / "input").write_text("y")
    tune(program, "--stdin", "input", "--", "read")


def test_runs_start_from_the_users_files_which_are_copied_before_the_clock_starts(
    program, monkeypatch, tmp_path
):
    (pool := tmp_path / "data").write_text("mine\n")
    script = f"test $(wc -l < {pool}) = 1 && echo more >> {pool} && {tmp_path}/client"
    copied, observe = [], runner._observe

    def noting(launch):
        copied.append(str(pool) in launch.view.written())
        return observe(launch)

    monkeypatch.setattr(runner, "_observe", noting)
    result = bento.tune(tmp_path / "libpersist.so", arguments=["sh", "-c", script], rounds=6)
    assert not any(each.rejection for each in result.candidates)
    assert copied == [False] + [True] * (len(copied) - 1)
    assert pool.read_text() == "mine\n"


def test_a_program_without_flushes_is_copied(program):
    assert "nothing to patch" in tune(program.parent / "client").stdout


@pytest.mark.parametrize(
    ("binary", "arguments", "cause"),
    [
        ("program", ["--", "read"], "the original exited with status 3"),
        ("program", ["--rounds=2"], "at least 6 rounds"),
        ("program", ["--prepare", "false"], "false exited with status 1"),
        ("program", ["--prepare", "'"], "cannot split"),
        ("program", ["--stdin", "absent"], "not a regular file"),
        ("program", ["-o", "absent/out"], "cannot write"),
        ("libpersist.so", [], "give a command"),
        ("libpersist.so", ["--", "absent"], "cannot run absent"),
    ],
)
def test_bad_use_is_one_line_and_writes_nothing(program, binary, arguments, cause):
    before = set(program.parent.iterdir())
    (line,) = tune(program.parent / binary, *arguments, status=2).stderr.splitlines()
    assert cause in line
    assert set(program.parent.iterdir()) == before
