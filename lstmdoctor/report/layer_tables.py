"""Each layer's gates and weights in a terminal."""

import numpy as np
from rich.console import Console
from rich.text import Text

from lstmdoctor.cells import CELLS
from lstmdoctor.report.sparks import heatmap, sparkline
from lstmdoctor.report.text import plain
from lstmdoctor.results import Diagnosis, LayerSummary

_LABEL, _FIGURES = 12, 28
_FADED = 1e-6  # the foot of the gradient's log axis


def _chart_width(console: Console, used: int) -> int:
    return max(10, min(console.width, 100) - used)


def _line(console: Console, *parts: str | tuple[str, str] | Text) -> None:
    console.print(Text.assemble(*parts), soft_wrap=True)


def _axis(first: str, last: int, width: int) -> str:
    return f"{first} ".ljust(width - len(f" {last:,}"), "─") + f" {last:,}"


def _title(console: Console, layer: LayerSummary, columns: str) -> None:
    name = plain(layer.name)
    if len(name) >= _LABEL:
        _line(console, (name, "bold"))
    _line(console, ((name if len(name) < _LABEL else "").ljust(_LABEL), "bold"), (columns, "dim"))


def print_gates(layer: LayerSummary, console: Console) -> None:
    assert layer.hidden_norm is not None
    width = _chart_width(console, _LABEL + _FIGURES)

    def row(label: str, figures: str, chart: str) -> None:
        _line(console, label.ljust(_LABEL), figures.ljust(_FIGURES), (chart, "blue"))

    _title(
        console,
        layer,
        " mean  closed  open  stuck".ljust(_FIGURES) + _axis("step 1", len(layer.hidden_norm), width),
    )
    for name, gate in layer.gates.items():
        figures = f"{gate.mean:5.2f}  {gate.closed:6.0%}  {gate.open:4.0%}  {gate.stuck:5.0%}"
        row(name, figures, sparkline(gate.step_mean, width, -1 if name == "candidate" else 0, 1))
    for name, sizes in (("|h|", layer.hidden_norm), ("|c|", layer.cell_norm)):
        if sizes is not None:
            row(name, f"{sizes.mean():5.2f}  peak {sizes.max():.3g}", sparkline(sizes, width, 0))
    if layer.lag is not None and len(layer.lag.hidden) > 1:
        gradient = layer.lag.hidden if layer.lag.cell is None else layer.lag.cell
        logs = np.log10(np.maximum(gradient, _FADED))[::-1]
        chart = sparkline(logs, width, min(-2, logs.min()), max(0, logs.max()))
        row("gradient", f"×{gradient[-1]:.2g} at lag {len(gradient) - 1:,} (log)", chart)
    if layer.time_scales is not None:
        median, longest = (
            "over 10,000" if v > 1e4 else f"{v:,.{int(v < 10)}f}"
            for v in np.quantile(layer.time_scales, [0.5, 1])
        )
        _line(console, "time scale".ljust(_LABEL), f"median {median} steps, longest {longest}")


def print_heatmap(diagnosis: Diagnosis, console: Console) -> None:
    view = diagnosis.exhibits.sequence
    layer = next((each for each in diagnosis.layers if view and each.name in view.traces), None)
    gate = layer and CELLS[layer.cell].keep_gate
    if view is None or layer is None or not gate or len(view.traces[layer.name][gate]) < 2:
        return
    values, width = view.traces[layer.name][gate], _chart_width(console, _LABEL)
    colour = console.color_system in ("256", "truecolor") and not console.no_color
    key = "purple 0, yellow 1" if colour else "blank 0, solid 1"
    console.print()
    _line(console, (f"{plain(layer.name)} {gate} gate", "bold"), (f", sequence {view.index} ({key})", "dim"))
    rows = heatmap(values, width, 6, colour)
    for index, row in enumerate(rows):
        _line(console, ((f"{layer.hidden_size:,} units" if index == 0 else "").ljust(_LABEL), "dim"), row)
    _line(console, " " * _LABEL, (_axis("step 1", len(values), width), "dim"))


def print_weights(diagnosis: Diagnosis, console: Console) -> None:
    for layer in diagnosis.layers:
        rows = layer.hidden_size * len(layer.spectral_norm)
        console.print()
        _line(
            console,
            (plain(layer.name), "bold"),
            f"  {layer.cell.upper()} {layer.input_size:,} → {layer.hidden_size:,}, {layer.parameters:,} "
            "parameters",
        )
        _line(
            console,
            ("slice".ljust(_LABEL) + "      rows  bias mean    std  spectral norm  slice score", "dim"),
        )
        for slot, (name, norm) in enumerate(layer.spectral_norm.items()):
            span = f"{slot * layer.hidden_size}:{(slot + 1) * layer.hidden_size}"
            bias = (
                f"{layer.bias[name].mean():+9.2f}  {layer.bias[name].std():5.2f}"
                if layer.bias
                else f"{'none':>9}{'':7}"
            )
            _line(
                console, f"{name:<{_LABEL}}{span:>10}  {bias}  {norm:13.2f}  {layer.slice_scores[name]:11.1f}"
            )
        _line(
            console,
            (
                f"weight_ih is {rows}×{layer.input_size}; weight_hh has {layer.weight_growth:.2g} times its "
                "default initial size",
                "dim",
            ),
        )
    if diagnosis.layers:
        recurrent = sum(layer.parameters for layer in diagnosis.layers)
        console.print()
        _line(console, f"{diagnosis.parameters:,} parameters, {recurrent:,} of them recurrent")
