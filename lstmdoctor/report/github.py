"""GitHub Actions' workflow commands, which become annotations on the run and the pull request."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from lstmdoctor.report.outcome import Result, describe, failing, families, tally, worst_first
from lstmdoctor.report.text import plain
from lstmdoctor.results import Unexamined


def to_github(results: Sequence[Result], fail_on: str) -> str:
    """One annotation for each root cause, failures first: GitHub shows only ten of each level for a step."""
    commands = [line for result in worst_first(results, fail_on) for line in _annotations(result, fail_on)]
    return "\n".join([*commands, f"lstmdoctor: {tally(results, fail_on)}"])


def _annotations(result: Result, fail_on: str) -> Iterator[str]:
    if isinstance(result, Unexamined):
        level, title = ("notice", "passed over") if result.passed_over else ("error", "could not be examined")
        yield _command(level, result.source, title, [result.reason])
        return
    for family in families(result.findings):
        level = "error" if failing(family, fail_on) else "warning" if failing(family, "warning") else "notice"
        yield _command(level, result.source, family[0].rule, describe(family))


def _command(level: str, source: str, title: str, lines: list[str]) -> str:
    file, title = _property(_in_repository(source)), _property(f"lstmdoctor: {title}")
    # The log shows only the message, so that names the file too.
    message = "%0A".join(map(_data, [f"{source}: {lines[0]}", *lines[1:]]))
    return f"::{level} file={file},title={title}::{message}"


def _in_repository(source: str) -> str:
    """Annotations attach by the path from the repository's root, whatever the step's working directory."""
    root, path = os.environ.get("GITHUB_WORKSPACE"), Path(os.path.abspath(source))
    return path.relative_to(root).as_posix() if root and path.is_relative_to(root) else source


def _data(text: str) -> str:
    return plain(text).replace("%", "%25")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
