"""JUnit XML, which most CI systems show as test results: one test case for each file."""

from collections import Counter
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from lstmdoctor.report.outcome import Result, describe, failing, families, outcome_of, unchecked
from lstmdoctor.report.text import plain
from lstmdoctor.results import Diagnosis


def to_junit(results: Sequence[Result], fail_on: str) -> str:
    counts = Counter(outcome_of(result, fail_on) for result in results)
    totals = {
        "name": "lstmdoctor",
        "tests": str(len(results)),
        "failures": str(counts["failed"]),
        "errors": str(counts["could not be examined"]),
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, skipped=str(counts["passed over"]))
    for result in results:
        name = plain(result.source)
        case = SubElement(suite, "testcase", classname="lstmdoctor", name=name, file=name)
        if isinstance(result, Diagnosis):
            _add_diagnosis(case, result, fail_on)
        else:
            reason = plain(result.reason)
            SubElement(case, "skipped" if result.passed_over else "error", message=reason).text = reason
    indent(root)
    # Character references keep the file valid whatever encoding the shell redirects it in.
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + tostring(root, encoding="us-ascii").decode()


def _add_diagnosis(case: Element, diagnosis: Diagnosis, fail_on: str) -> None:
    lines = [diagnosis.headline]
    lines += [line for family in families(diagnosis.findings) for line in describe(family)]
    if faults := failing(diagnosis.findings, fail_on):
        first = faults[0]
        message = plain(f"{first.rule} at {first.where}: {first.message}")
        SubElement(case, "failure", type=first.rule, message=message).text = _text(lines)
        lines = []
    lines += [f"Assumed: {text}" for text in diagnosis.assumptions]
    lines += [f"Not checked: {text}" for text in unchecked(diagnosis)]
    SubElement(case, "system-out").text = _text([diagnosis.description, *lines])


def _text(lines: Iterable[str]) -> str:
    return "\n".join(map(plain, lines))
