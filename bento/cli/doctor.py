import click

from bento.cli.output import SUCCESS, paint, print_json
from bento.commands.doctor import doctor
from bento.support.text import printable

_USES = {
    "llvm-symbolizer": "source lines",
    "e9patch": "--backend e9patch",
    "pin": "--engine pin",
}


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(as_json: bool) -> int:
    """Report the CPU's flush instructions and the optional tools found."""
    diagnosis = doctor()
    if as_json:
        print_json(diagnosis.to_json())
        return SUCCESS
    click.echo(f"bento {diagnosis.version} on {diagnosis.cpu} (--cpu host is {diagnosis.profile})")
    for name, is_there in diagnosis.instructions.items():
        click.echo(f"  {name:<16} {paint('yes', 'green') if is_there else paint('no', 'red')}")
    if not diagnosis.instructions["clwb"]:
        click.echo("  This CPU lacks clwb: bento can patch here, but the output will not run here.")
    click.echo("Optional tools")
    for name, path in diagnosis.tools.items():
        click.echo(printable(f"  {name:<16} {path or f'not found; needed for {_USES[name]}'}"))
    return SUCCESS
