"""Diagnoses a case by one way in, and compares the report with the case's label."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.accuracy import sight
from benchmarks.accuracy.zoo import Case
from lstmdoctor.errors import InputError
from lstmdoctor.options import Options
from lstmdoctor.pipeline import diagnose
from lstmdoctor.results import Diagnosis, Finding


def examine(case: Case, way: str, data: Path | None = None) -> Diagnosis:
    """Every option is at its default, but that the own class comes with the name of its loss."""
    if way == sight.WEIGHTS:
        return diagnose(case.checkpoint, None, Options(device="cpu"))
    torch.manual_seed(0)  # for the layers that a checkpoint lacks
    own: dict[str, Any] = {
        "model": "benchmarks.accuracy.network:build",
        "args": case.arguments,
        "loss": case.loss,
    }
    return diagnose(
        case.checkpoint, data or case.data, Options(device="cpu", **(own if way == sight.CLASS else {}))
    )


@dataclass
class Outcome:
    case: Case
    way: str
    verdict: str  # or "refused" or "crashed"
    headline: str
    findings: list[Finding]  # warnings and errors, in the report's order
    skipped: set[str]
    other_verdict: str | None = None  # on the second sample

    @property
    def rules(self) -> list[str]:
        return list(dict.fromkeys(finding.rule for finding in self.findings))

    @property
    def planted(self) -> list[str]:
        return [fault["name"] for fault in self.case.faults]

    @property
    def visible(self) -> list[str]:
        return [fault for fault in self.planted if sight.sees(self.way, fault, self.case.facts)]

    @property
    def roots(self) -> set[str]:
        return {rule for fault in self.planted for rule in sight.roots(self.way, fault)}

    @property
    def found(self) -> bool:
        return bool(self.findings)

    @property
    def root_first(self) -> bool:
        return self.found and self.rules[0] in self.roots

    def names(self, fault: str) -> bool:
        return not set(self.rules).isdisjoint(sight.roots(self.way, fault))

    @property
    def cleared(self) -> bool:
        """Called healthy; excused only where the way cannot see the fault, and lists its rule as skipped."""
        return self.verdict == "healthy" and (bool(self.visible) or self.roots.isdisjoint(self.skipped))


def outcome(case: Case, way: str, data: Path | None = None) -> Outcome:
    try:
        report = examine(case, way, data)
    except Exception as error:  # one crash must not hide the other figures; it is counted and listed
        return Outcome(
            case, way, "refused" if isinstance(error, InputError) else "crashed", repr(error), [], set()
        )
    findings = [finding for finding in report.findings if finding.severity != "note"]
    return Outcome(case, way, report.verdict, report.headline, findings, {s.rule for s in report.skipped})


def outcomes(case: Case, ways: list[str], resample: bool) -> list[Outcome]:
    results = [outcome(case, way) for way in ways]
    for result in results:
        if resample and result.way != sight.WEIGHTS:
            result.other_verdict = outcome(case, result.way, case.other_data).verdict
    return results
