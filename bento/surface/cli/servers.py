"""The options that make a command's workload a server and its client."""

import functools
import signal
from collections.abc import Callable
from typing import Any

import click

from bento.running.launch import Server


def server_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """The command gets one argument, `server`."""

    @functools.wraps(command)
    def with_server(
        client: str | None, ready: str | None, stop_signal: str | None, **others: Any
    ) -> Any:
        if client is None and (ready or stop_signal):
            raise click.UsageError("--ready and --stop-signal need --client")
        if client is not None and not client.strip():
            raise click.UsageError("--client is empty: give the command that talks to the server")
        number = _signal_named(stop_signal or "TERM")
        return command(server=None if client is None else Server(client, ready, number), **others)

    options = [
        click.option(
            "--client",
            metavar="'COMMAND'",
            help="The program is a server: run this against it, then stop it.",
        ),
        click.option(
            "--ready",
            metavar="'COMMAND'",
            help="Retried until its status is 0. By default, wait for a listening socket.",
        ),
        click.option(
            "--stop-signal", metavar="NAME", help="What stops the server.  [default: TERM]"
        ),
    ]
    decorated: Callable[..., Any] = with_server
    for option in reversed(options):
        decorated = option(decorated)
    return decorated


def _signal_named(name: str) -> int:
    try:
        return (
            signal.Signals(int(name))
            if name.isdigit()
            else signal.Signals["SIG" + name.upper().removeprefix("SIG")]
        )
    except (KeyError, ValueError):
        raise click.UsageError(f"--stop-signal: there is no signal {name}") from None
