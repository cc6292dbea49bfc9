"""How every diagnosing command ends: it prints one format and exits with 0, 1 or 2."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

import typer

from lstmdoctor.errors import InputError
from lstmdoctor.options import FailOn, Format
from lstmdoctor.report.outcome import Result, outcome_of, tally
from lstmdoctor.report.text import plain
from lstmdoctor.results import Diagnosis

if TYPE_CHECKING:
    from rich.console import Console

PrintText = Callable[[Diagnosis, "Console"], None]
PIPE_WIDTH = 120


def emit(
    results: Sequence[Result],
    format: Format,
    fail_on: FailOn,
    print_text: PrintText,
    allow_empty: bool = False,
) -> NoReturn:
    """Unless `allow_empty`, a run in which every file was passed over is an error: it checked nothing."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows is otherwise in a code page that lacks the reports' characters.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    if format == "text":
        _print_text(results, fail_on, print_text)
    else:
        print(_render(results, format, fail_on))
    if format == "github":
        _append_step_summary(results, fail_on)

    outcomes = {outcome_of(result, fail_on) for result in results}
    if outcomes <= {"passed over"} and not allow_empty:
        raise InputError("none of the files found holds a recurrent layer")
    raise typer.Exit(2 if "could not be examined" in outcomes else 1 if "failed" in outcomes else 0)


def make_console() -> "Console":
    """Takes no markup, since strings hold users' names. Colour only on a terminal, without NO_COLOR."""
    from rich.console import Console

    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else PIPE_WIDTH
    console = Console(width=width, markup=False, emoji=False, highlight=False)
    if console.no_color:  # rich would still send bold and dim
        return Console(width=width, markup=False, emoji=False, highlight=False, color_system=None)
    return console


def _print_text(results: Sequence[Result], fail_on: FailOn, print_text: PrintText) -> None:
    console = make_console()
    for result in results:
        if isinstance(result, Diagnosis):
            print_text(result, console)
        elif result.passed_over:
            console.print(
                plain(f"{result.source}: passed over: {result.reason}"), style="dim", soft_wrap=True
            )
        else:
            sys.stdout.flush()
            reason = "\n".join(map(plain, result.reason.split("\n")))
            named = reason if reason.startswith(plain(result.source)) else f"{plain(result.source)}: {reason}"
            print(f"error: {named}", file=sys.stderr)
    if len(results) > 1:
        console.print(f"\n{tally(results, fail_on)}", style="bold")
        for result in results:  # again by name, as the end of a CI log is what gets read
            if not (outcome := outcome_of(result, fail_on)).startswith("passed"):
                console.print(f"  {outcome}: {plain(result.source)}", style="red", soft_wrap=True)


def _render(results: Sequence[Result], format: Format, fail_on: FailOn) -> str:
    from lstmdoctor.report import as_json, github, junit, markdown

    if format == "json":
        return as_json.to_json(results)
    renderers = {"markdown": markdown.to_markdown, "junit": junit.to_junit, "github": github.to_github}
    return renderers[format](results, fail_on)


def _append_step_summary(results: Sequence[Result], fail_on: FailOn) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "a", encoding="utf-8") as summary:
                summary.write(_render(results, "markdown", fail_on) + "\n\n")
        except OSError as error:  # as in a container that inherits the variable without the file
            print(f"warning: the step summary was not written: {error.strerror}", file=sys.stderr)
