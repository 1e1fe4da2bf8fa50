"""What the rules for well-written programs leave to execute. Each output is proved, too."""

import json
import os
import shutil
import sys
from functools import cache
from itertools import groupby
from pathlib import Path

import pytest

import bento
from bento.binary.elf import load_image, resolve_libraries
from bento.running.events import Flag, Kind, Trace
from tests import tools
from tests.rewriting.rewriter import building
from tests.rewriting.rewriter.execution import FLUSHES, execute
from tests.rewriting.rewriter.random_programs import random_program

CACHES, COPIES = "persistent-caches", "unordered-copies"


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    @cache
    def compiled(flags):
        source, output = (
            Path(__file__).parent / "programs/assumed.c",
            tmp_path_factory.mktemp("a") / "app",
        )
        return tools.compile_program(output, *flags.split(), "-g", "-mclwb", source, "-lpmem")

    @cache
    def patched(*assume, flags="-O2", **options):
        if not (assume or options):
            return compiled(flags)
        result = bento.patch(
            compiled(flags), tmp_path_factory.mktemp("p") / "app", assume=assume, **options
        )
        assert result.is_proved and not [w for w in result.warnings if "not proved" in w]
        return result.output

    return patched


@pytest.fixture
def counts(tmp_path, capfd):
    """The flushes and fences of one case, and what it printed."""

    def run(program, case):
        traced = bento.trace([program, case, tmp_path / "pool"], tmp_path / "trace")
        assert traced.status == 0
        return traced.flushes, traced.fences, capfd.readouterr().out

    return run


@pytest.mark.parametrize(
    ("case", "flushes", "fences"),
    [
        ("copy", 0, 0),
        ("move", 0, 0),
        ("set", 0, 0),
        ("each-word", 0, 0),
        ("stream", 0, 1),
        ("deep", 2, 0),
    ],
)
def test_persistent_caches(build, counts, case, flushes, fences):
    found = counts(build(CACHES), case)
    assert found[0] == flushes and found[2] == counts(build(), case)[2]
    # The caller of any function may have made a non-temporal store.
    assert fences <= found[1] <= fences + 1


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("movnti [rdi+8], eax", "mov"),
        ("movnti fs:[rdi+r9*8], r10", "mov"),
        ("movntdq [rip+data], xmm9", "movdqa"),
        ("movntps [edi], xmm1", "movaps"),
        ("vmovntpd [rdi-32], ymm1", "vmovapd"),
        ("vmovntdq [rdi+128], zmm17", "vmovdqa32"),
        ("movntq [rdi], mm0", "movntq"),
        ("1: movnti [rdi], rax; add rdi, 8; sfence; dec ecx; jnz 1b", "movnti"),
    ],
)
def test_a_stream_outside_a_loop_goes_through_persistent_caches(tmp_path, code, expected):
    text = building.function("main", f"{code}; clwb [rsi]; sfence; xor eax, eax; ret")
    source = building.assembly_file(tmp_path / "a.s", f".globl main\n{text}.comm data, 64, 64\n")
    program = tools.compile_program(tmp_path / "a", source)
    result = bento.patch(program, assume=[CACHES], diff=True)
    assert result.is_proved and not [w for w in result.warnings if "not proved" in w]
    words = [text.split()[0] for change in result.changes for _, text in change.after]
    assert next(word for word in words if "mov" in word) == expected


def test_a_cached_stream_is_verified_by_running(build, tmp_path):
    arguments = ["stream", tmp_path / "pool"]
    assert bento.verify(build(), build(CACHES), arguments).passed
    streams = []
    for program in (build(), build(CACHES)):
        bento.trace([program, *arguments], tmp_path / "trace", stores=True)
        events = Trace(tmp_path / "trace").events()
        streams.append(sum(e.kind == Kind.STORE and Flag.NON_TEMPORAL in e.flags for e in events))
    assert streams == [1, 0]


def in_sysfs(tmp_path, domains, *command):
    """Runs it where the kernel seems to know these regions."""
    for number, domain in enumerate(domains):
        (region := tmp_path / f"bus/nd/devices/region{number}").mkdir(parents=True)
        (region / "persistence_domain").write_text(f"{domain}\n")
    if tools.run("unshare", "-m", "true", status=None).returncode:
        pytest.skip("this needs a mount namespace")
    return tools.run(
        "unshare",
        "-m",
        "sh",
        "-ec",
        'mount --bind "$0" /sys/bus; exec "$@"',
        tmp_path / "bus",
        *command,
    )


@pytest.mark.parametrize(
    ("domains", "flushes"),
    [(["cpu_cache"] * 2, 0), (["cpu_cache", "memory_controller"], 64), ([""], 64)],
)
def test_the_kernel_has_the_last_word_on_caches(build, tmp_path, domains, flushes):
    bento_command = shutil.which("bento", path=os.path.dirname(sys.executable))
    script = (
        f'{bento_command} trace -o "$0/t" -- "$1" copy "$0/pool" >&2; {bento_command} doctor --json'
    )
    done = in_sysfs(tmp_path, domains, "sh", "-ec", script, tmp_path, build(CACHES))
    assert bento.report(tmp_path / "t").totals["flushes"] == flushes
    assert json.loads(done.stdout)["persistence_domains"]["region0"] == (domains[0] or "unknown")


@pytest.mark.parametrize(
    ("case", "flushes"),
    [
        ("copy", 0),
        ("ragged", 2),
        ("move", 0),
        ("set", 0),
        ("short", 2),
        ("overlapping", 64),
        ("read-back", 64),
    ],
)
def test_unordered_copies(build, counts, case, flushes):
    assert counts(build(COPIES), case)[::2] == (flushes, counts(build(), case)[2])


@pytest.mark.parametrize(
    "flags", ["-O0", "-O2", "-O2 -fno-plt -D_FORTIFY_SOURCE=2", "-O1 -fno-builtin -no-pie"]
)
@pytest.mark.parametrize("assume", [CACHES, COPIES])
def test_random_copies_give_the_same_bytes_and_are_all_durable(build, tmp_path, flags, assume):
    pair, arguments = (
        (build(flags=flags), build(assume, flags=flags)),
        ["random", tmp_path / "pool"],
    )
    result = bento.verify(*pair, arguments)
    assert result.passed and result.assume == [assume], result.to_json()
    bento.trace([pair[1], *arguments], tmp_path / "trace", stores=True)
    assert bento.report(tmp_path / "trace").to_json()["unpersisted_bytes"] == 0


@pytest.mark.parametrize("cpu", ["Nehalem,+clwb", "Haswell,+clwb", "EPYC-Rome"])
def test_each_cpu_gets_vectors_that_it_has(build, tmp_path, cpu):
    expected = tools.run(build(), "random", tmp_path / "pool").stdout
    for output in (build(COPIES), build(cpu="any")):
        assert (
            tools.run("qemu-x86_64", "-cpu", cpu, output, "random", tmp_path / "pool").stdout
            == expected
        )


@pytest.mark.parametrize(
    ("case", "flushes", "fences"),
    [
        ("pointer", 8, 2),
        ("escaped", 8, 2),
        ("variable-array", 8, 2),
        ("each-word", 64, 1),  # no flush is left to the far side of the next store
        ("two-commits", 2, 3),
    ],
)
def test_the_fewest_flushes_and_fences(build, counts, case, flushes, fences):
    assert counts(build(cpu="intel"), case) == (flushes, fences, counts(build(), case)[2])


def test_a_pointer_to_something_else_is_still_called(build, counts):
    assert counts(build(cpu="intel"), "other-pointer")[::2] == counts(build(), "other-pointer")[::2]


def test_a_helper_is_followed_through_the_plt(tmp_path, counts):
    (tmp_path / "lib.c").write_text(
        """#include <immintrin.h>
        __attribute__((noinline)) void one(char *p) { _mm_clflush(p); }
        int main(void) { static char m[512]; for (int n = 0; n < 512; n += 64) one(m + n); }"""
    )
    library = tools.compile_program(
        tmp_path / "lib.so", "-O2", "-shared", "-fPIC", "-Wl,-z,now", tmp_path / "lib.c"
    )
    program = tools.compile_program(tmp_path / "main", library)
    bento.patch(library, library, cpu="intel")
    assert counts(program, "")[:2] == (8, 2)


def test_overlap_moves_the_write_back_up_and_the_fence_down(build, tmp_path):
    def order(rules):
        result = bento.patch(build(), dry_run=True, diff=True, rules=rules, only=["work_between"])
        words = [
            text.split()[0]
            for change in result.changes
            if change.function == "work_between"
            for _, text in change.after
        ]
        return [word for word, _ in groupby(w for w in words if w in ("clwb", "sfence", "imul"))]

    assert order("safe") == ["imul", "clwb", "sfence", "imul"]
    assert order("overlap") == ["clwb", "imul", "sfence"]
    assert bento.verify(build(), build(rules="overlap"), ["work", tmp_path / "pool"]).passed


@pytest.mark.parametrize(
    "options", [{"rules": "overlap"}, {"cpu": "any"}, {"assume": (CACHES,)}], ids=str
)
def test_random_functions(tmp_path, options):
    program = building.stepped_assembly(tmp_path / "random", random_program(3000, 60, True))
    output, result = building.patched(program, **options)
    before, after = (
        execute(each, (0x9E3779B97F4A7C00, 0x61C8864680B583F8)) for each in (program, output)
    )
    assert result.is_proved
    kinds = {"load": "load", "store": "store", "rep": "rep"}
    kinds["nt"] = "store" if "assume" in options else "nt"
    for case, old in before.items():
        visible = [
            [e._replace(kind=kinds[e.kind]) for e in run.events if e.kind in kinds]
            for run in (old, after[case])
        ]
        assert (old.result, visible[0]) == (after[case].result, visible[1])
    left = [
        sum(e.counts[kind] for e in runs.values() for kind in FLUSHES) for runs in (before, after)
    ]
    assert left[1] < left[0] / 5 or "assume" not in options


def test_a_folder_runs_from_anywhere(build, counts, tmp_path):
    result = bento.patch(build(), tmp_path / "made", assume=[CACHES], with_libraries=True)
    assert [library.output.name for library in result.libraries] == ["libpmem.so.1"]
    folder = (tmp_path / "made").rename(tmp_path / "moved here")
    assert resolve_libraries(load_image(folder / "app"))["libpmem.so.1"].path.parent == folder
    assert counts(folder / "app", "deep")[0] == 2
    assert bento.verify(build(), folder, static=True).passed
    assert bento.verify(build(), folder, ["move", tmp_path / "pool"]).passed
    tools.run("strip", folder / "app")
    assert counts(folder / "app", "move") == (
        0,
        *counts(folder / "app", "move")[1:2],
        counts(build(), "move")[2],
    )


def test_a_profile_says_what_ran_and_what_would_gain(build, counts, tmp_path):
    counts(build(), "escaped")
    profile = bento.scan(build(), profile=tmp_path / "trace").to_json()["profile"]
    assert [each["executed"] for each in profile["ran"]] == [8]
    assert list(profile["saved_ns"]) == ["clwb"]
    counts(build(), "move")
    text = tools.bento("patch", build(), "--dry-run", "--profile", tmp_path / "trace").stdout
    assert "gains nothing on this run" in text and f"--assume {CACHES} would gain most" in text
    with pytest.raises(bento.BentoError, match="another build"):
        bento.scan(build(flags="-O0"), profile=tmp_path / "trace")
