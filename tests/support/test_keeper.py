import os

import pytest

from bento import BentoError
from bento.support.keeper import files_kept


def state(folder):
    return {
        path.relative_to(folder): (
            path.readlink() if path.is_symlink() else path.is_dir() or path.read_bytes()
        )
        for path in folder.rglob("*")
    }


@pytest.fixture
def pool(tmp_path):
    (tmp_path / "pool").write_bytes(b"precious")
    return tmp_path / "pool"


def test_the_program_writes_to_a_copy(pool):
    before = pool.stat()
    with files_kept() as keeper, pool.open("rb", buffering=0) as original:
        keeper.before_change(pool)
        assert pool.read_bytes() == b"precious"
        pool.write_bytes(b"changed")
        keeper.before_change(pool)
        assert (pool.read_bytes(), original.read()) == (b"changed", b"precious")
    assert (pool.stat().st_ino, pool.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert list(pool.parent.iterdir()) == [pool]


def test_every_kind_of_change_is_undone_after_an_interrupt(pool, tmp_path):
    link, folder, moved, made = (tmp_path / name for name in ("link", "folder", "moved", "made"))
    link.symlink_to(pool)
    folder.mkdir()
    (folder / "log").write_bytes(b"entries")
    before = state(tmp_path)
    with pytest.raises(KeyboardInterrupt), files_kept() as keeper:
        for path in (link, folder, moved):
            keeper.before_change(path)
        link.write_bytes(b"through the link")
        link.unlink()
        folder.rename(moved)
        keeper.before_change(made)
        made.mkdir()
        for path in (moved / "log", made / "log"):
            keeper.before_change(path)
        (moved / "log").rename(made / "log")
        raise KeyboardInterrupt
    assert state(tmp_path) == before


def test_a_file_that_cannot_be_renamed_is_restored_in_place(pool, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(type(pool), "rename", refuse)
    with files_kept() as keeper:
        keeper.before_change(pool)
        pool.write_bytes(b"changed, and longer")
    assert pool.read_bytes() == b"precious"


def test_the_original_left_by_a_killed_run_is_not_overwritten(pool):
    aside = pool.with_name(".pool.bento-original")
    aside.write_bytes(b"older")
    with pytest.raises(BentoError, match=r"move .* back"), files_kept() as keeper:
        keeper.before_change(pool)
    assert (aside.read_bytes(), pool.read_bytes()) == (b"older", b"precious")


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    "script",
    [
        "write a/log; rename a c; write c/log; mkdir a; write a/log",
        "rename a c; rename b a; rename c b; write a/log; write b/log",
        "mkdir c; mkdir c/d; write c/d/new; rename a c/d/a; rename c a; write a/d/a/log",
        "rename a c; rename c/inner c/renamed; write c/renamed/log; write a",
        "mkdir? empty; rmdir empty/too; rmdir empty; write empty",
        "rename pool a/log; mkdir pool; write pool/new",
        "link pool other; write other; unlink pool",
    ],
)
def test_folders_may_move_in_any_way(pool, tmp_path, script, is_open):
    for name in ("a", "b", "a/inner", "empty", "empty/too"):
        (tmp_path / name).mkdir()
    for name in ("a", "b", "a/inner"):
        (tmp_path / name / "log").write_text(name)
    actions = {"write": lambda path: path.write_text("changed"), "mkdir?": lambda path: None}
    before = state(tmp_path)
    with files_kept() as keeper:
        for action, *names in map(str.split, script.split(";")):
            paths = [tmp_path / name for name in names]
            for path in paths:
                keeper.before_change(path, is_open)
            (actions.get(action) or getattr(os, action))(*paths)
    assert state(tmp_path) == before


def test_a_file_that_is_open_already_shows_the_programs_writes(pool):
    with files_kept() as keeper, pool.open("rb", buffering=0) as earlier:
        keeper.before_change(pool, is_open=True)
        pool.write_bytes(b"changed")
        assert earlier.read() == b"changed"
        assert pool.with_name(".pool.bento-original").read_bytes() == b"precious"
    assert state(pool.parent) == {pool.relative_to(pool.parent): b"precious"}
