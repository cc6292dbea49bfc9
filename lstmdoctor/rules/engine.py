"""Runs the rules and arranges their findings as causes and symptoms."""

import difflib
import importlib
import pkgutil
from collections.abc import Collection, Iterable
from functools import cache

from lstmdoctor import rules
from lstmdoctor.errors import InputError, Unavailable
from lstmdoctor.options import Options
from lstmdoctor.results import SEVERITY_RANK, Finding, Skipped
from lstmdoctor.rules.registry import ANY_CAUSE, DECLARED, Group, Rule
from lstmdoctor.rules.symptoms import symptom_of


@cache
def all_rules() -> dict[str, Rule]:
    for module in pkgutil.iter_modules(rules.__path__):
        importlib.import_module(f"{rules.__name__}.{module.name}")
    return {rule.id: rule for rule, _ in sorted(DECLARED.values(), key=lambda pair: pair[0].depth)}


def find_rule(name: str) -> Rule:
    if name in all_rules():
        return all_rules()[name]
    close = difflib.get_close_matches(name, all_rules(), n=1)
    hint = f"did you mean {close[0]}?" if close else "`lstmdoctor explain` lists them"
    raise InputError(f"there is no rule {name!r}; {hint}")


def validate(options: Options) -> None:
    """Refuses unknown rule and threshold names, which would otherwise change nothing in silence."""
    for name in (*options.select, *options.ignore):
        find_rule(name)
    for name, values in options.thresholds.items():
        known = find_rule(name).thresholds
        for key in values.keys() - known.keys():
            raise InputError(f"{name} has no threshold {key!r}; it has: {', '.join(known) or 'none'}")


def judge(facts: object, groups: Collection[Group], options: Options) -> tuple[list[Finding], list[Skipped]]:
    validate(options)
    findings: list[Finding] = []
    skipped: list[Skipped] = []
    for rule in all_rules().values():
        if rule.group not in groups:
            continue
        if not options.runs(rule.id):
            skipped.append(Skipped(rule.id, "ignored" if rule.id in options.ignore else "not selected"))
            continue
        limits = {name: threshold.value for name, threshold in rule.thresholds.items()}
        limits.update(options.thresholds.get(rule.id, {}))
        try:
            for finding in DECLARED[rule.id][1](facts, limits):
                finding.rule, finding.symptom = rule.id, symptom_of(rule.id)
                findings.append(finding)
        except Unavailable as reason:
            skipped.append(Skipped(rule.id, str(reason)))
    return arrange(findings), skipped


def arrange(findings: Iterable[Finding]) -> list[Finding]:
    """Sets `caused_by`, and lists each root cause before its symptoms, the gravest first and notes last."""
    findings = list(findings)
    causes = {cause for f in findings if f.severity != "note" for cause in all_rules()[f.rule].symptom_of}
    for finding in findings:
        if finding.unsettled and finding.rule in causes:  # its symptom is the harm that was in doubt
            finding.severity, finding.unsettled = "warning", False
    findings.sort(key=lambda f: (-SEVERITY_RANK[f.severity], all_rules()[f.rule].depth))
    faults = list(dict.fromkeys(f.rule for f in findings if f.severity != "note"))

    reversed_causes = {
        name: f.rule for f in findings if f.severity != "note" for name in f.explains if name in faults
    }

    def root(name: str) -> str:
        rule = all_rules()[name]
        if name in reversed_causes or name in reversed_causes.values():
            return reversed_causes.get(name, name)
        # A cause lies deeper than its symptom, so this cannot loop.
        for cause in faults if rule.symptom_of == ANY_CAUSE else rule.symptom_of:
            if cause in faults and all_rules()[cause].depth < rule.depth:
                return root(cause)
        return name

    families: dict[str, list[Finding]] = {}
    for finding in findings:
        cause = root(finding.rule)
        finding.caused_by = cause if cause != finding.rule else None
        families.setdefault(cause, []).append(finding)

    def gravity(cause: str) -> tuple[int, int]:
        return -max(SEVERITY_RANK[f.severity] for f in families[cause]), all_rules()[cause].depth

    return [
        finding
        for cause in sorted(families, key=gravity)
        for finding in sorted(families[cause], key=lambda f: f.caused_by is not None)
    ]
