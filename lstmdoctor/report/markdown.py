"""Markdown, for a pull request's comment or a CI summary."""

import html
import re
from collections.abc import Iterator, Sequence

from lstmdoctor.report.outcome import Result, families, label_of, outcome_of, tally, unchecked, worst_first
from lstmdoctor.report.text import plain
from lstmdoctor.results import Diagnosis, Finding

# An underscore inside a word means nothing, and names are easier to search for without escapes.
MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")


def to_markdown(results: Sequence[Result], fail_on: str) -> str:
    results = worst_first(results, fail_on)
    lines = ["## lstmdoctor", "", tally(results, fail_on), "", "| File | Result | Summary |", "|---|---|---|"]
    for result in results:
        outcome = outcome_of(result, fail_on)
        shown = outcome if outcome.startswith("passed") else f"**{outcome}**"
        summary = result.headline if isinstance(result, Diagnosis) else result.reason
        lines.append(f"| {escape(result.source)} | {shown} | {escape(summary)} |")
    diagnoses = [result for result in results if isinstance(result, Diagnosis)]
    for diagnosis in diagnoses:
        if diagnosis.findings:
            lines += ["", f"### {escape(diagnosis.source)}", "", escape(diagnosis.description), ""]
            for family in families(diagnosis.findings):
                lines += _family(family)
    lines += _folded("Assumed", [(d, text) for d in diagnoses for text in d.assumptions], len(diagnoses))
    lines += _folded("Not checked", [(d, text) for d in diagnoses for text in unchecked(d)], len(diagnoses))
    return "\n".join(lines)


def escape(text: str) -> str:
    return html.escape(MARKUP.sub(r"\\\g<0>", plain(text)), quote=False)


def _family(family: list[Finding]) -> Iterator[str]:
    for finding in family:
        indent = "  " if finding.caused_by and not family[0].caused_by else ""
        where, message = escape(finding.where), escape(finding.message)
        yield f"{indent}- **{label_of(finding)}** `{finding.rule}` at {where}: {message}"
    advice, *code = family[0].fix.split("\n")
    if advice:
        yield f"  - Fix: {escape(advice)}"
    if code:
        fence = "```" + max(re.findall("`+", "".join(code)), key=len, default="")
        yield from (f"    {line}" for line in (fence, *map(plain, code), fence))


def _folded(title: str, remarks: list[tuple[Diagnosis, str]], total: int) -> list[str]:
    """Each remark once, naming its files unless it holds for all of them."""
    sources: dict[str, list[str]] = {}
    for diagnosis, text in remarks:
        sources.setdefault(text, []).append(diagnosis.source)
    items = [
        "- " + escape(text if len(names) >= total else f"{text} ({', '.join(names)})")
        for text, names in sources.items()
    ]
    return ["", f"<details><summary>{title}</summary>", "", *items, "", "</details>"] if items else []
