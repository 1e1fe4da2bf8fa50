import random
import shlex
import sys
import time
from contextlib import closing
from pathlib import Path
from threading import Event as Flag

import pytest

from bento import BentoError
from bento.judging.crash.exploring.states import select_states
from bento.judging.crash.judges.checker import Checker
from bento.judging.crash.judges.oracle import Oracle
from bento.judging.crash.storage import image_file
from bento.judging.crash.storage.images import ImageFolder, save_image
from bento.judging.crash.storage.timeline import State, Timeline
from bento.running.events import Event, Kind
from bento.running.launch import View
from tests.judging.crash.synthetic import recording_of
from tests.tools import run

PROGRAM = "a=1; b=2; WB a; SF; out=1; c=3; a=4"
SIZE = (1 << 20) + 100
THROUGH_A_MAPPING = (
    "import mmap, os, sys; m = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0); "
    "m[9] ^= 1; m[13000] ^= 1; m[500000] ^= 1"
)


def script(text, timeout=10):
    return Checker(["sh", "-c", text, "checker", "{}"], timeout)


def verdict(checker, tmp_path):
    with closing(Oracle(recording_of(PROGRAM, tmp_path), checker, tmp_path)) as oracle:
        return oracle.rejection(State(5))


@pytest.mark.parametrize(
    "vandalism",
    [
        'printf xxxxxxxxx | dd of="$1" conv=notrunc',
        'printf x | dd of="$1" bs=1 seek=20000 conv=notrunc',
        f'printf x | dd of="$1" bs=1 seek={SIZE - 1} conv=notrunc',
        'fallocate --punch-hole --length 1M "$1"',
        f': > "$1"; truncate -s {SIZE} "$1"',
        f'{shlex.quote(sys.executable)} -S -c "{THROUGH_A_MAPPING}" "$1"',
        'echo more >> "$1"',
        'rm "$1"',
        'chmod 0 "$1"',
        f'truncate -s {SIZE} "$1.new"; mv "$1.new" "$1"',
        'touch "$1.lock"; mkdir "$1.d"; echo x >> "$BENTO_OUTPUT"',
        'rm -r "$(dirname "$1")"',
    ],
)
def test_each_checker_gets_a_pristine_image(tmp_path, vandalism):
    recording = recording_of(PROGRAM, tmp_path, SIZE, random.Random(0).randbytes(30_000))
    states = select_states(Timeline(recording), 100, 0).states
    survey = "ls -l --time-style=+ | tail -n +2 | cat - pool output | cksum"
    checker = script(f'(cd "$(dirname "$1")"; {survey}); ({vandalism}) 2> /dev/null && exit 7')
    with closing(Oracle(recording, checker, tmp_path)) as oracle:
        seen = [oracle.rejection(state) for state in states]
    assert {each.reason for each in seen} == {"exited with status 7"}
    expected = [
        run("sh", "-c", survey, cwd=save_image(recording, s, tmp_path / f"new{n}")[0].parent).stdout
        for n, s in enumerate(states)
    ]
    assert len(set(expected)) == len(states) > 10
    assert [f"{each.message}\n" for each in seen] == expected


def test_a_file_that_is_still_open_elsewhere_is_not_used_again(tmp_path):
    with closing(ImageFolder(recording_of(PROGRAM, tmp_path), tmp_path / "images")) as folder:
        folder.show(State(0))
        with folder.image.open("r+b", buffering=0) as straggler:
            folder.show(State(0))
            straggler.write(b"late")
        assert not any(folder.image.read_bytes())


def test_only_the_pages_that_differ_are_written_and_none_is_read(tmp_path, monkeypatch):
    recording = recording_of(PROGRAM, tmp_path, 1 << 30, b"x" * (1 << 20))
    with closing(ImageFolder(recording, tmp_path / "images")) as folder:
        folder.show(State(1))
        with View(tmp_path, [folder.folder]) as view:
            checker = Checker(["head", "-c1", "{}"], 10)
            with closing(checker.start(folder.image, folder.output, view)) as checking:
                assert checking.check(10, Flag()) is None
        written = []
        monkeypatch.setattr(
            image_file, "write_at", lambda _, at, data: written.append((at, len(data)))
        )
        monkeypatch.delattr(image_file.ImageFile, "_changed_pages")
        folder.show(State(6, (1,)))
        assert written == [(8192, 4096)]
        assert folder.image.stat().st_blocks * 512 < 2 << 20


def test_several_pools_lie_side_by_side(tmp_path):
    events = [Event(Kind.STORE, 0, 1, pool, data=b"%d" % pool) for pool in (2, 1, 3)]
    recording = recording_of(events, tmp_path, pools=["x/data", "y/log", "z/data"])
    image, _ = save_image(recording, State(3), tmp_path / "kept")
    starts = {path.name: path.read_bytes()[:1] for path in image.parent.iterdir()}
    assert (image.name, starts) == (
        "log",
        {"data": b"1", "log": b"2", "data_": b"3", "output": b""},
    )


def test_the_checker_learns_the_output(tmp_path):
    rejection = verdict(script('echo $BENTO_OUTPUT_BYTES; cat "$BENTO_OUTPUT"; exit 3'), tmp_path)
    assert (rejection.reason, rejection.message) == ("exited with status 3", "1\n.")


def test_a_checker_changes_none_of_the_users_files(tmp_path):
    Path("mine").write_text("kept")
    assert (
        verdict(script("echo lost > mine; echo new > other; grep -q lost mine"), tmp_path) is None
    )
    assert Path("mine").read_text() == "kept" and not Path("other").exists()


def test_a_crash_is_a_rejection(tmp_path):
    assert verdict(script("kill -TERM $$"), tmp_path).reason == "was killed by SIGTERM"


def test_a_flood_of_output_ends_at_the_time_out(tmp_path):
    rejection = verdict(script("yes", timeout=0.3), tmp_path)
    assert rejection.reason == "did not end within 0.3 s"
    assert len(rejection.message) <= 4096


def test_a_checkers_children_do_not_outlive_it(tmp_path):
    status = Path("/proc", verdict(script("sleep 600 & echo $!; exit 1"), tmp_path).message, "stat")
    for _ in range(500):
        try:
            if status.read_text().split()[2] == "Z":
                return
        except OSError:
            return
        time.sleep(0.01)
    pytest.fail("the child is still running")


def test_the_path_is_one_argument_and_meets_no_shell(tmp_path):
    folder = tmp_path / "a b;$(false) '"
    folder.mkdir()
    assert verdict(Checker("test -f {}", 10), folder) is None


@pytest.mark.parametrize(
    ("command", "cause"),
    [("true", "needs {}"), ("", "needs {}"), ("a 'b {}", "split"), ("./absent {}", "no such")],
)
def test_an_unusable_checker_is_named(command, cause):
    with pytest.raises(BentoError, match=cause):
        Checker(command, 10)
