"""What passes and what fails, shared by the exit status and every CI format."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from lstmdoctor.results import SEVERITY_RANK, Diagnosis, Finding, Unexamined

Result = Diagnosis | Unexamined
Outcome = Literal["failed", "could not be examined", "passed", "passed over"]
OUTCOMES: tuple[Outcome, ...] = ("failed", "could not be examined", "passed", "passed over")


def failing(findings: Iterable[Finding], fail_on: str) -> list[Finding]:
    if fail_on == "never":
        return []
    return [f for f in findings if not f.known and SEVERITY_RANK[f.severity] >= SEVERITY_RANK[fail_on]]


def outcome_of(result: Result, fail_on: str) -> Outcome:
    if isinstance(result, Unexamined):
        return "passed over" if result.passed_over else "could not be examined"
    return "failed" if failing(result.findings, fail_on) else "passed"


def worst_first(results: Sequence[Result], fail_on: str) -> list[Result]:
    return sorted(results, key=lambda result: OUTCOMES.index(outcome_of(result, fail_on)))


def tally(results: Sequence[Result], fail_on: str) -> str:
    """Such as "20 files: 1 failed, 19 passed"."""
    counts = Counter(outcome_of(result, fail_on) for result in results)
    parts = ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES if counts[outcome])
    return f"{len(results)} file{'' if len(results) == 1 else 's'}: {parts}"


def families(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Each root cause's findings, followed by those of its symptoms."""
    grouped: dict[str, list[Finding]] = {}
    for finding in findings:
        grouped.setdefault(finding.caused_by or finding.rule, []).append(finding)
    return list(grouped.values())


def label_of(finding: Finding) -> str:
    return f"known {finding.severity}" if finding.known else finding.severity


def describe(family: Sequence[Finding]) -> list[str]:
    """One cause with its symptoms and its fix, as lines of plain text."""
    lines = [f"{'  ' * bool(f.caused_by)}{label_of(f)} {f.rule} at {f.where}: {f.message}" for f in family]
    return lines + (f"Fix: {family[0].fix}".split("\n") if family[0].fix else [])


def skipped_by_reason(diagnosis: Diagnosis) -> dict[str, list[str]]:
    by_reason: dict[str, list[str]] = {}
    for skipped in diagnosis.skipped:
        by_reason.setdefault(skipped.reason, []).append(skipped.rule)
    return by_reason


def unchecked(diagnosis: Diagnosis) -> list[str]:
    """The skipped rules, one line for each reason."""
    return [f"{', '.join(rules)}: {reason}" for reason, rules in skipped_by_reason(diagnosis).items()]
