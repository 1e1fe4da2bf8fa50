import sys

import click

from bento.judging.tuning.contest import ORIGINAL
from bento.running.launch import Server
from bento.support.text import printable
from bento.surface.cli.output import FINDING, paint, print_json, progress, warn
from bento.surface.cli.servers import server_options
from bento.surface.commands.tune import DEFAULT_ROUNDS, TuneResult, tune


@click.command("tune")
@click.argument("binary")
@click.argument("arguments", nargs=-1, metavar="-- ARGS")
@click.option("-o", "--output", metavar="OUT", help="The default is BINARY.bento.")
@click.option(
    "--assume", multiple=True, metavar="FACT", help="Also try what this allows; see bento patch."
)
@click.option("--force", is_flag=True, help="Accept an assumption that the binary contradicts.")
@click.option("--rounds", default=DEFAULT_ROUNDS, show_default=True, help="Runs of each build.")
@click.option("--prepare", metavar="COMMAND", help="Run this, untimed, before every run.")
@click.option("--stdin", metavar="FILE", help="Give every run this as its standard input.")
@click.option(
    "--in-place", is_flag=True, help="Run on the real files, as for device-dax or a huge pool."
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@server_options
def command(
    server: Server | None,
    binary: str,
    arguments: tuple[str, ...],
    output: str | None,
    assume: tuple[str, ...],
    force: bool,
    rounds: int,
    prepare: str | None,
    stdin: str | None,
    in_place: bool,
    as_json: bool,
) -> None:
    """Time the original and the sound ways to patch it, and keep the fastest.

    The program runs many times, each on a private copy of the files that it writes. For a
    library, ARGS is a whole command that uses it.
    """
    with progress("Timing") as update:
        result = tune(
            binary,
            output,
            arguments,
            assume=assume,
            force=force,
            rounds=rounds,
            prepare=prepare,
            stdin=stdin,
            server=server,
            in_place=in_place,
            progress=update,
        )
    if result.candidates and not result.outputs_compared:
        warn("the original's output differs from run to run, so only exit statuses were compared")
    if as_json:
        print_json(result.to_json())
    else:
        _print_candidates(result)
        click.echo(paint(printable(_conclusion(result)), bold=True))
    if any(candidate.rejection for candidate in result.candidates):
        sys.exit(FINDING)


def _print_candidates(result: TuneResult) -> None:
    if not result.candidates:
        return
    width = max(len(candidate.name) for candidate in result.candidates)
    click.echo(f"{'candidate':{width}}  {'seconds':>9}  speed-up [95% interval]")
    for candidate in result.candidates:
        if candidate.seconds is None:
            figures = paint(printable(f"rejected: it {candidate.rejection}"), "red")
        else:
            speedup = "" if candidate.name == ORIGINAL else f"  {candidate.speedup}"
            figures = f"{candidate.seconds.median:9.4f}{speedup}"
        click.echo(f"{candidate.name:{width}}  {figures}")


def _conclusion(result: TuneResult) -> str:
    if result.chosen != ORIGINAL:
        return f"Wrote {result.output} with {result.chosen}: {result.speedup} in fresh runs."
    why = "No candidate wins beyond the noise" if result.candidates else "There is nothing to patch"
    return f"{why}: {result.output} is a copy of the original."
