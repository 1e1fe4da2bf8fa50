"""`python -m bench SUITE`: runs a module of bench/suites and reports its ratios."""

import dataclasses
import json
import pkgutil
import signal
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from bench import suites
from bench.harness import BUILD, Settings, print_table
from bench.harness.machine import describe
from bench.harness.suite import default_pool_folder
from bento import BentoError, __version__
from bento.support.files import write_atomically
from bento.support.text import printable
from bento.surface.cli.output import BAD_INPUT

SCHEMA = 1

_COMMON_OPTIONS = [
    click.Option(["--quick"], is_flag=True, help="Take under a minute, with more noise."),
    click.Option(
        ["--json", "json_file"],
        type=click.Path(dir_okay=False, path_type=Path),
        help="Write the results here.",
    ),
    click.Option(
        ["--pool"],
        type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
        help="Keep pools in this folder, such as a DAX mount.",
    ),
    click.Option(
        ["--charts"],
        type=click.Path(file_okay=False, path_type=Path),
        default=BUILD / "charts",
        help="Write charts here, not in build/charts.",
    ),
]


def _plain(value: Any) -> object:
    return str(value) if isinstance(value, Path) else dataclasses.asdict(value)


def _command(name: str, suite: ModuleType) -> click.Command:
    def run(
        quick: bool, json_file: Path | None, pool: Path | None, charts: Path, **options: Any
    ) -> None:
        if json_file and not json_file.parent.is_dir():
            raise BentoError(f"cannot write {json_file}: there is no folder {json_file.parent}")
        folder = (pool or default_pool_folder(getattr(suite, "NEEDS_DISK", False))).resolve()
        machine = describe(folder)
        print(f"{name}: {machine}", flush=True)
        with tempfile.TemporaryDirectory(prefix="bento-bench-", dir=folder) as scratch:
            result = suite.run(Settings(quick, Path(scratch), charts, options))
        rows = [(ratio, f"{value:,.3f}") for ratio, value in result.ratios.items()]
        print_table("Ratios", ["name", "value"], rows)
        if json_file:
            document = {
                "schema": SCHEMA,
                "suite": name,
                "bento": __version__,
                "quick": quick,
                "machine": machine,
                "ratios": result.ratios,
                **result.details,
            }
            write_atomically(json_file, json.dumps(document, indent=2, default=_plain) + "\n")

    options = [*_COMMON_OPTIONS, *getattr(suite, "OPTIONS", [])]
    return click.Command(name, callback=run, params=options, help=suite.__doc__)


class _Suites(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(suites.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        names = self.list_commands(ctx)
        if cmd_name not in names:
            raise BentoError(f"there is no suite {cmd_name}: choose from {', '.join(names)}")
        return _command(cmd_name, import_module(f"bench.suites.{cmd_name}"))


def main() -> None:
    # Leaving by an exception removes the pools, which may be large and in memory.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _Suites(help="Run a benchmark suite.", subcommand_metavar="SUITE [OPTIONS]")()
    except (BentoError, OSError) as error:
        print(f"bench: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)


if __name__ == "__main__":
    main()
