"""`bento minimize`."""

import shlex
from collections.abc import Iterator
from typing import Any

import click

from bento.editing.minimize.result import MinimizedSite, MinimizeResult
from bento.editing.minimize.sites import CAVEAT
from bento.judging.findings.places import describe
from bento.support.assumptions import names_of
from bento.support.errors import BentoError
from bento.support.text import counted, printable
from bento.surface.cli.crashes import crash_options, failure_lines, result_lines, tried_of
from bento.surface.cli.crashtest import explore_option
from bento.surface.cli.output import FINDING, SUCCESS, paint, print_json, progress, warn
from bento.surface.commands.minimize import ASSUMPTIONS, minimize

_COLOURS = {"removed": "green", "weakened": "cyan", "kept": None}
_FAILURES = {
    "original": "the original fails its own crash test",
    "patched": "the binary fails its crash test before any site is removed",
    "minimized": "the minimized binary fails its fresh crash test; try a larger --budget",
}


@click.command("minimize")
@click.argument("binary")
@click.option("-o", "--output", required=True, metavar="OUT", help="The file to write.")
@click.option(
    "--checker",
    "checkers",
    multiple=True,
    metavar="'COMMAND {}'",
    help="As for crashtest. Give one for all workloads, or one for each.",
)
@click.option(
    "--workload", "more", multiple=True, metavar="'ARGS'", help="Another run, after that of ARGS."
)
@click.option(
    "--rules",
    default="safe",
    show_default=True,
    metavar="safe|none|FILE",
    help="What `bento patch` does before the search.",
)
@click.option(
    "--assume",
    multiple=True,
    type=click.Choice(names_of(ASSUMPTIONS)),
    help="As for patch. It decides which mfences may go too.",
)
@click.option("--force", is_flag=True, help="Assume one thread, whatever BINARY imports.")
@crash_options
@explore_option
@click.argument("words", metavar="[-- ARGS...]", nargs=-1)
def command(
    binary: str,
    output: str,
    checkers: tuple[str, ...],
    more: tuple[str, ...],
    words: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> int:
    """Remove every flush, fence and sync that no crash test needs.

    The result is only as good as the checker or script, and the workloads. For a library, ARGS is
    the whole command.
    """
    try:
        workloads = [*([words] if words or not more else []), *map(shlex.split, more)]
    except ValueError as error:
        raise BentoError(f"cannot split a --workload into words: {error}") from error
    with progress("minimizing") as update:
        result = minimize(
            binary, output, workloads=workloads, checkers=checkers, progress=update, **options
        )
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print_json(result.to_json())
    else:
        click.echo("\n".join(_lines(result)))
    return SUCCESS if result.passed else FINDING


def _lines(result: MinimizeResult) -> Iterator[str]:
    if result.failed and result.failure:
        yield f"{paint('FAILED', 'red', bold=True)}: {_FAILURES[result.failed]}"
        yield from failure_lines(result.failure, "  ")
        yield "Nothing was written."
        return
    for site in result.sites:
        if site.executed:
            yield from _site_lines(site)
    if idle := sum(not site.executed for site in result.sites):
        yield f"{'kept':9}{counted(idle, 'site')} that no workload executed"
    yield ""
    for name, before, after in [
        ("flushes", result.executed_flushes_before, result.executed_flushes_after),
        ("fences", result.executed_fences_before, result.executed_fences_after),
    ]:
        yield f"{name} executed: {before:,} -> {after:,}"
    if result.executed_syncs_before:
        yield f"syncs executed: {result.executed_syncs_before:,} -> {result.executed_syncs_after:,}"
    yield f"wrote {printable(str(result.output))}, and crash-tested it afresh:"
    for test in result.tests:
        yield from (f"  {line}" for line in result_lines(test))
    yield CAVEAT


def _site_lines(site: MinimizedSite) -> Iterator[str]:
    action, indent = paint(f"{site.action:9}", _COLOURS[site.action]), " " * 9
    where = printable(describe(site.place, site.caller))
    times = counted(site.executed, "time")
    yield f"{action}{site.kind} at {site.address:#x} in {where}, run {times}"
    yield indent + printable(site.reason)
    if tried := [tried_of(coverage) for coverage in site.evidence if coverage.states]:
        yield f"{indent}tried {' and '.join(tried)} of the crash states that this adds"
    if site.needed_by:
        yield from failure_lines(site.needed_by, indent + "  ")
