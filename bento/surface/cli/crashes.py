"""The options and the text that `crashtest`, `repair` and `minimize` share."""

import shlex
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, get_args

import click

from bento.judging.crash import (
    DEFAULT_BUDGET,
    DEFAULT_BUDGET_FOR_ALL,
    DEFAULT_FOLDER,
    DEFAULT_TIMEOUT,
    MAX_COUNT,
    Coverage,
    CrashStore,
    CrashTestResult,
    Failure,
    FileCall,
    FileSystem,
    Promise,
)
from bento.judging.crash.result import TIME_LIMIT
from bento.judging.findings.places import describe
from bento.judging.model import WORD, Reading
from bento.support.text import counted, printable
from bento.surface.cli.output import paint
from bento.surface.cli.servers import server_options
from bento.surface.reporting.crashes import crash_moment, model_of, untested

_Command = TypeVar("_Command", bound=Callable[..., Any])
_MESSAGE_LINES = 8

_OPTIONS: list[Callable[[Any], Any]] = [
    click.option(
        "--script",
        metavar="FILE",
        help="One operation a line, for standard input. It needs no checker.",
    ),
    click.option(
        "--ignore-lines",
        multiple=True,
        metavar="REGEX",
        help="Output lines that may differ, with --script.",
    ),
    click.option(
        "--observe",
        metavar="'COMMAND'",
        help="A shell command that must see the files as before the run, or as after it.",
    ),
    click.option(
        "--promise",
        type=click.Choice(get_args(Promise)),
        default="durable",
        show_default=True,
        help="Whether each answered operation must survive, or only some prefix of them.",
    ),
    click.option(
        "--lose-unsynced/--keep-unsynced",
        default=True,
        show_default=True,
        help="Whether a crash may lose what ordinary files and folders have not synced.",
    ),
    click.option(
        "--fs",
        type=click.Choice(get_args(FileSystem)),
        default="linux",
        show_default=True,
        help="What a crash may do: all that ext4, XFS or btrfs may, or all that POSIX allows.",
    ),
    server_options,
    click.option(
        "--pm", multiple=True, metavar="GLOB", help="The pools.  [default: every shared file]"
    ),
    click.option(
        "--budget",
        type=click.IntRange(min=1),
        help=(
            f"The most images to try.  [default: {DEFAULT_BUDGET}, or {DEFAULT_BUDGET_FOR_ALL} to "
            "find all bugs or to explore]"
        ),
    ),
    click.option("--seed", default=0, show_default=True, help="Chooses the sample."),
    click.option(
        "--timeout",
        default=DEFAULT_TIMEOUT,
        show_default=True,
        help="Seconds that a judge has for one image.",
    ),
    click.option(
        "--reading",
        type=click.Choice(get_args(Reading)),
        default="px86",
        show_default=True,
        help="Whether stores persist in order within a cache line, or only within a word.",
    ),
    click.option(
        "-j", "--jobs", type=click.IntRange(min=1), help="Images at once.  [default: all cores]"
    ),
    click.option(
        "--keep", metavar="DIR", help=f"Where rejected images go.  [default: {DEFAULT_FOLDER}]"
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
]


def crash_options(command: _Command) -> _Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def tried_of(coverage: Coverage) -> str:
    if coverage.exhaustive:
        return f"all {coverage.tried:,}"
    if coverage.states == MAX_COUNT:
        return f"{coverage.tried:,} of about 10^{coverage.states_log10:.0f}"
    return f"{coverage.tried:,} of {coverage.states:,}"


def result_lines(result: CrashTestResult) -> Iterator[str]:
    yield from _verdict_lines(result)
    yield from (printable(f"note: {note}") for note in untested(result))


def _verdict_lines(result: CrashTestResult) -> Iterator[str]:
    summary = f"tried {tried_of(result)} crash states"
    if result.stopped:
        summary += " before the " + (
            "time limit" if result.stopped == TIME_LIMIT else "interruption"
        )
    summary += model_of(result)
    new = [failure for failure in result.failures if not failure.known]
    for failure in (failure for failure in result.failures if failure.known):
        yield printable(f"known: {failure.cause.kind}: {failure.cause.summary}")
    if new:
        found = f", and found {counted(len(new), 'bug')}" * (len(new) > 1)
        yield f"{paint('FAILED', 'red', bold=True)}: {summary}{found}"
        for failure in new:
            yield from ["", *failure_lines(failure, "  ")][len(new) == 1 :]
        return
    if not result.passed:
        yield f"{paint('stopped', 'yellow', bold=True)}: {summary}, and found no new bug"
        return
    if not result.exhaustive and not result.stopped:
        paths = f"{result.call_paths_covered:,} of {counted(result.call_paths, 'call path')}"
        summary += f" (seed {result.seed}, {paths})"
    yield f"{paint('passed', 'green', bold=True)}: {summary}"


def failure_lines(failure: Failure, indent: str) -> Iterator[str]:
    lines = [
        f"{failure.cause.kind}: {failure.cause.summary}",
        *(f"  the same bug affects the store at {place}" for place in failure.cause.other_stores),
        f"after {crash_moment(failure)}, the {failure.judge} {failure.reason}",
        *(f"  | {line}" for line in failure.message.splitlines()[-_MESSAGE_LINES:]),
        *_stores("persisted, last of all:", failure.persisted),
        *_stores("not persisted:", failure.not_persisted),
        *_calls(failure.calls),
    ]
    unlisted = failure.words_lost - sum(store.size for store in failure.not_persisted) // WORD
    if unlisted:
        lines.append(f"  and {counted(unlisted, 'more word')}")
    if failure.cause.fix:
        lines.append(f"fix: {failure.cause.fix}")
    elif failure.cause.kind == "missing-log":
        lines.append("no flush can mend this: add the range to the transaction before the store")
    elif not failure.not_persisted and not failure.persisted:
        lines.append("this is the pool as it was first mapped")
        if failure.judge == "checker":
            lines.append(
                "create it before the run, or let the checker accept one that is half made"
            )
    elif not failure.not_persisted:
        lines.append("every store so far had persisted, so no flush or fence can mend this")
        lines += _stores("not yet run:", [failure.next_store] if failure.next_store else [])
    if failure.cause.during_start_up:
        lines.append("to test only a store that exists already, create it before the run")
    if failure.ignore_lines:
        options = " ".join(f"--ignore-lines {shlex.quote(each)}" for each in failure.ignore_lines)
        lines.append(f"only additional lines differ: if they are harmless, give {options}")
    if failure.script:
        lines.append(f"script: {failure.script}")
    if failure.image:
        lines.append(f"image: {failure.image}")
    if failure.reproduce:
        lines.append(f"check it again: {failure.reproduce}")
    return (indent + printable(line) for line in lines)


def _calls(calls: list[FileCall]) -> Iterator[str]:
    if calls:
        yield "calls on files, last of all:"
    for call in calls:
        span = f", {counted(call.size, 'byte')} at {call.offset:,}," if call.size else ""
        yield f"  {'' if call.fate == 'sync' else call.fate:9}  {call.action}{span} in {call.place}"


def _stores(title: str, stores: list[CrashStore]) -> Iterator[str]:
    if stores:
        yield title
    for store in stores:
        where = f"{store.pool.rpartition('/')[2]}+{store.offset:#x}"
        what = f"{store.size} bytes"
        if store.size == WORD:
            old, new = (int.from_bytes(bytes.fromhex(v), "little") for v in (store.old, store.new))
            what = f"{old:#x} -> {new:#x}"
        yield f"  {where}  {what}  {store.kind} in {describe(store.place, store.caller)}"
