"""Gate statistics that are folded in block by block, so that memory does not grow with the data."""

import threading
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lstmdoctor.load.layers import Layer
from lstmdoctor.measure.equations import Steps
from lstmdoctor.measure.replay import Sweep

CLOSED, OPEN = 0.1, 0.9
STUCK = 0.95  # of the steps


@dataclass(frozen=True)
class GateStats:
    """One gate over real steps. For the candidate, closed and open mean below −0.8 and above 0.8."""

    mean: Tensor  # (H,)
    std: Tensor  # (H,)
    closed: Tensor  # (H,), share of steps below 0.1
    open: Tensor  # (H,), share of steps above 0.9
    step_mean: Tensor  # (T,), over sequences and units, from each sequence's first real step
    step_std: Tensor  # (T,)

    @property
    def stuck(self) -> float:
        """The share of units that are nearly always closed, or nearly always open."""
        return float((torch.maximum(self.closed, self.open) >= STUCK).float().mean())


@dataclass(frozen=True)
class Stats:
    """One layer. Each gate is also an attribute, such as `.forget`, or `.update` for a GRU."""

    gates: dict[str, GateStats]
    hidden_norm: Tensor  # (T,), root mean square of h
    cell_norm: Tensor | None
    count: int  # real steps seen
    step_count: Tensor  # (T,), sequences that reach each step

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["gates"][name]
        except KeyError:
            raise AttributeError(name) from None


class Tally:
    """Running sums for one layer."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.count = layer, len(layer.cell.slices)
        device = layer.weight_ih.device
        self.precise = {"dtype": torch.float32 if device.type == "mps" else torch.float64, "device": device}
        # By unit: sums, squares, low, high. By step: each slice's sums and squares, h², any c², the count.
        self.by_unit = torch.zeros(4, len(layer.weight_ih), **self.precise)  # type: ignore[call-overload]
        self.by_step = torch.zeros(2 * self.count + 2 + (self.count == 4), 0, **self.precise)  # type: ignore[call-overload]
        self.scratch: dict[int, Tensor] = {}  # by thread
        self.adding = threading.Lock()

    def observe(self, sweep: Sweep, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        # Where all real rows of a step are equally far into their sequences, they can be summed at once.
        step, abreast = sweep.step[:, 0], sweep.step.stride(1) == 0
        if not abreast:
            step = sweep.step.masked_fill(~sweep.real, -1).amax(1)
            abreast = bool(((sweep.step == step[:, None]) | ~sweep.real).all())
        if (missing := int(step.max()) + 1 - self.by_step.shape[1]) > 0:
            self.by_step = torch.nn.functional.pad(self.by_step, (0, missing))
        abreast &= len(h) > 1
        return sweep.run(x, h, c, partial(self.fold, sweep, step.clamp_min(0) if abreast else None))

    def fold(self, sweep: Sweep, shared_step: Tensor | None, steps: slice, rows: slice, block: Steps) -> None:
        """Overwrites the block's slices."""
        real, values = sweep.real[steps, rows], block.slices
        states = [block.hidden] if block.cell is None else [block.hidden, block.cell]
        sizes = torch.stack([*(torch.linalg.vector_norm(state, dim=2) for state in states), real]).square_()
        if not bool(real.all()):
            values.flatten(0, 1).index_fill_(0, (~real).flatten().nonzero()[:, 0], 0.5)  # counts for nothing
            sizes.masked_fill_(~real, 0)
        if len(self.scratch.get(thread := threading.get_ident(), ())) < values.numel():
            self.scratch[thread] = values.new_empty(values.numel())
        scratch = self.scratch[thread][: values.numel()].view_as(values)

        # Comparing into a float buffer and summing that is several times faster than summing booleans.
        low, high = (
            torch.lt(values, CLOSED, out=scratch).sum((0, 1)),
            torch.gt(values, OPEN, out=scratch).sum((0, 1)),
        )
        centred = values.sub_(0.5)  # so that squares keep the spread of a flat gate
        if shared_step is None:
            step, sizes = sweep.step[steps, rows].clamp_min(0).flatten(), sizes.flatten(1)
            moments = [centred.flatten(0, 1), torch.mul(centred, centred, out=scratch).flatten(0, 1)]
        else:
            step, sizes = shared_step[steps], sizes.sum(2)
            moments = [centred.sum(1), centred.mul_(centred).sum(1)]
        by_unit = torch.stack([*(moment.sum(0) for moment in moments), low, high])
        by_step = torch.cat([*(moment.unflatten(1, (self.count, -1)).sum(2).T for moment in moments), sizes])
        with self.adding:
            self.by_unit += by_unit
            self.by_step.scatter_add_(1, step.expand_as(by_step), by_step.to(self.by_step.dtype))

    def stats(self) -> Stats:
        sums = self.by_step[:, : int(self.by_step[-1].count_nonzero())]  # no row may fill the padded width
        layer, count, reached = self.layer, self.count, sums[-1]
        total, candidate = int(reached.sum()), layer.cell.slices.index("candidate")
        by_unit = (self.by_unit / total).unflatten(1, (count, -1))
        by_step = sums / (reached * layer.hidden_size)
        shares = by_unit[2:].float()
        shares[:, candidate] = shares[:, candidate].flip(0)
        columns = (
            *_moments(by_unit[0], by_unit[1], candidate),
            *shares,
            *_moments(by_step[:count], by_step[count : 2 * count], candidate),
        )
        gates = {name: GateStats(*values) for name, *values in zip(layer.cell.slices, *columns, strict=True)}
        hidden = (by_step[2 * count] * (layer.hidden_size / layer.output_size)).sqrt().float()
        cell = by_step[-2].sqrt().float() if layer.cell.kind == "lstm" else None
        return Stats(gates, hidden, cell, total, reached.long())


class Tallies(dict[str, Tally]):
    """An observer for `replaying` that keeps a tally for each layer."""

    def observe(self, sweep: Sweep, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        if sweep.layer.name not in self:
            self[sweep.layer.name] = Tally(sweep.layer)
        return self[sweep.layer.name].observe(sweep, x, h, c)

    def stats(self) -> dict[str, Stats]:
        return {name: tally.stats() for name, tally in self.items()}


def _moments(mean: Tensor, square: Tensor, candidate: int) -> Tensor:
    """Mean and std in each slice's own range, from the moments about 0.5 of the values as they are held."""
    moments = torch.stack([mean + 0.5, square.addcmul(mean, mean, value=-1).clamp_min_(0).sqrt_()])
    moments[0, candidate] = -mean[candidate]
    moments[:, candidate] *= 2
    return moments.float()
