"""Finds needed libraries as the dynamic linker would, without running anything."""

import glob
import os
from collections import deque
from collections.abc import Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path

from bento.binary.elf import abi
from bento.binary.elf.image import Image, load_image
from bento.support.errors import BentoError
from bento.support.host import read_host

_DEFAULT_FOLDERS = ["/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu", "/lib64", "/usr/lib64"]
_DEFAULT_FOLDERS += ["/lib", "/usr/lib"]
# What each level of the x86-64 psABI adds, as Linux names it.
_LEVELS = {
    "x86-64-v2": "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "x86-64-v3": "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}


def _configured_folders(path: str, depth: int = 0) -> list[str]:
    try:
        lines = Path(path).read_text(errors="replace").splitlines()
    except OSError:
        return []
    folders = []
    for line in lines:
        keyword, _, pattern = line.partition("#")[0].strip().partition(" ")
        if keyword == "include" and depth < 4:
            for included in sorted(glob.glob(os.path.join(os.path.dirname(path), pattern.strip()))):
                folders += _configured_folders(included, depth + 1)
        elif keyword.startswith("/"):
            folders.append(keyword)
    return folders


@cache
def _system_folders() -> list[str]:
    return _configured_folders("/etc/ld.so.conf") + _DEFAULT_FOLDERS


@cache
def _cpu_subfolders() -> list[str]:
    """Those that ld.so tries in each folder on this CPU, the best first, and then the folder."""
    features = read_host().flags
    supported = takewhile(lambda level: set(_LEVELS[level].split()) <= features, _LEVELS)
    return [*(f"glibc-hwcaps/{level}" for level in reversed(list(supported))), ""]


def with_origin(path: str, image: Image) -> str:
    origin = os.path.dirname(os.path.realpath(image.path))
    return path.replace("${ORIGIN}", origin).replace("$ORIGIN", origin)


def _search_path(image: Image, tag: int) -> list[str]:
    entries = image.dynamic_strings(tag)
    return [with_origin(folder, image) for entry in entries for folder in entry.split(":")]


def _find(name: str, folders: list[str]) -> Image | None:
    variants = (os.path.join(folder, each) for folder in folders for each in _cpu_subfolders())
    for folder in [""] if "/" in name else variants:
        try:
            return load_image(os.path.join(folder, name))
        except BentoError:
            continue
    return None


def resolve_libraries(
    image: Image, environment: Mapping[str, str] = os.environ
) -> dict[str, Image | None]:
    """Every library that `image` needs, directly or not, in load order; None if not found."""
    from_user = [folder for folder in environment.get("LD_LIBRARY_PATH", "").split(":") if folder]
    found: dict[str, Image | None] = {}
    waiting: deque[tuple[Image, list[str]]] = deque([(image, [])])
    while waiting:
        user, inherited = waiting.popleft()
        runpath = _search_path(user, abi.DT_RUNPATH)
        rpath = inherited if runpath else _search_path(user, abi.DT_RPATH) + inherited
        folders = ([] if runpath else rpath) + from_user + runpath + _system_folders()
        for name in user.needed:
            if name not in found:
                found[name] = library = _find(with_origin(name, user), folders)
                if library is not None:
                    waiting.append((library, rpath))
    return found
