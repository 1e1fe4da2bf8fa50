"""The events of files: alike from both engines, and enough to rebuild what the run left."""

import os
import stat
from dataclasses import dataclass, field

import pytest

from bento.running.events import WITH_TWO_PATHS, Detail, Flag, Kind
from bento.running.launch import View
from bento.running.tracers import Run, record
from tests.running.tracers.tracing import PROGRAMS, functions, gaps
from tests.tools import compile_program


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    program = tmp_path_factory.mktemp("files") / "file_calls"
    compile_program(program, "-O0", "-g", "-pthread", PROGRAMS / "file_calls.c")

    def play(scene, folder, engine, detail=Detail.STORES, **options):
        folder.mkdir(exist_ok=True)
        run = Run([program, scene], cwd=folder, engine=engine, detail=detail, **options)
        trace = record(run, folder.with_suffix(".trace"))
        assert trace.outcome.status == 0 and set(gaps(trace)) <= {"pm"}
        return trace

    return play


def file_events(trace):
    return [event for event in trace.events() if event.kind >= Kind.FILE_CREATE]


@dataclass
class Inode:
    mode: int
    content: bytearray = field(default_factory=bytearray)


def rebuilt(trace):
    """Contents go by the files' numbers alone, and names by their paths."""
    inodes, names = {}, {}

    def under(top):
        return {path[len(top) :]: names.pop(path) for path in list(names) if is_under(path, top)}

    def is_under(path, top):
        return f"{path}/".startswith(f"{top}/")

    for event in file_events(trace):
        kind, offset, mapping = event.kind, event.offset, trace.mappings[event.mapping]
        second = trace.mappings[offset].path if kind in WITH_TWO_PATHS else None
        inode = inodes.get(mapping.file)
        assert kind != Kind.FILE_UNDESCRIBED
        if kind in (Kind.FILE_CREATE, Kind.FOLDER_CREATE, Kind.NODE_CREATE, Kind.FILE_SYMLINK):
            assert inode is None and mapping.path not in names
            new = Inode(stat.S_IFLNK | 0o777, second.encode()) if second else Inode(offset)
            inodes[mapping.file] = new
            names.update({mapping.path: new} if mapping.path else {})
            continue
        assert not mapping.path or names.get(mapping.path) is inode
        if kind in (Kind.FILE_WRITE, Kind.FILE_ZERO, Kind.FILE_RESIZE):
            inode.content += bytes(max(offset - len(inode.content), 0))
            end = offset + event.size if event.size else None
            inode.content[offset:end] = event.data or bytes(event.size)
        elif kind == Kind.FILE_ATTRIBUTE:
            inode.mode = offset
        elif kind == Kind.FILE_LINK:
            names[second] = inode
        elif kind == Kind.FILE_REMOVE:
            del names[mapping.path]
        elif second:
            moved, replaced = under(mapping.path), under(second)
            names |= {second + rest: each for rest, each in moved.items()}
            if kind == Kind.FILE_EXCHANGE:
                names |= {mapping.path + rest: each for rest, each in replaced.items()}
    return {path: (inode.mode, bytes(inode.content)) for path, inode in names.items()}


def found_in(folder):
    def content(path):
        if path.is_symlink():
            return os.fsencode(path.readlink())
        return path.read_bytes() if path.is_file() else b""

    return {str(path): (path.lstat().st_mode, content(path)) for path in folder.rglob("*")}


@pytest.mark.parametrize("scene", ["writes", "names", "races", "locks"])
def test_the_events_rebuild_the_folder(play, engine, tmp_path, scene):
    trace = play(scene, tmp_path / "run", engine, pm=["none"])
    assert rebuilt(trace) == found_in(tmp_path / "run") != {}


@pytest.mark.parametrize("scene", ["writes", "names"])
def test_a_private_view_gives_the_same_files(play, engine, tmp_path, scene):
    with View() as view:
        private = play(scene, tmp_path / "run", engine, pm=["none"], view=view)
    assert not found_in(tmp_path / "run")
    assert rebuilt(private) == rebuilt(play(scene, tmp_path / "run", engine, pm=["none"]))


@pytest.mark.parametrize("scene", ["writes", "names", "syncs"])
def test_both_engines_record_the_same_events_on_the_same_paths(play, tmp_path, scene):
    def story(engine):
        trace, numbers = play(scene, tmp_path / engine, engine, pm=["pool"]), {}

        def name(index):
            mapping = trace.mappings[index]
            number = numbers.setdefault(mapping.file, len(numbers))
            return mapping.path.removeprefix(str(tmp_path / engine)), number

        def offset(e):
            is_time = e.kind == Kind.SYNC_TIME
            return name(e.offset) if e.kind in WITH_TWO_PATHS else is_time or e.offset

        return [
            (e.kind, name(e.mapping), offset(e), e.size, e.flags, e.data, trace.sites[e.site])
            for e in file_events(trace)
        ]

    probed, observed = story("probe"), story("ptrace")
    assert [row[:-1] for row in probed] == [row[:-1] for row in observed] != []
    assert [row[-1].address for row in probed] == [row[-1].address for row in observed]


@pytest.mark.parametrize("scene", ["writes", "syncs"])
def test_without_stores_only_the_bytes_are_left_out(play, engine, tmp_path, scene):
    def story(name, **options):
        trace = play(scene, tmp_path / name, engine, pm=["none"], **options)
        events = file_events(trace)
        rows = [(e.kind, e.size, trace.sites[e.site].address, e.flags) for e in events]
        return rows, functions(trace, events[-1]), any(event.data for event in events)

    assert story("without", detail=Detail.FLUSHES, files=True) == (*story("with")[:2], False)
    assert not list(play(scene, tmp_path / "plain", engine, Detail.FLUSHES).events())


def test_each_sync_says_what_it_covers_and_who_asked(play, engine, tmp_path):
    trace = play("syncs", tmp_path / "run", engine)
    events = [e for e in trace.events() if "SYNC" in e.kind.name]
    assert all("syncs" in functions(trace, event) for event in events)
    times = [event.offset for event in events if event.kind == Kind.SYNC_TIME]
    assert len(times) == 6 and all(0 < time < trace.outcome.seconds * 1e9 for time in times)
    assert [
        (e.kind, os.path.basename(trace.mappings[e.mapping].path), e.offset, e.size, e.flags)
        for e in events
        if e.kind != Kind.SYNC_TIME
    ] == [
        (Kind.FILE_SYNC, "log", 0, 0, 0),
        (Kind.FILE_SYNC, "log", 0, 0, Flag.DATA_ONLY),
        (Kind.FILE_SYNC, "run", 0, 0, 0),
        (Kind.FILE_SYNC, "log", 3, 2, Flag.DATA_ONLY),
        (Kind.FILE_SYNC, "log", 0, 3, 0),
        (Kind.FILE_SYNC, "log", 9, 1, Flag.DATA_ONLY),
        (Kind.FILE_SYNC, "log", 0, 4096, 0),
        (Kind.SYNC_ALL, "log", 0, 0, 0),
        (Kind.MSYNC, "pool", 0, 1 << 20, 0),
    ]
    assert len({mapping.file for mapping in trace.mappings if mapping.path.endswith("/pool")}) == 1
