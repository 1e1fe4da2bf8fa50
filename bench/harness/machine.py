"""Describing the machine, since a figure means little without it."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Machine:
    cpu: str
    cores: int
    virtual: bool
    kernel: str
    pool_filesystem: str
    dax: bool

    def __str__(self) -> str:
        kind = "virtual machine" if self.virtual else "machine"
        memory = "a DAX mount" if self.dax else f"DRAM standing in for PM ({self.pool_filesystem})"
        return f"{self.cores}-core {self.cpu} {kind}, {memory}"


def describe(pool: Path) -> Machine:
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = (line.partition(":") for line in first_cpu.splitlines())
    cpu = {name.strip(): value.strip() for name, _, value in fields}
    filesystem, options = _mount_of(pool)
    return Machine(
        cpu=f"{cpu['model name']} (family {cpu['cpu family']}, model {cpu['model']})",
        cores=len(os.sched_getaffinity(0)),
        virtual="hypervisor" in cpu["flags"].split(),
        kernel=platform.release(),
        pool_filesystem=filesystem,
        dax=not {"dax", "dax=always"}.isdisjoint(options),
    )


def _mount_of(path: Path) -> tuple[str, list[str]]:
    device = path.stat().st_dev
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return source.split()[0], source.split()[-1].split(",")
    return "unknown file system", []
