"""Each cell's equations, forward and backward, written once for every schedule.

A step's inputs lie side by side as [x, 1, h], so that one matmul gives every pre-activation with its bias.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.load.layers import Layer
from lstmdoctor.measure.onednn import PACKED_FROM, FusedLSTM, multiplier


class Steps(NamedTuple):
    """Consecutive steps of one layer, time first."""

    slices: Tensor  # (T, N, slices × H)
    cell: Tensor | None  # (T, N, H)
    hidden: Tensor  # (T, N, output size)


# Takes (t, gradient to h_t, gradient to c_t from later steps).
# Returns the gradients to (the input's share of the pre-activations, h_{t−1}, c_t, c_{t−1}).
Backward = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]


Calls = Iterator[Callable[[], object]]
States = Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]  # for each step: h and c before it, and after it


def _tanh(values: Tensor, out: Tensor) -> Tensor:
    """NumPy's is ten times faster than PyTorch's on some CPUs."""
    if not values.is_cpu:
        return torch.tanh(values, out=out)
    np.tanh(values.numpy(), out.numpy())
    return out


class Equations:
    """A plain RNN, and what the gated cells share."""

    # Multiply-adds a step. Below it, Python's cost per step outweighs letting the native kernel run first.
    stepping_from = 100_000

    def __init__(self, layer: Layer) -> None:
        self.layer, self.size, self.count = layer, layer.hidden_size, len(layer.cell.slices)
        like = layer.weight_ih
        biases = [bias for bias in (layer.bias_ih, layer.bias_hh) if bias is not None]
        self.weight = torch.cat([like, sum(biases, like.new_zeros(len(like)))[:, None], layer.weight_hh], 1).T
        self.multiply = multiplier(self.weight)  # which sees what a gated cell goes on to change in it

    @property
    def native(self) -> Callable[..., tuple[Tensor, ...]] | None:
        """PyTorch's kernel for a whole sequence."""
        return torch.rnn_relu if self.layer.variant == "relu" else torch.rnn_tanh

    def steps_through(self, rows: int) -> bool:
        """Whether stepping beats replaying."""
        return self.native is None or (
            self.weight.is_cpu and rows * self.weight.numel() >= self.stepping_from
        )

    def run_native(self, x: Tensor, h: Tensor, c: Tensor, out: Tensor) -> None:
        """Fills `out` with every h."""
        layer, h = self.layer, h.contiguous()
        assert self.native is not None
        state, weights = (h, c) if self.count == 4 else h, list(layer.tensors.values())
        out.copy_(self.native(x, state, weights, layer.bias_ih is not None, 1, 0.0, False, False, False)[0])

    def filling(self, inputs: Tensor, slices: Tensor, states: States | None = None) -> Calls:
        """The calls that fill (T, N, ...) `slices` from [x, 1, h], and with `states` each step's h and c."""
        for given, whole in zip(inputs, slices, strict=True):
            yield partial(self._activate, given, whole)
            if states:
                yield partial(next(states)[2].copy_, whole)

    def _activate(self, inputs: Tensor, slices: Tensor) -> None:
        raw = self.multiply(inputs, slices)
        if self.layer.variant == "relu":
            torch.clamp_min(raw, 0, out=slices)
        else:
            _tanh(raw, slices)

    def backward(self, steps: Steps, h_before: Tensor, c_before: Tensor) -> Backward:
        h = steps.hidden
        slope = (h > 0).to(h.dtype) if self.layer.variant == "relu" else 1 - h * h
        to_h = multiplier(self.layer.weight_hh)

        def step(t: int, dh: Tensor, dc: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            dz = dh * slope[t]
            return dz, to_h(dz), dc, dc

        return step


class LSTMEquations(Equations):
    """Until its block is full, the candidate g is held as σ(−2z) = (1 − g) / 2: one sigmoid serves all."""

    stepping_from = 1_500_000  # the only fused kernel on a CPU
    # Gate values a step. oneDNN's kernel lays out the weights for every block, which must have a few steps.
    fused_up_to = 100_000

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.weight[:, 2 * self.size : 3 * self.size].mul_(-2)

    def steps_through(self, rows: int) -> bool:
        small = self.weight.numel() < PACKED_FROM and rows * 4 * self.size <= self.fused_up_to
        return not (small and FusedLSTM.takes(self.layer)) and super().steps_through(rows)

    @property
    def native(self) -> Callable[..., tuple[Tensor, ...]] | None:
        return torch.lstm

    def filling(self, inputs: Tensor, slices: Tensor, states: States | None = None) -> Calls:
        gates, shown = slices.chunk(4, 2), slices.new_empty(slices.shape[1], self.size)
        parts = zip(*gates, strict=True)
        for given, whole in zip(inputs, slices, strict=True):
            yield partial(self._activate, given, whole)
            if states:
                yield partial(self._advance, *next(parts), shown, *next(states)[1:])
        yield partial(torch.add, slices.new_ones(()), gates[2], alpha=-2, out=gates[2])

    def _activate(self, inputs: Tensor, slices: Tensor) -> None:
        torch.sigmoid(self.multiply(inputs, slices), out=slices)

    def _advance(self, *buffers: Tensor) -> None:
        i, f, held, o, shown, c, next_h, next_c = buffers
        _tanh(torch.addcmul(i, i, held, value=-2, out=next_c).addcmul_(f, c), shown)
        if self.layer.weight_hr is None:
            torch.mul(o, shown, out=next_h)
        else:
            torch.mm(shown.mul_(o), self.layer.weight_hr.T, out=next_h)

    def backward(self, steps: Steps, h_before: Tensor, c_before: Tensor) -> Backward:
        assert steps.cell is not None
        i, f, g, o = steps.slices.chunk(4, -1)
        shown = steps.cell.tanh()
        to_cell = o * (1 - shown * shown)
        slopes = torch.cat(
            [g * i * (1 - i), c_before * f * (1 - f), i * (1 - g * g), shown * o * (1 - o)], -1
        )
        projection, to_h = self.layer.weight_hr, multiplier(self.layer.weight_hh)

        def step(t: int, dh: Tensor, dc: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            dh = dh if projection is None else dh @ projection
            dc = torch.addcmul(dc, dh, to_cell[t])
            dz = torch.cat([dc, dc, dc, dh], 1).mul_(slopes[t])
            return dz, to_h(dz), dc, dc * f[t]

        return step


class GRUEquations(Equations):
    """The input's share of the candidate is found apart, so the matmul gives the share that is reset."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.split, self.reset_before = 2 * self.size, layer.variant == "reset-before"
        given = self.weight[: layer.input_size + 1, self.split :]
        own, self.reset_bias = given.clone(), given[-1]
        given.zero_()
        if layer.bias_hh is not None and not self.reset_before:
            own[-1] -= self.reset_bias.copy_(layer.bias_hh[self.split :])
        self.from_input = multiplier(own)

    @property
    def native(self) -> Callable[..., tuple[Tensor, ...]] | None:
        return None if self.reset_before else torch.gru

    def filling(self, inputs: Tensor, slices: Tensor, states: States | None = None) -> Calls:
        # Activations are much slower on a view with gaps, so the candidates are joined to the gates last.
        reset, update, candidate = slices.chunk(3, 2)
        raw, new = torch.empty_like(slices[0]), candidate.new_empty(candidate.shape)
        given, share = inputs.flatten(0, 1)[:, : self.layer.input_size + 1], new.flatten(0, 1)
        yield lambda: share.copy_(self.from_input(given, share))
        updates = iter(update)
        for parts in zip(inputs, slices, reset, new, strict=True):
            yield partial(self._activate_gates, raw, *parts)
            if states:
                h, _, next_h, _ = next(states)
                yield partial(torch.lerp, parts[-1], h, next(updates), out=next_h)
        yield partial(candidate.copy_, new)

    def _activate_gates(
        self, raw: Tensor, inputs: Tensor, slices: Tensor, reset: Tensor, new: Tensor
    ) -> None:
        torch.sigmoid(raw := self.multiply(inputs, raw), out=slices)
        if self.reset_before:
            new.addmm_(reset * inputs[:, -self.size :], self.weight[-self.size :, self.split :])
        else:
            new.addcmul_(reset, raw.narrow(1, self.split, self.size))
        _tanh(new, new)

    def backward(self, steps: Steps, h_before: Tensor, c_before: Tensor) -> Backward:
        r, z, n = steps.slices.chunk(3, -1)
        w_gates, w_new = self.layer.weight_hh.split(self.split)
        was_reset = h_before if self.reset_before else h_before @ w_new.T + self.reset_bias
        to_new, to_update, to_reset = (
            (1 - z) * (1 - n * n),
            (h_before - n) * z * (1 - z),
            was_reset * r * (1 - r),
        )

        def step(t: int, dh: Tensor, dc: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            dn = dh * to_new[t]
            through_reset = dn @ w_new if self.reset_before else dn
            back = through_reset * r[t] if self.reset_before else (dn * r[t]) @ w_new
            dz = torch.cat([through_reset * to_reset[t], dh * to_update[t], dn], 1)
            return dz, back.addmm_(dz[:, : self.split], w_gates).addcmul_(dh, z[t]), dc, dc

        return step


def equations_for(layer: Layer) -> Equations:
    return {"lstm": LSTMEquations, "gru": GRUEquations, "rnn": Equations}[layer.cell.kind](layer)
