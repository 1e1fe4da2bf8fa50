"""What all commands share: statuses, JSON, colour and progress."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import click

from bento.support.text import json_text, printable

SUCCESS, FINDING, BAD_INPUT = 0, 1, 2


def paint(text: str, colour: str | None = None, *, bold: bool = False) -> str:
    """Style `text`. `click.echo` strips the style again unless it writes to a terminal."""
    if os.environ.get("NO_COLOR"):
        return text
    return click.style(text, fg=colour, bold=bold or None)


def warn(message: str) -> None:
    click.echo(f"{paint('warning:', 'yellow')} {printable(message)}", err=True)


def print_json(document: Mapping[str, object]) -> None:
    click.echo(json_text(document))


@contextmanager
def progress(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `update(done, total)`, which draws a bar only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
