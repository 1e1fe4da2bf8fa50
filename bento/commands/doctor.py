"""`bento doctor`."""

import os
import shutil
from dataclasses import asdict, dataclass
from typing import Any

from bento.backends.e9patch import find_e9patch
from bento.elf.source import find_symbolizer
from bento.rules.cpu import cpu_named, read_host
from bento.support.version import __version__

SCHEMA = 1


@dataclass(frozen=True)
class Diagnosis:
    version: str
    cpu: str
    profile: str
    instructions: dict[str, bool]
    tools: dict[str, str | None]

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}


def doctor() -> Diagnosis:
    """The CPU's flush instructions, and where the optional tools are."""
    host = read_host()
    return Diagnosis(
        __version__,
        host.model,
        cpu_named("host").name,
        {name: name in host.flags for name in ("clflush", "clflushopt", "clwb")},
        {
            "llvm-symbolizer": find_symbolizer(),
            "e9patch": find_e9patch(),
            "pin": shutil.which("pin", path=os.environ.get("PIN_ROOT", "")),
        },
    )
