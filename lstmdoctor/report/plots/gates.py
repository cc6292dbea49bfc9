"""What the gates and the state do on the data."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from lstmdoctor.cells import CELLS
from lstmdoctor.report.plots import canvas
from lstmdoctor.report.plots.canvas import BLUE, ORANGE, PALE, SLICE_COLOURS
from lstmdoctor.report.plots.registry import LayerPlot
from lstmdoctor.results import Diagnosis, LayerSummary


@LayerPlot(
    "gates",
    "Gate values by step",
    "The line is the mean, and the band one standard deviation over units and sequences. A gate at 0 is "
    "closed and at 1 open; the candidate is what gets written. A thin, level band means that the gate does "
    "the same whatever comes in.",
    proves=("flat-gates",),
    order=10,
)
def gates_by_step(diagnosis: Diagnosis, layer: LayerSummary) -> Figure | None:
    if not layer.gates:
        return None
    names = [name for name in (*CELLS[layer.cell].gates, "candidate") if name in layer.gates]
    figure, panels = canvas.panels("step", "value", columns=len(names), height=3.0, left=0.75)
    figure.subplots_adjust(right=0.94)
    for axes, name in zip(panels, names, strict=True):
        gate = layer.gates[name]
        steps = len(gate.step_mean)
        x = canvas.shrink(np.arange(1.0, steps + 1))
        mean, std = (canvas.shrink(canvas.finite(values)) for values in (gate.step_mean, gate.step_std))
        if steps == 1:
            x, mean, std = np.array([0.5, 1.5]), mean.repeat(2), std.repeat(2)
        low = -1 if name == "candidate" else 0
        high = np.fmax.reduce(mean + std, initial=1) if (mean > 1.001).any() else 1  # a ReLU has no limit
        band = (mean - std).clip(low, high), (mean + std).clip(low, high)
        axes.fill_between(x, *band, color=SLICE_COLOURS[name], alpha=0.3, linewidth=0)
        axes.plot(x, mean, color=SLICE_COLOURS[name], clip_on=False)
        axes.set(title=name, facecolor="#f4f6f8", xlim=(min(x[0], 1), max(x[-1], steps)), ylim=(low, high))
        ticks = axes.set_xticks(sorted({1, steps}))
        if steps > 1:  # inwards, clear of the next panel's
            ticks[0].label1.set_horizontalalignment("left")
            ticks[1].label1.set_horizontalalignment("right")
        if axes is panels[0] or name == "candidate":
            axes.set_yticks([low, 0.5 + low / 2, 1] if high == 1 else [0, round(high)])
            axes.yaxis.set_ticks_position("left" if axes is panels[0] else "right")
        else:
            axes.set_yticks([])
    return figure


@LayerPlot(
    "saturation",
    "Time closed against time open",
    "Each thin column is one unit. Pale is time in which its gate can respond and learn; blue and orange are "
    "time spent shut or wide open. Working models have plenty of each. Almost no pale area means that the "
    "gates are saturated.",
    proves=("saturated-gates",),
    order=30,
)
def closed_against_open(diagnosis: Diagnosis, layer: LayerSummary) -> Figure | None:
    names = [name for name in CELLS[layer.cell].gates if name in layer.gates]
    if not names:
        return None
    figure, (axes,) = canvas.panels(
        f"units of each gate ({layer.hidden_size:,}), sorted", "share of the time"
    )
    for place, name in enumerate(names):
        closed, opened = layer.gates[name].unit_closed, layer.gates[name].unit_open
        order = np.argsort(opened - closed)
        closed, opened = (canvas.shrink(np.nan_to_num(share[order]), 128) for share in (closed, opened))
        edges = np.linspace(place - 0.46, place + 0.46, len(closed) + 1)
        for low, high, colour in ((closed, 1 - opened, PALE), (0, closed, BLUE), (1 - opened, 1, ORANGE)):
            low, high = (np.broadcast_to(bound, len(closed)).repeat(2) for bound in (low, high))
            axes.fill_between(edges.repeat(2)[1:-1], low, high, color=colour, linewidth=0)
    axes.set(xlim=(-0.5, len(names) - 0.5), ylim=(0, 1))
    axes.set_xticks(range(len(names)), names)
    axes.set_yticks([0, 0.5, 1], ["0%", "50%", "100%"])
    keys = {"closed (below 0.1)": BLUE, "in between": PALE, "open (above 0.9)": ORANGE}
    canvas.legend(axes, [Patch(color=colour, label=label) for label, colour in keys.items()])
    return figure


@LayerPlot(
    "state",
    "Size of the state by step",
    "The root mean square over units and sequences. Both usually rise at first. A cell still climbing "
    "after hundreds of steps never forgets, and a hidden state near 0 passes nothing on.",
    proves=("cell-growth",),
    order=20,
)
def state_by_step(diagnosis: Diagnosis, layer: LayerSummary) -> Figure | None:
    if layer.hidden_norm is None:
        return None
    figure, (axes,) = canvas.panels("step", "size", height=3.0)
    for norm, label, dashes in (
        (layer.hidden_norm, "hidden state |h|", "-"),
        (layer.cell_norm, "cell |c|", "--"),
    ):
        if norm is not None:
            canvas.line(axes, np.arange(1, len(norm) + 1), norm, label=label, linestyle=dashes)
    axes.set_ylim(bottom=0)
    canvas.legend(axes)
    return figure
