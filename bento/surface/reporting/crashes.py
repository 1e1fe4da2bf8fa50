"""A crash test's failures as SARIF, JUnit XML and a page."""

import shlex
from xml.etree.ElementTree import Element

from bento.judging.crash import KINDS, CrashStore, CrashTestResult, Failure
from bento.judging.gate.judge import Check
from bento.support.names import short_name
from bento.support.text import counted
from bento.surface.reporting import gate
from bento.surface.reporting.html.elements import tag
from bento.surface.reporting.html.excerpts import source_listing
from bento.surface.reporting.html.file_calls import calls_picture
from bento.surface.reporting.html.page import document
from bento.surface.reporting.sarif import related_locations, sarif_log, sarif_result

_LONGEST_LABEL = 40
_NAMED_FUNCTIONS = 4


def untested(result: CrashTestResult) -> list[str]:
    """What the verdict says nothing about."""
    if not result.unreached:
        return result.notes
    functions = list(dict.fromkeys(site.function for site in result.unreached))
    names = ", ".join(map(short_name, functions[:_NAMED_FUNCTIONS]))
    more = len(functions) - _NAMED_FUNCTIONS
    others = f" and {counted(more, 'more function')}" if more > 0 else ""
    sites = counted(len(result.unreached), "place")
    return [
        *result.notes,
        f"not tested: the run never reached {sites} that would persist, in {names}{others}",
    ]


def model_of(result: CrashTestResult) -> str:
    """The words to follow a count of crash states. A run with nothing but pools needs none."""
    model = f"--fs {result.fs}" if result.fs else "--keep-unsynced"
    options = [model] * bool(result.files) + ["--promise prefix"] * (result.promise == "prefix")
    return f" under {' '.join(options)}" if options else ""


def crash_moment(failure: Failure) -> str:
    if failure.cause.after_exit:
        return "a crash that follows the exit"
    if failure.cause.during_start_up:
        return "a crash during start-up"
    if operation := failure.cause.operation:
        text = f" ({operation['text'][:80]})" if operation["text"] else ""
        return f"a crash at line {operation['line']:,} of the script{text}"
    if failure.judge == "observer":
        return "a crash while the command runs"
    return f"a crash with {counted(failure.output_bytes, 'byte')} of output"


def _story(failure: Failure, with_fix: bool = True) -> str:
    summary = failure.cause.summary
    said = f": {failure.message.splitlines()[-1]}" if failure.message else ""
    fix = f". Fix: {failure.cause.fix}." if failure.cause.fix and with_fix else ""
    return (
        f"{summary[0].upper()}{summary[1:]}. After {crash_moment(failure)}, the {failure.judge} "
        f"{failure.reason}{said.rstrip('.') if fix else said}{fix}"
    )


def as_sarif(result: CrashTestResult) -> str:
    results = []
    for failure in result.failures:
        cause = failure.cause
        found = sarif_result(
            cause.kind,
            "error",
            _story(failure),
            cause.place,
            identity=" < ".join(
                place.owner for place in (cause.place, cause.blamed_caller) if place
            ),
            fallback=result.command[0],
        )
        noun = "call" if cause.overtaken_by and cause.overtaken_by.action else "store"
        found |= related_locations(
            {f"This {noun} overtook it.": cause.overtaken_by.origin if cause.overtaken_by else None}
        )
        results.append(found | ({"suppressions": [{"kind": "external"}]} if failure.known else {}))
    return sarif_log(
        {kind: (kind, text) for kind, text in KINDS.items()},
        results,
        [*result.warnings, *untested(result)],
    )


def as_junit(result: CrashTestResult) -> str:
    checks = [
        Check(f.cause.kind, f"{f.cause.kind} at {f.cause.place}", f.known, _story(f))
        for f in result.failures
    ]
    passed = Check(
        "crashtest",
        "crash states",
        result.passed,
        f"tried {result.tried:,} crash states{model_of(result)}",
    )
    return gate.as_junit(checks or [passed], "bento crashtest")


def as_html(result: CrashTestResult) -> str:
    found = counted(len(result.failures), "bug") if result.failures else "no bug"
    return document(
        "bento crashtest",
        tag("h1", "bento crashtest"),
        tag(
            "p",
            f"{shlex.join(result.command)}: {found} in {result.tried:,} crash states"
            + model_of(result),
            class_="muted",
        ),
        *(tag("p", warning, class_="warning") for warning in result.warnings),
        *(tag("p", note, class_="muted") for note in untested(result)),
        *map(_article, result.failures),
    )


def _article(failure: Failure) -> Element:
    cause = failure.cause
    other = cause.overtaken_by or (failure.next_store if cause.kind == "not-atomic" else None)
    return tag(
        "article",
        tag(
            "h3",
            cause.kind,
            tag("small", str(cause.place)),
            tag("span", "known", class_="fix") if failure.known else None,
        ),
        tag("p", _story(failure, with_fix=False)),
        tag("p", tag("b", "Fix: "), f"{cause.fix}.") if cause.fix else None,
        None if cause.is_in_file else _picture(failure),
        calls_picture(failure) if failure.calls else None,
        tag(
            "div",
            source_listing(cause.place),
            source_listing(other.origin) if other else None,
            class_="pair",
        ),
        tag("p", failure.reproduce or f"The image is {failure.image}.", class_="muted"),
        class_="level-note" if failure.known else "level-error",
    )


def _picture(failure: Failure) -> Element:
    """Two rows in program order, with time running right. The crash falls between the moments
    at which the two become durable."""
    cause = failure.cause
    rows: list[tuple[CrashStore | None, bool]] = [(cause.store, False), (cause.overtaken_by, True)]
    if cause.kind == "not-atomic" and not cause.overtaken_by:
        rows = [(cause.store, True), (failure.next_store, False)]
    elif cause.kind == "missing-log":
        rows = [(cause.store, not failure.not_persisted), (None, bool(failure.not_persisted))]
    elif not cause.mendable:
        rows.reverse()
    parts = []
    for row, (store, is_durable) in enumerate(rows):
        y, has_run = (
            44 + 56 * row,
            is_durable
            or cause.mendable
            or (cause.kind == "missing-log" and bool(store))
            or (cause.kind == "not-atomic" and bool(cause.overtaken_by)),
        )
        start, end = (340 + 90 * row if has_run else 690), 560 if is_durable else 800
        name = (
            str(store.origin)
            if store
            else "the commit"
            if cause.kind == "missing-log"
            else "the acknowledgement"
            if is_durable
            else "the end of the run"
        )
        fate = (
            "durable"
            if is_durable and store
            else "seen"
            if is_durable
            else "lost"
            if has_run
            else "never ran"
        )
        name = name if len(name) <= _LONGEST_LABEL else f"…{name[-_LONGEST_LABEL:]}"
        parts += [
            tag("text", name, x=0, y=y),
            tag(
                "text",
                f"{store.pool.rpartition('/')[2]}+{store.offset:#x}"[-_LONGEST_LABEL:]
                if store
                else "",
                x=0,
                y=y + 18,
                class_="detail",
            ),
            tag("line", x1=start, x2=end, y1=y, y2=y, class_="kept" if is_durable else "lost"),
            tag("circle", cx=start, cy=y, r=6, class_="kept" if is_durable else "lost"),
            tag("text", "store" if store else "", x=start - 16, y=y + 24, class_="detail"),
            tag("text", fate, x=end + 8, y=y + 5, class_="kept" if is_durable else "lost"),
        ]
    crash = [
        tag("line", x1=650, x2=650, y1=22, y2=128, class_="cut"),
        tag("text", "power cut", x=618, y=14),
    ]
    return tag(
        "svg",
        *parts,
        *crash,
        viewBox="0 0 900 134",
        role="img",
        aria_label=cause.summary,
        class_="race",
    )
