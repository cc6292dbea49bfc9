"""`lstmdoctor history`"""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from lstmdoctor.cli.flags import DATA, MODEL, OVERRIDES, RULES, FailOnFlag, FormatFlag, with_options
from lstmdoctor.cli.output import emit
from lstmdoctor.errors import InputError
from lstmdoctor.options import Options
from lstmdoctor.report.text import plain


@with_options(MODEL, DATA, OVERRIDES, RULES)
def history(
    path: Annotated[
        Path, typer.Argument(help="A loss log, a run's folder, or a checkpoint that holds its losses.")
    ],
    options: Options,
    data: Annotated[Path | None, typer.Option(help="Also run each checkpoint on this data.")] = None,
    curves: Annotated[
        str,
        typer.Option(
            metavar="TRAIN,VALIDATION",
            help="The loss columns, if their names are not recognised.",
            show_default=False,
        ),
    ] = "",
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write PNGs and an HTML page here.")] = None,
    format: FormatFlag = "text",
    fail_on: FailOnFlag = "warning",
) -> None:
    """Diagnose a training run from its log and checkpoints: what went wrong, and when."""
    from lstmdoctor.report.history import print_history
    from lstmdoctor.runs.history import diagnose_run

    columns = [name.strip() for name in curves.split(",") if name.strip()]
    if len(columns) > 2:
        raise InputError("--curves takes the training loss and, optionally, the validation loss")
    with redirect_stdout(sys.stderr):  # a model's own print() must not get into a machine format
        diagnosis = diagnose_run(path, data, replace(options, pictures=out is not None), columns)
    if out is not None:
        from lstmdoctor.report.html import write_report

        print(plain(f"Wrote {write_report(diagnosis, out)}"), file=sys.stderr)
    emit([diagnosis], format, fail_on, print_history)
