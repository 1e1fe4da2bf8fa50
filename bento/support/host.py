"""What the kernel says about this machine."""

import ctypes
from pathlib import Path
from typing import NamedTuple


class Host(NamedTuple):
    vendor: str
    model: str
    flags: frozenset[str]
    # Virtual machines give many generations one model name.
    identity: str


def read_host(path: Path = Path("/proc/cpuinfo")) -> Host:
    try:
        first = path.read_text(errors="replace").partition("\n\n")[0]
    except OSError:
        first = ""
    fields = {
        k.strip(): v.strip() for k, _, v in (line.partition(":") for line in first.split("\n"))
    }
    flags = frozenset(fields.get("flags", "").split())
    vendor, model, family, number = (
        fields.get(key, "unknown") for key in ("vendor_id", "model name", "cpu family", "model")
    )
    return Host(vendor, model, flags, f"{model} (family {family}, model {number})")


def landlock_version() -> int:
    """Zero if the kernel lacks Landlock, or has it turned off."""
    create_ruleset, ask_version = 444, 1
    return max(int(ctypes.CDLL(None).syscall(create_ruleset, None, 0, ask_version)), 0)


def persistence_domains(devices: Path = Path("/sys/bus/nd/devices")) -> dict[str, str]:
    """For each PM region: `cpu_cache`, `memory_controller`, or `unknown`."""
    files = {
        region.name: region / "persistence_domain" for region in sorted(devices.glob("region*"))
    }
    return {
        name: (file.is_file() and file.read_text().strip()) or "unknown"
        for name, file in files.items()
    }
