"""`lstmdoctor gates`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from lstmdoctor.cli import flags
from lstmdoctor.options import Options
from lstmdoctor.report.text import plain


@flags.with_options(flags.MODEL, flags.DATA, flags.OVERRIDES, flags.RULES)
def gates(
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="The saved model.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="Sequences (.npz, .npy, .pt) or a table.")],
    options: Options,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write an HTML page and PNGs here.")] = None,
    export: Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Save the traces.")] = None,
    sequence: Annotated[int | None, typer.Option(metavar="N", help="The row that the heatmaps show.")] = None,
    vocab: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Tokens by id: JSON, or one a line.")
    ] = None,
    format: flags.FormatFlag = "text",
    fail_on: flags.FailOnFlag = "warning",
) -> None:
    """Examine one model on data: its gates, states, gradients and score."""
    from lstmdoctor.cli.output import emit
    from lstmdoctor.pipeline import diagnose
    from lstmdoctor.report.terminal import print_report

    options = replace(options, pictures=out is not None, sequence=sequence, vocab=vocab)
    with redirect_stdout(sys.stderr):  # a model's own print() must not get into a machine format
        with _progress_bar() as progress:
            diagnosis = diagnose(checkpoint, data, options, progress, export)
        if export:
            print(plain(f"Wrote {export}"))
        if out:
            from lstmdoctor.report.html import write_report

            print(plain(f"Wrote {write_report(diagnosis, out)}"))
    emit([diagnosis], format, fail_on, print_report)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Preparing the model", total=None)

        def update(done: int, total: int) -> None:
            stage = f"Sequence {done:,} of {total:,}" if done < total else "Testing the rules"
            bar.update(task, description=stage, completed=done, total=total + 1)

        yield update
