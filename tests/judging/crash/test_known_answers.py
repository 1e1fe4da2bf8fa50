"""Databases whose manuals say what a power cut does to them. Debian's packages are tested."""

import shutil
from pathlib import Path

import pytest

import bento
from tests import tools

BUDGET = 120
ROWS = "".join(f"INSERT INTO t VALUES ({n}, printf('%.1500c', '{n}'));\n" for n in range(4))
READ_BACK = "SELECT k, length(v), substr(v, 700, 3) FROM t;\nPRAGMA integrity_check;\n"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@needs("sqlite3")
@pytest.mark.parametrize(
    ("journal", "synchronous", "promise", "kind"),
    [
        ("WAL", "FULL", "durable", None),
        ("DELETE", "EXTRA", "durable", None),
        ("WAL", "NORMAL", "durable", "missing-sync"),
        ("WAL", "NORMAL", "prefix", None),
        ("DELETE", "FULL", "durable", "missing-directory-sync"),
        ("DELETE", "FULL", "prefix", None),
        ("DELETE", "OFF", "prefix", "missing-sync"),
    ],
)
def test_sqlite(journal, synchronous, promise, kind):
    tools.run("sqlite3", "db", f"PRAGMA journal_mode={journal}; CREATE TABLE t (k UNIQUE, v)")
    Path("script").write_text(ROWS + READ_BACK)
    command = ["sqlite3", "-cmd", f"PRAGMA synchronous={synchronous}", "db"]
    result = bento.crashtest(command, script="script", promise=promise, budget=BUDGET)
    assert (result.failure and result.failure.cause.kind) == kind
    assert (result.pools, result.warnings) == ([], [])
    assert kind or result.tried == BUDGET


@pytest.mark.skipif(not Path("/usr/include/lmdb.h").exists(), reason="liblmdb-dev is not installed")
@pytest.mark.parametrize(("flags", "kind"), [([], None), (["nosync"], "missing-sync")])
def test_lmdb(program, flags, kind):
    command = [program("lmdb_store", "-llmdb"), "db", *flags]
    tools.run(*command, input="put z 10\n")
    Path("script").write_text("put a 100\nput b 6000\nput a 900\ndump\n")
    result = bento.crashtest(command, script="script", budget=BUDGET)
    assert (result.failure and result.failure.cause.kind) == kind
    assert not kind or result.failure.cause.place.owner == "main"


def redis(script, *settings, **options):
    Path("script").write_text(script)
    socket = Path("socket").absolute()
    client = f"redis-cli -s {socket}"
    command = ["redis-server", "--port", "0", "--unixsocket", socket, "--save", "", *settings]
    server = bento.Server(client, ready=f"sh -c '{client} ping | grep -q PONG'")
    return bento.crashtest(command, script="script", server=server, **options)


@needs("redis-server")
def test_redis_loses_no_answered_write_but_refuses_a_log_that_ends_in_zeros():
    settings = "--appendonly", "yes", "--appendfsync", "always"
    result = redis("set a 1\nset b 2\nmget a b\n", *settings, all=True, budget=60)
    torn, first_start = (failure.cause for failure in result.failures)
    assert (torn.kind, Path(torn.store.pool).name) == ("torn-write", "appendonly.aof.1.incr.aof")
    # Its first manifest names a log whose creation is not synced yet.
    assert first_start.during_start_up and first_start.fix.endswith("though not ext4 or XFS")


@needs("redis-server")
def test_redis_renames_its_list_of_users_unsynced():
    if " v=7.0." not in tools.run("redis-server", "--version").stdout:
        pytest.skip("later versions sync the file")
    Path("users.acl").write_text("user default on nopass ~* &* +@all\nuser old on nopass\n")
    script = "acl save\nacl users\n"
    cause = redis(script, "--aclfile", Path("users.acl").absolute(), budget=60).failure.cause
    assert (cause.kind, cause.overtaken_by.kind) == ("missing-sync", "rename")
