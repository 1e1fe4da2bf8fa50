"""What a suite is given, and what it returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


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
