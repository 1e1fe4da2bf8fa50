"""What a crash may leave of ordinary files: litmus tests, and the model against brute force."""

import os
import random
from contextlib import closing
from pathlib import Path

import pytest

from bento.judging.crash.recording.file_tree import Pages, fingerprint_of, tree_at
from bento.judging.crash.storage import file_images
from bento.judging.crash.storage.file_model import FileModel
from bento.running.launch.view import empty_folder
from tests.judging.crash import file_programs
from tests.judging.crash.file_programs import ROOT, brute_force, outcomes, random_program

OLD, NEW = b"o" * 512, b"n" * 512
SETUP = [("create", "a"), ("write", "a", 0, OLD * 2), ("create", "b"), ("mkdir", "d"), ("sync",)]
START = {"a": OLD * 2, "b": b"", "d": None}
GONE = "gone"
OVERWRITE, APPEND = ("write", "a", 0, NEW * 2), ("write", "b", 0, NEW * 2)
TEMPORARY = [("create", "t"), ("write", "t", 0, NEW)]
REWRITE = [("truncate", "a", 0), ("write", "a", 0, NEW)]
REPLACED = [*TEMPORARY, ("fsync", "t"), ("rename", "a", "t")]
TWO_NAMES = [("create", "x"), ("create", "y")]

# The calls, how the state differs from the start, and whether linux and posix allow it.
LITMUS = {
    "a write tears": ([OVERWRITE], {"a": NEW + OLD}, True, True),
    "its sectors persist in any order": ([OVERWRITE], {"a": OLD + NEW}, True, True),
    "a sector never tears": ([OVERWRITE], {"a": b"n" + (OLD * 2)[1:]}, False, False),
    "writes to two files persist in any order": ([OVERWRITE, APPEND], {"b": NEW * 2}, True, True),
    "a sync covers its file": ([OVERWRITE, ("fsync", "a"), APPEND], {"b": NEW * 2}, False, False),
    "and no other": ([OVERWRITE, APPEND, ("fsync", "b")], {"b": NEW * 2}, True, True),
    "fdatasync covers the length": ([APPEND, ("fdatasync", "b")], {"b": NEW}, False, False),
    "sync covers everything": ([*TEMPORARY, ("sync",)], {"t": b""}, False, False),
    "O_DSYNC covers its write": ([("dsync", "b", 0, NEW)], {}, False, False),
    "and no earlier one": ([OVERWRITE, ("dsync", "a", 512, NEW)], {"a": OLD + NEW}, True, True),
    "writing back promises nothing": ([OVERWRITE, ("write back", "a")], {}, True, True),
    "an append is cut short": ([APPEND], {"b": NEW}, True, True),
    "a sector of it is zeros": ([APPEND], {"b": bytes(512) + NEW}, True, True),
    "all of it is zeros": ([APPEND], {"b": bytes(1024)}, True, True),
    "a truncation persists alone": (REWRITE, {"a": b""}, True, True),
    "what it cut never comes back": (REWRITE, {"a": OLD}, False, False),
    "a rename overtakes the bytes": ([*TEMPORARY, ("rename", "t", "a")], {"a": b""}, True, True),
    "but not synced ones": (
        [*TEMPORARY, ("fsync", "t"), ("rename", "t", "a")],
        {"a": b""},
        False,
        False,
    ),
    "a create is lost": ([("create", "x")], {}, True, True),
    "a link is lost": ([("link", "a", "x"), ("fsync", "x")], {}, True, True),
    "a rename is lost": ([("rename", "a", "x"), ("fsync", "x")], {}, True, True),
    "an unlink is lost": ([("unlink", "a")], {}, True, True),
    "until its folder is synced": ([("unlink", "a"), ("fsync", ".")], {}, False, False),
    "another folder will not do": ([("unlink", "a"), ("fsync", "d")], {}, True, True),
    "a synced file is lost": ([*TEMPORARY, ("fsync", "t")], {}, False, True),
    "and goes with a lost rename over it": (REPLACED, {}, True, True),
    "unless the new file was synced too": (
        [OVERWRITE, ("fsync", "a"), *REPLACED],
        {"a": NEW * 2},
        False,
        True,
    ),
    "or the folder was": ([*REPLACED[:-1], ("fsync", "."), REPLACED[-1]], {}, False, False),
    "a synced folder is lost": ([("mkdir", "e"), ("fsync", "e")], {}, False, True),
    "one folder's changes are reordered": (TWO_NAMES, {"y": b""}, False, True),
    "a synced file gets ahead": ([*TWO_NAMES, ("fsync", "y")], {"y": b""}, True, True),
    "the renames of synced files stay in order": (
        [*TWO_NAMES, ("fsync", "x"), ("fsync", "y"), ("rename", "x", "a"), ("rename", "y", "b")],
        {"x": b""},
        False,
        True,
    ),
    "two folders' changes are reordered": (
        [("create", "x"), ("create", "d/y")],
        {"d/y": b""},
        True,
        True,
    ),
    "a rename leaves neither name": ([("rename", "a", "d/x")], {"a": GONE}, False, False),
    "a rename leaves both": ([("rename", "a", "d/x")], {"d/x": OLD * 2}, False, False),
    "a file is overwritten as its name is used again": (
        [("mkdir", "e"), ("rename", "a", "e/x"), ("create", "a"), ("fsync", "a")],
        {"a": b""},
        False,
        False,
    ),
    "a file is lost with a new folder": (
        [("mkdir", "e"), ("rename", "a", "e/x")],
        {"a": GONE},
        False,
        False,
    ),
}


@pytest.mark.parametrize("name", LITMUS)
def test_litmus(name):
    calls, difference, *allowed = LITMUS[name]
    state = frozenset(item for item in (START | difference).items() if item[1] != GONE)
    assert [state in outcomes(SETUP + calls, fs) for fs in ("linux", "posix")] == allowed


def test_nothing_is_lost_with_no_model():
    assert outcomes([*SETUP, APPEND], None) == {frozenset((START | {"b": NEW * 2}).items())}


@pytest.mark.parametrize("file_system", ["linux", "posix"])
def test_the_model_equals_brute_force(file_system):
    compared = 0
    for seed in range(int(os.environ.get("PROGRAMS", "300"))):
        calls = random_program(random.Random(seed), 3 + seed % 6)
        if (expected := brute_force(calls, file_system, 9)) is not None:
            compared += len(expected)
            assert outcomes(calls, file_system) == expected, calls
    assert compared > 2000


def test_what_a_part_needs_is_the_mirror_of_what_needs_it():
    for seed in range(100):
        history, end = file_programs.history_of(random_program(random.Random(seed), 8))
        model = FileModel(history, end, "linux")
        unsafe = model.unsafe(end)
        parts = [(n, 1 << bit) for n, m in unsafe.items() for bit in range(16) if m >> bit & 1]
        lost = {part: dict(model.with_dependents(end, unsafe, dict([part]))) for part in parts}
        for later in parts:
            kept = model.with_predecessors(end, unsafe, dict([later]))
            for earlier in parts:
                is_needed = kept.get(earlier[0], 0) & earlier[1]
                assert bool(is_needed) == bool(lost[earlier].get(later[0], 0) & later[1])


@pytest.mark.parametrize("large", [1 << 20, 1])
def test_an_image_moves_between_states_and_forgets_a_judges_writes(tmp_path, monkeypatch, large):
    monkeypatch.setattr(file_images, "LARGE", large)
    monkeypatch.setattr("bento.judging.crash.recording.file_tree._CHECKPOINT", 2)
    for seed in range(6):
        rng, by_fingerprint = random.Random(seed), {}
        history, end = file_programs.history_of(random_program(rng, 25))
        model, pages = FileModel(history, end, "posix"), Pages(history)
        with closing(file_images.FileImage(pages, 0)) as image:
            for step in rng.choices(range(end + 1), k=25):
                unsafe = model.unsafe(step)
                seeds = {n: rng.getrandbits(4) for n in unsafe if rng.random() < 0.3}
                tree = tree_at(history, step, model.with_dependents(step, unsafe, seeds))
                empty_folder(tmp_path, map(str, image.reusable(tree).values()))
                image.write(tree, lambda path: tmp_path / path[1:])
                found = file_programs.outcome_in(tmp_path / ROOT[1:])
                assert {path: content for path, content in found if content is not None} == {
                    path[len(ROOT) + 1 :]: file_programs.content_of(Pages(history), version)
                    for path, version in tree.items()
                    if version.inode.is_file
                }
                assert by_fingerprint.setdefault(fingerprint_of(tree), found) == found
                for path in filter(Path.is_file, tmp_path.rglob("*")):
                    with path.open("r+b") as file:
                        file.truncate(rng.randrange(6000))
                        file.write(b"!" * rng.randrange(3))
