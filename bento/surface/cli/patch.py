import gc
from typing import Any

import click

from bento.rewriting.plan.selection import NOT_NAMED, SKIPPED
from bento.rewriting.redirect import PRIMITIVES
from bento.rewriting.rewriter.listing import Change
from bento.rewriting.rewriter.results import PatchResult
from bento.rewriting.rules.catalogue import PASS_NAMES
from bento.support.names import short_name
from bento.support.text import printable
from bento.surface.cli.output import SUCCESS, paint, print_json, progress, warn
from bento.surface.cli.sites import (
    describe_record,
    planning_options,
    print_profile,
    print_sites,
    print_undecoded,
    summary,
)
from bento.surface.commands.patch import BACKENDS, patch


@click.command("patch")
@click.argument("binary")
@click.option("-o", "--output", metavar="OUT", help="Where to write.  [default: BINARY.bento]")
@click.option("--backend", default="native", show_default=True, type=click.Choice(BACKENDS))
@click.option("--emit-e9", metavar="FILE", help="Save the messages that e9patch was sent.")
@click.option("--dry-run", is_flag=True, help="Say what would change, and write nothing.")
@click.option("--diff", is_flag=True, help="Show each change as before and after listings.")
@click.option(
    "--redirect",
    metavar="SYMBOL=PRIMITIVE",
    multiple=True,
    help=f"Assert that a helper means one of {', '.join(PRIMITIVES)}, and use pmruntime's.",
)
@click.option(
    "--dump-after",
    metavar="PASS",
    help=f"Show each function as this pass leaves it: {', '.join(PASS_NAMES)}.",
)
@click.option(
    "--with-libraries", is_flag=True, help="Write a folder, OUT, with each library that gains too."
)
@planning_options
def command(binary: str, output: str | None, as_json: bool, **options: Any) -> int:
    """Write a drop-in replacement for BINARY that persists faster."""
    gc.disable()  # All that it builds is needed until the process ends.
    with progress("planning and proving") as update:
        result = patch(binary, output, progress=update, **options)
    for warning in result.warnings:
        warn(warning)
    if as_json:
        print_json(result.to_json())
        return SUCCESS
    for change in result.dumps + result.changes:
        _print_change(change)
    skipped = [site for site in result.sites if site.action == "skipped"]
    print_sites([site for site in skipped if site.reason not in (SKIPPED, NOT_NAMED)])
    print_undecoded(result)
    for redirect in result.redirects:
        click.echo(
            printable("redirected {symbol} at {address:#x} to {primitive}".format(**redirect))
        )
    for each in [*result.libraries, result]:
        click.echo(f"{printable(str(each.binary))}: {summary(each)}")
        print_profile(each)
        click.echo(printable(_conclusion(each, options["with_libraries"])))
    return SUCCESS


def _print_change(change: Change) -> None:
    click.echo(paint(printable(short_name(change.function)), bold=True))
    for title, sign, colour, lines in (
        ("before", "-", "red", change.before),
        ("after", "+", "green", change.after),
    ):
        click.echo(f"  {title}:")
        for address, text in lines:
            click.echo(paint(f"  {sign} {address:#8x}  {text}", colour))
    click.echo()


def _conclusion(result: PatchResult, with_libraries: bool) -> str:
    if result.libraries and not result.is_changed and result.output:
        return f"wrote {result.output}, which loads the libraries beside it"
    if not result.is_changed:
        why = describe_record(result.record) if result.record else "nothing to do"
        done = f"wrote an identical copy to {result.output}" if result.output else "wrote nothing"
        hint = (
            ""
            if result.sites or with_libraries
            else (
                " (bento scan names the libraries that hold flushes, and --with-libraries "
                "patches them)"
            )
        )
        return f"{why}: {done}{hint}"
    facts = [f"rules {result.request.rule_set.name}"]
    facts += [f"assumes {name}" for name in sorted(result.request.settings.assumptions)]
    facts += ["proved"] * result.is_proved
    facts += [f"needs a CPU with {feature}" for feature in result.requires]
    done = f"wrote {result.output}" if result.output else "dry run: wrote nothing"
    return f"{done} ({', '.join(facts)})"
