"""The data going in, and the predictions coming out."""

import numpy as np
from matplotlib.figure import Figure

from lstmdoctor.report.plots import canvas
from lstmdoctor.report.plots.canvas import BLUE, GREY, INK, ORANGE, PALE
from lstmdoctor.report.plots.registry import Plot
from lstmdoctor.results import Diagnosis

CLASSES_SHOWN = 14
DOTS_SHOWN = 1500


@Plot(
    "features",
    "Size of each input feature",
    "Gates respond to inputs of about size 1, inside the pale band. A feature far above it pins the gates "
    "open or closed, by its mean or by its spread. One whose spread is far below it barely moves them.",
    proves=("unscaled-input",),
    only_as_proof=True,
)
def feature_sizes(diagnosis: Diagnosis) -> Figure | None:
    mean, std = diagnosis.exhibits.feature_mean, diagnosis.exhibits.feature_std
    if mean is None or std is None:
        return None
    figure, (axes,) = canvas.panels("feature", "size (log scale)")
    canvas.log_scale(axes, "y", np.concatenate([std, np.abs(mean).clip(0.01), [0.1, 10]]))
    floor = axes.get_ylim()[0] * 1.1  # a mean of 0 is the aim, and has no place on a log axis
    size = np.clip(40 / np.sqrt(len(std)), 2, 8)
    axes.axhspan(0.1, 3, color=PALE, linewidth=0, label="scaled data")
    for values, label, marker, colour in ((std, "spread (std)", "o", BLUE), (mean, "|mean|", "D", ORANGE)):
        values = np.abs(canvas.finite(values)).clip(floor)
        axes.plot(
            values, marker, color=colour, markersize=size, markeredgewidth=0, label=label, clip_on=False
        )
    axes.set_xlim(-0.6, len(std) - 0.4)
    if len(std) <= 16:
        axes.set_xticks(range(len(std)))
    canvas.legend(axes)
    return figure


@Plot(
    "answers",
    "Answers against targets, by class",
    "The outline is how often a class is the right answer, and the bar how often the model gives it. A good "
    "model fills each outline in blue. One tall bar is a model that gives the same answer to everything, as "
    "the baseline does.",
    proves=("no-skill",),
    order=10,
)
def answers_by_class(diagnosis: Diagnosis) -> Figure | None:
    shown = diagnosis.exhibits.predictions
    if shown is None or not shown.classes or not shown.targets.size:
        return None
    classes, codes = np.unique(np.concatenate([shown.targets, shown.predicted]), return_inverse=True)
    targets, answers = np.split(codes, 2)
    due, given, right = (
        np.bincount(values, minlength=len(classes))
        for values in (targets, answers, answers[answers == targets])
    )
    kept = np.sort(np.argsort(-np.maximum(due, given), kind="stable")[:CLASSES_SHOWN])
    xlabel = (
        "class" if len(kept) == len(classes) else f"class (the {len(kept)} commonest of {len(classes):,})"
    )
    figure, (axes,) = canvas.panels(xlabel, "count")
    x = np.arange(len(kept))
    axes.bar(x, right[kept], 0.6, color=BLUE, label="answered rightly")
    axes.bar(x, (given - right)[kept], 0.6, bottom=right[kept], color=ORANGE, label="answered wrongly")
    axes.bar(x, due[kept], 0.76, fill=False, edgecolor=INK, linewidth=1.2, label="targets")
    if (usual := np.flatnonzero(classes[kept] == shown.baseline[0])).size:
        top = np.maximum(due, given)
        axes.plot(usual, top[kept][usual] + 0.06 * top.max(), "v", color=GREY, label="baseline")
    names = [str(int(name)) for name in classes[kept]]
    axes.set_xticks(x, names, fontsize=10.5 if len(names[-1]) < 4 else 7.5)
    axes.locator_params("y", integer=True)
    canvas.legend(axes)
    return figure


@Plot(
    "predictions",
    "Predictions against targets",
    "One dot is one prediction, and a good model keeps them near the diagonal. Dots along a level line are a "
    "model that ignores its input, as the baseline does, or that cannot reach its targets.",
    proves=("no-skill", "unscaled-target"),
    order=10,
)
def predicted_values(diagnosis: Diagnosis) -> Figure | None:
    shown = diagnosis.exhibits.predictions
    if shown is None or shown.classes or not shown.targets.size:
        return None
    level = float(np.mean(shown.baseline))
    return _scatter(shown.targets, shown.predicted, "target", "prediction", level, "the baseline")


@Plot(
    "forecast",
    "Predicted change against true change",
    "Each dot is one forecast, measured from the last value the model saw. A real forecast follows the "
    "diagonal. Dots that lie level, like the dashed line, only repeat the last value, however good the "
    "score looks.",
    proves=("lagged-copy",),
    order=15,
)
def predicted_changes(diagnosis: Diagnosis) -> Figure | None:
    shown = diagnosis.exhibits.predictions
    if shown is None or shown.classes or shown.last_input is None:
        return None
    true, predicted = shown.targets - shown.last_input, shown.predicted - shown.last_input
    return _scatter(true, predicted, "true change", "predicted change", 0, "repeating the last value")


def _scatter(x: np.ndarray, y: np.ndarray, xlabel: str, ylabel: str, level: float, trivial: str) -> Figure:
    figure, (axes,) = canvas.panels(xlabel, ylabel, left=1.05)
    picked = canvas.block_starts(len(x), DOTS_SHOWN)
    x, y = canvas.finite(x[picked]), canvas.finite(y[picked])
    ends = np.fmin.reduce(x), np.fmax.reduce(x)
    axes.plot(x, y, "o", color=BLUE, alpha=0.6, markersize=4, markeredgewidth=0, label="the model")
    axes.plot(ends, ends, color=INK, linewidth=1.2, label="perfect")
    axes.plot(ends, canvas.finite(np.full(2, level)), "--", color=canvas.RED, linewidth=1.5, label=trivial)
    axes.locator_params("x", integer=False, nbins=5)
    canvas.legend(axes)
    return figure
