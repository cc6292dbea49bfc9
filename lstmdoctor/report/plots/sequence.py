"""One sequence through one layer, unit by unit and step by step."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from lstmdoctor.cells import CELLS
from lstmdoctor.report.plots import canvas
from lstmdoctor.report.plots.canvas import BLUE, PALE, RED
from lstmdoctor.report.plots.registry import LayerPlot
from lstmdoctor.results import Diagnosis, LayerSummary, SequenceView

JUMP = 0.2  # a spike or a dip is this far from the unit's own median
WIDE_OPEN, HOLD_STEPS = 0.9, 5
MARKED_SHARE = 0.1  # a step gets a mark where this share of the units, beyond the usual, write at once
WORDS_SHOWN, CHARACTERS_SHOWN = 50, 72
# In pixels, so that each strip is copied into the picture without resampling
STRIP_WIDTH, STRIP_HEIGHT, GAP, KEY_WIDTH = 690, 96, 12, 12
LEFT = 1.15  # inches


class Strip(NamedTuple):
    label: str
    colours: np.ndarray  # (rows, steps, 3)
    key: tuple[str, float, float] | None = None  # a colour map and its ends


def memory_events(layer: LayerSummary, traces: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Where each unit clears and writes, and where it holds for a long time. Both are (T, H) booleans."""
    keep = traces[str(CELLS[layer.cell].keep_gate)]
    write = traces["input"] if "input" in traces else 1 - keep  # a GRU's one gate does both
    typical = slice(None, None, 1 + len(keep) // 1000)
    spikes = write > np.minimum(np.median(write[typical], axis=0) + JUMP, WIDE_OPEN)
    writes = spikes & (keep < np.median(keep[typical], axis=0) - JUMP)
    holds, high = np.zeros_like(writes), keep > WIDE_OPEN
    if (count := len(keep) - HOLD_STEPS + 1) > 0:
        starts = np.logical_and.reduce([high[offset : offset + count] for offset in range(HOLD_STEPS)])
        for offset in range(HOLD_STEPS):
            holds[offset : offset + count] |= starts
    return writes, holds


@LayerPlot(
    "sequence",
    "One sequence, unit by unit",
    "In each strip a row is a unit and a column a step; longest memories are on top. Level stripes are units "
    "that ignore the input. A unit clears and writes where its input gate spikes as its forget gate dips, "
    "and holds while forget stays above 0.9 for 5 steps or more.",
    proves=("dead-hidden-state",),
    order=40,
)
def one_sequence(diagnosis: Diagnosis, layer: LayerSummary) -> Figure | None:
    view = diagnosis.exhibits.sequence
    if view is None or layer.name not in view.traces:
        return None
    traces, cell = view.traces[layer.name], CELLS[layer.cell]
    total = len(traces["hidden"])
    spelled = bool(view.vocabulary and np.median(list(map(len, view.vocabulary))) <= 1)
    if spelled and view.inputs.shape == (total,):  # every other letter of a text would be no use
        view = replace(view, inputs=view.inputs[:CHARACTERS_SHOWN])
        traces = {name: values[:CHARACTERS_SHOWN] for name, values in traces.items()}
    steps = len(traces["hidden"])
    order = np.argsort(-traces[cell.keep_gate].mean(axis=0)) if cell.keep_gate else None
    strips = [_input_strip(view)] if view.inputs.ndim > 1 else []
    activity = np.zeros(steps)
    if cell.keep_gate:
        writes, holds = memory_events(layer, traces)
        strips.append(_event_strip(_fit(writes, order), _fit(holds, order)))
        activity = writes.mean(axis=1)
    strips += [_strip(f"{name}\ngate", _fit(traces[name], order), "cividis", 0, 1) for name in cell.gates]
    for name in ("cell", "hidden"):
        if name in traces:
            values = _fit(traces[name], order if traces[name].shape[1] == layer.hidden_size else None)
            reach = float(f"{np.percentile(np.abs(np.nan_to_num(values)), 99):.1g}") or 1
            strips.append(_strip(f"{name}\nstate", values, "RdBu_r", -reach, reach))

    limit = CHARACTERS_SHOWN if spelled else WORDS_SHOWN
    tokens = _tokens(view, activity, limit) if view.inputs.shape == (steps,) else {}
    below = 0.07 * max(map(len, tokens.values()), default=0)  # inches, for tokens on their side
    pixels = len(strips) * (STRIP_HEIGHT + GAP)
    xlabel = f"{'token' if tokens else 'step'} of sequence {view.index:,}"
    if steps > STRIP_WIDTH:
        xlabel += f" ({steps:,} steps, averaged to fit)"
    elif 0 < len(tokens) < total:
        xlabel += f" ({'the first ' * spelled}{len(tokens)} of {total:,})"
    units = f"units ({f'{STRIP_HEIGHT} of ' * (layer.hidden_size > STRIP_HEIGHT)}{layer.hidden_size:,})"
    height = canvas.TOP + canvas.BOTTOM + below + pixels / canvas.DPI
    figure, (axes,) = canvas.panels(xlabel, units, height=height, left=LEFT)
    _place(figure, axes, strips, round((canvas.CAPTION + canvas.BOTTOM + below) * canvas.DPI))
    axes.set_xlim(0.5, steps + 0.5)
    if tokens:
        _label_steps(axes, tokens, steps)
    if cell.keep_gate:
        bar = np.median(activity) + MARKED_SHARE
        marked = [step for step in _busiest(activity, 40) if activity[step] >= bar]
        axes.plot(np.add(marked, 1), np.full(len(marked), GAP / 2), "v", color=RED, ms=5, clip_on=False)
        many = Line2D([], [], marker="v", linestyle="", color=RED, label="many at once")
        canvas.legend(
            axes, [Patch(color=RED, label="clears and writes"), many, Patch(color=BLUE, label="holds")]
        )
    return figure


def _fit(values: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
    """From (T, H) to (rows, columns), with no more of either than a strip has pixels."""
    # Units are picked and not averaged, as states of opposite sign would cancel.
    rows = canvas.block_starts(values.shape[1], STRIP_HEIGHT)
    return canvas.finite(canvas.shrink(values[:, rows if order is None else order[rows]], STRIP_WIDTH)).T


def _strip(label: str, values: np.ndarray, colour_map: str, low: float, high: float) -> Strip:
    colours = colormaps[colour_map].with_extremes(bad="black")((values - low) / (high - low))
    return Strip(label, colours[..., :3], (colour_map, low, high))


def _input_strip(view: SequenceView) -> Strip:
    """Each feature over its own range, or the largest would hide the others."""
    values = _fit(view.inputs.reshape(len(view.inputs), -1))
    low, high = np.fmin.reduce(values, axis=1)[:, None], np.fmax.reduce(values, axis=1)[:, None]
    if len(values) > 1:
        return _strip("input\nfeatures", (values - low) / (high - low + 1e-30), "cividis", 0, 1)._replace(
            key=None
        )
    filled = np.linspace(1, 0, STRIP_HEIGHT)[:, None] <= 0.05 + 0.95 * (values - low) / (high - low + 1e-30)
    return Strip("input\nvalue", np.where(filled[..., None], to_rgb(canvas.GREY), to_rgb(PALE)))


def _event_strip(writes: np.ndarray, holds: np.ndarray) -> Strip:
    colours = np.array(to_rgb(PALE))
    for share, colour in ((holds, BLUE), (np.sqrt(writes), RED)):  # the root keeps rare writes visible
        colours = colours + share[..., None] * (to_rgb(colour) - colours)
    return Strip("writes,\nholds", colours)


def _place(figure: Figure, axes: Axes, strips: list[Strip], bottom: int) -> None:
    """Stacks the strips in one axes whose y is in pixels, with each one's colour key on its right."""
    pitch = STRIP_HEIGHT + GAP
    left, pixels = round(LEFT * canvas.DPI), len(strips) * pitch
    image = np.ones((pixels, STRIP_WIDTH + GAP + KEY_WIDTH, 3))
    for index, strip in enumerate(strips):
        rows, columns, _ = strip.colours.shape
        area = image[index * pitch + GAP : (index + 1) * pitch]
        stretched = strip.colours[np.arange(STRIP_HEIGHT) * rows // STRIP_HEIGHT]
        area[:, :STRIP_WIDTH] = stretched[:, np.arange(STRIP_WIDTH) * columns // STRIP_WIDTH]
        if strip.key:
            colour_map, low, high = strip.key
            area[:, -KEY_WIDTH:] = colormaps[colour_map](np.linspace(1.0, 0, STRIP_HEIGHT))[:, None, :3]
            x = 1 + (GAP + KEY_WIDTH + 5) / STRIP_WIDTH
            for value, y, align in ((high, index * pitch + GAP, "top"), (low, (index + 1) * pitch, "bottom")):
                axes.text(
                    x, y, canvas.number(value), va=align, size=8.5, transform=axes.get_yaxis_transform()
                )
    figure.figimage((255 * image).astype(np.uint8), left, bottom, origin="upper", zorder=-1)
    width, height = figure.bbox.size
    axes.set_position((left / width, bottom / height, STRIP_WIDTH / width, pixels / height))
    axes.set(ylim=(pixels, 0), frame_on=False)
    axes.set_yticks((np.arange(len(strips)) + 0.5) * pitch + GAP / 2, [strip.label for strip in strips])
    axes.tick_params(axis="y", length=0, labelcolor=canvas.INK, labelsize=9.5)


def _busiest(activity: np.ndarray, limit: int) -> list[int]:
    """The step with the most activity in each of at most `limit` equal stretches."""
    starts = canvas.block_starts(len(activity), limit)
    return [
        int(start + part.argmax()) for start, part in zip(starts, np.split(activity, starts[1:]), strict=True)
    ]


def _tokens(view: SequenceView, activity: np.ndarray, limit: int) -> dict[int, str]:
    """Labels by step. Where not all fit, those at which most units write, as far as they keep clear."""
    words, labels = view.vocabulary or [], dict[int, str]()
    clearance = len(activity) / limit
    for step in sorted(_busiest(activity, 200), key=lambda step: -activity[step]):
        if all(abs(step + 1 - other) >= clearance for other in labels):
            token = int(view.inputs[step])
            word = words[token] if 0 <= token < len(words) else str(token)
            labels[step + 1] = canvas.short(word.replace(" ", "␣"), 14)
    return labels


def _label_steps(axes: Axes, tokens: dict[int, str], steps: int) -> None:
    """As plain text, which costs a third of what ticks do."""
    room = 72 / canvas.DPI * STRIP_WIDTH / steps * np.diff(sorted(tokens)).min(initial=steps)  # in points
    size = min(9.5, max(6.5, room))
    axes.set_xticks([])
    for step, token in tokens.items():
        turn = 0 if len(token) == 1 or 0.65 * size * max(map(len, tokens.values())) < room else 90
        axes.text(step, axes.get_ylim()[0] + 5, token, size=size, rotation=turn, ha="center", va="top")
