"""What is cheap on each kind of processor. It decides what pays, never what is sound."""

from pathlib import Path
from typing import NamedTuple

from bento.support.errors import BentoError

CPU_NAMES = ("intel", "amd", "host")


class Cpu(NamedTuple):
    name: str
    unfenced_clflush_is_cheap: bool
    locked_no_op_beats_mfence: bool = True


INTEL = Cpu("intel", unfenced_clflush_is_cheap=False)
AMD = Cpu("amd", unfenced_clflush_is_cheap=True)


class Host(NamedTuple):
    vendor: str
    model: str
    flags: frozenset[str]


def read_host(path: Path = Path("/proc/cpuinfo")) -> Host:
    try:
        first = path.read_text(errors="replace").partition("\n\n")[0]
    except OSError:
        first = ""
    fields = {
        k.strip(): v.strip() for k, _, v in (line.partition(":") for line in first.split("\n"))
    }
    flags = frozenset(fields.get("flags", "").split())
    return Host(fields.get("vendor_id", "unknown"), fields.get("model name", "unknown"), flags)


def cpu_named(name: str) -> Cpu:
    if name not in CPU_NAMES:
        raise BentoError(f"unknown CPU {name!r}; choose from {', '.join(CPU_NAMES)}")
    if name == "host":
        return AMD if read_host().vendor in ("AuthenticAMD", "HygonGenuine") else INTEL
    return AMD if name == "amd" else INTEL
