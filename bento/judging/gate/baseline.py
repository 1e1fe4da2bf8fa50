"""Baseline files: counts by function, one function a line, with no addresses and no paths."""

import json
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from bento.judging.findings.counts import FENCES, FLUSHES, METRICS, SYNC_METRICS, Counts
from bento.support.errors import BentoError
from bento.support.files import write_atomically
from bento.support.names import rust_spelling
from bento.support.userfiles import read_user_text

SCHEMA = 3
_KIND = "bento baseline"
_SUMS = ("flushes", "fences")
_UNPERSISTED, _LOSING_SITES = "unpersisted_bytes", "unpersisted_sites"

ByFunction = Mapping[str, Counts]
_Summable = TypeVar("_Summable", int, Counts)


class Baseline(NamedTuple):
    functions: ByFunction
    unpersisted: Mapping[str, int] | None = None
    """The bytes that each storing function left unpersisted, if stores were recorded."""
    losing_sites: Mapping[str, int] | None = None
    """How many of its instructions stored them."""
    syncs: ByFunction | None = None
    """The counts for ordinary files, if those were recorded."""


def write_baseline(path: Path, baseline: Baseline) -> None:
    functions = {name: _stored(counts) for name, counts in baseline.functions.items()}
    parts = [f'"kind": "{_KIND}"', f'"schema": {SCHEMA}', _table("functions", functions)]
    if baseline.unpersisted is not None:
        parts.append(_table(_UNPERSISTED, baseline.unpersisted))
    if baseline.losing_sites is not None:
        parts.append(_table(_LOSING_SITES, baseline.losing_sites))
    if baseline.syncs is not None:
        syncs = {name: dict(sorted(counts.items())) for name, counts in baseline.syncs.items()}
        parts.append(_table("syncs", syncs))
    write_atomically(path, "{\n  " + ",\n  ".join(parts) + "\n}\n")


def _table(title: str, rows: Mapping[str, object]) -> str:
    lines = (f"    {json.dumps(name)}: {json.dumps(rows[name])}" for name in sorted(rows))
    return f'"{title}": {{\n' + ",\n".join(lines) + "\n  }"


def read_baseline(path: Path) -> Baseline:
    if not path.exists():
        raise BentoError(f"there is no baseline {path}: record one with --update")
    text = read_user_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it holds a merge conflict" if "\n<<<<<<< " in text else str(error)
        raise BentoError(f"{path} is not a bento baseline: {cause}") from error
    if not isinstance(document, dict) or document.get("kind") != _KIND:
        raise BentoError(f'{path} is not a bento baseline: it lacks "kind": "{_KIND}"')
    schema = document.get("schema")
    if type(schema) is not int or schema < 1:
        raise BentoError(f"{path} is damaged: its schema is {schema!r}")
    if schema > SCHEMA:
        raise BentoError(
            f"{path} has schema {schema}, and this bento reads {SCHEMA}: upgrade bento"
        )
    functions = document.get("functions")
    if not isinstance(functions, dict):
        raise BentoError(f'{path} is damaged: it has no "functions" table')
    losses = {title: document.get(title) for title in (_UNPERSISTED, _LOSING_SITES)}
    for title, table in losses.items():
        if table is not None and not (
            isinstance(table, dict) and all(map(_is_count, table.values()))
        ):
            raise BentoError(f'{path} is damaged: "{title}" is not a table of counts')
    counts = {name: _loaded(path, name, stored) for name, stored in functions.items()}
    lost, sites = (None if table is None else _respelled(table) for table in losses.values())
    if (syncs := document.get("syncs")) is not None:
        if not isinstance(syncs, dict):
            raise BentoError(f'{path} is damaged: "syncs" is not a table')
        syncs = _respelled({n: _loaded(path, n, each, SYNC_METRICS) for n, each in syncs.items()})
    return Baseline(_respelled(counts), lost, sites, syncs)


def _respelled(table: Mapping[str, _Summable]) -> dict[str, _Summable]:
    """A baseline may name each instance of a Rust function by its hash."""
    merged: dict[str, _Summable] = {}
    for stored_name, value in table.items():
        name = rust_spelling(stored_name)
        merged[name] = merged[name] + value if name in merged else value
    return merged


def refuse_to_replace_other_file(path: Path) -> None:
    """A slip such as `--baseline Makefile --update` must lose nothing."""
    if path.exists() and (text := read_user_text(path)).strip() and _KIND not in text:
        raise BentoError(f"{path} is not a bento baseline, so --update will not replace it")


def _stored(counts: Counts) -> dict[str, int]:
    return {name: counts[name] for name in METRICS if counts[name] and name not in _SUMS}


def _loaded(path: Path, function: str, stored: object, names: Container[str] = METRICS) -> Counts:
    if not isinstance(stored, dict):
        raise BentoError(f"{path} is damaged: {function!r} has no table of counts")
    for name, value in stored.items():
        if name not in names or name in _SUMS:
            raise BentoError(f"{path} is damaged: {function!r} has an unknown count {name!r}")
        if not _is_count(value):
            raise BentoError(f"{path} is damaged: {name} of {function!r} is {value!r}")
    counts: Counts = Counter(stored)
    counts["flushes"] = sum(counts[kind] for kind in FLUSHES)
    counts["fences"] = sum(counts[kind] for kind in FENCES)
    return +counts


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 63
