"""Seeing from outside that a program waits for its next line."""

import os
import subprocess
from contextlib import closing

from bento.judging.crash.recording.feeding import UsualRead, wait_until_blocked


def test_only_the_read_of_the_script_counts_as_the_usual_one():
    command = ["sh", "-c", "read line; echo; exec sleep 60"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        pipe = shell.stdin.fileno()
        try:
            with closing(UsualRead(pipe)) as usual:
                assert not usual.comes_soon()
                assert any(wait_until_blocked(pipe, lambda: [shell.pid], bool) for _ in range(9))
                usual.learn([shell.pid])
                assert usual.comes_soon()
                os.write(pipe, b"\n")
                shell.stdout.readline()
                assert not usual.comes_soon()
        finally:
            shell.kill()
