"""What the kernel says about this machine."""

import ctypes
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# Where sysfs lists them, how their names begin, and the way from one to its region.
_PM_DEVICES = [
    ("bus/nd/devices", "reg", "."),
    ("bus/cxl/devices", "reg", "."),
    ("bus/dax/devices", "dax", "../.."),
    ("class/dax", "dax", "../../.."),
]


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


def persistence_domains(system: Path = Path("/sys")) -> dict[str, str]:
    """For each PM region, and each device outside one: `cpu_cache`, `memory_controller`, or
    `unknown`. It asks what a file patched with persistent-caches asks when it starts."""
    domains = {}
    for listing, prefix, region in _PM_DEVICES:
        try:
            names = sorted(name for name in os.listdir(system / listing) if name.startswith(prefix))
        except FileNotFoundError:
            continue
        except OSError:
            names, domains[listing] = [], "unknown"
        for name in names:
            domain = "unknown"
            with suppress(OSError):
                file = system / listing / name / region / "persistence_domain"
                domain = file.read_text().strip() or domain
            if domain == "unknown" or region == ".":
                domains[f"cxl/{name}" if "cxl" in listing else name] = domain
    return domains


def shows_devices(system: Path = Path("/sys")) -> bool:
    """False in a sandbox, whose host may have PM that it hides."""
    return any(os.path.exists(system / sign) for sign in ("bus/nd/devices", "bus/cpu/devices/cpu0"))
