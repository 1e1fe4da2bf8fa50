"""What the proof says about a pair of files."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

JSON_FORMAT = 1


class Risk(str, Enum):
    """The guarantee that may be lost where the proof fails."""

    RESULT = "result"
    DURABILITY = "durability"
    STORE_ORDER = "store-order"
    LOAD_ORDER = "load-order"
    PORTABILITY = "portability"
    LIMIT = "limit"


class PathStep(NamedTuple):
    original: int
    patched: int
    text: str


class Unproved(Exception):
    """Ends the proof of one function."""

    def __init__(self, risk: Risk, message: str) -> None:
        super().__init__(message)
        self.risk = risk
        self.message = message
        self.path: list[PathStep] = []


@dataclass(frozen=True)
class FunctionProof:
    name: str
    start: int
    proved: bool
    asserted: bool = False
    risk: str | None = None
    message: str | None = None
    path: list[PathStep] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "path": [step._asdict() for step in self.path]}


@dataclass
class Proof:
    """The result of `bento verify --static`."""

    original: str
    patched: str
    functions: list[FunctionProof] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # of the file, outside any function
    assume: list[str] = field(default_factory=list)
    trusted: list[str] = field(default_factory=list)
    cause: str | None = None  # why the files cannot be judged as a whole

    @property
    def unproved(self) -> list[FunctionProof]:
        return [f for f in self.functions if not (f.proved or f.asserted)]

    @property
    def verdict(self) -> str:
        if self.faults or self.unproved:
            return "violation"
        return "inconclusive" if self.cause else "proved"

    @property
    def status(self) -> int:
        return ("proved", "violation", "inconclusive").index(self.verdict)

    @property
    def passed(self) -> bool:
        return self.verdict == "proved"

    def to_json(self) -> dict[str, Any]:
        return {
            "format": JSON_FORMAT,
            "verdict": self.verdict,
            **vars(self),
            "functions": [function.to_json() for function in self.functions],
        }
