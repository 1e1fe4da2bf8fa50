from typing import Any

import click

from bento.support.text import printable
from bento.surface.cli.output import SUCCESS, paint, print_json
from bento.surface.cli.sites import (
    describe_record,
    planning_options,
    print_prefetches,
    print_profile,
    print_sites,
    print_undecoded,
    summary,
)
from bento.surface.commands.scan import SCHEMA, ScanResult, scan


@click.command("scan")
@click.argument("binaries", metavar="BINARY...", nargs=-1, required=True)
@planning_options
def command(binaries: tuple[str, ...], as_json: bool, **options: Any) -> int:
    """List every flush and fence, and what patch would do there."""
    results = [scan(binary, **options) for binary in binaries]
    if as_json:
        print_json({"schema": SCHEMA, "binaries": [result.to_json() for result in results]})
    else:
        for result in results:
            _print(result)
    return SUCCESS


def _print(result: ScanResult) -> None:
    print_sites(result.sites)
    print_prefetches(result)
    print_undecoded(result)
    click.echo(f"{paint(printable(str(result.binary)), bold=True)}: {summary(result)}")
    if result.record:
        click.echo(f"  {describe_record(result.record)}")
    print_profile(result)
    for library in result.libraries:
        held = ", ".join(f"{number:,} {kind}" for kind, number in library.flushes.items())
        fact = library.problem or f"{library.path} holds {held}"
        click.echo(printable(f"  needs {library.name}: {fact}"))
