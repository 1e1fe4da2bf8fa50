"""What a suite is given, and what it returns."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.harness.programs import BUILD

_SHARED_MEMORY = Path("/dev/shm")
_ROOM_FOR_POOLS = 4 << 30


@dataclass(frozen=True)
class Settings:
    quick: bool
    # A private, empty folder for pools and other scratch files; removed after the run.
    pool: Path
    charts: Path
    # The values of the suite's own OPTIONS.
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    # The headline figures.
    ratios: dict[str, float]
    # More top-level keys of the JSON document; dataclasses and paths may appear in them.
    details: dict[str, Any] = field(default_factory=dict)


def default_pool_folder(needs_disk: bool = False) -> Path:
    """Memory where there is room, so that no write-back disturbs the timings."""
    roomy = _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free >= _ROOM_FOR_POOLS
    if roomy and not needs_disk:
        return _SHARED_MEMORY
    BUILD.mkdir(exist_ok=True)
    return BUILD
