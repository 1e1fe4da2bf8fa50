"""Checks that each state which a real file system leaves is one that the `linux` model allows.

As root: python -m tests.judging.crash.real_file_systems 1000 ext4 xfs btrfs

Random programs run in an image file on a loop device, which is then shut down with no flush of its
log. One sync commits much of a file system, so only the last few of a batch have much to lose. The
programs of a batch therefore run side by side, and all end together.
"""

import ctypes
import fcntl
import os
import random
import shutil
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path

from tests.judging.crash.file_programs import each_outcome, outcome_in, random_program

_SHUTDOWN, _NO_LOG_FLUSH = 0x8004587D, 2
_AT_FDCWD, _EXCHANGE, _WRITE_AND_WAIT = -100, 2, 7
_BATCH, _SETUP = 8, 3
_libc = ctypes.CDLL(None, use_errno=True)


def perform(folder, verb, path=".", *rest):
    path = folder / path
    if verb in ("rename", "link"):
        getattr(os, verb)(path, folder / rest[0])
    elif verb == "exchange":
        other = bytes(folder / rest[0])
        assert not _libc.renameat2(_AT_FDCWD, bytes(path), _AT_FDCWD, other, _EXCHANGE)
    elif verb in ("mkdir", "rmdir", "unlink", "truncate"):
        getattr(os, verb)(path, *rest)
    else:
        flags = {"create": os.O_CREAT, "write": os.O_WRONLY, "dsync": os.O_WRONLY | os.O_DSYNC}
        file = os.open(path, flags.get(verb, os.O_RDONLY))
        if rest:
            os.pwrite(file, rest[1], rest[0])
        elif verb == "write back":
            _libc.sync_file_range(file, ctypes.c_long(0), ctypes.c_long(0), _WRITE_AND_WAIT)
        elif verb == "sync":
            _libc.syncfs(file)
        elif verb != "create":
            getattr(os, verb)(file)
        os.close(file)


@contextmanager
def mounted(image, point):
    subprocess.run(["mount", "-o", "loop", image, point], check=True)
    try:
        assert point.stat().st_dev != point.parent.stat().st_dev
        yield
    finally:
        subprocess.run(["umount", point], check=True)


def run_and_crash(point, programs):
    for name, calls in programs.items():
        (point / name).mkdir()
        for call in calls[: _SETUP - 1]:
            perform(point / name, *call)
    perform(point, "sync")
    ends = ([(name, call) for call in reversed(calls[_SETUP:])] for name, calls in programs.items())
    for turn in reversed(list(zip_longest(*ends))):
        for name, call in filter(None, turn):
            perform(point / name, *call)
    root = os.open(point, os.O_RDONLY)
    try:
        assert os.fstat(root).st_dev != point.parent.stat().st_dev
        fcntl.ioctl(root, _SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))
    finally:
        os.close(root)


def check(kind, total, folder):
    image, point, seen = folder / f"{kind}.img", folder / kind, Counter()
    point.mkdir()
    with image.open("wb") as file:
        file.truncate(320 << 20)
    subprocess.run([f"mkfs.{kind}", "-q", image], check=True, capture_output=True)
    programs = {}
    for first in range(0, total + _BATCH, _BATCH):
        with mounted(image, point):
            for name, calls in programs.items():
                found, outcomes = outcome_in(point / name), each_outcome(calls, "linux")
                if found == next(outcomes):
                    seen["lost nothing"] += 1
                elif found in outcomes:
                    seen["lost something"] += 1
                else:
                    seen["not allowed"] += 1
                    shown = [[len(w) if isinstance(w, bytes) else w for w in c] for c in calls]
                    print(kind, name, shown, sorted((p, c and (len(c), set(c))) for p, c in found))
                shutil.rmtree(point / name)
            seeds = range(first, min(first + _BATCH, total))
            programs = {str(n): random_program(random.Random(n), 3 + n % 6, True) for n in seeds}
            if programs:
                run_and_crash(point, programs)
    print(kind, dict(seen), flush=True)
    return not seen["not allowed"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        passed = [check(kind, int(sys.argv[1]), Path(scratch)) for kind in sys.argv[2:]]
    sys.exit(not all(passed))
