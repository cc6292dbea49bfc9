"""Gate statistics that are folded in block by block, so that memory does not grow with the data."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lstmdoctor.load.layers import Layer
from lstmdoctor.measure.equations import Steps
from lstmdoctor.measure.replay import Sweep

CLOSED, OPEN = 0.1, 0.9


@dataclass(frozen=True)
class GateStats:
    """One gate over real steps. For the candidate, closed and open mean below −0.8 and above 0.8."""

    mean: Tensor  # (H,)
    std: Tensor  # (H,)
    closed: Tensor  # (H,), share of steps below 0.1
    open: Tensor  # (H,), share of steps above 0.9
    step_mean: Tensor  # (T,), over sequences and units, from each sequence's first real step
    step_std: Tensor  # (T,)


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
        # By unit: sums, squares, closed, open. By step: each slice's sums and squares, h², c² and the count.
        self.by_unit = torch.zeros(4, len(layer.weight_ih), **self.precise)  # type: ignore[call-overload]
        self.by_step = torch.zeros(2 * self.count + 3, 0, **self.precise)  # type: ignore[call-overload]
        self.scratch = layer.weight_ih.new_empty(0)

    def observe(self, sweep: Sweep, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        missing = int(sweep.step.max()) + 1 - self.by_step.shape[1]
        if missing > 0:
            self.by_step = torch.nn.functional.pad(self.by_step, (0, missing))
        return sweep.run(x, h, c, lambda start, block: self.fold(sweep, start, block))

    def fold(self, sweep: Sweep, start: int, block: Steps) -> None:
        steps, rows = block.hidden.shape[:2]
        real = sweep.real[start : start + steps, :rows].flatten()
        step = sweep.step[start : start + steps, :rows].flatten()
        values = block.slices.flatten(0, 1)
        hidden = torch.linalg.vector_norm(block.hidden, dim=2).flatten()
        cell = hidden if block.cell is None else torch.linalg.vector_norm(block.cell, dim=2).flatten()
        if not bool(real.all()):
            kept = real.nonzero()[:, 0]
            values, step, hidden, cell = (part.index_select(0, kept) for part in (values, step, hidden, cell))
        if len(self.scratch) < values.numel():
            self.scratch = values.new_empty(values.numel())
        scratch = self.scratch[: values.numel()].view_as(values)

        # Comparing into a float buffer and summing that is several times faster than summing booleans.
        closed = torch.lt(values, CLOSED, out=scratch).sum(0)
        opened = torch.gt(values, OPEN, out=scratch).sum(0)
        centred = torch.sub(values, 0.5, out=scratch)  # so that squares keep the spread of a flat gate
        sums, row_sums = centred.sum(0), centred.unflatten(1, (self.count, -1)).sum(2)
        centred.mul_(centred)
        squares, row_squares = centred.sum(0), centred.unflatten(1, (self.count, -1)).sum(2)
        self.by_unit += torch.stack([sums, squares, closed, opened])
        by_row = torch.cat(
            [row_sums.T, row_squares.T, torch.stack([hidden**2, cell**2, torch.ones_like(cell)])]
        )
        self.by_step.scatter_add_(1, step.expand_as(by_row), by_row.to(self.by_step.dtype))

    def stats(self) -> Stats:
        layer, reached = self.layer, self.by_step[-1]
        total = int(reached.sum())
        by_unit = (self.by_unit / total).unflatten(1, (self.count, -1))
        by_step = self.by_step / (reached * layer.hidden_size)
        gates = {}
        for slot, name in enumerate(layer.cell.slices):
            mean, std = _moments(name, by_unit[0, slot], by_unit[1, slot])
            step_moments = _moments(name, by_step[slot], by_step[self.count + slot])
            gates[name] = GateStats(
                mean, std, by_unit[2, slot].float(), by_unit[3, slot].float(), *step_moments
            )
        hidden = (by_step[-3] * layer.hidden_size / layer.output_size).sqrt().float()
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


def _moments(name: str, mean: Tensor, square: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and std in the slice's own range, from the moments about 0.5 of the values as they are held."""
    std = (square - mean * mean).clamp_min(0).sqrt()
    mean, std = (2 * mean, 2 * std) if name == "candidate" else (mean + 0.5, std)
    return mean.float(), std.float()
