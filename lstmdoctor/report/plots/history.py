"""A training run: its curves, what `watch` sampled, and its checkpoints."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lstmdoctor.report.plots import canvas
from lstmdoctor.report.plots.canvas import BLUE, GREY, ORANGE, RED
from lstmdoctor.report.plots.registry import Plot
from lstmdoctor.results import Diagnosis

CHECKPOINT_TITLES = {
    "weight_growth": "recurrent weights, × initial",
    "pinned": "share of gates at 0 or 1",
    "time_scale": "median time scale, steps",
    "score": "score",
}
SAMPLED_TITLES = {"gradient_norm": "gradient norm", "update": "update ÷ weights", **CHECKPOINT_TITLES}


@Plot(
    "loss",
    "Loss over the run",
    "Both curves should fall and level off. Validation turning up while training falls is overfitting; both "
    "rising is divergence; both flat and high means that little was learned.",
    proves=("loss-stuck", "loss-diverged", "loss-plateau", "overfitting", "stale-gradients"),
    order=1,
)
def loss(diagnosis: Diagnosis) -> Figure | None:
    return _pair(diagnosis, "", "loss")


@Plot("accuracy", "Accuracy over the run", "A widening gap between the two is overfitting.", order=2)
def accuracy(diagnosis: Diagnosis) -> Figure | None:
    return _pair(diagnosis, "_accuracy", "accuracy")


@Plot(
    "checkpoints",
    "Across the checkpoints",
    "Working models keep their recurrent weights under about 12 times the initial size. Weights that swell "
    "while gates stick at 0 or 1 and the score drops mean a learning rate that is too high.",
    proves=("saturated-gates",),
    order=3,
)
def checkpoints(diagnosis: Diagnosis) -> Figure | None:
    run = diagnosis.details.get("run", {})
    rows = run.get("checkpoints", [])
    placed = [row for row in rows if row["position"] is not None]
    if len(rows) < 2:
        return None
    rows, unit = (placed, run["unit"]) if len(placed) > 1 else (rows, "checkpoint")
    x = np.array([row["position"] for row in rows] if unit != "checkpoint" else range(1, len(rows) + 1))
    titles = CHECKPOINT_TITLES | ({"score": diagnosis.score.metric} if diagnosis.score else {})
    series = {titles[key]: {"x": x, "y": np.array([row[key] for row in rows], float)} for key in titles}
    return _grid(series, unit, run["onset"] if unit != "checkpoint" else None)


@Plot(
    "watched",
    "Sampled while training",
    "Gradient norms are from before clipping; spikes far above the rest call for it. An update "
    "as large as the recurrent weights themselves wipes out what they had learned.",
    proves=("saturated-gates",),
    order=4,
)
def watched(diagnosis: Diagnosis) -> Figure | None:
    run = diagnosis.details.get("run", {})
    series = {SAMPLED_TITLES[key]: curve for key, curve in run.get("sampled", {}).items()}
    return _grid(series, "step", run["onset"] if run.get("unit") == "step" else None)


def _pair(diagnosis: Diagnosis, suffix: str, title: str) -> Figure | None:
    run = diagnosis.details.get("run", {})
    styles = (("train", "training", BLUE), ("validation", "validation", ORANGE))
    curves = run.get("curves", {})
    shown = [
        (curves[name + suffix], label, colour) for name, label, colour in styles if name + suffix in curves
    ]
    if not shown:
        return None
    figure, (axes,) = canvas.panels(run["unit"], title)
    for curve, label, colour in shown:
        width = 2 if len(curve["x"]) < 200 else 1
        canvas.line(axes, curve["x"], curve["y"], label=label, color=colour, linewidth=width)
    if not suffix:
        _scale(axes, np.concatenate([curve["y"] for curve, *_ in shown]))
    if run["onset"] is not None:
        axes.axvline(run["onset"], color=RED, linestyle="--", linewidth=1.5, label="went wrong")
    for row in run["checkpoints"]:
        if row["file"] == run["go_back_to"]:
            axes.axvline(row["position"], color=GREY, linestyle=":", linewidth=1.5, label="go back to")
    canvas.legend(axes)
    return figure


def _grid(series: dict[str, dict[str, Any]], unit: str, onset: float | None) -> Figure | None:
    series = {title: curve for title, curve in series.items() if np.isfinite(curve["y"]).any()}
    if not series:
        return None
    figure, panels = canvas.panels(unit, "", rows=len(series), height=1.3 + 1.15 * len(series))
    figure.subplots_adjust(hspace=0.45)
    for axes in panels[1:]:
        axes.sharex(panels[0])
    for axes, (title, curve) in zip(panels, series.items(), strict=True):
        canvas.line(axes, curve["x"], curve["y"], color=BLUE)
        axes.set_title(title, loc="left")
        axes.tick_params(labelbottom=axes is panels[-1])
        _scale(axes, curve["y"])
        if onset is not None:
            axes.axvline(onset, color=RED, linestyle="--", linewidth=1.5)
    return figure


def _scale(axes: Axes, values: np.ndarray) -> None:
    """From zero, so that a flat curve looks flat; or logarithmic, where it spans decades."""
    values = values[np.isfinite(values)]
    if len(values) and values.max() > 30 * values.min() > 0:
        canvas.log_scale(axes, "y", values)
    elif len(values) and values.min() >= 0:
        axes.set_ylim(0, 1.08 * values.max() or 1)
