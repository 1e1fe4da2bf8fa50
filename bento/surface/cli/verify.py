import os
import select
import shutil
import stat
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import click

from bento.support.text import counted, printable
from bento.surface.cli.output import BAD_INPUT, FINDING, SUCCESS, paint, print_json, warn
from bento.surface.commands.verify import ASSUMPTIONS, VerifyResult, verify
from bento.surface.reporting.comparison import totals_table
from bento.surface.reporting.text import aligned

_VIOLATIONS_SHOWN = 10
_PATIENCE_SECONDS = 1


@click.command("verify")
@click.argument("original")
@click.argument("patched")
@click.argument("arguments", nargs=-1, metavar="-- ARGS")
@click.option("--pm", multiple=True, metavar="GLOB|all", help="What counts as PM, as for trace.")
@click.option(
    "--assume",
    multiple=True,
    type=click.Choice(ASSUMPTIONS),
    help="As for patch. What the patched file records is assumed anyway.",
)
@click.option("--stdin", metavar="FILE", help="Each run's input. By default, bento's own.")
@click.option("--ignore-output", is_flag=True, help="For a program that prints timings.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), help="Seconds for each run.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    original: str,
    patched: str,
    arguments: tuple[str, ...],
    pm: tuple[str, ...],
    assume: tuple[str, ...],
    stdin: str | None,
    ignore_output: bool,
    timeout: float | None,
    as_json: bool,
) -> int:
    """Run both files, and check that PATCHED keeps every guarantee of ORIGINAL.

    ARGS are the program's arguments. For two libraries, they are the whole command.
    """
    with _replayable_input(stdin) as source:
        result = verify(
            original,
            patched,
            arguments,
            pm=pm,
            assume=assume,
            stdin=source,
            ignore_output=ignore_output,
            timeout=timeout,
        )
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print_json(result.to_json())
    else:
        _print(result)
    if result.cause:
        click.echo(f"bento: inconclusive: {printable(result.cause)}", err=True)
    return {"verified": SUCCESS, "violation": FINDING}.get(result.verdict, BAD_INPUT)


@contextmanager
def _replayable_input(path: str | None) -> Iterator[str]:
    """Every run must read the same input, so it is saved first."""
    with tempfile.NamedTemporaryFile(prefix="bento-input-") as saved:
        if path not in (None, "-"):
            with open(path, "rb") as source:
                shutil.copyfileobj(source, saved)
        elif path or _has_input():
            shutil.copyfileobj(sys.stdin.buffer, saved)
        saved.flush()
        yield saved.name


def _has_input() -> bool:
    if sys.stdin is None or stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):
        return False
    # A CI runner may leave a pipe open that nobody ever writes to.
    if select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
        return True
    warn("standard input is silent, so the runs get none; `--stdin -` waits for it")
    return False


def _print(result: VerifyResult) -> None:
    click.echo("\n".join(aligned(totals_table(Counter(result.before), Counter(result.after)))))
    for violation in result.violations[:_VIOLATIONS_SHOWN]:
        times = f" ({violation.count:,} times)" if violation.count > 1 else ""
        click.echo(f"\n{paint('violation:', 'red', bold=True)} {violation.kind}{times}")
        state = [f"new crash state: {violation.crash_state}"] if violation.crash_state else []
        for line in [violation.message, *state, *violation.site_lines()]:
            click.echo(textwrap.indent(printable(line), "  "))
    if len(result.violations) > _VIOLATIONS_SHOWN:
        click.echo(f"\n... and {len(result.violations) - _VIOLATIONS_SHOWN:,} more; see --json.")
    if result.passed:
        assuming = f", assuming {' and '.join(result.assume)}" if result.assume else ""
        click.echo(
            f"\n{paint('verified:', 'green', bold=True)} the same results, and as much durable "
            f"at each of {counted(result.points, 'point')} of this run{assuming}"
        )
