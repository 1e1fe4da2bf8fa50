"""SARIF 2.1.0, for code scanning in GitHub and in editors."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bento.judging.findings.analysis import Analysis
from bento.judging.findings.catalog import KINDS
from bento.judging.findings.places import Place
from bento.support.names import short_name
from bento.support.text import json_text
from bento.support.version import __version__

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
# SARIF reads square brackets as a link and braces as a placeholder, and C++ names have both.
_MESSAGE_ESCAPES = str.maketrans({"[": "\\[", "]": "\\]", "{": "{{", "}": "}}"})

Json = dict[str, Any]


def as_sarif(analysis: Analysis) -> str:
    results = []
    for finding in [*analysis.findings, *analysis.suppressed]:
        result = sarif_result(
            finding.kind,
            finding.level,
            f"{finding.message} {finding.advice}",
            finding.origin,
            identity=finding.owner,
            fallback=str(analysis.trace.path),
        )
        related = {"The line was written here.": finding.dirtied_by}
        if finding.rows and finding.rows[0].place != finding.origin:
            related = {f"The {finding.rows[0].kind} is here.": finding.rows[0].place, **related}
        result |= related_locations(related)
        if finding in analysis.suppressed:
            result["suppressions"] = [{"kind": "external"}]
        result["properties"] = {
            "count": finding.count,
            "estimatedCostNs": finding.cost_ns,
            "fix": finding.fix,
        }
        results.append(result)
    rules = {name: (kind.title, kind.advice) for name, kind in KINDS.items()}
    return sarif_log(rules, results, [*analysis.warnings, *analysis.notes])


def sarif_log(
    rules: Mapping[str, tuple[str, str]], results: Sequence[Json], notices: Sequence[str] = ()
) -> str:
    """`rules` gives each rule's title and help."""
    described = [
        {
            "id": name,
            "shortDescription": _message(title),
            "fullDescription": _message(advice),
            "help": _message(advice),
        }
        for name, (title, advice) in rules.items()
    ]
    notifications = [{"level": "warning", "message": _message(text)} for text in notices]
    # SARIF wants `suppressions` on every result of a run, or on none.
    if any("suppressions" in result for result in results):
        results = [{"suppressions": [], **result} for result in results]
    run = {
        "tool": {"driver": {"name": "bento", "version": __version__, "rules": described}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "results": list(results),
    }
    return json_text({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}) + "\n"


def sarif_result(
    rule: str, level: str, text: str, place: Place | None, *, identity: str, fallback: str
) -> Json:
    """`identity` names the result across rebuilds, and `fallback` is its file without a place."""
    digest = hashlib.sha256(ascii((rule, identity)).encode()).hexdigest()[:32]
    nowhere = {
        "physicalLocation": {"artifactLocation": {"uri": _uri(fallback)}, "region": _region(1)}
    }
    return {
        "ruleId": rule,
        "level": level,
        "message": _message(text),
        "locations": [_location(place) if place else nowhere],
        "partialFingerprints": {"bentoFunction/v1": digest},
    }


def related_locations(places: Mapping[str, Place | None]) -> Json:
    known = [(text, place) for text, place in places.items() if place]
    related = [
        {**_location(place), "id": number, "message": _message(text)}
        for number, (text, place) in enumerate(known, 1)
    ]
    return {"relatedLocations": related} if related else {}


def _region(line: int) -> Json:
    """GitHub shows no result that lacks a line."""
    return {"startLine": line}


def _message(text: str) -> Json:
    return {"text": text.translate(_MESSAGE_ESCAPES)}


def _location(place: Place) -> Json:
    frame = place.own_frame
    physical: Json = {"artifactLocation": {"uri": _uri(frame.file or place.module)}}
    physical["region"] = _region(frame.line or 1)
    if not (frame.file and frame.line):
        physical["address"] = {"absoluteAddress": place.address}
    location: Json = {"physicalLocation": physical}
    if frame.function:
        name = short_name(frame.function)
        location["logicalLocations"] = [{"fullyQualifiedName": name, "kind": "function"}]
    return location


def _uri(file: str) -> str:
    """Relative to the top of the repository, which is how code scanning finds a file."""
    here = Path.cwd()
    top = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    path = Path(os.path.abspath(file))
    if path.is_relative_to(top):
        path = path.relative_to(top)
    return path.as_uri() if path.is_absolute() else quote(os.fsencode(path))
