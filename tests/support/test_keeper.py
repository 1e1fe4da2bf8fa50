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
    with files_kept() as before_change, pool.open("rb", buffering=0) as original:
        before_change(pool)
        assert pool.read_bytes() == b"precious"
        pool.write_bytes(b"changed")
        before_change(pool)
        assert (pool.read_bytes(), original.read()) == (b"changed", b"precious")
    assert (pool.stat().st_ino, pool.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert list(pool.parent.iterdir()) == [pool]


def test_every_kind_of_change_is_undone_after_an_interrupt(pool, tmp_path):
    link, folder, moved, made = (tmp_path / name for name in ("link", "folder", "moved", "made"))
    link.symlink_to(pool)
    folder.mkdir()
    (folder / "log").write_bytes(b"entries")
    before = state(tmp_path)
    with pytest.raises(KeyboardInterrupt), files_kept() as before_change:
        for path in (link, folder, moved):
            before_change(path)
        link.write_bytes(b"through the link")
        link.unlink()
        folder.rename(moved)
        before_change(made)
        made.mkdir()
        for path in (moved / "log", made / "log"):
            before_change(path)
        (moved / "log").rename(made / "log")
        raise KeyboardInterrupt
    assert state(tmp_path) == before


def test_a_file_that_cannot_be_renamed_is_restored_in_place(pool, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(type(pool), "rename", refuse)
    with files_kept() as before_change:
        before_change(pool)
        pool.write_bytes(b"changed, and longer")
    assert pool.read_bytes() == b"precious"


def test_the_original_left_by_a_killed_run_is_not_overwritten(pool):
    aside = pool.with_name(".pool.bento-original")
    aside.write_bytes(b"older")
    with pytest.raises(BentoError, match=r"move .* back"), files_kept() as before_change:
        before_change(pool)
    assert (aside.read_bytes(), pool.read_bytes()) == (b"older", b"precious")
