"""`lstmdoctor check-init`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lstmdoctor.cli import flags
from lstmdoctor.options import Options
from lstmdoctor.results import Diagnosis

if TYPE_CHECKING:
    from rich.console import Console


@flags.with_options(flags.MODEL, flags.RULES)
def check_init(
    options: Options,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PATH...]", help="Files, folders or globs. The default is this folder."),
    ] = None,
    format: flags.FormatFlag = "text",
    fail_on: flags.FailOnFlag = "warning",
) -> None:
    """Check weights alone: shapes, gate order, bias slices and recurrent spectrum.

    With --model and no path, it judges the initialisation that the constructor gives.
    """
    from lstmdoctor.cli.output import emit
    from lstmdoctor.pipeline import diagnose
    from lstmdoctor.report.terminal import print_report
    from lstmdoctor.survey import survey

    with redirect_stdout(sys.stderr):
        results = (
            [diagnose(None, None, options)]
            if options.model and not paths
            else survey(paths or [Path()], None, options)
        )

    def print_text(diagnosis: Diagnosis, console: "Console") -> None:
        if diagnosis is not results[0]:
            console.print()
        print_report(diagnosis, console)

    emit(results, format, fail_on, print_text)
