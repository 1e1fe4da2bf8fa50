"""What is not a whole x86-64 program gets one line and status 2, and no output file."""

import os
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bento
from bento.support.errors import BentoError
from tests import tools
from tests.rewriting.rewriter.building import PROGRAMS, assembly_file, function
from tests.tools import compile_program, run


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    output = tmp_path_factory.mktemp("good") / "throws"
    return compile_program(output, "-O2", PROGRAMS / "throws.cpp", compiler="g++")


def changed(data, offset, new):
    return data[:offset] + new + data[offset + len(new) :]


# How to make the input from a good file's bytes, and a word that the message must hold.
BAD = {
    "missing": (lambda path, good: None, "no such file"),
    "folder": (lambda path, good: path.mkdir(), "folder|directory"),
    "pipe": (lambda path, good: os.mkfifo(path), "regular|pipe"),
    "link_loop": (lambda path, good: path.symlink_to(path), "link"),
    "empty": (lambda path, good: path.write_bytes(b""), "empty"),
    "script": (lambda path, good: path.write_text("#!/bin/sh\necho\n"), "script"),
    "archive": (lambda path, good: run("ar", "rc", path, __file__), "archive"),
    "object": (lambda path, good: run("gcc", "-c", PROGRAMS / "plugin.c", "-o", path), "object"),
    "32_bit": (lambda path, good: path.write_bytes(changed(good, 4, b"\1")), "32-bit"),
    "arm": (lambda path, good: path.write_bytes(changed(good, 18, b"\xb7")), "arm|aarch64"),
    "cut_in_the_header": (lambda path, good: path.write_bytes(good[:40]), "truncated"),
    "cut_in_the_code": (lambda path, good: path.write_bytes(good[:4200]), "truncated"),
    "headers_far_away": (
        lambda path, good: path.write_bytes(changed(good, 32, b"\xff" * 8)),
        "damaged|truncated",
    ),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_file(program, tmp_path, kind):
    make, cause = BAD[kind]
    path = tmp_path / "input"
    make(path, program.read_bytes())
    with pytest.raises(BentoError) as scan_error:
        bento.scan(path)
    done = tools.bento("patch", path, status=2, timeout=60)
    [line] = done.stderr.splitlines()
    assert str(path) in line and str(scan_error.value) in line and not done.stdout
    assert any(word in line.replace(str(path), "").lower() for word in cause.split("|")), line
    assert set(tmp_path.iterdir()) <= {path}


@pytest.mark.parametrize(
    "options",
    [
        {"rules": "no-such-rules"},
        {"rules": __file__},
        {"backend": "pin"},
        {"cpu": "arm"},
        {"assume": ["luck"]},
        {"assume": ["line-order"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_option_leaves_the_old_output(program, tmp_path, options):
    output = tmp_path / "out"
    output.write_text("old")
    with pytest.raises(BentoError):
        bento.patch(program, output, **options)
    assert output.read_text() == "old" and list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("output", ["missing/out", "."])
def test_output_that_cannot_be_written(program, tmp_path, output):
    done = tools.bento("patch", program, "-o", tmp_path / output, status=2)
    assert len(done.stderr.splitlines()) == 1 and not list(tmp_path.iterdir())


def test_without_e9patch_the_error_says_where_to_get_it(program, tmp_path, monkeypatch):
    monkeypatch.delenv("E9PATCH", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BentoError, match="GJDuck/e9patch"):
        bento.patch(program, tmp_path / "out", backend="e9patch")


def test_symbol_names_are_printed_as_text(tmp_path):
    name = "evil__[2J__[bold]x"
    text = function(f'"{name}"', "clflush [rdi]; ret")
    library = compile_program(tmp_path / "a.so", "-shared", assembly_file(tmp_path / "a.s", text))
    library.write_bytes(library.read_bytes().replace(b"evil__[2J__", b"evil\xff\x1b[2J\x07\n"))
    for command in (["scan"], ["patch", "--dry-run", "--diff"], ["patch", "--json"]):
        done = tools.bento(*command, library)
        assert "evil" in done.stdout and "[bold]x" in done.stdout
        assert not set(done.stdout + done.stderr) & {"\x1b", "\x07"}


def structures(data):
    """The file ranges of the ELF header, both header tables and each section."""
    segments_at, sections_at = struct.unpack_from("<QQ", data, 32)
    segments, _, sections = struct.unpack_from("<HHH", data, 56)
    tables = [(0, 64), (segments_at, segments * 56), (sections_at, sections * 64)]
    contents = [struct.unpack_from("<QQ", data, sections_at + 64 * n + 24) for n in range(sections)]
    return tables * 6 + [(at, size) for at, size in contents if 0 < size < len(data) - at]


EXTREMES = [struct.pack("<q", value) for value in (0, 1, -1, 2**31, 2**40, 2**63 - 1, -(2**63))]


@settings(max_examples=300)
@given(st.randoms(use_true_random=True))
def test_a_damaged_file_is_patched_or_refused(program, rng):
    data = program.read_bytes()
    for start, size in rng.choices(structures(data), k=rng.randint(1, 4)):
        offset = start + rng.randrange(size)
        if rng.random() < 0.5:
            data = changed(data, offset & -4, rng.choice(EXTREMES)[: rng.choice([2, 4, 8])])
        else:
            data = changed(data, offset, rng.randbytes(1))
    if rng.random() < 0.05:
        data = data[: rng.randrange(len(data))]
    damaged, output = program.with_name("damaged"), program.with_name("out")
    damaged.write_bytes(data)
    output.unlink(missing_ok=True)
    try:
        bento.patch(damaged, output).to_json()
    except BentoError as error:
        assert "\n" not in str(error) and not output.exists()
    else:
        assert output.stat().st_size < len(data) + 2**24
    assert damaged.read_bytes() == data
