"""Baseline files: counts by function, one function a line, with no addresses and no paths."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from bento.judging.findings.counts import FENCES, FLUSHES, METRICS, Counts
from bento.support.errors import BentoError
from bento.support.files import write_atomically
from bento.support.userfiles import read_user_text

SCHEMA = 1
_KIND = "bento baseline"
_SUMS = ("flushes", "fences")

Baseline = Mapping[str, Counts]


def write_baseline(path: Path, functions: Baseline) -> None:
    rows = ",\n".join(
        f"    {json.dumps(name)}: {json.dumps(_stored(counts))}"
        for name, counts in sorted(functions.items())
    )
    head = f'  "kind": "{_KIND}",\n  "schema": {SCHEMA},\n'
    write_atomically(path, f'{{\n{head}  "functions": {{\n{rows}\n  }}\n}}\n')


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
    return {name: _loaded(path, name, counts) for name, counts in functions.items()}


def refuse_to_replace_other_file(path: Path) -> None:
    """A slip such as `--baseline Makefile --update` must lose nothing."""
    if path.exists() and (text := read_user_text(path)).strip() and _KIND not in text:
        raise BentoError(f"{path} is not a bento baseline, so --update will not replace it")


def _stored(counts: Counts) -> dict[str, int]:
    return {name: counts[name] for name in METRICS if counts[name] and name not in _SUMS}


def _loaded(path: Path, function: str, stored: object) -> Counts:
    if not isinstance(stored, dict):
        raise BentoError(f"{path} is damaged: {function!r} has no table of counts")
    for name, value in stored.items():
        if name not in METRICS or name in _SUMS:
            raise BentoError(f"{path} is damaged: {function!r} has an unknown count {name!r}")
        if type(value) is not int or not 0 <= value < 1 << 63:
            raise BentoError(f"{path} is damaged: {name} of {function!r} is {value!r}")
    counts: Counts = Counter(stored)
    counts["flushes"] = sum(counts[kind] for kind in FLUSHES)
    counts["fences"] = sum(counts[kind] for kind in FENCES)
    return +counts
