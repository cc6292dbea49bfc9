"""`lstmdoctor explain`."""

import re
import shutil
import textwrap
from typing import Annotated

import typer

from lstmdoctor.rules.registry import Rule
from lstmdoctor.rules.symptoms import SYMPTOMS, Symptom, symptom_of


def explain(
    topic: Annotated[
        list[str] | None, typer.Argument(metavar="[RULE]", help='A rule, or a word such as "nan".')
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print every page as Markdown.")] = False,
) -> None:
    """Print the symptom table, or one rule's page."""
    from lstmdoctor.report.pages import manual
    from lstmdoctor.rules.engine import all_rules, find_rule

    words = " ".join(topic or ()).lower()
    name = re.sub(r"[ _]", "-", words)
    rows = [
        row
        for row in SYMPTOMS
        if re.search(rf"\b{re.escape(words)}", " ".join((*row[:3], *row.rules)).lower())
    ]
    if markdown:
        typer.echo(manual())
    elif name in all_rules() or not rows:
        _print_page(find_rule(name))
    else:
        for row in rows:
            _print_row(row)
        typer.echo("Read a rule's page with: lstmdoctor explain RULE")


def _print(text: str, lead: str = "  ") -> None:
    width = min(shutil.get_terminal_size().columns, 100)
    typer.echo(
        textwrap.fill(
            text, width, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False
        )
    )


def _print_row(row: Symptom) -> None:
    typer.secho(row.symptom, bold=True)
    for label, text in (("Cause", row.cause), ("Remedy", row.remedy), ("Rules", ", ".join(row.rules))):
        _print(text, f"  {label:<8}")
    typer.echo()


def _print_page(rule: Rule) -> None:
    from lstmdoctor.report.pages import sections

    typer.secho(rule.id, bold=True)
    _print(f"{rule.summary}. Symptom: {symptom_of(rule.id)}.")
    for heading, text in sections(rule).items():
        typer.secho(f"\n{heading}", bold=True)
        _print(text)
    if rule.thresholds:
        typer.secho("\nThresholds", bold=True)
    for name, (value, reason) in rule.thresholds.items():
        _print(f"{name} = {value:g}. {reason}")
