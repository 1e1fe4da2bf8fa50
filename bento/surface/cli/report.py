from pathlib import Path

import click

from bento.surface.cli.output import paint, warn
from bento.surface.commands.report import DEFAULT_TOP, FORMATS, report


@click.command("report")
@click.argument("trace")
@click.option(
    "--format",
    type=click.Choice(FORMATS),
    help="The default is text, or what the suffix of --output names.",
)
@click.option("--json", "as_json", is_flag=True, help="Short for --format json.")
@click.option("--against", metavar="TRACE", help="An earlier trace, for before and after.")
@click.option("-o", "--output", metavar="FILE", help="Write here instead of to standard output.")
@click.option(
    "--top",
    type=click.IntRange(min=0),
    default=DEFAULT_TOP,
    show_default=True,
    help="How many sites and findings the text lists; 0 for all.",
)
@click.option("--config", metavar="FILE", help="Default: the nearest bento.toml or [tool.bento].")
def command(
    config: str | None,
    trace: str,
    format: str | None,
    as_json: bool,
    against: str | None,
    output: str | None,
    top: int,
) -> None:
    """Show where a trace's flushes and fences go, and which are wasted."""
    if as_json and format not in (None, "json"):
        raise click.UsageError(f"--json contradicts --format {format}")
    suffix = Path(output or "").suffix[1:].lower()
    format = format or ("json" if as_json else suffix if suffix in FORMATS else "text")
    result = report(trace, against, config=config)
    for warning in result.warnings:
        warn(warning)
    if output in (None, "-"):
        for piece in result.stream(format, top, lambda text: paint(text, bold=True)):
            click.echo(piece, nl=False)
    else:
        result.write(output, format, top)
