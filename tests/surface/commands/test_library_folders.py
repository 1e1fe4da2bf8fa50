"""`patch --with-libraries` must load what the original loads."""

import json
from pathlib import Path

import pytest

import bento
from tests import tools

PERSIST = """
int puts(const char *);
__attribute__((constructor)) static void opened(void) { puts("opened"); }
void persist(char *line) { __builtin_ia32_clflush(line); __builtin_ia32_mfence(); }
"""
MAIN = "void persist(char *); int main(void) { static char line[64]; persist(line); }"
BESIDE = "-Wl,-rpath,$ORIGIN/lib"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(path, source, *options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    kind = ["-shared", "-fPIC"] if ".so" in path else []
    words = ["-O2", "-xc", "-", *kind, "-Llib", "-Wl,--no-as-needed", *options]
    tools.run("gcc", *words, "-o", path, input=source)


def patched_like_the_original():
    result = bento.patch("app", "fast", with_libraries=True)
    assert tools.run("fast/app").stdout == tools.run("./app").stdout
    assert json.loads(tools.bento("verify", "--static", "--json", "app", "fast").stdout)
    return result


def test_a_library_with_two_names_is_loaded_once():
    build("lib/libp.so.1", PERSIST)
    Path("lib/libp.so").symlink_to("libp.so.1")
    build("lib/libmiddle.so", "int middle;", "-l:libp.so.1", "-Wl,-rpath,$ORIGIN")
    build("app", MAIN, "-lp", "-lmiddle", BESIDE)
    assert sum(each.is_changed for each in patched_like_the_original().libraries) == 1
    assert Path("fast/libp.so.1").samefile("fast/libp.so")


def test_the_programs_path_does_not_reach_a_librarys_needs():
    build("lib/libp.so", PERSIST)
    build("lib/libmiddle.so", "int middle;", "-lpmem")
    build("app", MAIN, "-lp", "-lmiddle", BESIDE)
    build("lib/libndctl.so.6", PERSIST.replace("opened", "decoy"))
    build("lib/libdaxctl.so.1", PERSIST.replace("opened", "decoy"))
    build("lib/libuuid.so.1", PERSIST.replace("opened", "decoy"))
    patched_like_the_original()
    assert "decoy" not in tools.run("fast/app").stdout


def test_a_copy_that_no_longer_gains_is_removed():
    build("lib/libp.so", PERSIST)
    build("app", MAIN, "-lp", BESIDE)
    patched_like_the_original()
    build("lib/libp.so", 'int puts(const char *); void persist(void) { puts("upgraded"); }')
    assert patched_like_the_original().libraries == []


def test_a_strangers_file_in_the_folder_is_never_removed():
    build("lib/libp.so", "void persist(void) {}")
    build("app", MAIN, "-lp", BESIDE)
    build("fast/libp.so", PERSIST)
    with pytest.raises(bento.BentoError, match="would be loaded in place of"):
        bento.patch("app", "fast", with_libraries=True)
    assert [path.name for path in Path("fast").iterdir()] == ["libp.so"]


def test_a_program_that_names_a_library_by_its_own_place_is_refused():
    build("lib/libp.so", PERSIST, "-Wl,-soname,$ORIGIN/lib/libp.so")
    build("app", MAIN, "-lp")
    with pytest.raises(bento.BentoError, match="cannot move to a folder"):
        bento.patch("app", "fast", with_libraries=True)


def test_a_variant_for_one_cpu_stays_where_it_is():
    for folder in ("lib", "lib/glibc-hwcaps/x86-64-v2"):
        build(f"{folder}/libp.so", PERSIST)
    build("app", MAIN, "-lp", BESIDE)
    result = patched_like_the_original()
    assert result.libraries == [] and "for this CPU alone" in " ".join(result.warnings)


def test_a_library_that_looks_beside_itself_gets_a_warning():
    build("lib/libp.so", PERSIST + 'const char *plugin = "$ORIGIN/plugin.so";')
    build("app", MAIN, "-lp", BESIDE)
    (warning,) = (w for w in patched_like_the_original().warnings if "$ORIGIN" in w)
    assert warning.startswith("libp.so may open files")


def test_a_library_with_an_old_search_path_finds_the_patched_copy(tmp_path):
    old = f"-Wl,--disable-new-dtags,-rpath,{tmp_path}/lib"
    build("lib/libp.so", PERSIST)
    build("lib/libmiddle.so", "int middle;", "-lp", old)
    build("app", "int main(void) {}", "-lmiddle", old)
    patched_like_the_original()
    assert f"{tmp_path}/fast/libp.so" in tools.run("ldd", "fast/app").stdout


@pytest.mark.parametrize("mode", [0o4755, 0o2755])
def test_a_program_that_gains_privileges_cannot_move(mode):
    build("lib/libp.so", PERSIST)
    build("app", MAIN, "-lp", BESIDE)
    Path("app").chmod(mode)
    with pytest.raises(bento.BentoError, match="set-user-ID"):
        bento.patch("app", "fast", with_libraries=True)
    assert not Path("fast").exists()


@pytest.mark.parametrize(
    ("path", "is_copied"),
    [
        ('getenv("LIBRARY") ?: "lib/libp.so"', False),
        ('"lib/libp.so"', False),
        ('"libp.so"', True),
        ('"libm.so.6"', True),
        ("0", True),
    ],
)
def test_a_library_that_is_also_opened_by_its_path_is_loaded_once(path, is_copied):
    build("lib/libp.so", PERSIST)
    opens = MAIN.replace("persist(line);", f"persist(line); dlopen({path}, RTLD_NOW);")
    build("app", f"#include <dlfcn.h>\n#include <stdlib.h>\n{opens}", "-lp", BESIDE)
    result = patched_like_the_original()
    assert bool(result.libraries) == is_copied
    assert any("may dlopen it" in warning for warning in result.warnings) != is_copied
    assert is_copied or bento.patch("app", "fast", with_libraries=True, force=True).libraries


HELPER = "void line(char *p) { __builtin_ia32_clflush(p); __builtin_ia32_mfence(); }"


@pytest.mark.parametrize(
    "flags", ["-O0", "-O2", "-O2 -fno-plt", "-O2 -fcf-protection -Wl,-z,ibtplt"]
)
@pytest.mark.parametrize(
    ("body", "is_converted"),
    [("line(*words); return **words;", False), ("**words = 1; line(*words); return 0;", True)],
    ids=["reader", "writer"],
)
def test_another_files_calls_show_what_a_helper_is_for(flags, body, is_converted):
    build("lib/libp.so", HELPER, "-s")
    main = f"void line(char *); int main(int count, char **words) {{ {body} }}"
    build("app", main, "-s", *flags.split(), "-lp", BESIDE)
    assert bool(bento.patch("app", "fast", with_libraries=True).libraries) == is_converted


def test_a_reader_is_seen_through_a_library_in_between():
    build("lib/libp.so", HELPER + 'const char *word = "persist";', "-s")
    wrapper = "void line(char *); void both(char *p) { line(p), line(p + 64); }"
    build("lib/libmiddle.so", wrapper, "-s", "-lp", "-Wl,-rpath,$ORIGIN")
    main = "void both(char *); int main(int n, char **w) { char *p = *w; both(p); return p[64]; }"
    build("app", main, "-lmiddle", BESIDE)
    assert bento.patch("lib/libp.so", dry_run=True).is_changed
    assert not bento.patch("app", "fast", with_libraries=True).libraries


def test_a_program_that_gains_nothing_is_copied_as_it_is():
    build("app", "int main(void) {}", "-lstdc++")
    assert not patched_like_the_original().libraries
    assert [path.read_bytes() for path in Path("fast").iterdir()] == [Path("app").read_bytes()]
