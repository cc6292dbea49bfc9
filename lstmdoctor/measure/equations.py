"""Each cell's equations, forward and backward, written once for every schedule.

All slices of a step lie side by side in one buffer. The candidate is held as (g + 1) / 2, which is σ(2z), so
that a single sigmoid serves the whole buffer; it is several times faster than tanh on a CPU.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lstmdoctor.load.layers import Layer


class Steps(NamedTuple):
    """Consecutive steps of one layer, time first."""

    slices: Tensor  # (T, N, slices × H)
    cell: Tensor | None  # (T, N, H)
    hidden: Tensor  # (T, N, output size)


# Takes (t, gradient to h_t, gradient to c_t from later steps).
# Returns the gradients to (the input's share of the pre-activations, h_{t−1}, c_t, c_{t−1}).
Backward = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]


class Equations:
    """A plain RNN, and what the gated cells share."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.size = layer.hidden_size
        self.count = len(layer.cell.slices)
        gain = layer.weight_ih.new_ones(self.count, self.size)
        gain[layer.cell.slices.index("candidate")] = 2
        gain = gain.flatten()
        self.w_in, self.w_back = layer.weight_ih.T * gain, layer.weight_hh.T * gain
        self.b_in, self.b_back = (
            torch.zeros_like(gain) if bias is None else bias * gain for bias in (layer.bias_ih, layer.bias_hh)
        )
        self.bias = self.b_in + self.b_back

    @property
    def native(self) -> Callable[..., tuple[Tensor, ...]] | None:
        """PyTorch's kernel for a whole sequence."""
        return torch.rnn_relu if self.layer.variant == "relu" else torch.rnn_tanh

    def drive(self, x: Tensor, slices: Tensor) -> None:
        """Starts `slices` (rows, slices × H) with the input's share of the pre-activations."""
        torch.addmm(self.bias, x, self.w_in, out=slices)

    def activate(self, slices: Tensor, h: Tensor) -> None:
        """Adds the previous state's share and applies the activations, in place."""
        slices.addmm_(h, self.w_back)
        if self.layer.variant == "relu":
            slices.relu_().mul_(0.25).add_(0.5)
        else:
            slices.sigmoid_()

    def advance(self, slices: Tensor, h: Tensor, c: Tensor, next_h: Tensor, next_c: Tensor) -> None:
        torch.mul(slices, 2, out=next_h).sub_(1)

    def backward(self, steps: Steps, h_before: Tensor, c_before: Tensor) -> Backward:
        """Here `steps` holds the candidate itself."""
        h = steps.hidden
        slope = (h > 0).to(h.dtype) if self.layer.variant == "relu" else 1 - h * h

        def step(t: int, dh: Tensor, dc: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            dz = dh * slope[t]
            return dz, dz @ self.layer.weight_hh, dc, dc

        return step


class LSTMEquations(Equations):
    @property
    def native(self) -> Callable[..., tuple[Tensor, ...]] | None:
        return torch.lstm

    @staticmethod
    def written(i: Tensor, g: Tensor, out: Tensor) -> Tensor:
        """What a step adds to the cell."""
        return torch.mul(g, 2, out=out).sub_(1).mul_(i)

    def advance(self, slices: Tensor, h: Tensor, c: Tensor, next_h: Tensor, next_c: Tensor) -> None:
        i, f, g, o = slices.chunk(4, 1)
        self.written(i, g, next_c).addcmul_(f, c)
        projection = self.layer.weight_hr
        shown = next_h if projection is None else torch.empty_like(c)
        torch.mul(next_c, -2, out=shown).sigmoid_()
        torch.addcmul(o, o, shown, value=-2, out=shown)  # o·tanh(c), as tanh(c) = 1 − 2σ(−2c)
        if projection is not None:
            torch.mm(shown, projection.T, out=next_h)

    def backward(self, steps: Steps, h_before: Tensor, c_before: Tensor) -> Backward:
        assert steps.cell is not None
        i, f, g, o = steps.slices.chunk(4, -1)
        shown = steps.cell.tanh()
        to_cell = o * (1 - shown * shown)
        slopes = torch.cat(
            [g * i * (1 - i), c_before * f * (1 - f), i * (1 - g * g), shown * o * (1 - o)], -1
        )
        projection = self.layer.weight_hr

        def step(t: int, dh: Tensor, dc: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            dh = dh if projection is None else dh @ projection
            dc = torch.addcmul(dc, dh, to_cell[t])
            dz = torch.cat([dc, dc, dc, dh], 1).mul_(slopes[t])
            return dz, dz @ self.layer.weight_hh, dc, dc * f[t]

        return step


class GRUEquations(Equations):
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.split = 2 * self.size
        self.reset_before = layer.variant == "reset-before"
        self.w_gates, self.w_new = (part.contiguous() for part in self.w_back.split(self.split, 1))
        self.b_new = self.b_back[self.split :]
        if not self.reset_before:  # the reset gate scales this bias, so it cannot be summed with the other
            self.bias[self.split :] = self.b_in[self.split :]

    @property
    def native(self) -> Callable[..., tuple[Tensor, ...]] | None:
        return None if self.reset_before else torch.gru

    def activate(self, slices: Tensor, h: Tensor) -> None:
        gates, new = slices.split(self.split, 1)
        reset = gates.addmm_(h, self.w_gates).sigmoid_()[:, : self.size]
        if self.reset_before:
            new.addmm_(reset * h, self.w_new)
        else:
            new.addcmul_(reset, torch.addmm(self.b_new, h, self.w_new))
        new.sigmoid_()

    def advance(self, slices: Tensor, h: Tensor, c: Tensor, next_h: Tensor, next_c: Tensor) -> None:
        _, update, new = slices.chunk(3, 1)
        torch.mul(new, 2, out=next_h).sub_(1).lerp_(h, update)

    def backward(self, steps: Steps, h_before: Tensor, c_before: Tensor) -> Backward:
        r, z, n = steps.slices.chunk(3, -1)
        w_gates, w_new = self.layer.weight_hh.split(self.split)
        was_reset = h_before if self.reset_before else (h_before @ self.w_new + self.b_new) / 2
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
