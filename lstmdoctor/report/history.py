"""A training run in a terminal: its curves, its findings and its checkpoints."""

from dataclasses import replace
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lstmdoctor.report.sparks import sparkline
from lstmdoctor.report.terminal import print_brief, print_caveats, print_findings, wrapped
from lstmdoctor.report.text import plain
from lstmdoctor.results import Diagnosis

ROWS, COLUMNS, MARGIN = 10, 64, 10
LOSSES = {"train": ("•", "training", "cyan"), "validation": ("×", "validation", "yellow")}
SPARKS = {
    "train_accuracy": "training accuracy",
    "validation_accuracy": "validation accuracy",
    "rate": "learning rate",
    "gradient_norm": "gradient norm",
    "update": "update ÷ weights",
    "weight_growth": "weight growth",
    "pinned": "gates at 0 or 1",
}


def print_history(diagnosis: Diagnosis, console: Console) -> None:
    run = diagnosis.details["run"]
    print_brief(replace(diagnosis, findings=[]), console)
    print_findings(diagnosis.findings, console)
    width = max(min(COLUMNS, console.width - MARGIN - 2), 10)
    for block in (_chart(run, width), _sparks(run, max(width - 30, 8))):
        if block:
            console.print()
        for line in block:
            console.print(line, soft_wrap=True)
    if advice := clipping_advice(diagnosis):
        wrapped(console, advice)
    if len(run["checkpoints"]) > 1:
        console.print()
        console.print(_checkpoints(run, diagnosis.score.metric if diagnosis.score else "score"))
    console.print()
    print_caveats(diagnosis, console)


def clipping_advice(diagnosis: Diagnosis) -> str | None:
    norm = diagnosis.details.get("run", {}).get("clip_norm")
    return f"Suggested clipping norm: {norm:g}, above nine in ten of the sound gradients." if norm else None


def _chart(run: dict[str, Any], width: int) -> list[Text]:
    curves = {name: run["curves"][name] for name in LOSSES if name in run["curves"]}
    if not any(np.isfinite(curve["y"]).sum() > 1 for curve in curves.values()):
        return []
    first, last = min(c["x"][0] for c in curves.values()), max(c["x"][-1] for c in curves.values())
    columns = {name: _by_column(curve, first, last, width) for name, curve in curves.items()}
    values = np.concatenate(list(columns.values()))
    low, high = np.nanmin(values), np.nanmax(values)
    logarithmic = high > 30 * low > 0
    # From zero, so that a flat curve looks flat.
    ticks = np.geomspace(low, high, ROWS) if logarithmic else np.linspace(min(low, 0), high, ROWS)
    warp = np.log if logarithmic else np.asarray

    grid = [[(" ", "")] * width for _ in ticks]
    for name, heights in reversed(columns.items()):
        for column in np.flatnonzero(np.isfinite(heights)):
            row = np.abs(warp(ticks) - warp(heights[column])).argmin()
            grid[row][column] = LOSSES[name][0], LOSSES[name][2]
    axis = [("─", "dim")] * width
    key = [(f"  {mark} {title}", colour) for name, (mark, title, colour) in LOSSES.items() if name in curves]
    if run["onset"] is not None:
        axis[int(np.interp(run["onset"], [first, last], [0, width - 1]))] = "▲", "red"
        key.append(("  ▲ went wrong", "red"))

    lines = [Text.assemble(("loss" + " (log scale)" * bool(logarithmic), "bold"), *key)]
    for row in reversed(range(ROWS)):
        label = f"{ticks[row]:.3g}" if row % 3 == 0 else ""
        lines.append(Text.assemble((f"{label:>{MARGIN - 1}} {'┤' if label else '│'}", "dim"), *grid[row]))
        lines[-1].rstrip()
    start = f"{run['unit']} {int(first):,}"
    ends = Text(f"{'':{MARGIN + 1}}{start}{int(last):>{max(width - len(start), 1)},}", "dim")
    return [*lines, Text.assemble((" " * MARGIN + "└", "dim"), *axis), ends]


def _by_column(curve: dict[str, np.ndarray], first: float, last: float, width: int) -> np.ndarray:
    """The mean of the points in each column; NaN where there are none."""
    finite = np.isfinite(curve["y"])
    column = np.interp(curve["x"][finite], [first, last], [0, width - 1]).round().astype(int)
    with np.errstate(all="ignore"):
        return np.bincount(column, curve["y"][finite], width) / np.bincount(column, minlength=width)


def _sparks(run: dict[str, Any], width: int) -> list[Text]:
    lines = []
    for name, curve in (run["curves"] | run["sampled"]).items():
        finite = curve["y"][np.isfinite(curve["y"])]
        if name in SPARKS and len(finite) > 1:
            x = np.linspace(curve["x"][0], curve["x"][-1], max(width, len(curve["x"])))
            top = 1 if name == "pinned" or "accuracy" in name else None
            bars = sparkline(np.interp(x, curve["x"], curve["y"]), width, 0, top)
            lines.append(
                Text.assemble(f"{SPARKS[name]:<21}", (bars, "cyan"), f"  {finite[0]:.3g} → {finite[-1]:.3g}")
            )
    return lines


def _checkpoints(run: dict[str, Any], metric: str) -> Table:
    figures = {
        "position": (run["unit"], "{:,.0f}"),
        "weight_growth": ("weights", "{:,.1f}×"),
        "pinned": ("gates at 0 or 1", "{:.0%}"),
        "time_scale": ("time scale", "{:.3g}"),
        "score": (metric, "{:.2f}"),
    }
    figures = {
        key: shown
        for key, shown in figures.items()
        if any(row[key] is not None for row in run["checkpoints"])
    }
    table = Table(box=None, pad_edge=False)
    table.add_column("checkpoint", overflow="fold")
    for title, _ in figures.values():
        table.add_column(title, justify="right")
    table.add_column("", no_wrap=True)
    for row in run["checkpoints"]:
        cells = ["" if row[key] is None else style.format(row[key]) for key, (_, style) in figures.items()]
        remark = (
            Text("← go back to this", "green")
            if row["file"] == run["go_back_to"]
            else Text(row["fault"] or "", "red")
        )
        table.add_row(Text(plain(row["file"])), *cells, remark)
    return table
