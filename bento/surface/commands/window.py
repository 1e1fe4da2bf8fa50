"""`bento window`: run an unmodified program with its syncs deferred into a save window."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from decimal import Decimal

from bento.binary.elf import load_image
from bento.support.errors import BentoError
from bento.support.files import StrPath, shipped

SCHEMA = 1
SMALLEST_WINDOW, LARGEST_WINDOW = 16 << 10, 1 << 50
LIBRARY = "pmruntime/libpmruntime-window.so"
_LOADER = "/lib64/ld-linux-x86-64.so.2"
# What systemd's PrivateTmp= and ProtectHome= hide.
_PRIVATE_FOLDERS, _HOME_FOLDERS = ("/tmp/", "/var/tmp/"), ("/home/", "/root/", "/run/user/")
# The kernel follows no longer chain of `#!` lines.
_MOST_INTERPRETERS = 5
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class WindowResult:
    status: int  # the command's; minus the signal, if one ended it
    size: int
    files: list[str]

    def to_json(self) -> dict[str, object]:
        return {"schema": SCHEMA, **asdict(self)}


@dataclass(frozen=True)
class SaveWindow:
    size: int
    files: list[str]

    @classmethod
    def parse(cls, size: int | str, files: Iterable[StrPath] | StrPath) -> "SaveWindow":
        globs = [files] if isinstance(files, str | os.PathLike) else list(files)
        if not globs:
            raise BentoError("give at least one pattern of files")
        return cls(_window_bytes(size), [_pattern(os.fspath(glob)) for glob in globs])

    def variables(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """What a program's environment needs, on top of `inherited`."""
        library = shipped(LIBRARY)
        lists = {"LD_PRELOAD": str(library)}
        if re.search("[:;$]", str(library)):
            raise BentoError(f"{library} cannot be preloaded: its path holds one of : ; $")
        if os.statvfs(library).f_flag & os.ST_NOEXEC:
            raise BentoError(f"{library} cannot be preloaded: its file system is mounted noexec")
        if " " in str(library):  # Which separates the entries of LD_PRELOAD.
            lists = {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
        return {
            **{
                name: f"{first}:{inherited[name]}" if inherited.get(name) else first
                for name, first in lists.items()
            },
            "BENTO_WINDOW_SIZE": str(self.size),
            "BENTO_WINDOW_FILES": "\n".join(self.files),
        }

    def unit_lines(self) -> list[str]:
        """For systemd. The loader skips a library that it cannot map, so the unit tries it."""
        library = str(shipped(LIBRARY))
        lines = [
            f"Environment={_quoted(f'{n}={value}')}" for n, value in self.variables({}).items()
        ]
        if library.startswith(_PRIVATE_FOLDERS):
            lines.append(f"BindReadOnlyPaths={_quoted(library)}")
        return [
            *lines,
            f"ExecPaths={_quoted(library)}",
            f"ExecStartPre={_LOADER} --list {_quoted(library)}",
        ]

    def unit_warning(self) -> str | None:
        library = shipped(LIBRARY)
        is_public = all(os.stat(folder).st_mode & stat.S_IXOTH for folder in library.parents)
        if is_public and not str(library).startswith(_HOME_FOLDERS):
            return None
        return (
            f"a unit with User= or ProtectHome= may not reach {library}, and would not start: "
            "copy that file to /usr/local/lib, and name the copy in these lines"
        )

    def prepare(
        self, command: Sequence[StrPath], env: Mapping[str, str] | None = None
    ) -> tuple[str, dict[str, str]]:
        """The program to run and its environment. Refuses one that would not load the library."""
        if not command:
            raise BentoError("give a command to run")
        environment = {**os.environ, **(env or {})}
        # Otherwise the command would share the window of an outer `bento window`.
        environment.pop("BENTO_WINDOW_FAMILY", None)
        name = os.fspath(command[0])
        program = shutil.which(name, path=environment.get("PATH"))
        if program is None:
            cause = "it is not an executable file" if os.path.exists(name) else "it was not found"
            raise BentoError(f"cannot run {name}: {cause}")
        _check_loads_library(program)
        return program, environment | self.variables(environment)


def window(
    command: Sequence[StrPath],
    *,
    size: int | str,
    files: Iterable[StrPath] | StrPath,
    env: Mapping[str, str] | None = None,
) -> WindowResult:
    """Run `command` to its end with a save window of `size` on the files that match `files`."""
    if isinstance(command, str):
        raise BentoError("the command must be a list of words")
    settings = SaveWindow.parse(size, files)
    program, environment = settings.prepare(command, env)
    with subprocess.Popen(command, executable=program, env=environment) as child:
        try:
            with _passing_notice_to(child):
                child.wait()
        finally:
            child.terminate()
    return WindowResult(child.returncode, settings.size, settings.files)


@contextmanager
def _passing_notice_to(child: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Python lets only its main thread handle a signal."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGPWR, lambda number, _frame: child.send_signal(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGPWR, signal.SIG_DFL if earlier is None else earlier)


def _quoted(text: str) -> str:
    return json.dumps(text.replace("%", "%%"), ensure_ascii=False)


def _window_bytes(size: int | str) -> int:
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise BentoError(f"{size!r} is not a size: give bytes, or a number with K, M, G or T")
    count = int(Decimal(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper()))
    if not SMALLEST_WINDOW <= count <= LARGEST_WINDOW:
        raise BentoError(f"a window must hold between 16K and 1024T, and {size} does not")
    return count


def _pattern(glob: str) -> str:
    if not glob or re.search("[\r\n\0]", glob):
        raise BentoError(f"{glob!r} is not a pattern of files: it must be one line, and not empty")
    # Quotes keep the shell from expanding `~`, and the command may change its folder.
    glob = os.path.expanduser(glob)
    if glob.partition("/")[0] in (".", ".."):
        glob = os.path.join(re.sub(r"[*?[\\]", r"\\\g<0>", os.getcwd()), glob)
    if glob.endswith("/") or os.path.isdir(glob):
        glob = os.path.join(glob, "*")
    return re.sub(r"/(\.?/)+", "/", glob)


def _check_loads_library(program: str) -> None:
    for _ in range(_MOST_INTERPRETERS):
        with open(program, "rb") as file:
            script = re.match(rb"#![ \t]*([^ \t\n]+)", file.read(256))
        if not script:
            break
        program = os.fsdecode(script[1])
    interpreter = load_image(program).interpreter
    if interpreter is None:
        cause = "it is statically linked"
    elif "musl" in os.path.basename(interpreter):
        cause = "it uses musl and not glibc"
    elif _gains_privileges(program):
        cause = "it is set-user-ID, set-group-ID or has file capabilities"
    else:
        return
    raise BentoError(f"{program} cannot have a window: {cause}, so no library can be preloaded")


def _gains_privileges(program: str) -> bool:
    status = os.stat(program)
    return bool(
        (status.st_mode & stat.S_ISUID and status.st_uid != os.getuid())
        or (status.st_mode & stat.S_ISGID and status.st_gid != os.getgid())
        or (os.getuid() != 0 and "security.capability" in os.listxattr(program))
    )
