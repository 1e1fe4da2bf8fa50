"""`bento crashtest`."""

from typing import Any

import click

from bento.judging.crash import CrashTestResult
from bento.surface.cli.crashes import crash_options, result_lines
from bento.surface.cli.output import FINDING, SUCCESS, print_json, progress, warn
from bento.surface.commands.crashtest import crashtest

explore_option = click.option(
    "--explore", is_flag=True, help="Grow the --script, to reach the code that its lines miss."
)


@click.command("crashtest", context_settings={"allow_interspersed_args": False})
@click.option(
    "--checker",
    metavar="'COMMAND {}'",
    help="Judges the image at {}: a pool, or with none a folder. Status 0 means consistent.",
)
@crash_options
@explore_option
@click.option("--all", is_flag=True, help="Go on after a failure, and report each bug once.")
@click.option(
    "--assume",
    multiple=True,
    type=click.Choice(["persistent-caches"]),
    help="As for patch. What a patched file records is assumed anyway.",
)
@click.option("--baseline", metavar="FILE", help="Known bugs, which do not fail. It implies --all.")
@click.option("--update", is_flag=True, help="Write this run's bugs to the baseline.")
@click.option("--sarif", metavar="FILE", help="Write a SARIF report.")
@click.option("--junit", metavar="FILE", help="Write a JUnit report.")
@click.option("--html", metavar="FILE", help="Write a page with a picture of each bug.")
@click.option(
    "--time-limit", type=float, metavar="SECONDS", help="Stop then, and report what was found."
)
@click.option("--keep-all", metavar="DIR", help="Keep every image that was tried.")
@click.option(
    "--from", "start_from", metavar="IMAGE", help="Start with this in the pool that --pm names."
)
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(words: tuple[str, ...], checker: str | None, as_json: bool, **options: Any) -> int:
    """Check the pools and files that a power cut could leave.

    COMMAND runs in a private view, so your files are never written. With --script, it is started
    again on each image, and must answer the rest of the script as a clean run does. A --checker
    finds the output up to the crash in the file $BENTO_OUTPUT, and its length in
    $BENTO_OUTPUT_BYTES. For a command that does one thing and exits, use --observe.
    """
    results: list[CrashTestResult] = []
    try:
        with progress("crash states") as update:
            results.append(
                crashtest(words, checker, progress=update, on_interrupt=results.append, **options)
            )
    finally:
        for result in results:
            _print(result, as_json)
    return SUCCESS if results[0].passed else FINDING


def _print(result: CrashTestResult, as_json: bool) -> None:
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print_json(result.to_json())
    else:
        click.echo("\n".join(result_lines(result)))
