"""The options and the output that `scan` and `patch` share."""

from collections.abc import Callable
from typing import TypeVar

import click

from bento.binary.elf import Record
from bento.rewriting.rewriter.results import SiteList, SiteReport
from bento.rewriting.rules.cpu import CPU_NAMES
from bento.support.assumptions import (
    Assumption,
    names_of,
)
from bento.support.names import short_name
from bento.support.text import counted, duration, printable
from bento.surface.cli.output import paint

_Command = TypeVar("_Command", bound=Callable[..., int])
_COLOURS = {"rewritten": "green", "removed": "green", "skipped": "yellow"}
_BUSIEST_SHOWN = 10
_GLOB = "a symbol, mangled or not, or an address. Repeatable."


def planning_options(command: _Command) -> _Command:
    options = [
        click.option(
            "--rules", default="safe", metavar="safe|overlap|paper|FILE", help="The rule set."
        ),
        click.option("--only", multiple=True, metavar="GLOB", help=f"Edit only these: {_GLOB}"),
        click.option("--skip", multiple=True, metavar="GLOB", help=f"Leave these alone: {_GLOB}"),
        click.option(
            "--assume",
            multiple=True,
            type=click.Choice(names_of(set(Assumption))),
            help="Something that you know and a binary cannot prove. Repeatable.",
        ),
        click.option("--force", is_flag=True, help="Assume one thread even if it can start more."),
        click.option(
            "--cpu",
            type=click.Choice(CPU_NAMES),
            help="The processor to be fast on. The default is any, or intel with e9patch.",
        ),
        click.option("--profile", metavar="TRACE", help="Say what each rule gains on this run."),
        click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def print_sites(sites: list[SiteReport]) -> None:
    function = None
    for site in sites:
        if site.function != function:
            function = site.function
            click.echo(paint(printable(short_name(function)), bold=True))
        where = f" [{printable(site.file)}:{site.line}]" if site.file else ""
        click.echo(
            f"  {site.address:#8x}  {site.kind:<10}  {_verdict(site.action, site.reason)}{where}"
        )
        for copy in site.copies:
            place = f"inlined at {copy.call:#x} in {printable(short_name(copy.caller))}"
            click.echo(f"{'':24}{place}: {_verdict(copy.action, copy.reason)}")


def _verdict(action: str, reason: str) -> str:
    return f"{paint(action, _COLOURS.get(action))}: {printable(reason)}"


def print_prefetches(result: SiteList) -> None:
    for store in result.prefetches:
        where = f"the store at {store.address:#x}, in {printable(short_name(store.function))}"
        click.echo(f"{paint('prefetched', 'green')}: {where}")


def print_undecoded(result: SiteList) -> None:
    for start, end, reason in result.undecoded:
        click.echo(f"{paint('not decoded', 'yellow')}: {start:#x}-{end:#x}: {reason}")


def summary(result: SiteList) -> str:
    counts = ", ".join(f"{number:,} {action}" for action, number in result.counts.items())
    text = f"{counted(len(result.sites), 'site')}: {counts}"
    if not result.sites:
        text = "no flush or fence was found"
    calls = {copy.call for site in result.sites for copy in site.copies}
    if calls:
        text += f"; {counted(len(calls), 'helper call')} inlined"
    if changed := sum(call.action in ("rewritten", "removed") for call in result.calls):
        text += f"; {counted(changed, 'library call')} changed"
    if result.prefetches:
        text += f"; {counted(len(result.prefetches), 'store')} prefetched"
    if result.undecoded:
        text += f"; {counted(len(result.undecoded), 'range')} not decoded"
    if result.only_prefetches:
        text += "; the plan has only prefetches, whose gain is on Intel processors"
    return text


def describe_record(record: Record) -> str:
    assumed = "".join(f", assuming {name}" for name in record.assume)
    return printable(
        f"already patched by bento {record.version} with rules {record.rules}{assumed}"
    )


def print_profile(result: SiteList) -> None:
    if (profile := result.profile) is None:
        return
    ran, saved = profile["ran"], profile["saved_ns"]
    click.echo(f"  in the profile, {len(ran):,} of {profile['rewritten']:,} rewritten sites ran")
    functions = {site.address: site.function for site in result.sites} | {
        c.address: c.function for c in result.calls
    }
    for each in sorted(ran, key=lambda each: -each["executed"])[:_BUSIEST_SHOWN]:
        click.echo(
            printable(
                f"    {each['executed']:12,} times  {each['address']:#x} in "
                f"{short_name(functions[each['address']])}"
            )
        )
    for rule, nanoseconds in saved.items():
        click.echo(f"  {rule} saves about {duration(nanoseconds)}")
    if not saved:
        click.echo("  Patching this file gains nothing on this run, under the assumptions given.")
    if best := profile["best_assumption"]:
        click.echo(
            f"  --assume {best} would gain most, if it holds: about "
            f"{duration(profile['assumptions_ns'][best])} more"
        )
