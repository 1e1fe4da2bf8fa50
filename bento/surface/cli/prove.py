"""Prints the result of `bento verify --static`."""

import click

from bento.judging.proof import FunctionProof, Proof
from bento.support.names import short_name
from bento.support.text import counted, printable
from bento.surface.cli.output import paint, print_json

_SHOWN = 10
_STEPS_SHOWN = 12


def show(proof: Proof, as_json: bool) -> int:
    """Print `proof`, and return the command's status."""
    if as_json:
        print_json(proof.to_json())
    else:
        _print(proof)
    if proof.cause:
        click.echo(f"bento: inconclusive: {printable(proof.cause)}", err=True)
    return proof.status


def _print(proof: Proof) -> None:
    failure = paint("not proved:", "red", bold=True)
    for fault in proof.faults[:_SHOWN]:
        click.echo(f"{failure} {printable(fault)}\n")
    for function in proof.unproved[:_SHOWN]:
        click.echo(f"{failure} {printable(short_name(function.name))}, at {function.start:#x}")
        _print_failure(function)
    hidden = len(proof.faults[_SHOWN:]) + len(proof.unproved[_SHOWN:])
    if hidden:
        click.echo(f"... and {hidden:,} more; see --json.\n")
    for function in proof.functions:
        if function.asserted:
            click.echo(f"{paint('asserted:', 'yellow')} {printable(short_name(function.name))}")
    changed = counted(len(proof.functions), "changed function")
    if proof.passed:
        click.echo(
            f"{paint('proved:', 'green', bold=True)} the same results and every guarantee, "
            f"on all paths of {changed}"
        )
    elif proof.functions:
        click.echo(f"{sum(f.proved for f in proof.functions):,} of {changed} proved")
    for label, names in (("assuming", proof.assume), ("trusting", proof.trusted)):
        if names and proof.functions:
            click.echo(f"  {label} {printable(', '.join(names))}")


def _print_failure(function: FunctionProof) -> None:
    click.echo(f"  at risk: {function.risk}\n  {printable(function.message or '')}")
    if function.path:
        click.echo(f"  {'original':>10} {'patched':>10}")
    if len(function.path) > _STEPS_SHOWN:
        click.echo(f"  {'':21}  ... {counted(len(function.path) - _STEPS_SHOWN, 'earlier step')}")
    for step in function.path[-_STEPS_SHOWN:]:
        click.echo(f"  {step.original:#10x} {step.patched:#10x}  {step.text}")
    click.echo()
