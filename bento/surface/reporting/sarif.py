"""SARIF 2.1.0, for code scanning in GitHub and in editors."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from bento.judging.findings.analysis import Analysis
from bento.judging.findings.catalog import KINDS
from bento.judging.findings.places import Place
from bento.support.version import __version__

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)

Json = dict[str, Any]


def as_sarif(analysis: Analysis) -> str:
    results = []
    for finding in analysis.findings:
        site = finding.site
        result = sarif_result(
            finding.kind,
            KINDS[finding.kind].level,
            f"{finding.message} {finding.advice}",
            site.origin if site else None,
            identity=site.origin.owner if site else "",
            fallback=str(analysis.trace.path),
        )
        if site and site.caller:
            helper = {"text": f"The {site.kind} is here."}
            result["relatedLocations"] = [{**_location(site.place), "id": 1, "message": helper}]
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
        {"id": name, "shortDescription": {"text": title}, "help": {"text": advice}}
        for name, (title, advice) in rules.items()
    ]
    notifications = [{"level": "warning", "message": _message(text)} for text in notices]
    run = {
        "tool": {"driver": {"name": "bento", "version": __version__, "rules": described}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notifications}],
        "results": list(results),
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def sarif_result(
    rule: str, level: str, text: str, place: Place | None, *, identity: str, fallback: str
) -> Json:
    """`identity` names the result across rebuilds, and `fallback` is its file without a place."""
    digest = hashlib.sha256(ascii((rule, identity)).encode()).hexdigest()[:32]
    nowhere = {"physicalLocation": {"artifactLocation": {"uri": _uri(fallback)}}}
    return {
        "ruleId": rule,
        "level": level,
        "message": _message(text),
        "locations": [_location(place) if place else nowhere],
        "partialFingerprints": {"bentoFunction/v1": digest},
    }


def _message(text: str) -> Json:
    # SARIF reads square brackets as a link, and C++ names have them.
    return {"text": text.replace("[", "\\[").replace("]", "\\]")}


def _location(place: Place) -> Json:
    frame = place.own_frame
    physical: Json = {"artifactLocation": {"uri": _uri(frame.file or place.module)}}
    if frame.file and frame.line:
        physical["region"] = {"startLine": frame.line}
    else:
        physical["address"] = {"absoluteAddress": place.address}
    location: Json = {"physicalLocation": physical}
    if frame.function:
        location["logicalLocations"] = [{"fullyQualifiedName": frame.function, "kind": "function"}]
    return location


def _uri(file: str) -> str:
    """Relative to the current folder where possible, which is how code scanning finds a file."""
    path = Path(os.path.normpath(file))
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return path.as_uri() if path.is_absolute() else quote(os.fsencode(path))
