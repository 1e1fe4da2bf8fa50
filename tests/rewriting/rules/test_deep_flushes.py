"""`persistent-caches` must find libpmem's deep flushes, however the file was stripped."""

import pytest

import bento
from tests import tools

SOURCE = "#include <libpmem.h>\nvoid store_sync(char *p, size_t n) { pmem_deep_flush(p, n); }"
LIBPMEM = ["-Wl,--exclude-libs,ALL", "-l:libpmem.a", "-l:libndctl.so.6", "-l:libdaxctl.so.1"]


@pytest.mark.parametrize(
    "options", ["-x", "-N pmem_deep_flush", "-K pmem_msync", "-K pmem_deep_flush"]
)
def test_a_file_that_lost_one_of_their_names_is_refused(tmp_path, options):
    library = tmp_path / "libstore.so"
    tools.run("gcc", "-shared", "-fPIC", "-xc", "-", *LIBPMEM, "-o", library, input=SOURCE)
    tools.run("strip", *options.split(), library)
    with pytest.raises(bento.BentoError, match=r"no symbol for pmem_deep_\w+, so the deep flushes"):
        bento.patch(library, assume=["persistent-caches"])


def test_a_program_that_only_names_libpmems_settings_is_not(tmp_path):
    source = """#include <stdlib.h>
    int main(int count, char **words) {
        setenv("PMEM_IS_PMEM_FORCE", "1", 1), setenv("PMEM_NO_GENERIC_MEMCPY", "1", 1);
        ++**words, __builtin_ia32_clflush(*words), __builtin_ia32_sfence();
    }"""
    program = tmp_path / "main"
    tools.run("gcc", "-s", "-xc", "-", "-Wl,--no-as-needed", "-lpmem", "-o", program, input=source)
    assert bento.patch(program, assume=["persistent-caches"]).is_proved
