"""Each cell's equations, forward and backward, written once for every schedule.

A step's inputs lie side by side as [x, 1, h], so that one matmul gives every pre-activation with its bias.
The candidate g is held as σ(−2z), which is (1 − g) / 2, so that one sigmoid serves all slices; on a CPU it is
several times faster than tanh.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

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


class Equations:
    """A plain RNN, and what the gated cells share."""

    # Multiply-adds a step. Below it, Python's cost per step outweighs letting the native kernel run first.
    stepping_from = 100_000

    def __init__(self, layer: Layer) -> None:
        self.layer, self.size, self.count = layer, layer.hidden_size, len(layer.cell.slices)
        like = layer.weight_ih
        self.minus_two, self.one = like.new_tensor(-2), like.new_tensor(1)  # Python scalars cost more a call
        biases = [bias for bias in (layer.bias_ih, layer.bias_hh) if bias is not None]
        weight = torch.cat([like, sum(biases, like.new_zeros(len(like)))[:, None], layer.weight_hh], 1)
        layer.sliced(weight)[layer.cell.slices.index("candidate")] *= -2
        self.weight = weight.T

    @cached_property
    def multiply(self) -> Callable[..., Tensor]:
        return multiplier(self.weight)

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

    def candidate(self, held: Tensor, out: Tensor) -> Tensor:
        return torch.add(self.one, held, alpha=-2, out=out)

    def filling(self, inputs: Tensor, slices: Tensor, states: States | None = None) -> Calls:
        """The calls that fill (T, N, ...) `slices` from [x, 1, h], and with `states` each step's h and c."""
        parts = zip(*slices.chunk(self.count, 2), strict=True)
        for given, whole in zip(inputs, slices, strict=True):
            yield partial(self.activate, self.multiply, given, whole)
            if states:
                yield partial(self.advance, next(parts), *next(states))

    def activate(self, multiply: Callable[..., Tensor], inputs: Tensor, slices: Tensor) -> None:
        if self.layer.variant == "relu":
            torch.clamp_max(multiply(inputs, out=slices), 0, out=slices).mul_(0.25).add_(0.5)
        else:
            torch.sigmoid(multiply(inputs, out=slices), out=slices)

    def advance(self, slices: Sequence[Tensor], h: Tensor, c: Tensor, next_h: Tensor, next_c: Tensor) -> None:
        self.candidate(slices[0], next_h)

    def backward(self, steps: Steps, h_before: Tensor, c_before: Tensor) -> Backward:
        """Here `steps` holds the candidate itself."""
        h = steps.hidden
        slope = (h > 0).to(h.dtype) if self.layer.variant == "relu" else 1 - h * h
        to_h = multiplier(self.layer.weight_hh)

        def step(t: int, dh: Tensor, dc: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            dz = dh * slope[t]
            return dz, to_h(dz), dc, dc

        return step


class LSTMEquations(Equations):
    stepping_from = 1_500_000  # the only fused kernel on a CPU
    # Gate values a step. oneDNN's kernel lays out the weights for every block, which must have a few steps.
    fused_up_to = 2**17

    def steps_through(self, rows: int) -> bool:
        small = self.weight.numel() < PACKED_FROM and rows * 4 * self.size <= self.fused_up_to
        return not (small and FusedLSTM.takes(self.layer)) and super().steps_through(rows)

    @property
    def native(self) -> Callable[..., tuple[Tensor, ...]] | None:
        return torch.lstm

    @staticmethod
    def written(i: Tensor, held: Tensor, out: Tensor) -> Tensor:
        """i·g: what a step adds to the cell."""
        return torch.addcmul(i, i, held, value=-2, out=out)

    def advance(self, slices: Sequence[Tensor], h: Tensor, c: Tensor, next_h: Tensor, next_c: Tensor) -> None:
        i, f, g, o = slices
        self.written(i, g, next_c).addcmul_(f, c)
        held = torch.mul(next_c, self.minus_two).sigmoid_()  # tanh(c), held as the candidate is
        if self.layer.weight_hr is None:
            self.written(o, held, next_h)
        else:
            torch.mm(self.written(o, held, held), self.layer.weight_hr.T, out=next_h)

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
    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.split, self.inputs = 2 * self.size, layer.input_size
        self.reset_before = layer.variant == "reset-before"
        gates, new = (part.contiguous() for part in self.weight.split(self.split, 1))
        self.w_given, self.w_new = new[: self.inputs + 1].clone(), new[self.inputs :]
        if layer.bias_hh is not None and not self.reset_before:  # the reset gate scales this bias too
            self.w_new[0] = -2 * layer.bias_hh[self.split :]
            self.w_given[-1] -= self.w_new[0]
        self.to_gates, self.to_new = multiplier(gates), multiplier(self.w_new)

    @property
    def native(self) -> Callable[..., tuple[Tensor, ...]] | None:
        return None if self.reset_before else torch.gru

    def filling(self, inputs: Tensor, slices: Tensor, states: States | None = None) -> Calls:
        # Sigmoid is much slower on a view with gaps, so the parts are made whole and then joined.
        gates, new = (slices.new_empty(*slices.shape[:2], size) for size in (self.split, self.size))
        yield partial(
            torch.mm, inputs.flatten(0, 1)[:, : self.inputs + 1], self.w_given, out=new.flatten(0, 1)
        )
        parts = zip(inputs, inputs[..., self.inputs :], gates, *gates.chunk(2, 2), new, strict=True)
        for given, carried, both, reset, update, candidate in parts:
            yield partial(self.activate, self.to_gates, given, both)
            yield partial(self._finish_candidate, carried, reset, candidate)
            if states:
                yield partial(self.advance, (reset, update, candidate), *next(states))
        yield partial(torch.cat, [gates, new], 2, out=slices)

    def _finish_candidate(self, carried: Tensor, reset: Tensor, candidate: Tensor) -> None:
        """`carried` is [1, h], and `candidate` holds the input's share."""
        if self.reset_before:
            candidate.addmm_(reset * carried[:, 1:], self.w_new[1:]).sigmoid_()
        else:
            candidate.addcmul_(reset, self.to_new(carried)).sigmoid_()

    def advance(self, slices: Sequence[Tensor], h: Tensor, c: Tensor, next_h: Tensor, next_c: Tensor) -> None:
        self.candidate(slices[2], next_h).lerp_(h, slices[1])

    def backward(self, steps: Steps, h_before: Tensor, c_before: Tensor) -> Backward:
        r, z, n = steps.slices.chunk(3, -1)
        w_gates, w_new = self.layer.weight_hh.split(self.split)
        was_reset = h_before if self.reset_before else h_before @ w_new.T + self.w_new[0] / -2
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
