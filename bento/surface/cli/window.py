import os
import signal

import click

from bento.surface.cli.output import warn
from bento.surface.commands.window import SaveWindow


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--size",
    required=True,
    metavar="BYTES",
    help="The most that may be unsaved, such as 64M: what the disk writes on backup power.",
)
@click.option(
    "--files",
    required=True,
    multiple=True,
    metavar="GLOB",
    help="The log files and mapped pools that get the window. May be repeated.",
)
@click.option(
    "--print-env",
    is_flag=True,
    help="Run nothing, and print the lines for a systemd unit.",
)
@click.argument("words", nargs=-1, metavar="-- COMMAND...")
def command(size: str, files: tuple[str, ...], print_env: bool, words: tuple[str, ...]) -> None:
    """Run a program whose syncs return at once, and are saved on a power-fail notice.

    The notice is SIGPWR. bento becomes the command, which keeps its process ID, streams and status.
    """
    settings = SaveWindow.parse(size, files)
    if print_env:
        if words:
            settings.prepare(words)
        click.echo("\n".join(settings.unit_lines()))
        if warning := settings.unit_warning():
            warn(warning)
        return
    program, environment = settings.prepare(words)
    click.echo(
        f"bento: a power cut with no notice loses up to {settings.size:,} bytes of acknowledged "
        "writes, in no order, so it can also corrupt a database. "
        f"To give notice, send SIGPWR to process {os.getpid()}.",
        err=True,
    )
    # Python ignores these two, and exec would pass that on.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execve(program, words, environment)
