"""The stored result of `bento doctor --measure`."""

import json
import math
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bento.rewriting.device.payoffs import REWRITES, Payoff
from bento.support.errors import BentoError
from bento.support.files import write_atomically
from bento.support.timing import Estimate

SCHEMA = 1
_LARGEST_FILE = 1 << 20


@dataclass(frozen=True)
class Measurement:
    cpu: str
    # The folder whose memory was measured, or None for DRAM.
    pool: str | None
    rewrites: dict[str, Payoff]

    def to_json(self) -> dict[str, Any]:
        rewrites = {
            name: {"verdict": payoff.verdict, **asdict(payoff)}
            for name, payoff in self.rewrites.items()
        }
        return {"schema": SCHEMA, "cpu": self.cpu, "pool": self.pool, "rewrites": rewrites}


def measurement_path() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME", "")
    return Path(
        cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"), "bento/host.json"
    )


def store(measurement: Measurement) -> None:
    path = measurement_path()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BentoError(f"cannot write {path}: {error.strerror}") from error
    write_atomically(path, json.dumps(measurement.to_json(), indent=2) + "\n")


def load(cpu: str) -> Measurement | None:
    """None if nothing is stored. BentoError if what is stored is of no use for this CPU."""
    path = measurement_path()
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            document = json.loads(file.read(_LARGEST_FILE))
        if document["schema"] > SCHEMA:
            raise BentoError(f"{path} comes from a later bento")
        if document["cpu"] != cpu:
            raise BentoError(f"{path} was measured on another CPU")
        rewrites = {
            name: Payoff(_estimate(payoff["hot"]), _estimate(payoff["cold"]))
            for name, payoff in document["rewrites"].items()
            if name in REWRITES
        }
        return Measurement(cpu, document["pool"], rewrites)
    except OSError as error:
        raise BentoError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as e:
        raise BentoError(f"{path} is damaged") from e


def _estimate(fields: dict[str, float]) -> Estimate:
    numbers = [fields[name] for name in ("median", "low", "high", "confidence")]
    if not all(math.isfinite(number) and number > 0 for number in numbers):
        raise ValueError
    return Estimate(*numbers)
