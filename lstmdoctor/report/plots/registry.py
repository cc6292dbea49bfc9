"""What a plot is, and which one proves which finding."""

import importlib
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from matplotlib.figure import Figure

from lstmdoctor.report import plots
from lstmdoctor.report.plots.canvas import CAPTION, WIDTH, house_style, short, to_png
from lstmdoctor.results import Diagnosis, Finding, LayerSummary

Draw = TypeVar("Draw", bound=Callable[..., Figure | None])


@dataclass(frozen=True)
class Plot:
    """Use as a decorator on `draw(diagnosis)`, which returns None where it has nothing to show.

    Start the figure with `canvas.panels`. The title and the reading are added to it.
    """

    name: str  # of its PNG file
    title: str
    reading: str  # how to read it, in under 300 characters
    proves: tuple[str, ...] = ()  # the rules whose findings it stands beside
    order: int = 50  # lower comes first on the page, and wins where two prove one rule
    only_as_proof: bool = False

    def __call__(self, draw: Draw) -> Draw:
        DECLARED[self] = draw
        return draw


class LayerPlot(Plot):
    """The same for `draw(diagnosis, layer)`, which is called for each layer."""


DECLARED: dict[Plot, Callable[..., Figure | None]] = {}


@dataclass(frozen=True)
class Picture:
    file: str
    title: str
    reading: str
    layer: str | None
    png: bytes
    aspect: float  # width over height, without the reading at the bottom, which the page sets as text


def signature(file: str) -> str:
    """Stands at the start of each file of a report, so that a later run knows what it may replace."""
    return f"lstmdoctor report: {file}"


class Gallery:
    """The pictures of one diagnosis, each drawn at most once."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        for module in pkgutil.iter_modules(plots.__path__):
            importlib.import_module(f"{plots.__name__}.{module.name}")
        self._diagnosis = diagnosis
        self._plots = sorted(DECLARED, key=lambda plot: (plot.order, plot.name))
        self._drawn: dict[tuple[Plot, str | None], Picture | None] = {}

    def proof_of(self, finding: Finding) -> Picture | None:
        layers = self._diagnosis.layers
        named = [layer for layer in layers if f"{layer.name}.".startswith(f"{finding.where}.")]
        named = named or layers[::-1] * (finding.where == "model")  # a bare nn.LSTM has no name of its own
        for plot in self._plots:
            if finding.rule in plot.proves:
                for layer in named if isinstance(plot, LayerPlot) else (None,):
                    if picture := self._picture(plot, layer):
                        return picture
        return None

    def pictures(self) -> list[Picture]:
        proofs = list(map(self.proof_of, self._diagnosis.findings))
        others = [
            self._picture(plot, layer)
            for plot in self._plots
            if not plot.only_as_proof
            for layer in (self._diagnosis.layers if isinstance(plot, LayerPlot) else (None,))
        ]
        return list(dict.fromkeys(filter(None, others + proofs)))

    def _picture(self, plot: Plot, layer: LayerSummary | None) -> Picture | None:
        key = plot, layer.name if layer else None
        if key not in self._drawn:
            with house_style():
                figure = DECLARED[plot](self._diagnosis, *([layer] if layer else []))
                self._drawn[key] = None if figure is None else self._render(figure, *key)
        return self._drawn[key]

    def _render(self, figure: Figure, plot: Plot, layer: str | None) -> Picture:
        stem, title = plot.name, plot.title
        if layer is not None:
            stem = re.sub(r"[^\w.-]", "_", f"{layer[-80:]}-{stem}", flags=re.ASCII).lstrip(".-")
            title = f"{short(layer, 58 - len(title))}: {title}"
        taken = {picture.file.lower() for picture in self._drawn.values() if picture}
        file = f"{stem}-{len(taken)}.png" if f"{stem}.png".lower() in taken else f"{stem}.png"
        png = to_png(figure, title, plot.reading, signature(file))
        return Picture(file, title, plot.reading, layer, png, WIDTH / (figure.get_figheight() - CAPTION))
