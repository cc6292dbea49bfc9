"""Shortcuts through oneDNN, the library behind PyTorch's fused CPU kernels. None of them is needed."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from lstmdoctor.load.layers import Layer

# `mm` lays the weights out anew at every step, which takes up to three times as long on few rows, and on
# AMD's CPUs it runs at half of oneDNN's rate. But each call to oneDNN costs 10 µs.
PACKED_FROM = 300_000  # weights
PACKED_WORK = 2_000_000  # multiply-adds
_PAGE = 1024  # floats


def _serves(weight: Tensor) -> bool:
    usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(usable) and weight.is_cpu and weight.dtype == torch.float32


def multiplier(weight: Tensor) -> Callable[..., Tensor]:
    """Gives `inputs @ weight`, for which it may use a buffer `out`. The weights are read on first use."""
    fewest = 3 if weight.numel() >= PACKED_FROM else PACKED_WORK / weight.numel()
    fewest = fewest if _serves(weight) else math.inf
    packed = cache(lambda: torch.ops.mkldnn._reorder_linear_weight(weight.T.contiguous(), 128))

    def multiply(inputs: Tensor, out: Tensor | None = None) -> Tensor:
        if inputs.shape[0] < fewest:
            return torch.mm(inputs, weight, out=out)
        return torch.ops.mkldnn._linear_pointwise.default(inputs.contiguous(), packed(), None, "none", [], "")

    return multiply


class FusedLSTM:
    """Runs the kernel as for training, and reads the gates and cells that it keeps for its backward pass.

    Their layout is oneDNN's own affair, so the first result is checked against the cell's equation.
    """

    @staticmethod
    def takes(layer: Layer) -> bool:
        return layer.cell.kind == "lstm" and layer.weight_hr is None and _serves(layer.weight_ih)

    def __init__(self, layer: Layer, steps: int, rows: int) -> None:
        size, weight = layer.hidden_size, layer.weight_ih
        biases = [weight.new_zeros(4 * size) if b is None else b for b in (layer.bias_ih, layer.bias_hh)]
        self.weights = [tensor.contiguous() for tensor in (weight, layer.weight_hh, *biases)]
        self.size, self.checked = size, False
        # The gates come first, then h twice, then c for the layer below and for this one, each from step −1.
        width, states = _padded(4 * size), 2 * (steps + 1) * rows
        before = (
            steps * rows * width,
            steps * rows * _padded(size),
            states * _padded(max(size, weight.shape[1])),
        )
        start = sum(-(-part // _PAGE) * _PAGE for part in before) + (steps + 2) * rows * size
        self.gates = (steps, rows, 4 * size), (rows * width, width, 1), 0
        self.cells = (steps, rows, size), (rows * size, size, 1), start
        self.end = start + steps * rows * size

    def __call__(self, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """i f g o, c and h for two or more steps; None if they are not where they should be."""
        x, h, c = x.contiguous(), h.contiguous(), c.contiguous()
        with torch.enable_grad():
            hidden, _, last, kept = torch.ops.aten.mkldnn_rnn_layer.default(
                x, *self.weights, h, c, False, [], 2, self.size, 1, True, False, False, True
            )
        if kept is None or len(kept := kept.view(torch.float32)) < self.end:
            return None
        gates, cells = kept.as_strided(*self.gates), kept.as_strided(*self.cells)
        if not self.checked:
            i, f, g, _ = gates[-1].chunk(4, 1)
            error = (i * g).addcmul_(f, cells[-2]).sub_(last).abs_().max()
            if not float(error) < 1e-5 * float(last.abs().max()):
                return None
            self.checked = True
        cells[-1] = last
        return gates, cells, hidden


def _padded(width: int) -> int:
    """Rows fill whole cache lines, and avoid strides that would compete for the same ones."""
    width = -(-width // 16) * 16
    return width + 16 * (width % 256 == 0)
