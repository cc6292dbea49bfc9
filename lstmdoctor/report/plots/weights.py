"""What the weights alone show."""

import numpy as np
from matplotlib.figure import Figure

from lstmdoctor.cells import CELLS, FRAMEWORKS
from lstmdoctor.report.plots import canvas
from lstmdoctor.report.plots.canvas import GREY, INK, SLICE_COLOURS
from lstmdoctor.report.plots.registry import LayerPlot, Plot
from lstmdoctor.results import Diagnosis, LayerSummary


@LayerPlot(
    "bias",
    "Bias by gate slice",
    "One dot is one unit, with both bias vectors summed. Training moves biases little, so a slice that "
    "stands apart was filled at the start. That fill belongs on the forget gate, or a GRU's update gate.",
    proves=("misplaced-forget-bias", "no-forget-bias"),
    order=60,
)
def bias_by_slice(diagnosis: Diagnosis, layer: LayerSummary) -> Figure | None:
    if not layer.bias:
        return None
    figure, (axes,) = canvas.panels("slice of the bias vector, units in stored order", "bias", height=3.0)
    axes.axhline(0, color=GREY, linewidth=0.8)
    for place, (name, bias) in enumerate(layer.bias.items()):
        x = place + 0.8 * ((np.arange(len(bias)) + 0.5) / len(bias) - 0.5)
        size = np.clip(32 / np.sqrt(len(bias)), 1.5, 6)
        axes.plot(x, canvas.finite(bias), "o", color=SLICE_COLOURS[name], markersize=size, markeredgewidth=0)
        mean = f"mean {canvas.number(round(float(bias.mean()), 2))}"
        axes.text(place, 1.03, mean, ha="center", transform=axes.get_xaxis_transform())
    low, high = axes.get_ylim()
    axes.set(xlim=(-0.5, len(layer.bias) - 0.5), ylim=(min(low, -0.3), max(high, 1.2)))
    axes.set_xticks(range(len(layer.bias)), list(layer.bias))
    return figure


@Plot(
    "bias-by-layer",
    "Mean forget bias by layer",
    "A fill that was meant for the whole module leaves every bar about as long as the others. A short bar "
    "is a layer or a direction that it missed.",
    proves=("partial-forget-bias",),
    only_as_proof=True,
)
def keep_bias_by_layer(diagnosis: Diagnosis) -> Figure | None:
    means = {
        layer.name: float(layer.bias[gate].mean())
        for layer in diagnosis.layers
        if (gate := CELLS[layer.cell].keep_gate) in layer.bias
    }
    if not means:
        return None
    figure, (axes,) = canvas.panels("mean bias", "", height=1.9 + 0.25 * len(means), left=1.9)
    axes.barh(range(len(means)), canvas.finite(np.array(list(means.values()))), height=0.6)
    axes.set_yticks(range(len(means)), [canvas.short(name, 19) for name in means])
    axes.locator_params("x", integer=False)
    axes.invert_yaxis()
    return figure


@Plot(
    "orders",
    "Score under each gate order",
    "The same weights, scored with their slices read in each framework's order. They only work in the order "
    "they were trained in, so the best bar shows where they came from. For cross-entropy shorter is better.",
    proves=("gate-order",),
    only_as_proof=True,
)
def score_by_order(diagnosis: Diagnosis) -> Figure | None:
    tested = (f.evidence for f in diagnosis.findings if f.rule == "gate-order" and f.evidence.get("scores"))
    if (evidence := next(tested, None)) is None:
        return None
    users = {order: each.title for each in reversed(FRAMEWORKS.values()) for order in each.orders.values()}
    labels = [f"{users.get(order, '')} ({' '.join(order)})" for order in evidence["scores"]]
    scores = canvas.finite(np.array([evidence["score"], *evidence["scores"].values()]))
    colours = [
        canvas.RED,
        *(canvas.BLUE if order in evidence["orders"] else GREY for order in evidence["scores"]),
    ]
    figure, (axes,) = canvas.panels(evidence["metric"], "", height=1.5 + 0.33 * len(scores), left=2.0)
    bars = axes.barh(range(len(scores)), scores.clip(-1), height=0.65, color=colours)  # R² has no floor
    axes.bar_label(bars, [canvas.number(round(score, 2)) for score in scores], padding=4)
    axes.set_yticks(range(len(scores)), ["as read now", *labels], color=INK)
    axes.locator_params("x", integer=False)
    axes.margins(x=0.16)
    axes.invert_yaxis()
    return figure


@LayerPlot(
    "slices",
    "Which slice is the candidate",
    "In a trained cell the gates' weights resemble each other, and the candidate's resemble none of them. So "
    "the shortest bar is the true candidate. If it stands over another name, the slices were stored in "
    "another framework's order.",
    proves=("gate-order",),
    order=65,
    only_as_proof=True,
)
def slice_scores(diagnosis: Diagnosis, layer: LayerSummary) -> Figure | None:
    names, scores = list(layer.slice_scores), np.nan_to_num(list(layer.slice_scores.values()), posinf=0)
    # Where labels gave the order away and the weights do not, these bars would prove nothing.
    if len(names) < 2 or scores.min() >= scores[names.index("candidate")] / 2:
        return None
    figure, (axes,) = canvas.panels("slice, as PyTorch reads it", "likeness to another slice (z)")
    lowest = int(scores.argmin())
    axes.bar(range(len(names)), scores, width=0.6, color=np.where(scores == scores.min(), canvas.RED, GREY))
    for place, text in (
        (lowest, "the candidate\nis here"),
        (names.index("candidate"), "but is read\nfrom here"),
    ):
        axes.text(place, scores[place] + 0.03 * scores.max(), text, ha="center", va="bottom", color=INK)
    axes.set_xticks(range(len(names)), names)
    axes.set_ylim(0, 1.2 * scores.max())
    return figure
