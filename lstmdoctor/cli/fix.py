"""`lstmdoctor fix`."""

from pathlib import Path
from typing import Annotated

import typer

from lstmdoctor.cli.flags import DATA, MODEL, OVERRIDES, with_options
from lstmdoctor.options import Options
from lstmdoctor.report.text import plain
from lstmdoctor.results import Score


@with_options(MODEL, DATA, OVERRIDES)
def fix(
    checkpoint: Annotated[Path, typer.Argument(help="The PyTorch or safetensors file. It is never changed.")],
    out: Annotated[Path, typer.Option(metavar="NEW", help="Where to write the repaired copy.")],
    options: Options,
    source: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="ORDER",
            help="The present order: onnx, tf1, caffe, keras, or letters such as iofg. Default: detected.",
        ),
    ] = None,
    forget_bias: Annotated[
        float | None, typer.Option(metavar="V", help="Set every forget bias to V, for a fresh start.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            "--data",
            metavar="DATA",
            help="Print the score before and after. Labels also help to tell the order.",
        ),
    ] = None,
) -> None:
    """Write a copy with its gates in PyTorch's order, or its forget biases set."""
    from lstmdoctor.repair import repair

    verb = "Replaced" if out.exists() else "Wrote"
    result = repair(checkpoint, out, options, source, forget_bias, data)
    lines = [*result.changes, *(f"Note: {remark}." for remark in result.remarks)]
    if data and result.before and result.after:
        lines.append(_comparison(result.before.score, result.after.score))
    for line in [*lines, f"{verb} {out}"]:
        print(plain(line))


def _comparison(before: Score | None, after: Score | None) -> str:
    if before is None or after is None:
        return (
            "No score: that takes labels in the data, and a model that can be run (see `lstmdoctor gates`)."
        )
    if before.metric != after.metric:
        return f"Score: {before.metric} {before.value:.3f} before, {after.metric} {after.value:.3f} after"
    loss = (before.value - after.value) * after.sign
    worse = ", which is worse" if loss > 2 * before.stderr else ""
    return f"Score: {after.metric} {before.value:.3f} before, {after.value:.3f} after{worse}"
