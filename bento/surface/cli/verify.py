import os
import select
import shutil
import stat
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import click

from bento.judging.verification.verdict import VerifyResult
from bento.running.launch import Server
from bento.support.assumptions import (
    Assumption,
    names_of,
)
from bento.support.scratch import scratch_folder
from bento.support.text import counted, printable
from bento.surface.cli.output import BAD_INPUT, FINDING, SUCCESS, paint, print_json, progress, warn
from bento.surface.cli.prove import show
from bento.surface.cli.servers import server_options
from bento.surface.commands.verify import verify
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
    type=click.Choice(names_of(set(Assumption))),
    help="As for patch. What the patched file records is assumed anyway.",
)
@click.option("--stdin", metavar="FILE", help="Each run's input. By default, bento's own.")
@click.option("--ignore-output", is_flag=True, help="For a program that prints timings.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), help="Seconds for each run.")
@click.option("--static", is_flag=True, help="Run nothing: prove it from the two files alone.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@server_options
def command(
    server: Server | None,
    original: str,
    patched: str,
    arguments: tuple[str, ...],
    pm: tuple[str, ...],
    assume: tuple[str, ...],
    stdin: str | None,
    ignore_output: bool,
    timeout: float | None,
    static: bool,
    as_json: bool,
) -> int:
    """Run both files, and check that PATCHED keeps every guarantee of ORIGINAL.

    An output of bento is also proved, as with --static.
    ARGS are the program's arguments. For two libraries, they are the whole command.
    PATCHED may be a folder from `patch --with-libraries`.
    """
    if static:
        if arguments:
            raise click.UsageError("--static runs nothing, so it takes no ARGS")
        with progress("proving") as update:
            proof = verify(original, patched, assume=assume, static=True, progress=update)
        return show(proof, as_json)
    with _replayable_input(stdin) as source, progress("proving and running") as update:
        result = verify(
            original,
            patched,
            arguments,
            pm=pm,
            assume=assume,
            stdin=source,
            ignore_output=ignore_output,
            timeout=timeout,
            server=server,
            progress=update,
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
    with scratch_folder() as folder, open(folder / "input", "wb") as saved:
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
    click.echo()
    if result.sites and result.sites["rewritten"]:
        click.echo(
            f"{result.sites['ran']:,} of "
            f"{counted(result.sites['rewritten'], 'rewritten site')} ran."
        )
    nouns = {"pm_bytes": "PM byte", "output_lines": "output line", "streams": "whole output stream"}
    if masked := [counted(count, nouns[name]) for name, count in result.masked.items() if count]:
        click.echo(f"Masked, since the original's own runs disagree: {', '.join(masked)}.")
    if result.passed:
        compared = ", ".join(
            each for each in result.evidence if each not in ("guarantees", "proof")
        )
        grounds = (
            "the runs cannot be compared store by store, so the guarantees rest on the static proof"
            if "guarantees" not in result.evidence
            else f"as much durable at each of {counted(result.points, 'point')} of this run"
            + ", and proved for all paths" * ("proof" in result.evidence)
        )
        assuming = f", assuming {' and '.join(result.assume)}" if result.assume else ""
        click.echo(
            f"{paint('verified:', 'green', bold=True)} the same results ({compared}); "
            f"{grounds}{assuming}"
        )
