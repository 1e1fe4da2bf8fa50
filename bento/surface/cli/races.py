"""`bento races`."""

import os
import select
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

import click

from bento.judging.crash import DEFAULT_FOLDER
from bento.judging.findings.catalog import RACE_KINDS
from bento.judging.races.result import Memory, Race, RacesResult
from bento.judging.races.search import DEFAULT_RUNS, DEFAULT_SECONDS
from bento.support.errors import BentoError
from bento.support.scratch import scratch_folder
from bento.support.text import counted, printable
from bento.surface.cli.output import FINDING, SUCCESS, paint, print_json, progress, warn
from bento.surface.cli.servers import server_options
from bento.surface.commands.races import races
from bento.surface.reporting.races import coverage_of, notes_of, paths_of

_MESSAGE_LINES = 8
_MOST_INPUT = 1 << 30


@click.command("races", context_settings={"allow_interspersed_args": False})
@click.option(
    "--memory",
    type=click.Choice(get_args(Memory)),
    default="coherent",
    show_default=True,
    help="With non-coherent, each process is a host with its own cache, and stale reads are found.",
)
@click.option(
    "--checker",
    metavar="'COMMAND {}'",
    help="Report only races whose crash image, at {}, this rejects.",
)
@server_options
@click.option(
    "--pm", multiple=True, metavar="GLOB", help="The pools.  [default: every shared file]"
)
@click.option("--stdin", metavar="FILE", help="What each run reads.")
@click.option("--seed", default=0, show_default=True, help="Chooses the stores that are held.")
@click.option(
    "--budget",
    type=click.IntRange(min=1),
    help=f"The most runs with holds, after a first with none.  [default: {DEFAULT_RUNS}]",
)
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help="For one run beside its holds, and for the checker on one image.",
)
@click.option(
    "--time-limit",
    type=float,
    metavar="SECONDS",
    help=f"Start no run that would end later.  [default: {DEFAULT_SECONDS}, or none with --budget]",
)
@click.option(
    "--keep", metavar="DIR", help=f"Where rejected images go.  [default: {DEFAULT_FOLDER}]"
)
@click.option("--config", metavar="FILE", help="The settings, for their suppressions.")
@click.option("--baseline", metavar="FILE", help="Known races, which do not fail.")
@click.option("--update", is_flag=True, help="Write this run's races to the baseline.")
@click.option("--sarif", metavar="FILE", help="Write a SARIF report.")
@click.option("--junit", metavar="FILE", help="Write a JUnit report.")
@click.option("--html", metavar="FILE", help="Write a page with both sides of each race.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(words: tuple[str, ...], stdin: str | None, as_json: bool, **options: Any) -> int:
    """Find threads that act on data before it is durable, or hosts that read it stale.

    COMMAND runs several times in a private view, so your files are never written. bento holds
    each writer just before it persists a store, and lets the others run. It needs no knowledge of
    the program's locks, and every report is of a run that happened.
    """
    results: list[RacesResult] = []
    try:
        with _kept_input(stdin) as source, progress("runs") as update:
            options |= {"stdin": source, "progress": update, "on_interrupt": results.append}
            found = races(words, **options)
        results.append(found)
    finally:
        for result in results:
            for warning in result.warnings:
                warn(warning)
            print_json(result.to_json()) if as_json else click.echo("\n".join(_lines(result)))
    return SUCCESS if results[0].passed else FINDING


@contextmanager
def _kept_input(given: str | None) -> Iterator[str | None]:
    """Every run must read the same. A pipe that has nothing yet may be one that never ends."""
    mode = os.fstat(0).st_mode if given is None and sys.stdin else 0
    if stat.S_ISREG(mode) or (stat.S_ISFIFO(mode) and select.select([0], [], [], 0.1)[0]):
        with scratch_folder() as folder:
            with (folder / "input").open("wb") as copy:
                while piece := os.read(0, 1 << 20):
                    if copy.tell() + copy.write(piece) > _MOST_INPUT:
                        raise BentoError("standard input is over 1 GiB: give --stdin FILE")
            yield copy.name
        return
    yield given
    if stat.S_ISFIFO(mode) and select.select([0], [], [], 0)[0] and os.read(0, 1):
        raise BentoError("standard input came after the runs had begun: give --stdin FILE")


def _lines(result: RacesResult) -> Iterator[str]:
    new = [race for race in result.races if not race.known]
    yield from (printable(f"known: {r.kind}: {r.summary}") for r in result.races if r.known)
    if new:
        found = counted(len(new), "race")
        yield f"{paint('FAILED', 'red', bold=True)}: found {found}; {coverage_of(result)}"
        for race in new:
            yield from ("", *(f"  {printable(line)}" for line in _race_lines(race)))
        yield ""
        for kind in dict.fromkeys(race.kind for race in new):
            yield f"{kind}: {RACE_KINDS[kind].advice}"
    elif result.passed:
        yield f"{paint('passed', 'green', bold=True)}: {coverage_of(result)}"
    else:
        yield f"{paint('stopped', 'yellow', bold=True)}: {coverage_of(result)}"
    yield from (f"note: {note}" for note in notes_of(result))


def _race_lines(race: Race) -> Iterator[str]:
    yield f"{race.kind}: {race.summary}"
    yield from (f"  {line}" for line in race.story)
    for label, path in paths_of(race).items():
        yield f"  {label + ':':6} {' > '.join(map(str, reversed(path.places)))}"
    if failure := race.failure:
        yield f"  after a crash then, the checker {failure.reason}"
        yield from (f"    | {line}" for line in failure.message.splitlines()[-_MESSAGE_LINES:])
        yield f"  image: {failure.image}"
        yield f"  check it again: {failure.reproduce}"
