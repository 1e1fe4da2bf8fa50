"""`bento crashtest`."""

from typing import Any

import click

from bento.surface.cli.crashes import crash_options, result_lines
from bento.surface.cli.output import FINDING, SUCCESS, print_json, progress, warn
from bento.surface.commands.crashtest import crashtest


@click.command("crashtest", context_settings={"allow_interspersed_args": False})
@click.option(
    "--checker",
    required=True,
    metavar="'COMMAND {}'",
    help="Judges the image at {}. Status 0 means consistent.",
)
@crash_options
@click.option("--keep-all", metavar="DIR", help="Keep every image that was tried.")
@click.option(
    "--from", "start_from", metavar="IMAGE", help="Start with this in the pool that --pm names."
)
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
def command(words: tuple[str, ...], checker: str, as_json: bool, **options: Any) -> int:
    """Check the pool images that a power cut could leave.

    COMMAND runs once, and its pools are then put back as they were. The checker finds what COMMAND
    had written to standard output at the crash in the file $BENTO_OUTPUT, and its length in
    $BENTO_OUTPUT_BYTES.
    """
    with progress("crash states") as update:
        result = crashtest(words, checker, progress=update, **options)
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print_json(result.to_json())
    else:
        click.echo("\n".join(result_lines(result)))
    return SUCCESS if result.passed else FINDING
