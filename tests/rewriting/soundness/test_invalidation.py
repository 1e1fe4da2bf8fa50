"""A flush that is there to invalidate stays, and writers that share its helper still gain."""

import pytest

import bento
from tests.rewriting.rewriter.building import PROGRAMS, assembly_file, function, patched, sites_of
from tests.rewriting.rewriter.execution import execute
from tests.rewriting.soundness import checking
from tests.tools import compile_program, run

DROPPERS = ["old", "new", "in_table", "also_in_table", "passed", "far_below", "exported"]


@pytest.mark.parametrize(
    "command",
    [
        "gcc -O2 -fPIC -shared",
        "gcc -O0 -fPIC -shared",
        "gcc -O2 -fPIC -shared -fno-plt",
        "gcc -O2 -fno-pie -no-pie -nostartfiles -Wl,-e,put",
        "clang -O2 -fPIC -shared",
    ],
)
def test_through_pointers_tables_and_calls(tmp_path, command):
    result = bento.scan(checking.build(tmp_path, "invalidate.c", command))
    actions = {name: checking.flush_actions(result, f"drop_{name}") for name in DROPPERS}
    assert actions == {name: {"skipped"} for name in DROPPERS}
    assert checking.flush_actions(result, "persist") == {"rewritten"}


def is_kept(execution):
    kinds = [event.kind for event in execution.events]
    return "clflush" in kinds and "mfence" in kinds[len(kinds) - kinds[::-1].index("clflush") :]


def assert_only_readers_keep_their_flushes(before, after, cases=23):
    assert len(after) == cases and all(map(is_kept, before.values()))
    for (name, value), execution in after.items():
        if name.startswith("reads"):
            assert is_kept(execution), f"{name}: {execution}"
            assert execution.counts["clflush"] == before[name, value].counts["clflush"], name
        else:
            assert not execution.counts["clflush"], f"{name}: {execution}"


@pytest.fixture(scope="module")
def stepper(tmp_path_factory):
    return checking.build_stepper(tmp_path_factory.mktemp("stepper"))


def build_readers(output, command, *more):
    compiler, *flags = command.split()
    source = checking.PROGRAMS / "readers.c"
    return compile_program(output, *flags, "-s", f"-I{PROGRAMS}", source, *more, compiler=compiler)


@pytest.mark.parametrize("way", ["", "-DTHROUGH_POINTERS"], ids=["direct", "pointer"])
@pytest.mark.parametrize("level", ["-O0", "-O1", "-O2", "-O3"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_one_stripped_helper_serves_writers_and_readers(tmp_path, stepper, compiler, level, way):
    placement = "-fno-pie -no-pie" if level == "-O1" else ""
    program = build_readers(tmp_path / "main", f"{compiler} {level} {way} {placement}", stepper)
    output, _ = patched(program, cpu="intel")
    assert_only_readers_keep_their_flushes(execute(program), execute(output))


@pytest.mark.parametrize(
    "command",
    ["gcc -O0", "gcc -O2", "gcc -O3 -funroll-loops -s", "gcc -O2 -fno-pie -no-pie -s", "clang -O2"],
)
def test_readers_that_take_a_longer_way(tmp_path, stepper, command):
    program = checking.build(tmp_path, "far_readers.c", command, stepper, f"-I{PROGRAMS}")
    output, _ = patched(program)
    assert_only_readers_keep_their_flushes(execute(program), execute(output), cases=37)


@pytest.mark.parametrize(
    ("source", "command", "count"),
    [
        ("plain_readers.c", "gcc -O0", 42),
        ("plain_readers.c", "gcc -O2", 42),
        ("plain_readers.c", "clang -O2 -fno-pie -no-pie", 42),
        ("plain_readers.cpp", "g++ -O0", 8),
        ("plain_readers.cpp", "clang++ -O2", 8),
        ("plain_readers.cpp", "g++ -O2 -fPIC -shared", 8),
    ],
)
def test_readers_among_library_calls(tmp_path, source, command, count):
    result = bento.scan(checking.build(tmp_path, source, command), cpu="intel")
    names = {site.function for site in sites_of(result, "clflush")}
    assert len(names) == count
    assert {name: checking.flush_actions(result, name) for name in names} == {
        name: {"rewritten" if "writes" in name else "skipped"} for name in names
    }


@pytest.mark.parametrize("command", ["g++ -O0", "g++ -O2", "clang++ -O2"])
def test_a_reader_in_an_exception_handler(tmp_path, command):
    result = bento.scan(checking.build(tmp_path, "caught_reader.cpp", command), cpu="intel")
    assert checking.flush_actions(result, "reader") == {"skipped"}
    assert checking.flush_actions(result, "writer") == {"rewritten"}


@pytest.mark.parametrize("command", ["gcc -O0", "gcc -O2", "gcc -O3 -fno-plt", "clang -O1"])
def test_a_library_calls_its_helper_through_the_linkage_table(tmp_path, command):
    library = build_readers(tmp_path / "libcases.so", f"{command} -fPIC -shared")
    result = bento.scan(library, cpu="intel")
    for site in sites_of(result, "clflush"):
        assert site.action == "skipped" and "goes on to load" in site.reason
    copies = [copy for site in sites_of(result, "clflush") for copy in site.copies]
    assert sum(copy.action == "rewritten" for copy in copies) >= 9


@pytest.mark.parametrize("assume", ["single-threaded", "fences-for-flushes", "persistent-caches"])
def test_no_assumption_takes_a_readers_flush_or_fence(tmp_path, stepper, assume):
    program = build_readers(tmp_path / "main", "gcc -O2", stepper)
    output, _ = patched(program, assume=[assume], cpu="intel")
    assert_only_readers_keep_their_flushes(execute(program), execute(output))


@pytest.mark.parametrize("command", ["gcc -O2", "clang -O0"])
def test_an_mfence_that_a_writer_shares_with_a_reader_stays(tmp_path, stepper, command):
    program = checking.build(tmp_path, "shared_fences.c", command, stepper, f"-I{PROGRAMS}")
    output, _ = patched(program, assume=["fences-for-flushes"], cpu="any")
    runs = {name: execution for (name, _), execution in execute(output).items()}
    assert not runs.pop("writes").counts["mfence"]
    assert len(runs) == 3 and [name for name in runs if not is_kept(runs[name])] == []


def helper_library(folder, name="flush_line"):
    body = f".globl {name}\n" + function(name, "clflush [rdi]; mfence; ret")
    source = assembly_file(folder / "helper.s", body)
    return compile_program(folder / "libhelper.so", "-shared", "-s", source)


@pytest.mark.parametrize(("name", "action"), [("flush_line", "skipped"), ("persist", "rewritten")])
def test_a_helper_whose_callers_cannot_be_seen(tmp_path, name, action):
    result = bento.patch(helper_library(tmp_path, name), dry_run=True)
    assert [site.action for site in sites_of(result, "clflush")] == [action]
    assert not result.warnings


@pytest.mark.parametrize("flags", ["-O2", "-O2 -fno-pie -no-pie"])
@pytest.mark.parametrize(("first", "chosen"), [("persist", "hook"), ("0", "persist")])
@pytest.mark.parametrize(("store", "is_kept"), [("", True), ("*p = 1;", False)])
def test_a_program_points_to_a_librarys_helper(tmp_path, flags, first, chosen, store, is_kept):
    library = helper_library(tmp_path, "persist")
    (source := tmp_path / "main.c").write_text(
        f"void persist(char *), (*volatile hook)(char *) = {first};\n"
        f"void choose(void) {{ hook = {chosen}; }}\n"
        f"int main(int n, char **words) {{ char *p = words[n]; {store} hook(p); return *p; }}\n"
    )
    linking = [f"-L{tmp_path}", "-lhelper", f"-Wl,-rpath,{tmp_path}"]
    program = compile_program(tmp_path / "main", *flags.split(), source, *linking)
    bento.patch(program, tmp_path / "fast", with_libraries=True)
    assert any((tmp_path / "fast").rglob(library.name)) != is_kept


@pytest.mark.parametrize(("store", "warns"), [("", True), ("mov [rsi], rax;", False)])
def test_a_warning_comes_only_where_no_flush_follows_a_store(tmp_path, store, warns):
    main = function("main", f"{store} clflush [rsi]; mfence; xor eax, eax; ret")
    program = compile_program(
        tmp_path / "main", "-s", assembly_file(tmp_path / "m.s", ".globl main\n" + main)
    )
    warnings = bento.patch(program, dry_run=True).warnings
    assert any("nothing shows" in warning for warning in warnings) == warns


@pytest.mark.parametrize(
    ("command", "is_split"),
    [
        ("gcc -O2 -g", False),
        ("gcc -O2 -gdwarf-4 -gz", False),
        ("clang -O2 -g -ffunction-sections", False),
        ("gcc -O2 -g", True),
    ],
)
def test_debug_information_names_an_inlined_function(tmp_path, command, is_split):
    program = checking.build(tmp_path, "inlined_invalidate.c", command)
    if is_split:
        run("objcopy", "--only-keep-debug", program, tmp_path / "main.debug")
        run("objcopy", "--strip-debug", f"--add-gnu-debuglink={tmp_path}/main.debug", program)
    result = bento.scan(program)
    for name in ("read_remote", "prepare_remote"):
        assert checking.flush_actions(result, name) == {"skipped"}
    assert checking.flush_actions(result, "persist") == {"rewritten"}


@pytest.mark.parametrize("damage", [False, True], ids=["no debug information", "damaged"])
def test_data_flow_needs_no_debug_information(tmp_path, damage):
    program = checking.build(tmp_path, "inlined_invalidate.c", "gcc -O2" + " -g" * damage)
    if damage:
        (tmp_path / "junk").write_bytes(b"\x40\0\0\0\x05\0" + b"\xee" * 99)
        run("objcopy", f"--update-section=.debug_info={tmp_path}/junk", program)
    result = bento.scan(program)
    assert checking.flush_actions(result, "read_remote") == {"skipped"}
    assert checking.flush_actions(result, "prepare_remote") == {"rewritten"}


def test_a_name_counts_only_where_its_function_can_be_the_caller(tmp_path):
    """As in MariaDB, whose `round_or_invalidate` calls virtual methods."""
    text = (
        function("persist", "clflush [rdi]; mfence; ret")
        + function("round_or_invalidate", "mov rax, [rdi]; call [rax+8]; call [rip+other]; ret")
        + function("invalidate_entry", "mov qword ptr [rdi], 0; jmp [rip+chosen]")
        + ".globl main\n"
        + function("main", "xor eax, eax; ret")
        + ".data\nchosen: .quad persist\nother: .quad main\n"
    )
    program = compile_program(tmp_path / "main", assembly_file(tmp_path / "main.s", text))
    assert checking.flush_actions(bento.scan(program), "persist") == {"rewritten"}


@pytest.mark.parametrize(("variable", "action"), [("chosen", "rewritten"), ("other", "skipped")])
def test_a_helper_that_stands_in_for_clwb_does_not_invalidate(tmp_path, variable, action):
    text = (
        function("evict", "clflush [rdi]; mfence; ret")
        + function("write_back", "clwb [rdi]; sfence; ret")
        + function("choose", f"lea rax, [rip+write_back]; mov [rip+{variable}], rax; ret")
        + ".globl main\n"
        + function(
            "main", "push rbx; mov rbx, rdi; call [rip+chosen]; mov eax, [rbx]; pop rbx; ret"
        )
        + ".data\nchosen: .quad evict\nother: .quad 0\n"
    )
    program = compile_program(tmp_path / "main", assembly_file(tmp_path / "main.s", text))
    assert checking.flush_actions(bento.scan(program), "evict") == {action}


BEFORE, AGAIN = "mov eax, [rbx]; clflush [rbx]", "mov eax, [rbx]"


@pytest.mark.parametrize(
    ("body", "action"),
    [
        (f"mov rdi, rbx; call syslog@PLT; clflush [rbx]; mfence; {AGAIN}", "rewritten"),
        (f"lea rdi, [rip+text]; mov rsi, rbx; call syslog@PLT; clflush [rbx]; {AGAIN}", "skipped"),
        (f"{BEFORE}; mfence; {AGAIN}", "skipped"),
        (f"{BEFORE}; call [rip+fence]; {AGAIN}", "skipped"),
        (f"{BEFORE}; sfence; {AGAIN}", "rewritten"),
    ],
    ids=["given", "only logged", "polled", "polled behind a chosen fence", "loaded before"],
)
def test_what_comes_before_a_flush_may_excuse_it(tmp_path, body, action):
    text = ".globl main\n" + function("main", f"push rbx; mov rbx, rsi; {body}; pop rbx; ret")
    text += ".data\nfence: .quad 0\n"
    text += '.section .rodata\ntext: .asciz "flushing %p"\n'
    program = compile_program(tmp_path / "main", assembly_file(tmp_path / "main.s", text))
    assert checking.flush_actions(bento.scan(program, cpu="intel"), "main") == {action}
