import sys
from typing import Any

import click

from bento.judging.gate.judge import total
from bento.running.tracers import ENGINES
from bento.support.text import printable
from bento.surface.cli.output import FINDING, SUCCESS, paint, print_json, warn
from bento.surface.cli.servers import server_options
from bento.surface.commands.check import CheckResult, check
from bento.surface.reporting.comparison import totals_table
from bento.surface.reporting.text import aligned


def _limits(_context: object, _option: object, texts: tuple[str, ...]) -> dict[str, int]:
    try:
        return {name: int(value) for name, _, value in (text.partition("=") for text in texts)}
    except ValueError:
        raise click.BadParameter("write COUNT=NUMBER, such as clflush=0") from None


@click.command("check", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND")
@click.option("--baseline", metavar="FILE", help="The counts to compare with.")
@click.option("--update", is_flag=True, help="Write this run's counts to the baseline.")
@click.option("--config", metavar="FILE", help="Default: the nearest bento.toml or [tool.bento].")
@click.option("--tolerance", metavar="PERCENT", help="How much a count may grow. Default: 2%.")
@click.option(
    "--limit",
    "limits",
    multiple=True,
    metavar="COUNT=N",
    callback=_limits,
    help="The most that a count may be, such as clflush=0.",
)
@click.option("--engine", type=click.Choice(ENGINES), help="As for trace.")
@click.option("--pm", multiple=True, metavar="GLOB|all", help="What counts as PM, as for trace.")
@click.option("--junit", metavar="FILE", help="Write a JUnit report.")
@click.option("--sarif", metavar="FILE", help="Write a SARIF report.")
@click.option("--markdown", metavar="FILE", help="Write a Markdown summary.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print JSON; COMMAND's output goes to stderr."
)
@click.option(
    "--durability/--no-durability",
    default=None,
    help="Record stores, and fail if more are never persisted. On by default.",
)
@server_options
def command(as_json: bool, **options: Any) -> int:
    """Trace COMMAND, and fail if it flushes, fences, syncs or loses more than the baseline."""
    result = check(**options, stdout=sys.stderr.fileno() if as_json else None)
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print_json(result.to_json())
    else:
        _print(result, options["update"])
    return SUCCESS if result.passed else FINDING


def _print(result: CheckResult, update: bool) -> None:
    before, now = result.compared
    table = totals_table(None if before is None else total(before), total(now))
    click.echo("\n".join(aligned(table)) + "\n")
    for note in result.notes:
        click.echo(note)
    baseline = printable(str(result.baseline))
    for failure in (each for each in result.checks if not each.passed):
        click.echo(f"{paint('failed:', 'red', bold=True)} {printable(failure.message)}")
    if update:
        click.echo(f"{baseline} was {'written' if result.updated else 'not written'}")
    elif result.passed:
        click.echo(f"{paint('passed:', 'green', bold=True)} nothing grew past {baseline}")
    elif any(each.rule in ("growth", "durability") and not each.passed for each in result.checks):
        click.echo(f"If the growth is meant, run again with --update and commit {baseline}.")
