"""A baseline of the crash bugs that a project knows, so that only new ones fail its CI."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bento.judging.crash.diagnosis.causes import KINDS
from bento.judging.crash.diagnosis.failure import Failure
from bento.judging.findings.places import Place
from bento.support.errors import BentoError
from bento.support.files import write_atomically
from bento.support.names import rust_spelling
from bento.support.userfiles import read_user_text

SCHEMA = 2
_KIND = "bento crash baseline"
Bug = dict[str, Any]


class BugList(NamedTuple):
    """A format of baseline with one bug a line."""

    kind: str
    schema: int
    noun: str  # for what it holds
    read_bug: Callable[[Bug, int], Bug]  # takes the file's schema too

    def write(self, path: Path, bugs: Iterable[Bug]) -> None:
        rows = sorted(f"    {json.dumps(bug)}" for bug in bugs)
        head = f'{{\n  "kind": "{self.kind}",\n  "schema": {self.schema},\n  "bugs": [\n'
        write_atomically(path, head + ",\n".join(rows) + "\n  ]\n}\n")

    def read(self, path: Path, *, to_replace: bool = False) -> list[Bug]:
        if not path.exists() and not to_replace:
            raise BentoError(f"there is no baseline {path}: record one with --update")
        text = read_user_text(path) if path.exists() else ""
        if self.kind not in text and (text.strip() or not to_replace):
            raise BentoError(f"{path} is not a baseline of {self.noun}")
        if to_replace:
            return []
        try:
            document = json.loads(text)
            if document["schema"] > self.schema:
                raise BentoError(f"{path} has schema {document['schema']}: upgrade bento")
            return [self.read_bug(bug, document["schema"]) for bug in document["bugs"]]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = "it holds a merge conflict" if "\n<<<<<<< " in text else repr(error)
            raise BentoError(f"{path} is damaged: {cause}") from error


def _format() -> BugList:
    return BugList(_KIND, SCHEMA, "crash bugs", _read_bug)


def write_known_bugs(path: Path, failures: Sequence[Failure]) -> None:
    _format().write(path, map(_bug, failures))


def read_known_bugs(path: Path, *, to_replace: bool = False) -> list[Bug]:
    return _format().read(path, to_replace=to_replace)


def which_are_known(failures: Sequence[Failure], bugs: Sequence[Bug]) -> list[bool]:
    """Lines move as a file is edited, so each entry excuses one bug of its kind in its function."""
    left, known = list(bugs), [False] * len(failures)
    for by_line, is_exact in ((True, True), (False, True), (True, False), (False, False)):
        for index, failure in enumerate(failures):
            forms = [_bug(failure)] if is_exact else list(_other_forms(failure))
            match = next((b for b in left if any(_matches(b, f, by_line) for f in forms)), None)
            if match and not known[index]:
                left.remove(match)
                known[index] = True
                # An entry of version 1 stands for a store, whoever calls it.
                for other, same in enumerate(failures if "caller" not in match else ()):
                    known[other] |= _bug(same) | {"caller": None} == _bug(failure) | {
                        "caller": None
                    }
    return known


def _read_bug(stored: Bug, schema: int) -> Bug:
    names = ("kind", "function", "line", *["caller"] * (schema > 1))
    bug = {name: stored[name] for name in names}
    return bug | {"function": rust_spelling(bug["function"])}


def _matches(bug: Bug, found: Bug, by_line: bool) -> bool:
    """A setter's callers are told apart only in a run that has several."""
    callers = {bug.get("caller"), found["caller"]} - {None}
    fields = ("kind", "function", *["line"] * by_line)
    is_for_schema = "caller" not in bug or not found.get("is_for_version_1")
    return len(callers) < 2 and is_for_schema and all(bug[name] == found[name] for name in fields)


def _bug(failure: Failure) -> Bug:
    cause = failure.cause
    return _entry(cause.kind, cause.place) | {
        "caller": cause.blamed_caller and cause.blamed_caller.owner
    }


def _entry(kind: str, place: Place) -> Bug:
    return {
        "kind": kind,
        "function": place.owner,
        "line": place.own_frame.line or None,
        "caller": None,
    }


def _other_forms(failure: Failure) -> Iterator[Bug]:
    """Another run may meet a bug at another of its stores. Version 1 also had no `missing-log`,
    blamed a store for a change to a file, blamed the end of a long update for its start, and
    took a later operation's flush for a late one."""
    cause = failure.cause
    yield from (_entry(cause.kind, place) for place in cause.other_stores)
    older: list[tuple[str, Place]] = []
    if cause.kind == "missing-log":
        places = cause.place, *cause.other_stores
        older = [(kind, place) for kind in KINDS for place in places]
    elif cause.kind == "missing-flush" and cause.overtaken_by:
        older = [("wrong-order", cause.place)]
    elif cause.is_in_file:
        nearest = failure.persisted[-1] if failure.persisted else failure.next_store
        kind = "not-atomic" if cause.kind == "not-atomic" else "wrong-order"
        older = [(kind, nearest.origin)] if nearest else []
    elif cause.kind == "not-atomic" and cause.sound_after:
        older = [("wrong-order", cause.sound_after)]
    elif cause.kind == "wrong-order" and not cause.mendable:
        first = cause.overtaken_by or (failure.persisted[-1] if failure.persisted else None)
        older = [("not-atomic", first.origin)] if first else []
    yield from (_entry(kind, place) | {"is_for_version_1": True} for kind, place in older)
