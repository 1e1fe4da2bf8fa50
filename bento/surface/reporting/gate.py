"""The gate's verdict as JUnit XML, SARIF and Markdown."""

import re
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from bento.judging.findings.places import Place
from bento.judging.gate.baseline import ByFunction
from bento.judging.gate.judge import RULES, Check, total
from bento.support.names import short_name
from bento.support.text import printable
from bento.surface.reporting.comparison import changed_functions, functions_table, totals_table
from bento.surface.reporting.sarif import sarif_log, sarif_result

_FUNCTIONS_SHOWN = 20


def as_junit(checks: Sequence[Check], name: str = "bento check") -> str:
    failures = sum(not check.passed for check in checks)
    summary = {"name": name, "tests": str(len(checks)), "failures": str(failures)}
    root = ElementTree.Element("testsuites", summary)
    suite = ElementTree.SubElement(root, "testsuite", summary, errors="0", skipped="0")
    for check in checks:
        message = printable(check.message)
        case = ElementTree.SubElement(
            suite, "testcase", classname=f"bento.{check.rule}", name=printable(check.name)
        )
        if check.passed:
            ElementTree.SubElement(case, "system-out").text = message
        else:
            ElementTree.SubElement(case, "failure", message=message, type=check.rule).text = message
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def as_sarif(checks: Sequence[Check], places: Mapping[str, Place], fallback: str) -> str:
    """`fallback` is the file to point at when no source line is known: GitHub needs one."""
    results = [
        sarif_result(
            check.rule,
            "error",
            check.message,
            places.get(check.function or ""),
            identity=_identity(check),
            fallback=fallback,
        )
        for check in checks
        if not check.passed
    ]
    return sarif_log({rule: (text, text) for rule, text in RULES.items()}, results)


def _identity(check: Check) -> str:
    """Two functions may share a short name."""
    function = check.function or ""
    return check.name.replace(short_name(function), function)


def as_markdown(
    checks: Sequence[Check], before: ByFunction | None, now: ByFunction, warnings: Sequence[str]
) -> str:
    failed = [check for check in checks if not check.passed]
    blocks = [f"## bento check: {'failed' if failed else 'passed'}"]
    if failed:
        blocks.append("\n".join(f"- {_literal(check.message)}" for check in failed))
    blocks += [f"> {_literal(warning)}" for warning in warnings]
    blocks.append(_table(totals_table(None if before is None else total(before), total(now))))
    if changes := [] if before is None else changed_functions(before, now):
        blocks.append(_table(functions_table(changes[:_FUNCTIONS_SHOWN])))
    if len(changes) > _FUNCTIONS_SHOWN:
        blocks.append(f"{len(changes) - _FUNCTIONS_SHOWN:,} more functions changed by less.")
    return "\n\n".join(blocks) + "\n"


def _table(table: list[list[str]]) -> str:
    header, *rows = [[_literal(row[0]), *row[1:]] for row in table]
    ruler = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ruler, *rows])


def _literal(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
