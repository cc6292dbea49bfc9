"""The verdict, findings and caveats in a terminal."""

import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from lstmdoctor.report import layer_tables
from lstmdoctor.report.outcome import families, label_of, skipped_by_reason
from lstmdoctor.report.text import plain
from lstmdoctor.results import Diagnosis, Finding

_VERDICT_STYLES = {"sick": "bold red", "healthy": "bold green", "inconclusive": "bold yellow"}
_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "cyan"}
_INDENT = 9
_WIDEST = 110  # longer lines are hard to read
_LISTED = 4  # findings of one rule, or skipped rules of one reason


def print_report(diagnosis: Diagnosis, console: Console) -> None:
    """The full report: with data, each layer's gates; without, its weights."""
    _print_heading(diagnosis, console, gap=True)
    print_findings(diagnosis.findings, console)
    traced = [layer for layer in diagnosis.layers if layer.gates]
    for layer in traced:
        console.print()
        layer_tables.print_gates(layer, console)
    if traced:
        layer_tables.print_heatmap(diagnosis, console)
    else:
        layer_tables.print_weights(diagnosis, console)
    console.print()
    if traced and diagnosis.effective_context:
        steps = diagnosis.effective_context
        longest = max(len(layer.hidden_norm) for layer in traced if layer.hidden_norm is not None)
        used = "the whole sequence" if steps >= longest else f"the last {steps:,} of {longest:,} steps"
        wrapped(console, f"Effective context: {used}.")
    print_caveats(diagnosis, console)


def print_brief(diagnosis: Diagnosis, console: Console) -> None:
    """A few lines: the verdict, and each fault with its fix."""
    _print_heading(diagnosis, console, gap=False)
    print_findings(
        [finding for finding in diagnosis.findings if finding.severity != "note"], console, gap=False
    )


def print_findings(findings: Sequence[Finding], console: Console, gap: bool = True) -> None:
    for family in families(findings):
        cause = family[0]
        if gap:
            console.print()
        label = Text.assemble(
            (f"{label_of(cause):<{_INDENT - 1}} ", _SEVERITY_STYLES[cause.severity]),
            (cause.rule, "bold"),
            "  ",
        )
        wrapped(console, _statement(cause), label, _INDENT)
        branches = _branches(family)
        for index, (rule, text) in enumerate(branches):
            last = index == len(branches) - 1
            lead = Text.assemble(
                " " * _INDENT, ("└ " if last else "├ ", "dim"), (f"{rule}  " if rule else "", "bold")
            )
            wrapped(console, text, lead, " " * _INDENT + ("  " if last else "│ "))
        if cause.known and not gap:  # a passing CI step need not repeat the fix on every run
            continue
        advice, *code = cause.fix.split("\n")
        advice += " No retraining is needed." * (cause.retrain is False and "retrain" not in advice.lower())
        if advice:
            wrapped(console, advice, Text.assemble(" " * _INDENT, ("Fix: ", "green")), _INDENT)
        for line in code:  # unwrapped, so that it can be copied
            console.print(Text(" " * (_INDENT + 2) + plain(line), "cyan"), soft_wrap=True)
        if cause.symptom and gap and cause.severity != "note":
            wrapped(
                console,
                f"Typical sign: {cause.symptom}.",
                " " * _INDENT,
                _INDENT,
                "dim",
            )


def print_caveats(diagnosis: Diagnosis, console: Console) -> None:
    if diagnosis.assumptions:
        console.print("Assumed:", style="bold")
    for assumption in diagnosis.assumptions:
        wrapped(console, assumption, "  - ", 4)
    by_reason = skipped_by_reason(diagnosis)
    if by_reason:
        console.print("Not checked:", style="bold")
    for reason, rules in by_reason.items():
        more = f", +{len(rules) - _LISTED}" * (len(rules) > _LISTED + 1)
        wrapped(console, f"{', '.join(rules[:_LISTED] if more else rules)}{more}: {reason}", "  - ", 4)


def wrapped(
    console: Console, text: str, lead: Text | str = "", indent: int | str = 0, style: str = ""
) -> None:
    """Prints `text` after `lead`, and goes on under `indent`. Flags and names are never split."""
    margin = " " * indent if isinstance(indent, int) else indent
    lines = textwrap.wrap(
        plain(text),
        min(console.width, _WIDEST),
        initial_indent=" " * len(lead),
        subsequent_indent=margin,
        break_long_words=False,
        break_on_hyphens=False,
    ) or [""]
    console.print(Text.assemble(lead, ("\n".join(lines)[len(lead) :], style)), soft_wrap=True)


def _print_heading(diagnosis: Diagnosis, console: Console, gap: bool) -> None:
    wrapped(console, diagnosis.description, Text.assemble((plain(diagnosis.source), "bold"), " · "), 2)
    if gap:
        console.print()
    wrapped(console, diagnosis.headline, style=_VERDICT_STYLES[diagnosis.verdict])


def _statement(finding: Finding) -> str:
    self_evident = finding.where in ("input", "targets", "model", "run")
    return finding.message if self_evident else f"{finding.where}: {finding.message}"


def _branches(family: list[Finding]) -> list[tuple[str, str]]:
    """The lines under a root cause: the same rule elsewhere, then its symptoms."""
    by_rule: dict[str, list[Finding]] = {}
    for finding in family[1:]:
        by_rule.setdefault(finding.rule, []).append(finding)
    branches = []
    for rule, findings in by_rule.items():
        name = rule if rule != family[0].rule else ""
        branches += [(name, _statement(finding)) for finding in findings[:_LISTED]]
        if rest := findings[_LISTED:]:
            branches.append((name, f"also in {', '.join(finding.where for finding in rest)}"))
    return branches
