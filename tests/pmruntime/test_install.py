"""pmruntime on its own: installed with CMake, moved, and used from C and C++."""

import shutil

import pytest

from tests.pmruntime.library import PROGRAMS
from tests.tools import BUILD, ROOT, compile_program, run

CONSUMER_PROJECT = f"""
cmake_minimum_required(VERSION 3.20)
project(consumer CXX)
find_package(pmruntime 1.0 REQUIRED)
add_executable(consumer "{PROGRAMS / "consumer.cpp"}")
target_link_libraries(consumer PRIVATE pmruntime::pmruntime)
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    source = shutil.copytree(ROOT / "pmruntime", folder / "source")
    options = ["-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_INSTALL_LIBDIR=lib"]
    run("cmake", "-S", source, "-B", folder / "build", "-G", "Ninja", *options)
    run("cmake", "--build", folder / "build")
    run("cmake", "--install", folder / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_a_cpp_project_finds_the_cmake_package(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(CONSUMER_PROJECT)
    run("cmake", "-S", tmp_path, "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "consumer", tmp_path / "pool").stdout == "PMR_OK\n"


@pytest.mark.parametrize("flavour", ["pmruntime", "pmruntime_legacy"])
def test_the_example_builds_with_pkg_config(prefix, tmp_path, flavour):
    env = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    flags = run("pkg-config", "--cflags", "--libs", flavour, env=env).stdout.split()
    source = ROOT / "pmruntime" / "examples" / "kvstore.c"
    store = compile_program(tmp_path / "kvstore", "-std=c11", "-pedantic", source, *flags)
    run(store, tmp_path / "pool", "put", "a", "1", env=env)
    assert run(store, tmp_path / "pool", "get", "a", env=env).stdout == "1\n"


def test_the_library_exports_only_its_interface_and_cannot_print(prefix):
    def symbols(which):
        listing = run("nm", "-Dj", which, prefix / "lib" / "libpmruntime.so").stdout
        return {name.partition("@")[0] for name in listing.split()}

    assert all(name.startswith("pmr_") for name in symbols("--defined-only"))
    assert not symbols("--undefined-only") & {"printf", "fprintf", "puts", "perror", "exit"}


def test_the_example_keeps_its_items_through_checkpoints(tmp_path):
    store, pool = BUILD / "pmruntime" / "kvstore", tmp_path / "pool"
    puts = [word for number in range(150) for word in ("put", f"key{number % 3}", number)]
    run(store, pool, *puts, "remove", "key1")
    assert run(store, pool, "list").stdout == "key0 147\nkey2 149\n"
    assert "no such key" in run(store, pool, "get", "key1", status=1).stderr
