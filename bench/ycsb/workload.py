"""Reading YCSB's workload property files."""

import difflib
import math
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import javaproperties

from bento import BentoError
from bento.support.userfiles import read_user_text

LARGEST_COUNT = 1 << 32
_LONGEST_SCAN = 1 << 16


@dataclass(frozen=True)
class Workload:
    """The properties of YCSB's CoreWorkload that apply to 8-byte values, with its defaults."""

    name: str
    recordcount: int = 0
    operationcount: int = 0
    insertstart: int = 0
    insertcount: int = 0
    insertorder: str = "hashed"
    readproportion: float = 0.95
    updateproportion: float = 0.05
    insertproportion: float = 0.0
    scanproportion: float = 0.0
    readmodifywriteproportion: float = 0.0
    requestdistribution: str = "uniform"
    hotspotdatafraction: float = 0.2
    hotspotopnfraction: float = 0.8
    exponential_percentile: float = 95.0
    exponential_frac: float = 0.8571428571
    minscanlength: int = 1
    maxscanlength: int = 1000
    scanlengthdistribution: str = "uniform"

    @property
    def loaded(self) -> int:
        """How many records the load inserts, from number `insertstart` on; 0 if it is not said."""
        return self.insertcount or max(self.recordcount - self.insertstart, 0)

    def loading(self, records: int) -> "Workload":
        """The same workload, on a load of another size."""
        return replace(self, recordcount=self.insertstart + records, insertcount=0)

    @property
    def proportions(self) -> list[float]:
        """In the order of `operations.Action`."""
        return [
            self.readproportion,
            self.updateproportion,
            self.insertproportion,
            self.scanproportion,
            self.readmodifywriteproportion,
        ]


_FIELDS = {field.name.replace("_", "."): field for field in fields(Workload)[1:]}
_CHOICES = {
    "insertorder": ["hashed", "ordered"],
    "requestdistribution": ["zipfian", "latest", "uniform", "sequential", "hotspot", "exponential"],
    "scanlengthdistribution": ["uniform", "zipfian"],
}
_LIMITS = {
    "insertcount": (1, LARGEST_COUNT),
    "hotspotdatafraction": (0, 1),
    "hotspotopnfraction": (0, 1),
    "exponential.percentile": (0.001, 99.999),
    "exponential.frac": (0.001, 1),
    "minscanlength": (1, _LONGEST_SCAN),
    "maxscanlength": (1, _LONGEST_SCAN),
}


def standard_workload(letter: str) -> Workload:
    return read_workload(Path(__file__).parent / "workloads" / f"workload{letter}")


def read_workload(path: Path) -> Workload:
    """Other properties, such as a database's or the sizes of fields, are ignored."""
    values: dict[str, Any] = {}
    try:
        for key, text in _properties(path):
            if key in _FIELDS:
                values[_FIELDS[key].name] = _value(key, text)
            else:
                _reject_if_meant(key)
        if not values:
            raise ValueError("it sets no property of a YCSB workload")
        workload = Workload(re.sub(r"^workload[-_]?(?=.)", "", path.stem.lower()), **values)
        if not any(workload.proportions):
            raise ValueError("every proportion is 0")
        if workload.minscanlength > workload.maxscanlength:
            raise ValueError("minscanlength is above maxscanlength")
        if 0 < workload.recordcount < workload.insertstart + max(workload.insertcount, 1):
            raise ValueError("insertstart and insertcount name records beyond recordcount")
    except ValueError as error:
        raise BentoError(f"{path}: {error}") from error
    return workload


def _properties(path: Path) -> list[tuple[str, str]]:
    text = read_user_text(path).replace("\u200b", "")
    pairs: list[tuple[str, str]] = javaproperties.loads(text, object_pairs_hook=list)
    return [(key.lower(), value) for key, value in pairs]


def _reject_if_meant(key: str) -> None:
    """A misspelt property would silently leave its default in force."""
    if key == "deleteproportion":
        raise ValueError("deleteproportion is not part of YCSB's core workload")
    for close in difflib.get_close_matches(key, _FIELDS, n=1, cutoff=0.88):
        raise ValueError(f"unknown property {key}: did you mean {close}?")


def _value(key: str, text: str) -> str | int | float:
    text = re.split(r"#|\s[;!]|\s//", text)[0].strip().strip("\"'").lower()
    if key in _CHOICES:
        if text not in _CHOICES[key]:
            raise ValueError(f"{key} is {text!r}: choose from {', '.join(_CHOICES[key])}")
        return text
    whole = _FIELDS[key].type is int
    if whole and re.fullmatch(r"[1-9]\d{0,2}([, _']\d{3})+", text):
        text = re.sub(r"\D", "", text)
    elif whole and re.fullmatch(r"\d{1,3}\.\d{3}", text):
        raise ValueError(f"{key} is {text!r}, which is ambiguous: write it without the dot")
    try:
        number = float(text if whole else text.replace(",", "."))
    except ValueError:
        number = math.nan
    low, high = _LIMITS.get(key, (0, LARGEST_COUNT))
    if not low <= number <= high or (whole and not number.is_integer()):
        kind = "a whole number" if whole else "a number"
        raise ValueError(f"{key} is {text!r}, not {kind} from {low} to {high}")
    return int(number) if whole else number
