"""`lstmdoctor check`: the CI step."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lstmdoctor.baseline import SCORE_DROP, Baseline, read_baseline
from lstmdoctor.cli import flags
from lstmdoctor.cli.output import emit
from lstmdoctor.errors import InputError
from lstmdoctor.options import FailOn, Options
from lstmdoctor.report.outcome import Result
from lstmdoctor.report.text import plain
from lstmdoctor.results import Diagnosis

if TYPE_CHECKING:
    from rich.console import Console

Paths = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[PATH]...",
        readable=False,  # an unreadable file is one result among the others, not a usage error
        help="Files, folders or globs. The default is the configured paths, or else this folder.",
    ),
]
Data = Annotated[Path | None, typer.Option(metavar="FILE", help="Run each model on this data too.")]
FailOnOrConfigured = Annotated[
    FailOn | None, typer.Option(help="Exit with 1 at this severity or above. The default is warning.")
]
BaselineFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Fail only on what is new or worse than in this file.")
]
Update = Annotated[bool, typer.Option("--update-baseline", help="Accept this run's findings and scores.")]
ConfigFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Read settings here, not from the nearest pyproject.toml.")
]
SkipOthers = Annotated[
    bool, typer.Option("--skip-others", help="Pass over named files that hold no recurrent layer.")
]


@flags.with_options(flags.MODEL, flags.RULES, flags.DATA, flags.OVERRIDES)
def check(
    options: Options,
    paths: Paths = None,
    data: Data = None,
    format: flags.FormatFlag = "text",
    fail_on: FailOnOrConfigured = None,
    baseline: BaselineFile = None,
    update_baseline: Update = False,
    config: ConfigFile = None,
    skip_others: SkipOthers = False,
) -> None:
    """Check files, folders or globs of checkpoints, as a step in CI."""
    from lstmdoctor.load.config import read_config

    settings = read_config(config)
    data, baseline = data or settings.data, baseline or settings.baseline
    if update_baseline and baseline is None:
        raise InputError("--update-baseline needs --baseline FILE")
    if data is not None and not data.exists():
        raise InputError(f"{data}: no such file")
    accepted = None if baseline is None else read_baseline(baseline, may_be_new=update_baseline)

    from lstmdoctor.survey import survey  # imports torch, so the quick refusals come first

    results = survey(paths or settings.paths, data, settings.under(options), skip_others)
    if accepted and update_baseline:
        _update(accepted, results)
    for diagnosis in (result for result in results if isinstance(result, Diagnosis)):
        diagnosis.skipped = [
            replace(skipped, reason=f"ignored: {settings.reasons[skipped.rule]}")
            if skipped.reason == "ignored" and skipped.rule in settings.reasons
            else skipped
            for skipped in diagnosis.skipped
        ]
        if accepted:
            accepted.compare(diagnosis)
    emit(results, format, fail_on or settings.fail_on, _print_text, allow_empty=skip_others)


def _update(baseline: Baseline, results: list[Result]) -> None:
    diagnoses = [result for result in results if isinstance(result, Diagnosis)]
    if diagnoses and all(isinstance(result, Diagnosis) or result.passed_over for result in results):
        baseline.update(diagnoses)
        print(plain(f"wrote {baseline.path}"), file=sys.stderr)
    else:
        print(plain(f"{baseline.path} was not updated: not every file was examined"), file=sys.stderr)


def _print_text(diagnosis: Diagnosis, console: "Console") -> None:
    from lstmdoctor.report.terminal import print_brief

    print_brief(diagnosis, console)
    if known := dict.fromkeys(f"{f.rule} at {f.where}" for f in diagnosis.findings if f.known):
        console.print(plain(f"  Known from the baseline, so not failing: {', '.join(known)}"), style="dim")
    for skipped in diagnosis.skipped:  # only what this command adds; `gates` lists them all
        if skipped.reason.startswith("ignored:") or skipped.rule == SCORE_DROP:
            console.print(plain(f"  Not checked: {skipped.rule}: {skipped.reason}"), style="dim")
