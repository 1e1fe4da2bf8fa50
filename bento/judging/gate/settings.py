"""The settings of `check`, `report` and `races`: bento.toml, or [tool.bento] in pyproject.toml."""

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from bento.judging.findings.catalog import KINDS, RACE_KINDS
from bento.judging.findings.counts import ALL_METRICS
from bento.judging.findings.suppression import Suppression
from bento.running.tracers import ENGINES
from bento.support.documents import read_toml, unknown_name
from bento.support.errors import BentoError


@dataclass(frozen=True)
class ProjectSettings:
    baseline: Path | None = None
    tolerance: Fraction = Fraction(2)
    """Allowed growth, in percent."""
    slack: int = 0
    """Growth by this many events is allowed too, which spares small counts that jitter."""
    limits: Mapping[str, int] = field(default_factory=dict)
    engine: str = "probe"
    pm: tuple[str, ...] = ()
    junit: Path | None = None
    sarif: Path | None = None
    markdown: Path | None = None
    durability: bool = True
    suppress: tuple[Suppression, ...] = ()


def find_settings(folder: Path) -> ProjectSettings:
    """The nearest settings in `folder` or above it, up to the top of the repository."""
    for parent in [folder, *folder.parents]:
        for path in [parent / "bento.toml", parent / "pyproject.toml"]:
            if path.is_file() and (table := _table(path)) is not None:
                return _parse(table, path)
        if (parent / ".git").exists():
            break
    return ProjectSettings()


def read_settings(path: Path) -> ProjectSettings:
    table = _table(path)
    if table is None:
        raise BentoError(f"{path} has no [tool.bento] table")
    return _parse(table, path)


def parse_tolerance(value: object) -> Fraction:
    """A percentage, from 5, "5" or "5%". Exact, so that growth of just that much passes."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise BentoError(f'tolerance must be a percentage such as "5%", not {value!r}')
    if 0 < number < 1 and not text.endswith("%"):
        raise BentoError(f'tolerance {text} is ambiguous: write "{number * 100:g}%" or "{text}%"')
    return Fraction(str(number))


def parse_limits(table: object) -> dict[str, int]:
    if not isinstance(table, Mapping):
        raise BentoError("limits must be a table, such as limits = { clflush = 0 }")
    _reject_unknown(table, ALL_METRICS, "limit")
    return {name: _count(f"the limit on {name}", value) for name, value in table.items()}


def _table(path: Path) -> dict[str, Any] | None:
    document = read_toml(path)
    tool = document.get("tool")
    if path.name != "pyproject.toml" and document.keys() != {"tool"}:
        return document
    table = tool.get("bento") if isinstance(tool, dict) else None
    if table is not None and not isinstance(table, dict):
        raise BentoError(f"{path}: tool.bento must be a table")
    return table


def _parse(table: Mapping[str, Any], path: Path) -> ProjectSettings:
    def beside(name: str) -> Callable[[object], Path]:
        return lambda value: path.parent / _text(name, value)

    parsers: dict[str, Callable[[object], Any]] = {
        "tolerance": parse_tolerance,
        "slack": lambda value: _count("slack", value),
        "limits": parse_limits,
        "engine": _engine,
        "pm": _globs,
        "durability": _durability,
        "suppress": _suppressions,
        **{name: beside(name) for name in ("baseline", "junit", "sarif", "markdown")},
    }
    try:
        if strays := sorted(table.keys() & ALL_METRICS.keys()):
            raise BentoError(f"unknown setting {strays[0]!r}; it belongs in the limits table")
        _reject_unknown(_dotted(table, parsers), parsers, "setting")
        return ProjectSettings(**{name: parsers[name](value) for name, value in table.items()})
    except BentoError as error:
        raise BentoError(f"{path}: {error}") from None


def _dotted(table: Mapping[str, Any], known: Container[str]) -> Iterator[str]:
    """The keys, with those of an unknown table spelt out, since the slip may be in one of them."""
    for name, value in table.items():
        if name not in known and isinstance(value, dict) and value:
            yield from (f"{name}.{inner}" for inner in value)
        else:
            yield name


def _reject_unknown(names: Iterable[str], known: Collection[str], noun: str) -> None:
    for name in names:
        if name not in known:
            raise BentoError(unknown_name(noun, name, known))


def _count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise BentoError(f"{name} must be a whole number, 0 or more, not {value!r}")
    return value


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise BentoError(f"{name} must be a path in quotes, not {value!r}")
    return value


def _engine(value: object) -> str:
    _reject_unknown([str(value)], ENGINES, "engine")
    return str(value)


def _globs(value: object) -> tuple[str, ...]:
    return tuple(_text("pm", glob) for glob in (value if isinstance(value, list) else [value]))


def _durability(value: object) -> bool:
    if not isinstance(value, bool):
        raise BentoError(f"durability must be true or false, not {value!r}")
    return value


def _suppressions(value: object) -> tuple[Suppression, ...]:
    tables: list[Any] = value if isinstance(value, list) else [value]
    for table in tables:
        if not isinstance(table, dict):
            raise BentoError(
                "write each suppression as a [[suppress]] table, with a kind and a function"
            )
        _reject_unknown(table, ("kind", "function", "reason"), "key of [[suppress]]")
        for name in ("kind", "function", *table):
            if not isinstance(table.get(name), str):
                raise BentoError(f"each [[suppress]] needs its {name}, in quotes")
        _reject_unknown([table["kind"]], KINDS | RACE_KINDS, "kind of finding")
    return tuple(Suppression(**table) for table in tables)
