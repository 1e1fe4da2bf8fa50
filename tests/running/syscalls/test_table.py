"""The table of system calls, against the kernel's headers."""

import re
import subprocess

import pytest

from bento.running.syscalls import Effect, Role, Trait, calls_with, syscalls
from bento.running.syscalls.table import Extent, parse_row

BY_NAME = {call.name: call for call in syscalls().values()}


def test_every_call_in_the_headers_is_described_or_refused():
    macros = subprocess.check_output(
        ["cc", "-E", "-dM", "-"], input="#include <asm/unistd_64.h>", text=True
    )
    known = {int(number): name for name, number in re.findall(r"__NR_(\w+) (\d+)", macros)}
    assert len(known) > 330
    # Headers that are newer than the table name calls that are refused as unknown.
    known = {number: name for number, name in known.items() if number <= max(syscalls())}
    assert {n: syscalls()[n].name for n in known if n in syscalls()} == known
    assert not calls_with(Effect.UNKNOWN)


def test_fixed_outputs_have_the_size_of_their_structures():
    types = {
        "stat 1": "struct stat",
        "newfstatat 2": "struct stat",
        "statx 4": "struct statx",
        "statfs 1": "struct statfs",
        "wait4 1": "int",
        "wait4 3": "struct rusage",
        "waitid 2": "siginfo_t",
        "uname 0": "struct utsname",
        "sysinfo 0": "struct sysinfo",
        "times 0": "struct tms",
        "adjtimex 0": "struct timex",
        "fcntl 2": "struct flock",
        "poll 0": "struct pollfd",
        "epoll_wait 1": "struct epoll_event",
        "timer_gettime 1": "struct itimerspec",
        "prlimit64 3": "struct rlimit",
        "sigaltstack 1": "stack_t",
        "shmctl 2": "struct shmid_ds",
        "msgctl 2": "struct msqid_ds",
        "mq_getsetattr 2": "struct mq_attr",
    }
    headers = "fcntl mqueue poll signal sys/epoll sys/msg sys/resource sys/shm sys/stat sys/statfs"
    headers += " sys/sysinfo sys/times sys/timex sys/utsname time"
    lines = [f"#include <{header}.h>" for header in headers.split()]
    for place, kind in types.items():
        name, argument = place.split()
        (unit,) = (out.unit for out in BY_NAME[name].outputs if out.argument == int(argument))
        lines.append(f'_Static_assert(sizeof({kind}) == {unit}, "{place}");')
    command = ["cc", "-D_GNU_SOURCE", "-fsyntax-only", "-xc", "-"]
    result = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_rows_have_the_arguments_that_their_handling_reads():
    sized = Extent.SIZE, Extent.RESULT, Extent.BITS, Extent.PAGES, Extent.VECTOR, Extent.MESSAGES
    for call in syscalls().values():
        for output in call.outputs:
            assert output.extent not in sized or Role.SIZE in call.roles, call.name
            assert not output.requests or Role.REQUEST in call.roles, call.name
        assert call.effect != Effect.OTHER or Role.PATH not in call.roles, call.name
        assert Role.FOLDER not in call.roles or call.roles[Role.PATH] == call.roles[Role.FOLDER] + 1


def test_calls_are_chosen_by_effect_or_by_trait():
    assert calls_with(Effect.SYNC) == {74: "fsync", 75: "fdatasync"}
    assert "futex" in calls_with(Trait.INCIDENTAL).values()
    assert "write" not in calls_with(Trait.INCIDENTAL, Effect.READ).values()


@pytest.mark.parametrize("row", ["1 a other fd fd", "1 a other fd>>", "1 a other - - - - - - -"])
def test_a_malformed_row_stops_the_build(row):
    with pytest.raises(ValueError, match="a has"):
        parse_row(row)
