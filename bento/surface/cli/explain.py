import click

from bento.surface.cli.output import SUCCESS, paint, print_json
from bento.surface.commands.explain import explain


@click.command("explain")
@click.argument("rule", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(rule: str | None, as_json: bool) -> int:
    """Give a rule's condition and argument, or list the rules."""
    explanation = explain(rule)
    if as_json:
        print_json(explanation.to_json())
    elif rule is None:
        for text in explanation.rules:
            click.echo(f"{paint(f'{text.name:<13}', bold=True)} {text.summary}")
        click.echo()
        for name, rules in explanation.rule_sets.items():
            click.echo(f"--rules {name}: {', '.join(rules)}")
        click.echo("\nbento explain RULE gives a rule's condition and argument.")
    else:
        for text in explanation.rules:
            click.echo(f"{paint(text.name, bold=True)}: {text.summary}\n\n{text.argument}\n")
            if text.litmus:
                click.echo("Litmus tests, where [a>b] is a before the rewrite and b after it:")
            for test in text.litmus:
                click.echo(f"  {test['name']}\n    {test['program']}  =>  {test['verdict']}")
    return SUCCESS
