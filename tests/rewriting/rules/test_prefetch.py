"""The lines that patched programs prefetch, as they run."""

import pytest

import bento
from bento.binary.elf import load_image, read_record
from tests import tools
from tests.rewriting.rewriter.building import (
    PROGRAMS,
    case,
    patched,
    stepped_assembly,
    stepped_program,
)
from tests.rewriting.rewriter.execution import LINE, POOL, execute
from tests.tools import compile_program

SOURCE = PROGRAMS.parents[1] / "rules/programs/prefetched.c"
BUILDS = [
    "gcc -O0",
    "gcc -O2",
    "gcc -O3 -fno-plt -mavx2",
    "gcc -Os -no-pie",
    "clang -O0",
    "clang -O2",
]


def lines_of(event):
    return set(range(event.address & -LINE, event.address + event.size, LINE))


def prefetched(execution):
    return {event.address for event in execution.timeline if event.kind == "prefetch"}


def faults(name, execution):
    """Lines that are written before they are prefetched, or prefetched and never written."""
    seen, written, late = set(), set(), set()
    for event in execution.timeline:
        if event.kind == "prefetch":
            seen.add(event.address)
        elif event.kind in ("store", "rep") and event.address in POOL:
            written |= lines_of(event)
            late |= lines_of(event) - seen
    return seen if name.startswith("plain_") else late | seen - written


@pytest.mark.parametrize("build", BUILDS)
def test_compiled_shapes(build, tmp_path):
    compiler, *flags = build.split()
    arguments = [SOURCE, f"-I{PROGRAMS}", "-mclwb", *flags, "-lpmem"]
    original = stepped_program(tmp_path / "shapes", *arguments, compiler=compiler)
    output, result = patched(original, cpu=None)
    assert result.is_proved and not result.warnings
    before, after = (execute(program, (64, 192)) for program in (original, output))
    assert {key: run.result for key, run in after.items()} == {
        key: run.result for key, run in before.items()
    }
    wrong = {key: lines for key, run in after.items() if (lines := faults(key[0], run))}
    assert not wrong, "; ".join(f"{k}: {sorted(n % 4096 for n in v)}" for k, v in wrong.items())


LINE_OF_RCX = "mov [rcx], rsi; clwb [rcx]; sfence"
# Each body, and what the patched code does with memory.
SEQUENCES = {
    "blind": (LINE_OF_RCX, "prefetch store clwb sfence"),
    "two_words": (f"mov [rcx+8], rsi; {LINE_OF_RCX}", "prefetch store store clwb sfence"),
    "before_a_lock": (
        f"lock inc dword ptr [rdi]; {LINE_OF_RCX}",
        "prefetch lock load store unlock store clwb sfence",
    ),
    "before_an_mfence": (f"mfence; mov [rdi], rsi; {LINE_OF_RCX}", "prefetch"),
    "address_behind_a_load": (
        f"movzx eax, byte ptr [rdi]; add rcx, rax; {LINE_OF_RCX}",
        "load prefetch store clwb sfence",
    ),
    "loaded": ("add [rcx], rsi; clwb [rcx]; sfence", "load store clwb sfence"),
    "loaded_behind_an_mfence": ("mfence; add [rcx], rsi; clwb [rcx]; sfence", "prefetch"),
    "loaded_under_a_lock": (
        "lock inc dword ptr [rdi]; add [rcx], rsi; clwb [rcx]; sfence",
        "lock load store unlock load store clwb sfence",
    ),
    "the_programs_own": (f"prefetchw [rcx]; {LINE_OF_RCX}", "prefetch store clwb sfence"),
}


def test_sequences(tmp_path):
    text = "".join(case(name, f"mov eax, 0; {body}; ret") for name, (body, _) in SEQUENCES.items())
    runs = execute(patched(stepped_assembly(tmp_path / "sequences", text), cpu=None)[0])
    for name, (_, expected) in SEQUENCES.items():
        kinds = [event.kind for event in runs[name, 0].timeline]
        assert " ".join(kinds).startswith(expected), name
        assert kinds.count("prefetch") == expected.count("prefetch"), name


def test_a_path_that_does_not_persist_meets_no_detour(tmp_path):
    body = f"mov eax, 0; test rsi, rsi; jz 1f; mov edx, 1; {LINE_OF_RCX}; 1: ret"
    program = stepped_assembly(tmp_path / "mostly", case("mostly", body))
    output, result = patched(program, diff=True)
    ((_, before, _),) = result.changes
    (function,) = read_record(load_image(output)).functions
    assert [dict(before)[address] for address in function.detours] == ["mov edx, 1"]


LIBRARIES = {
    "pmemobj": """
        #include <libpmemobj.h>
        void word(PMEMobjpool *pool, long *at) { *at = 1; pmemobj_persist(pool, at, 8); }
        void copy(PMEMobjpool *pool, char *to, char *from, size_t bytes) {
            pmemobj_memcpy_persist(pool, to, from, bytes);
        }
        void other(PMEMobjpool *pool, long *at) { at[64] = 1; pmemobj_persist(pool, at, 8); }
    """,
    "pmem2": """
        #include <libpmem2.h>
        struct store { long size; pmem2_persist_fn persist; };
        static pmem2_memcpy_fn copier;
        void start(struct store *store, struct pmem2_map *map) {
            store->persist = pmem2_get_persist_fn(map);
            copier = pmem2_get_memcpy_fn(map);
        }
        void word(struct store *store, long *at) { *at = 1; store->persist(at, 8); }
        void copy(char *to, char *from, size_t bytes) { copier(to, from, bytes, 0); }
        void other(long *at, void (*visit)(long *, long *)) { *at = 1; visit(at, at); }
    """,
}


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("library", LIBRARIES)
def test_calls_to_pmdk(tmp_path, library, level):
    (source := tmp_path / "store.c").write_text(LIBRARIES[library])
    built = compile_program(
        tmp_path / "store.so", level, "-shared", "-fPIC", source, f"-l{library}"
    )
    result = bento.patch(built)
    assert result.is_proved and {store.function for store in result.prefetches} == {"word", "copy"}


@pytest.mark.parametrize("flags", ["-O0", "-O2", "-O2 -fno-pie -no-pie"])
@pytest.mark.parametrize(
    ("first", "chosen", "functions"),
    [("pmem_persist", "0", {"set"}), ("0", "pmem_persist", {"set"}), ("0", "0", set())],
)
def test_a_pointer_to_pmem_persist(tmp_path, flags, first, chosen, functions):
    (source := tmp_path / "main.c").write_text(
        "#include <libpmem.h>\n"
        f"void (*persist)(const void *, size_t) = {first};\n"
        "__attribute__((noipa)) void set(char *at) { *at = 1; persist(at, 1); }\n"
        f"void choose(char *at) {{ pmem_persist(at, 1); persist = {chosen}; }}\n"
        "int main(void) {}\n"
    )
    result = bento.patch(compile_program(tmp_path / "main", *flags.split(), source, "-lpmem"))
    assert {store.function for store in result.prefetches} == functions


@pytest.fixture
def modern(tmp_path):
    (source := tmp_path / "modern.c").write_text(
        "#include <libpmem.h>\n"
        "__attribute__((noipa)) void set(char *at) { *at = 1; pmem_persist(at, 1); }\n"
        "int main(int count, char **words) { set(words[count - 1]); }\n"
    )
    return compile_program(tmp_path / "modern", "-O2", source, "-lpmem")


@pytest.mark.parametrize("command", ["scan", "patch"])
def test_a_plan_of_prefetches_says_whose_gain_it_is(modern, command):
    assert "only prefetches, whose gain is on Intel" in tools.bento(command, modern).stdout


def test_it_is_left_out_on_request(modern, tmp_path):
    (old := tmp_path / "old.toml").write_text('rules = ["clwb", "coalesce", "across-calls"]')
    assert bento.scan(modern).prefetches
    for options in ({"rules": old}, {"skip": ["set"]}, {"only": ["main"]}, {"cpu": "amd"}):
        assert not bento.patch(modern, dry_run=True, **options).is_changed, options


TRACED = """
#include <immintrin.h>
#include <libpmem.h>
__attribute__((noipa)) void set(long *at) { *at = 1; _mm_clwb(at); _mm_sfence(); }
int main(int count, char **words) {
    long *pool = pmem_map_file(words[count - 1], 4096, PMEM_FILE_CREATE, 0600, 0, 0);
    for (int line = 0; line < 5; line++)
        set(pool + 8 * line);
}
"""


@pytest.mark.parametrize("engine", ["probe", "ptrace"])
def test_a_trace_does_not_show_it(tmp_path, engine):
    (source := tmp_path / "traced.c").write_text(TRACED)
    original = compile_program(tmp_path / "traced", "-O2", "-mclwb", source, "-lpmem")
    result = bento.patch(original)
    assert result.only_prefetches
    command = [result.output, tmp_path / "pool"]
    traced = bento.trace(command, tmp_path / "trace", engine=engine, stores=True)
    assert (traced.counts["store"], traced.flushes, traced.fences) == (5, 5, 5)


def test_a_helper_in_another_file_counts_with_libraries(tmp_path):
    (helper := tmp_path / "helper.c").write_text(
        "#include <immintrin.h>\nvoid save(char *at) { _mm_clwb(at); _mm_sfence(); }\n"
    )
    (main := tmp_path / "main.c").write_text(
        "void save(char *at);\n"
        "int main(int count, char **words) { char *at = words[count - 1]; *at = 1; save(at); }\n"
    )
    library = compile_program(tmp_path / "libsave.so", "-O2", "-mclwb", "-shared", "-fPIC", helper)
    linking = [f"-L{library.parent}", "-lsave", f"-Wl,-rpath,{library.parent}"]
    program = compile_program(tmp_path / "app", "-O2", main, *linking)
    assert not bento.patch(program, dry_run=True).prefetches
    assert bento.patch(program, tmp_path / "folder", with_libraries=True).prefetches
