"""The `bento` command: finds the subcommand, and turns errors into one line and a status."""

import gc
import os
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FrameType
from typing import NoReturn

import click

from bento.support.errors import BentoError
from bento.support.memory import collector_paused
from bento.support.text import printable
from bento.support.version import __version__
from bento.surface.cli.output import BAD_INPUT

# Each is the `command` of the module bento.surface.cli.NAME, imported only when it is asked for.
COMMANDS = [
    "scan",
    "patch",
    "tune",
    "report",
    "verify",
    "check",
    "explain",
    "trace",
    "doctor",
    "crashtest",
    "races",
    "repair",
    "minimize",
    "window",
]
_BLAS_THREADS = "OPENBLAS_NUM_THREADS"
# With less, numpy ends the process as it loads, with the status of a finding.
_LEAST_ADDRESS_SPACE = 160 << 20
_ENDING_SIGNALS = [
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGXCPU,
]


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """numpy would reserve memory for a thread on each core, which `ulimit -v` may not allow."""
    is_ours = _BLAS_THREADS not in os.environ
    os.environ.setdefault(_BLAS_THREADS, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_BLAS_THREADS]


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        with collector_paused(), _one_blas_thread():
            command: click.Command = import_module(f"bento.surface.cli.{cmd_name}").command
            gc.freeze()
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="bento")
def cli() -> None:
    """Rewrite x86-64 binaries so that they persist faster, with no lost guarantee.

    The status is 0 for success, 1 for a finding, and 2 for bad usage or input.
    """


def _terminate(number: int, _frame: FrameType | None) -> NoReturn:
    # An exception, unlike the default action, lets temporary files and children be cleaned up.
    # A closing terminal sends a second signal, which must not cut that short.
    for each in _ENDING_SIGNALS:
        signal.signal(each, lambda *_: None)
    sys.exit(128 + number)


def _fail(message: str) -> NoReturn:
    click.echo(f"bento: {printable(message)}", err=True)
    sys.exit(BAD_INPUT)


def main() -> None:
    for number in _ENDING_SIGNALS:
        if number == signal.SIGTERM or signal.getsignal(number) == signal.SIG_DFL:  # as nohup asks
            signal.signal(number, _terminate)
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    try:
        if 0 <= limit < _LEAST_ADDRESS_SPACE:
            raise MemoryError
        sys.exit(cli.main(prog_name="bento", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(BAD_INPUT)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    except BentoError as error:
        _fail(str(error))
    except MemoryError:
        _fail("out of memory" + f": ulimit -v allows only {limit >> 20} MiB" * (limit >= 0))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    finally:
        gc.freeze()  # Python would otherwise free every graph, object by object, before it exits.
