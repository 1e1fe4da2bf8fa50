"""`bento doctor`."""

import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bento.binary.elf.source import find_symbolizer
from bento.rewriting.backends.e9patch import find_e9patch
from bento.rewriting.device.measurement import Measurement, load, store
from bento.rewriting.device.payoffs import measure_payoffs
from bento.rewriting.device.stopwatch import stopwatch
from bento.rewriting.rules.cpu import cpu_named
from bento.support.errors import BentoError
from bento.support.files import StrPath, shipped
from bento.support.host import landlock_version, persistence_domains, read_host, shows_devices
from bento.support.progress import Progress
from bento.support.version import __version__

SCHEMA = 1
# Larger than a cache, and about three seconds in all.
_REGION_BYTES = 512 << 20
_RUN_MILLISECONDS = 4


@dataclass(frozen=True)
class Diagnosis:
    version: str
    cpu: str
    profile: str
    instructions: dict[str, bool]
    tools: dict[str, str | None]
    pmruntime: str  # the folder of its sources
    measurement: Measurement | None
    warnings: list[str]
    persistence_domains: dict[str, str]  # by PM region
    shows_devices: bool  # false in a sandbox that hides the host's
    landlock: int  # the kernel's version of it, or zero

    def to_json(self) -> dict[str, Any]:
        measurement = self.measurement and self.measurement.to_json()
        return {"schema": SCHEMA, **asdict(self), "measurement": measurement}


def doctor(
    measure: bool = False,
    pool: StrPath | None = None,
    *,
    on_progress: Progress = lambda done, total: None,
) -> Diagnosis:
    """The CPU's flush instructions, and where the optional tools are.

    `measure` times each rewrite, on DRAM or in the folder `pool`, and stores the result for
    `cpu="host"`.
    """
    if pool is not None and not measure:
        raise BentoError("--pool needs --measure")
    host, warnings = read_host(), []
    if measure:
        folder = None if pool is None else Path(pool).absolute()
        with stopwatch(_REGION_BYTES, folder, _RUN_MILLISECONDS) as watch:
            payoffs = measure_payoffs(watch, on_progress)
        store(Measurement(host.identity, str(folder) if folder else None, payoffs))
    try:
        measurement = load(host.identity)
    except BentoError as error:
        measurement = None
        warnings.append(f"{error}, so it is ignored; `bento doctor --measure` replaces it")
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
        str(shipped("pmruntime")),
        measurement,
        warnings,
        persistence_domains(),
        shows_devices(),
        landlock_version(),
    )
