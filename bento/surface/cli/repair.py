"""`bento repair`."""

from collections.abc import Iterator
from typing import Any

import click

from bento.editing.repair.repairer import CAVEAT, RepairResult
from bento.support.text import counted, printable
from bento.surface.cli.crashes import crash_options, failure_lines, tried_of
from bento.surface.cli.crashtest import explore_option
from bento.surface.cli.output import FINDING, SUCCESS, paint, print_json, progress, warn
from bento.surface.commands.repair import repair


@click.command("repair")
@click.argument("binary")
@click.option("-o", "--output", required=True, metavar="OUT", help="The file to write.")
@click.option("--checker", metavar="'COMMAND {}'", help="As for crashtest.")
@crash_options
@explore_option
@click.argument("arguments", metavar="[-- ARGS...]", nargs=-1)
def command(as_json: bool, **options: Any) -> int:
    """Add the flushes and fences that BINARY lacks.

    The status is 1 if a bug is left that no flush can mend; the others are mended all the same.
    For a library, ARGS is the whole command.
    """
    with progress("crash states") as update:
        result = repair(progress=update, **options)
    for warning in result.tests[-1].warnings:
        warn(warning)
    if as_json:
        print_json(result.to_json())
    else:
        click.echo("\n".join(_lines(result)))
    return SUCCESS if result.passed else FINDING


def _lines(result: RepairResult) -> Iterator[str]:
    for failure in result.mended:
        yield (
            f"{paint('mended', 'green')}  {failure.cause.kind}: {printable(failure.cause.summary)}"
        )
    if result.edits:
        yield "\nTo make the same changes in the source:"
        yield from (printable(f"  {edit.place}: {edit.change}") for edit in result.edits)
    for failure, why in result.unmended:
        yield f"\n{paint('NOT MENDED', 'red', bold=True)}: {printable(why)}"
        yield from failure_lines(failure, "  ")
    left = f"{counted(len(result.unmended), 'bug')} left" if result.unmended else "passed"
    what = "wrote" if result.edits else "mended nothing, and wrote a copy to"
    yield (
        f"\n{what} {printable(str(result.output))}; tried {tried_of(result.tests[-1])} of its "
        f"crash states: {left}"
    )
    yield CAVEAT
