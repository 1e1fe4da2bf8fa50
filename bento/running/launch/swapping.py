"""Runs a command with another build of its program, or of one of its libraries."""

import os
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from bento.binary.elf import Image, abi, load_image
from bento.running.launch.description import Launch
from bento.support.errors import BentoError
from bento.support.files import StrPath
from bento.support.scratch import scratch_folder

AnyLaunch = TypeVar("AnyLaunch", bound=Launch)


def is_library(image: Image) -> bool:
    if image.header.type != abi.ET_DYN or image.dynamic_value(abi.DT_FLAGS_1) & abi.DF_1_PIE:
        return False
    return image.interpreter is None or abi.DT_SONAME in image.dynamic


def command_for(binary: StrPath, arguments: Sequence[StrPath]) -> list[str]:
    """`arguments` are a program's own, or a whole command that uses a library."""
    path, words = os.fspath(binary), [os.fspath(word) for word in arguments]
    if not is_library(load_image(binary)):
        return [path if "/" in path else f"./{path}", *words]
    if not words:
        raise BentoError(f"{binary} is a library: give the whole command after --")
    return words


@contextmanager
def swapped(launch: AnyLaunch, builds: Mapping[Path, StrPath]) -> Iterator[AnyLaunch]:
    """In a view, each build also answers to its original's path, as for dlopen and $ORIGIN."""
    environment = dict(os.environ if launch.env is None else launch.env)
    with ExitStack() as cleanup:
        folder = ""
        for original, build in builds.items():
            image, usual, path = (
                load_image(original),
                os.path.realpath(original),
                os.path.realpath(build),
            )
            if launch.view is not None:
                if launch.view.builds.get(usual) != path:
                    # The sticky bit tells the supervisor that the command did not make this file.
                    launch.view.place(usual, path).chmod(os.stat(path).st_mode | stat.S_ISVTX)
                launch.view.builds[usual], path = path, str(launch.view.private_path(usual))
            if not is_library(image):
                is_command = (
                    os.path.realpath(replace(launch, executable=None).resolve().program) == usual
                )
                launch = replace(launch, executable=path) if is_command else launch
                continue
            folder = folder or str(cleanup.enter_context(scratch_folder()))
            if set(folder) & set(" :"):
                raise BentoError("LD_PRELOAD cannot hold a space or a colon: choose another TMPDIR")
            name = os.path.basename(next(iter(image.dynamic_strings(abi.DT_SONAME)), ""))
            link = Path(folder, name or original.name)
            link.symlink_to(path if launch.view is None else usual)
            # The search path serves a library with no soname, and preloading overrides an rpath.
            for variable, first in (("LD_LIBRARY_PATH", folder), ("LD_PRELOAD", str(link))):
                environment[variable] = ":".join(filter(None, [first, environment.get(variable)]))
        yield replace(launch, env=environment)
