import pytest

import bento
from bench.ycsb.builds import make_builds
from bench.ycsb.crash_script import crash_steps, write_script
from tests.targets.programs import INDEXES, VARIANTS, target
from tests.tools import ROOT, compile_program


def crashtest(program, index, steps, folder, budget=300):
    script = write_script(folder / "script", steps)
    checker = [target(index), "check", "{}", script]
    command = [program, "run", folder / "pool", script]
    return bento.crashtest(command, checker, budget=budget, keep=folder / "failure")


@pytest.mark.parametrize("build", ["original", "safe", "single", "expert"])
@pytest.mark.parametrize("index", INDEXES)
def test_survives_crashes(index, build, tmp_path):
    program = make_builds(index, [build], tmp_path)[build]
    result = crashtest(program, index, crash_steps(), tmp_path)
    assert result.passed, result.to_json()
    assert result.tried >= 200


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_survives_crashes(variant, tmp_path):
    result = crashtest(target(variant), variant, crash_steps(40), tmp_path, budget=150)
    assert result.passed, result.to_json()


def test_the_tree_survives_crashes_while_inner_nodes_split_and_merge(tmp_path):
    keys = range(1, 480)
    steps = [("put", key, key) for key in keys] + [("remove", key) for key in keys[:-200:-1]]
    result = crashtest(target("fastfair"), "fastfair", steps, tmp_path)
    assert result.passed, result.to_json()


@pytest.mark.parametrize(
    ("index", "sound", "broken", "kind", "function"),
    [
        (
            "levelhash",
            "add_pair(to, from->slots[slot]);",
            "clear_slot(from, slot); {}",
            "wrong-order",
            "write_pair",
        ),
        ("fastfair", "starts_line(&entries[i]))", "false)", "missing-flush", "shift_word"),
        ("woart", "write_back(leaf, sizeof *leaf);", "(void)leaf;", "missing-flush", "kv_put"),
    ],
)
def test_a_seeded_bug_is_caught(index, sound, broken, kind, function, tmp_path):
    sources = ROOT / "targets"
    text = (sources / f"{index}.c").read_text()
    (tmp_path / "bug.c").write_text(text.replace(sound, broken.format(sound)))
    shared = [*sources.glob("common/*.c"), *sources.glob("driver/*.c")]
    program = compile_program(
        tmp_path / "bug", "-g", f"-I{sources}/common", tmp_path / "bug.c", *shared
    )
    by_checker = crashtest(program, index, crash_steps(40), tmp_path)
    steps = [*crash_steps(40), *(("get", step[1]) for step in crash_steps(40))]
    command, script = [program, "shell", tmp_path / "pool"], write_script(tmp_path / "s", steps)
    by_script = bento.crashtest(command, script=script, keep=tmp_path / "failure")
    for cause in (by_checker.failure.cause, by_script.failure.cause):
        assert (cause.kind, cause.place.owner) == (kind, function)


@pytest.mark.parametrize("variant", ["levelhash-sff", "fastfair-unaware"])
def test_minimize_halves_the_flushes_or_shows_why_not(variant, tmp_path):
    script = write_script(tmp_path / "script", crash_steps(24))
    checker, workload = [target(variant), "check", "{}", script], ["run", tmp_path / "pool", script]
    result = bento.minimize(
        target(variant), tmp_path / "out", checker, [workload], budget=200, keep=tmp_path / "kept"
    )
    assert result.passed
    share = result.executed_flushes_after / result.executed_flushes_before
    assert share <= (0.5 if variant == "levelhash-sff" else 0.6)
    kept = [s for s in result.sites if s.executed and s.kind == "clwb" and s.action == "kept"]
    assert kept
    assert all(site.needed_by for site in kept)
