"""Source lines, from llvm-symbolizer where it is installed."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from bento.binary.elf.image import Image
from bento.binary.elf.notes import read_record
from bento.support.files import StrPath
from bento.support.names import rust_spelling

_TIMEOUT_SECONDS = 120


class SourceFrame(NamedTuple):
    function: str
    file: str
    line: int


def find_symbolizer() -> str | None:
    names = ["llvm-symbolizer", *(f"llvm-symbolizer-{version}" for version in range(30, 12, -1))]
    return next(filter(None, map(shutil.which, names)), None)


def debug_file(image: Image) -> Path:
    """A patched file has a build ID of its own, which no debug package knows."""
    record = read_record(image)
    identity = record.original_build_id if record else ""
    installed = Path("/usr/lib/debug/.build-id", identity[:2], f"{identity[2:]}.debug")
    return installed if identity and installed.is_file() else image.path


def source_frames(path: StrPath, addresses: Iterable[int]) -> dict[int, list[SourceFrame]]:
    """Each address's frames, the innermost inlined one first. Those with no line are left out."""
    symbolizer, wanted = find_symbolizer(), sorted({a for a in addresses if a >= 0})
    if symbolizer is None or not wanted:
        return {}
    try:
        answers = subprocess.run(
            [symbolizer, f"--obj={os.path.abspath(path)}", "--output-style=JSON", "--inlines"],
            input="".join(f"{address:#x}\n" for address in wanted).encode(),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            # Reading a local file must not ask a debug-information server about it.
            env={**os.environ, "DEBUGINFOD_URLS": ""},
        ).stdout.splitlines()
        found = {
            address: [
                SourceFrame(rust_spelling(frame["FunctionName"]), frame["FileName"], frame["Line"])
                for frame in json.loads(answer.decode(errors="replace")).get("Symbol", [])
                if frame["Line"]
            ]
            for address, answer in zip(wanted, answers, strict=False)
        }
    except (OSError, subprocess.TimeoutExpired, ValueError, KeyError):
        return {}
    return {address: frames for address, frames in found.items() if frames}
