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

_EDGE = 0.8  # a gate is closed below 0.1 and open above 0.9; this is the same from −1 to 1
STUCK = 0.95  # of the steps
_MOST_WAITING = 16  # blocks whose sums are added together, since small operations cost as much as large ones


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
    """Running sums for one layer. Gates are stretched to the candidate's range, so that all count alike."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.count = layer, len(layer.cell.slices)
        like = layer.weight_ih
        gated = like.new_tensor([name != "candidate" for name in layer.cell.slices])[:, None]
        self.shift = -gated.expand(-1, layer.hidden_size).flatten()
        self.stretch = 1 - self.shift
        precise = torch.float32 if like.is_mps else torch.float64
        # By unit: sums, squares, low, high. By step: each slice's sums and squares, h², any c², the count.
        self.by_unit = like.new_zeros(4, len(like), dtype=precise)
        self.by_step = like.new_zeros(2 * self.count + 2 + (self.count == 4), 0, dtype=precise)
        self.adding = threading.RLock()
        self.waiting: list[tuple[Tensor, ...]] = []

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
        sizes = torch.stack(
            [*(torch.linalg.vector_norm(state, dim=2) for state in states), real], 2
        ).square_()
        flat = torch.addcmul(self.shift, values, self.stretch, out=values).flatten(0, 1)
        if not bool(real.all()):
            padding = (~real).flatten().nonzero()[:, 0]
            flat.index_fill_(0, padding, 0)
            sizes.flatten(0, 1).index_fill_(0, padding, 0)
        # Comparing into a float buffer and summing that is several times faster than summing booleans.
        scratch = torch.empty_like(flat)
        low = torch.lt(flat, -_EDGE, out=scratch).sum(0, keepdim=True)
        high = torch.gt(flat, _EDGE, out=scratch).sum(0, keepdim=True)
        if shared_step is None:
            step = sweep.step[steps, rows].clamp_min(0).flatten()
            self._add(step, sizes.flatten(0, 1), flat, torch.mul(flat, flat, out=scratch), low, high)
            return
        sums = shared_step[steps], sizes.sum(1), values.sum(1), values.mul_(values).sum(1), low, high
        with self.adding:
            self.waiting.append(sums)
            if len(self.waiting) >= _MOST_WAITING:
                self._catch_up()

    def _catch_up(self) -> None:
        if self.waiting:
            self._add(*map(torch.cat, zip(*self.waiting, strict=True)))
            self.waiting.clear()

    def _add(self, step: Tensor, sizes: Tensor, *by_column: Tensor) -> None:
        by_unit = torch.stack([each.sum(0) for each in by_column])
        by_slice = (each.unflatten(1, (self.count, -1)).sum(2) for each in by_column[:2])
        by_step = torch.cat([*by_slice, sizes], 1).T
        with self.adding:
            self.by_unit += by_unit
            self.by_step.scatter_add_(1, step.expand_as(by_step), by_step.to(self.by_step.dtype))

    def stats(self) -> Stats:
        self._catch_up()
        sums = self.by_step[:, : int(self.by_step[-1].count_nonzero())]  # no row may fill the padded width
        layer, count, reached = self.layer, self.count, sums[-1]
        total, gated = int(reached.sum()), -self.shift[:: layer.hidden_size, None]
        by_unit = (self.by_unit / total).unflatten(1, (count, -1))
        by_step = sums / (reached * layer.hidden_size)
        columns = (
            *_moments(by_unit[0], by_unit[1], gated),
            *by_unit[2:].float(),
            *_moments(by_step[:count], by_step[count : 2 * count], gated),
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


def _moments(mean: Tensor, square: Tensor, gated: Tensor) -> Tensor:
    """Mean and std in each slice's own range, from the moments of the stretched values."""
    std = square.addcmul(mean, mean, value=-1).clamp_min_(0).sqrt_()
    return (torch.stack([mean + gated, std]) / (1 + gated)).float()
