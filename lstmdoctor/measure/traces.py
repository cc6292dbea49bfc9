"""Every gate and state at every step, and the gradient that reaches each."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lstmdoctor.load.layers import Layer
from lstmdoctor.measure.equations import Steps
from lstmdoctor.measure.replay import Sweep
from lstmdoctor.measure.schedules import zeros
from lstmdoctor.options import SEED


@dataclass(frozen=True)
class Trace:
    """One layer's values, each (N, T, H) and also an attribute.

    LSTM: `.input .forget .candidate .output .cell .hidden`. GRU: `.reset .update .candidate .hidden`.
    Steps that packing left out are 0.
    """

    values: dict[str, Tensor]
    real: Tensor  # (N, T), False at padded steps

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["values"][name]
        except KeyError:
            raise AttributeError(name) from None


@dataclass
class Recording:
    """One layer over one forward pass. A module that is called once per step makes many pieces."""

    layer: Layer
    sweeps: list[Sweep] = field(default_factory=list)
    pieces: list[dict[str, Tensor]] = field(default_factory=list)

    def __getitem__(self, name: str) -> Tensor:
        """(N, T, ...) in the model's order. Gradients that never arrived are 0.

        Beside a trace's values there are "x", "real" and, after a backward pass, these sizes by step:
        "read" (the gradient that comes from outside the layer), "hidden_gradient" and "cell_gradient".
        """
        parts = [
            piece[name] if name in piece else torch.zeros_like(piece["hidden"][..., 0])
            for piece in self.pieces
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def in_reading_order(self, name: str) -> Tensor:
        return self[name].flip(1) if self.layer.reverse else self[name]

    def trace(self, steps: int | None = None) -> Trace:
        """Packing cuts a batch to its longest sequence; `steps` pads it back to the input's width."""
        cell = self.layer.cell
        names = (*cell.slices, *["cell"] * (cell.kind == "lstm"), "hidden")
        values, real = {name: self[name] for name in names}, self["real"]
        if self.sweeps[0].packed and (missing := (steps or 0) - real.shape[1]) > 0:
            values = {name: functional.pad(each, (0, 0, 0, missing)) for name, each in values.items()}
            real = functional.pad(real, (0, missing))
        return Trace(values, real)


class Recorder(dict[str, Recording]):
    """An observer for `replaying`. A module's second, separate use in one pass is named `lstm.l0#2`."""

    def __init__(self, with_inputs: bool = True) -> None:
        self.with_inputs = with_inputs
        self.uses: dict[str, int] = {}
        self.anchor = torch.empty(0, requires_grad=True)

    def backpropagate(self, output: Tensor, mix: Tensor | None = None) -> None:
        """Fills in the recordings' gradients, and touches no parameter's.

        By default those of a random mix of the outputs. That of a loss would vanish where the model is sure.
        """
        if mix is None:
            mix = torch.randn(output.shape, generator=torch.Generator().manual_seed(SEED)).to(output)
        if output.requires_grad:
            torch.autograd.grad(output, self.anchor, mix, allow_unused=True)

    def observe(self, sweep: Sweep, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        layer = sweep.layer
        use = self.uses[layer.name] = self.uses.get(layer.name, 0) + (not sweep.continues)
        recording = self.setdefault(layer.name if use == 1 else f"{layer.name}#{use}", Recording(layer))
        piece = {"real": sweep.as_given(sweep.turn(sweep.real))}
        if self.with_inputs:
            piece["x"] = sweep.as_given(x.detach())
        recording.sweeps.append(sweep)
        recording.pieces.append(piece)
        if not torch.is_grad_enabled():
            return _record(sweep, piece, x, h, c)
        return _Replayed.apply(sweep, piece, x, h, c, self.anchor)


def _record(sweep: Sweep, piece: dict[str, Tensor], x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """Puts each block straight into its place, in the model's order of rows and steps."""
    layer, (total, rows) = sweep.layer, x.shape[:2]
    widths = len(layer.weight_ih), layer.hidden_size * (layer.cell.kind == "lstm"), layer.output_size
    # One row more, which takes the steps that packing leaves out
    kept = [zeros(x, rows * total + 1, width) for width in widths]
    places = _places(sweep).masked_fill(~sweep.real & sweep.packed, rows * total)

    def keep(steps: slice, live: slice, block: Steps) -> None:
        for whole, part in zip(kept, block, strict=True):
            if part is not None and (sweep.packed or layer.reverse):
                whole.index_copy_(0, places[steps, live].flatten(), part.flatten(0, 1))
            elif part is not None:
                whole[:-1].unflatten(0, (total, rows))[steps, live] = part

    result = sweep.run(x, h, c, keep)
    slices, cell, hidden = (values[:-1].unflatten(0, (total, rows)).transpose(0, 1) for values in kept)
    piece.update(zip(layer.cell.slices, slices.split(layer.hidden_size, -1), strict=True))
    piece.update(slices=slices, cell=cell, hidden=hidden)
    return result


def _places(sweep: Sweep) -> Tensor:
    """For each (T, N) position in the layer's order, its flat index in the model's."""
    total, rows = sweep.real.shape
    given = torch.arange(rows * total, device=sweep.real.device).view(total, rows)
    return sweep.turn(given if sweep.unsort is None else given[:, sweep.unsort.argsort()])


class _Replayed(torch.autograd.Function):
    """Backpropagation through time over the replayed gates. Autograd alone sees no step inside a kernel."""

    @staticmethod
    def forward(
        context: Any, sweep: Sweep, piece: dict[str, Tensor], x: Tensor, h: Tensor, c: Tensor, anchor: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`anchor` asks for a backward pass even where nothing before the layer needs a gradient."""
        context.kept = sweep, piece, h.detach().clone(), c.detach().clone()
        hidden, last_cell = _record(sweep, piece, x, h, c)
        return hidden.clone(), last_cell  # the other direction writes to the same buffer

    @staticmethod
    def backward(context: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        sweep, piece, h, c = context.kept
        places = _places(sweep)
        slices, cell, hidden = (piece[name].transpose(0, 1).flatten(0, 1)[places] for name in Steps._fields)
        steps = Steps(slices, cell if cell.numel() else None, hidden)
        from_outside, from_last_cell = sweep.turn(seeds[0]), seeds[1]
        h_before = torch.cat([h[None], steps.hidden[:-1]])
        c_before = c if steps.cell is None else torch.cat([c[None], steps.cell[:-1]])
        step_back = sweep.equations.backward(steps, h_before, c_before)
        last_steps = torch.tensor(sweep.course.lengths, device=h.device) - 1
        ends = set(sweep.course.lengths)

        to_slices, to_hidden = torch.empty_like(steps.slices), from_outside.clone()
        to_cell = c.new_empty(len(to_hidden), *c.shape)
        dh, dc = torch.zeros_like(h), torch.zeros_like(c)
        for t in reversed(range(len(to_hidden))):
            if t + 1 in ends:
                dc = dc + from_last_cell * (last_steps == t)[:, None]
            to_slices[t], dh, to_cell[t], dc = step_back(t, to_hidden[t].add_(dh), dc)

        read = _size(from_outside)
        read[last_steps, torch.arange(len(h), device=h.device)] += _size(from_last_cell)
        sizes = {"read": read, "hidden_gradient": _size(to_hidden), "cell_gradient": _size(to_cell)}
        piece.update({name: sweep.as_given(sweep.turn(values)) for name, values in sizes.items()})
        to_input = sweep.turn(to_slices @ sweep.layer.weight_ih) if context.needs_input_grad[2] else None
        return None, None, to_input, dh, dc, None


def _size(gradient: Tensor) -> Tensor:
    """The Euclidean norm, safe from squares that overflow or underflow."""
    largest = gradient.abs().amax(-1, keepdim=True).clamp_min(1e-35)
    return torch.linalg.vector_norm(gradient / largest, dim=-1) * largest[..., 0]
