"""What all pictures share: size, colours, axes and rendering.

Laying out text is most of matplotlib's time, so margins are fixed, ticks are few and nothing is drawn twice.
"""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from lstmdoctor.report.sparks import resample
from lstmdoctor.report.text import plain

# Okabe and Ito's palette, which stays distinct in every common kind of colour blindness
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
INK, GREY, PALE = "#1c2430", "#66707d", "#e8ebef"
SLICE_COLOURS = {
    "input": ORANGE,
    "forget": BLUE,
    "candidate": GREEN,
    "output": PURPLE,
    "reset": ORANGE,
    "update": BLUE,
}

DPI = 150
WIDTH = 6.4  # inches, as are the margins: narrow enough to be read on a phone
TOP, BOTTOM, RIGHT = 0.7, 0.56, 0.25
CAPTION = 0.72  # the strip below the axes that says how to read them
MAX_POINTS = 400
ROUND = [1, 2, 5, 10]  # steps between ticks
# Tokens and names in scripts that matplotlib's own font lacks
OTHER_SCRIPTS = ("Noto Sans CJK JP", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI", "Arial Unicode MS")


@contextmanager
def house_style() -> Iterator[None]:
    """Neither takes on nor changes the user's own matplotlib settings."""
    with (
        matplotlib.style.context(["default", _style()]),
        warnings.catch_warnings(),
        np.errstate(all="ignore"),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


@cache
def _style() -> dict[str, Any]:
    installed = set(fontManager.get_font_names())
    return {
        "font.family": ["DejaVu Sans", *(name for name in OTHER_SCRIPTS if name in installed)],
        "font.size": 10.5,
        "text.parse_math": False,
        "text.hinting": "no_hinting",
        "text.color": INK,
        "axes.edgecolor": GREY,
        "axes.labelcolor": INK,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlesize": 10.5,
        "axes.titley": 1.0,  # a fixed place, which matplotlib need not work out
        "axes.prop_cycle": cycler(color=[BLUE, ORANGE, GREEN, PURPLE, SKY, RED]),
        "xtick.color": GREY,
        "ytick.color": GREY,
        "lines.linewidth": 2,
    }


def panels(
    xlabel: str, ylabel: str, rows: int = 1, columns: int = 1, height: float = 3.3, left: float = 0.92
) -> tuple[Figure, list[Axes]]:
    """A figure with a grid of axes, row by row, under one pair of axis labels. Sizes are in inches."""
    total = height + CAPTION
    figure = Figure(figsize=(WIDTH, total), dpi=DPI)
    bottom, top = (CAPTION + BOTTOM) / total, 1 - TOP / total
    figure.subplots_adjust(left / WIDTH, bottom, 1 - RIGHT / WIDTH, top, wspace=0.14)
    figure.text((left + WIDTH - RIGHT) / 2 / WIDTH, (CAPTION + 0.1) / total, xlabel, ha="center")
    figure.text(0.1 / WIDTH, (bottom + top) / 2, ylabel, va="center", rotation=90)
    all_axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in all_axes:
        axes.xaxis.set_major_locator(MaxNLocator(6 // columns or 1, steps=ROUND, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=ROUND))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: number(value, digits=5)))
            axis.set_label_coords(0, 0)  # or matplotlib measures every tick to place the unused label
    return figure, all_axes


def log_scale(axes: Axes, which: Literal["x", "y"], values: np.ndarray) -> None:
    """A log axis that spans whole decades around the positive `values`."""
    values = np.asarray(values, dtype=float)
    decades = np.log10(values[np.isfinite(values) & (values > 0)]).clip(-60, 60)
    low, high = (np.floor(decades.min()), np.ceil(decades.max())) if decades.size else (0, 1)
    high = max(high, low + 1)
    margin = 0.03 * (high - low)
    axes.set(**{f"{which}lim": (10 ** (low - margin), 10 ** (high + margin))})
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_locator(LogLocator(numticks=7))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))


def line(axes: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> None:
    """Plots a curve of any length. Long ones keep their peaks and dips, and short ones show their points."""
    x, y = np.asarray(x, dtype=float), finite(y)
    if len(y) > 2 * MAX_POINTS:
        starts = block_starts(len(y), MAX_POINTS)
        y = np.column_stack([np.fmin.reduceat(y, starts), np.fmax.reduceat(y, starts)]).ravel()
        x = x[starts].repeat(2)
        style = {"linewidth": 1.2, **style}
    axes.plot(x, y, **{"marker": "o" if np.isfinite(y).sum() <= 16 else "", "markersize": 4, **style})


def legend(axes: Axes, handles: Sequence[Any] | None = None) -> None:
    """In one row between the title and the axes, where it can hide no data."""
    axes.legend(
        handles=handles,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=5,
        frameon=False,
        fontsize=9.5,
        borderaxespad=0.1,
        borderpad=0.2,
        handlelength=1.5,
        handletextpad=0.5,
        columnspacing=1.2,
    )


def finite(values: np.ndarray) -> np.ndarray:
    """As floats, with NaN, which is left undrawn, in place of infinities."""
    values = np.asarray(values, dtype=float)
    return np.where(np.abs(values) < 1e100, values, np.nan)


def block_starts(size: int, limit: int) -> np.ndarray:
    return np.arange(min(size, limit)) * size // min(size, limit)


def shrink(values: np.ndarray, limit: int = MAX_POINTS) -> np.ndarray:
    """Averages neighbouring rows until no more than `limit` are left."""
    return values if len(values) <= limit else resample(values, limit)


def number(value: float, digits: int = 3) -> str:
    text = f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value + 0.0:.{digits}g}"
    return text.replace("e+0", "e").replace("e+", "e").replace("e-0", "e-").replace("-", "−")


def short(name: str, limit: int) -> str:
    """A user's name or token, cut in the middle, since layers' names differ at the end."""
    name, half = plain(name), (limit - 1) // 2
    return name if len(name) <= limit else f"{name[:half]}…{name[-half:]}"


def to_png(figure: Figure, title: str, reading: str, signature: str) -> bytes:
    total = figure.get_figheight()
    figure.text(0.1 / WIDTH, 1 - 0.27 / total, title, fontsize=11.5, fontweight="bold")
    caption = textwrap.fill(reading, 98)
    figure.text(0.1 / WIDTH, (CAPTION - 0.08) / total, caption, fontsize=8.5, color=GREY, va="top")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    metadata, file = PngInfo(), io.BytesIO()
    metadata.add_text("Software", signature)
    image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
    image.save(file, "png", pnginfo=metadata, compress_level=3)
    return file.getvalue()
