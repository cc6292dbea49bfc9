"""Runs one layer over a batch, handing out its gates in blocks small enough to stay in cache.

Two schedules fill a block. Stepping does each matmul once, and wins on wide batches on a CPU. Replaying lets
PyTorch's kernel find every h and then gets all gates at once, and wins on long thin batches and on a GPU.
"""

import math
import warnings
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.measure.equations import Equations, LSTMEquations, Steps

BLOCK_VALUES = 2**20
GPU_BLOCK_VALUES = 2**25

OnBlock = Callable[[int, Steps], None]  # takes the block's first step; the buffers are reused afterwards


def zeros(like: Tensor, *shape: int) -> Tensor:
    """NumPy asks Linux for huge pages, which makes the first writes to a large array four times faster."""
    if like.device.type != "cpu":
        return like.new_zeros(shape)
    return torch.from_numpy(np.zeros(shape, np.float64 if like.dtype == torch.float64 else np.float32))


class Block:
    """The buffers for some steps of some rows."""

    def __init__(self, equations: Equations, steps: int, rows: int) -> None:
        layer, like = equations.layer, equations.weight
        self.equations, self.shape = equations, (steps, rows)
        self.inputs = like.new_empty(steps + 1, rows, len(like))
        self.x, ones, self.h = self.inputs.split([layer.input_size, 1, layer.output_size], 2)
        ones.fill_(1)
        self.slices, self.c = (
            like.new_empty(steps, rows, like.shape[1]),
            like.new_empty(steps + 1, rows, equations.size),
        )

    def fill(self, x: Tensor, h: Tensor, c: Tensor) -> None:
        equations, (steps, rows) = self.equations, self.shape
        self.x[:-1], self.h[0], self.c[0] = x, h, c
        wide = x.device.type == "cpu" and rows * equations.weight.numel() >= equations.stepping_from
        if wide or steps == 1 or equations.native is None:
            for inputs, slices, parts, *states in self._by_step:
                equations.activate(inputs, slices)
                equations.advance(parts, *states)
        else:
            self._replay(x, equations.native)

    @cached_property
    def _by_step(self) -> list[tuple]:
        """Views cost as much as small operations, so they are made once for all blocks of one shape."""
        h, c = self.h.unbind(), self.c.unbind()
        parts = zip(*(part.unbind() for part in self.slices.chunk(self.equations.count, 2)), strict=True)
        return list(zip(self.inputs, self.slices, parts, h, c, h[1:], c[1:], strict=False))

    def _replay(self, x: Tensor, native: Callable[..., tuple[Tensor, ...]]) -> None:
        layer, is_lstm = self.equations.layer, isinstance(self.equations, LSTMEquations)
        h = self.h[:1].contiguous()
        with warnings.catch_warnings(action="ignore"):  # about weight layout, which the user cannot act on
            weights, biased = list(layer.tensors.values()), layer.bias_ih is not None
            state = (h, self.c[:1]) if is_lstm else h
            self.h[1:] = native(x, state, weights, biased, 1, 0.0, False, False, False)[0]
        self.equations.activate(self.inputs[:-1].flatten(0, 1), self.slices.flatten(0, 1))
        if is_lstm:
            i, f, g, _ = self.slices.chunk(4, -1)
            scan(f, LSTMEquations.written(i, g, self.c[1:]), self.c[0])


def run_layer(
    equations: Equations, x: Tensor, h: Tensor, c: Tensor, lengths: list[int], on_block: OnBlock, keep: bool
) -> tuple[Tensor, Tensor]:
    """Returns every h as (T, N, size), unless nothing needs to `keep` them, and each row's last c.

    `x` is (T, N, D), with `lengths` in falling order. A row is dropped from the first block past its end.
    """
    total, rows = x.shape[:2]
    values = BLOCK_VALUES if x.device.type == "cpu" else GPU_BLOCK_VALUES
    span = min(total, max(1, values // (rows * equations.weight.shape[1])))
    hidden, last_cell = zeros(x, total * keep, rows, h.shape[1]), torch.empty_like(c)
    block = Block(equations, span, rows)

    for start in range(0, lengths[0], span):
        steps = min(span, lengths[0] - start)
        block = block if block.shape == (steps, rows) else Block(equations, steps, rows)
        block.fill(x[start : start + steps, :rows], h, c)
        if keep:
            hidden[start : start + steps, :rows] = block.h[1:]
        on_block(start, Steps(block.slices, block.c[1:] if equations.count == 4 else None, block.h[1:]))

        ended = rows
        while rows and lengths[rows - 1] <= start + steps:
            rows -= 1
        if rows < ended:
            last_cell[rows:ended] = block.c[
                torch.tensor(lengths[rows:ended]) - start, torch.arange(rows, ended)
            ]
        h, c = block.h[-1, :rows], block.c[-1, :rows]
    return hidden, last_cell


def scan(keep: Tensor, values: Tensor, first: Tensor) -> None:
    """Turns `values` into c_t = keep_t · c_{t−1} + values_t in place, in about 2√T vector operations."""
    span = math.isqrt(len(values))
    whole = len(values) // span * span if span > 3 else 0
    if whole:
        # Scan every chunk from zero at once, then add what each chunk inherits from the one before.
        kept = keep[:whole].unflatten(0, (-1, span)).clone(memory_format=torch.contiguous_format)
        chunks = values[:whole].unflatten(0, (-1, span))
        kept_at, value_at = kept.unbind(1), chunks.unbind(1)
        for t in range(1, span):
            value_at[t].addcmul_(kept_at[t], value_at[t - 1])
            kept_at[t].mul_(kept_at[t - 1])
        inherited = torch.cat([first[None], value_at[-1][:-1]])
        scan(kept_at[-1][:-1], inherited[1:], first)
        chunks.addcmul_(kept, inherited[:, None])
        first = values[whole - 1]
    for kept_now, value in zip(keep[whole:], values[whole:], strict=True):
        first = value.addcmul_(kept_now, first)
