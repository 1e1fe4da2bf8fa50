from contextlib import nullcontext

import click

from bento.rewriting.device.measurement import Measurement, measurement_path
from bento.rewriting.device.payoffs import REWRITES
from bento.support.text import printable
from bento.surface.cli.output import SUCCESS, paint, print_json, progress, warn
from bento.surface.commands.doctor import Diagnosis, doctor

_USES = {
    "llvm-symbolizer": "source lines",
    "e9patch": "--backend e9patch",
    "pin": "--engine pin",
}
_COLOURS = {"pays": "green", "loses": "red", "mixed": "yellow"}


@click.command("doctor")
@click.option("--measure", is_flag=True, help="Time each rewrite here, for --cpu host to use.")
@click.option("--pool", metavar="DIR", help="Measure this folder's memory, such as a DAX mount.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(measure: bool, pool: str | None, as_json: bool) -> int:
    """Report the CPU's flush instructions and the optional tools found."""
    with progress("measuring") if measure else nullcontext(lambda done, total: None) as update:
        diagnosis = doctor(measure, pool, on_progress=update)
    for warning in diagnosis.warnings:
        warn(warning)
    if as_json:
        print_json(diagnosis.to_json())
        return SUCCESS
    click.echo(f"bento {diagnosis.version} on {diagnosis.cpu} (--cpu host is {diagnosis.profile})")
    for name, is_there in diagnosis.instructions.items():
        click.echo(f"  {name:<16} {paint('yes', 'green') if is_there else paint('no', 'red')}")
    if not diagnosis.instructions["clwb"]:
        click.echo("  This CPU lacks clwb: a patched file runs its original code here.")
    click.echo(printable(f"Persistence domain: {_domain(diagnosis)}"))
    click.echo(f"Private view: {_guard(diagnosis.landlock)}")
    click.echo("Optional tools")
    for name, path in diagnosis.tools.items():
        click.echo(printable(f"  {name:<16} {path or f'not found; needed for {_USES[name]}'}"))
    click.echo(printable(f"pmruntime's sources: {diagnosis.pmruntime}"))
    if diagnosis.measurement:
        _print_measurement(diagnosis.measurement)
    else:
        click.echo("`bento doctor --measure` says which rules pay on this machine.")
    return SUCCESS


def _print_measurement(measurement: Measurement) -> None:
    click.echo(printable(f"Speed-ups measured on {measurement.pool or 'DRAM'}"))
    click.echo(f"  {'rule':<16} {'rewrite':<36} {'hot':>6} {'cold':>6}")
    for name, payoff in measurement.rewrites.items():
        rewrite, verdict = REWRITES[name], paint(payoff.verdict, _COLOURS.get(payoff.verdict))
        figures = f"{payoff.hot.median:5.2f}x {payoff.cold.median:5.2f}x"
        click.echo(f"  {rewrite.rule:<16} {rewrite.description:<36} {figures}  {verdict}")
    if not measurement.rewrites:
        click.echo("  Every rewrite needs clwb, so none could be timed.")
    click.echo(printable(f"Stored in {measurement_path()}, for --cpu host."))


def _guard(landlock: int) -> str:
    """The versions are those of analysis/view/confine.c."""
    if landlock < 2:
        return "this kernel has no usable Landlock, so only bento's own checks guard your files"
    but = ", except against truncation, which takes Linux 6.2" if landlock == 2 else ""
    return f"the kernel guards your files with Landlock{but}"


def _domain(diagnosis: Diagnosis) -> str:
    regions = diagnosis.persistence_domains
    if not diagnosis.shows_devices:
        return (
            "the host's devices cannot be seen; --assume persistent-caches runs the safe code here"
        )
    if not regions:
        return "the kernel knows no PM region, so --assume persistent-caches rests on your word"
    listed = ", ".join(f"{name} is {domain}" for name, domain in regions.items())
    holds = set(regions.values()) == {"cpu_cache"}
    return f"{listed}; --assume persistent-caches {'holds' if holds else 'runs the safe code'} here"
