import os
import sys

import click

from bento.judging.findings.missing_flushes import no_flush_advice
from bento.running.events import Outcome, read_trace
from bento.running.launch import Server
from bento.running.tracers import ENGINES
from bento.support.files import write_atomically
from bento.support.text import counted, duration, json_text, printable
from bento.surface.cli.output import FINDING, SUCCESS, warn
from bento.surface.cli.servers import server_options
from bento.surface.commands.trace import TraceResult, trace


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-o", "--output", required=True, metavar="FILE", help="Where to write the trace.")
@click.option(
    "--engine",
    type=click.Choice(list(ENGINES)),
    help="probe (the default) is fast; ptrace is the reference; pin needs PIN_ROOT.",
)
@click.option(
    "--pm",
    multiple=True,
    metavar="GLOB|all",
    help="The mapped files that are PM, or all memory. By default, every shared file mapping.",
)
@click.option("--stores", is_flag=True, help="Record PM stores too.")
@click.option("--loads", is_flag=True, help="Record PM loads and stores too, as bento races does.")
@click.option("--no-aslr", is_flag=True, help="Turn address randomisation off for the command.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e9, min_open=True),
    metavar="SECONDS",
    help="Stop the command after this long.",
)
@click.option("--summary", metavar="FILE", help="Write the result there as JSON.")
@server_options
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
def command(
    output: str,
    engine: str | None,
    pm: tuple[str, ...],
    stores: bool,
    loads: bool,
    no_aslr: bool,
    timeout: float | None,
    summary: str | None,
    server: Server | None,
    words: tuple[str, ...],
) -> None:
    """Record each flush, fence and sync of a run.

    The command keeps its standard streams. The status is 1 if the command fails.
    """
    if summary and os.path.realpath(summary) == os.path.realpath(output):
        raise click.UsageError("--summary and -o name the same file")
    result = trace(
        words,
        output,
        engine=engine,
        pm=pm,
        stores=stores,
        loads=loads,
        no_aslr=no_aslr,
        timeout=timeout,
        server=server,
    )
    for gap in result.gaps:
        warn(gap.message)
    if not result.flushes and not result.keeps_files:
        warn(f"no flush was seen. {no_flush_advice(read_trace(output))}")
    click.echo(printable(_summarise(result)), err=True)
    if summary:
        write_atomically(summary, json_text(result.to_json()) + "\n")
    sys.exit(FINDING if result.status else SUCCESS)


def _summarise(result: TraceResult) -> str:
    seen = [counted(result.flushes, "flush", "flushes"), counted(result.fences, "fence")]
    if "store" in result.counts:
        seen.append(counted(result.counts["store"], "PM store"))
    if "load" in result.counts:
        seen.append(counted(result.counts["load"], "PM load"))
    is_stopped = any(gap.kind == "timeout" for gap in result.gaps)
    ending = "was stopped at the time-out" if is_stopped else Outcome(result.status)
    if result.syncs or result.keeps_files:
        seen.append(counted(result.syncs, "sync"))
    parts = [f"the command {ending}", f"wrote {', '.join(seen)} to {result.path}"]
    if result.syncs:
        time = duration(round(result.sync_seconds * 1e9))
        parts.append(f"the syncs took {time}, and {result.redundant_syncs:,} had nothing to sync")
    if result.unsynced_bytes:
        parts.append(f"{counted(result.unsynced_bytes, 'byte')} unsynced at a reply or at exit")
    return f"bento: {'; '.join(parts)}"
