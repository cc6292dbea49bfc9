"""How far back the model remembers."""

import numpy as np
from matplotlib.figure import Figure

from lstmdoctor.cells import CELLS
from lstmdoctor.report.plots import canvas
from lstmdoctor.report.plots.canvas import BLUE, GREY, ORANGE, RED
from lstmdoctor.report.plots.registry import LayerPlot, Plot
from lstmdoctor.results import Diagnosis, LayerSummary

FAINTEST = 1e-12  # below this a gradient teaches nothing, and showing it would flatten the rest


@LayerPlot(
    "time-scales",
    "How long each unit remembers",
    "A unit's time scale is the number of steps in which its memory fades to about a third, from its mean "
    "forget gate. Units to the right of the dashed line can carry something through a whole sequence.",
    order=70,
)
def time_scales(diagnosis: Diagnosis, layer: LayerSummary) -> Figure | None:
    if layer.time_scales is None or np.isnan(layer.time_scales).all():
        return None
    figure, (axes,) = canvas.panels("time scale, in steps (log scale)", "units", height=2.8)
    scales = layer.time_scales[~np.isnan(layer.time_scales)].clip(0.1, 1e6)
    steps = 1 if layer.hidden_norm is None else len(layer.hidden_norm)
    canvas.log_scale(axes, "x", np.append(scales, steps))
    counts, edges = np.histogram(scales, np.geomspace(*axes.get_xlim(), 41))
    axes.fill_between(edges.repeat(2)[1:-1], counts.repeat(2), color=BLUE, linewidth=0)
    axes.axvline(steps, color=GREY, linestyle="--", linewidth=1.5, label=f"longest sequence ({steps:,})")
    axes.set_ylim(bottom=0)
    axes.locator_params("y", integer=True)
    canvas.legend(axes)
    return figure


@LayerPlot(
    "gradient",
    "Gradient by lag",
    "How much the output responds to the state so many steps earlier. A steep fall means that those steps "
    "can neither be learned from nor used; a rise is an exploding gradient. The dashed line is what the "
    "forget gates alone let through.",
    proves=("short-memory", "exploding-gradient"),
    order=80,
)
def gradient_by_lag(diagnosis: Diagnosis, layer: LayerSummary) -> Figure | None:
    if layer.lag is None or len(layer.lag.hidden) < 2:
        return None
    figure, (axes,) = canvas.panels("steps before the last one read", "size, relative to lag 0")
    curves = [
        (layer.lag.hidden, "hidden state", BLUE, "-"),
        (layer.lag.cell, "cell", ORANGE, "-."),
        (layer.lag.forget_product, f"product of {CELLS[layer.cell].keep_gate} gates", GREY, "--"),
    ]
    reach = max(np.flatnonzero(y > FAINTEST).max(initial=0) for y, *_ in curves if y is not None)
    drawn = []
    for values, label, colour, dashes in curves:
        if values is not None:
            values = values[: 2 * reach + 30]  # thousands of lags at zero would squeeze the fall into a line
            drawn.append(np.clip(values, FAINTEST, 1e60, dtype=float))
            canvas.line(axes, np.arange(len(values)), drawn[-1], label=label, color=colour, linestyle=dashes)
    canvas.log_scale(axes, "y", np.concatenate(drawn))
    canvas.legend(axes)
    return figure


@Plot(
    "context",
    "Score against context length",
    "The model is scored again on only the last steps of each sequence. Where the curve levels off, earlier "
    "steps add nothing. For cross-entropy lower is better, and for other scores higher.",
    proves=("long-sequences",),
    order=20,
)
def score_by_context(diagnosis: Diagnosis) -> Figure | None:
    curve, score = diagnosis.exhibits.context, diagnosis.score
    if curve is None or score is None or len(curve.x) < 2:
        return None
    figure, (axes,) = canvas.panels("last steps kept (log scale)", score.metric, height=3.0)
    canvas.line(axes, curve.x, curve.y, label="the model")
    axes.axhline(score.baseline, color=GREY, linestyle="--", linewidth=1.5, label=score.baseline_name)
    if score.metric != "cross-entropy":
        axes.plot([1], [1])  # keeps a perfect score in view, so that noise does not look like a trend
    canvas.log_scale(axes, "x", curve.x)
    axes.set_xlim(curve.x.min() / 1.15, curve.x.max() * 1.15)
    axes.set_xticks(np.unique(curve.x)[:: -(1 + len(curve.x) // 8)])
    canvas.legend(axes)
    return figure


@Plot(
    "drift",
    "Drift of the state through the padding",
    "How far the state moves from where the real sequence ended, if the layer runs on into the padding. At "
    "100% it has moved by its own size. This does harm only if the head reads the state after padding.",
    proves=("padded-readout",),
    order=30,
)
def drift_through_padding(diagnosis: Diagnosis) -> Figure | None:
    if (curve := diagnosis.exhibits.drift) is None:
        return None
    figure, (axes,) = canvas.panels("padded steps run", "distance moved (%)", height=3.0)
    canvas.line(axes, curve.x, 100 * curve.y, color=RED, label="state after the padding")
    axes.axhline(0, color=GREY, linestyle="--", linewidth=1.5, label="state at the last real step")
    canvas.legend(axes)
    return figure
