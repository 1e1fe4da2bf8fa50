"""A baseline of the crash bugs that a project knows, so that only new ones fail its CI."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bento.judging.crash.diagnosis.failure import Failure
from bento.support.errors import BentoError
from bento.support.files import write_atomically
from bento.support.userfiles import read_user_text

SCHEMA = 1
_KIND = "bento crash baseline"
Bug = dict[str, Any]


def write_known_bugs(path: Path, failures: Sequence[Failure]) -> None:
    rows = sorted(f"    {json.dumps(_bug(failure))}" for failure in failures)
    head = f'{{\n  "kind": "{_KIND}",\n  "schema": {SCHEMA},\n  "bugs": [\n'
    write_atomically(path, head + ",\n".join(rows) + "\n  ]\n}\n")


def read_known_bugs(path: Path, *, to_replace: bool = False) -> list[Bug]:
    if not path.exists() and not to_replace:
        raise BentoError(f"there is no baseline {path}: record one with --update")
    text = read_user_text(path) if path.exists() else ""
    if _KIND not in text and (text.strip() or not to_replace):
        raise BentoError(f"{path} is not a baseline of crash bugs")
    if to_replace:
        return []
    try:
        document = json.loads(text)
        if document["schema"] > SCHEMA:
            raise BentoError(f"{path} has schema {document['schema']}: upgrade bento")
        return [
            {name: bug[name] for name in ("kind", "function", "line")} for bug in document["bugs"]
        ]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = "it holds a merge conflict" if "\n<<<<<<< " in text else repr(error)
        raise BentoError(f"{path} is damaged: {cause}") from error


def which_are_known(failures: Sequence[Failure], bugs: Sequence[Bug]) -> list[bool]:
    """Lines move as a file is edited, so each entry excuses one bug of its kind in its function."""
    left, known = list(bugs), [False] * len(failures)
    for fields in (("kind", "function", "line"), ("kind", "function")):
        for index, found in enumerate(map(_bug, failures)):
            match = next((bug for bug in left if all(bug[n] == found[n] for n in fields)), None)
            if match and not known[index]:
                left.remove(match)
                known[index] = True
    return known


def _bug(failure: Failure) -> Bug:
    place = failure.cause.place
    return {
        "kind": failure.cause.kind,
        "function": place.owner,
        "line": place.own_frame.line or None,
    }
