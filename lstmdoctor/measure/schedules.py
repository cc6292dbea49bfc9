"""Runs one layer over a batch, handing out its gates in blocks small enough to stay in cache.

Three schedules fill a block. Stepping does each matmul once, and wins on wide batches on a CPU. Replaying
lets PyTorch's kernel find every h and then gets all gates at once, and wins on long thin batches and on a
GPU. For most LSTMs on a CPU, oneDNN's fused kernel gives the gates outright.
On a CPU with a few cores, each takes its own share of the rows through any of them.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.measure.equations import Calls, Equations, Steps
from lstmdoctor.measure.onednn import FusedLSTM
from lstmdoctor.measure.workers import side_by_side

BLOCK_VALUES = 2**19
GPU_BLOCK_VALUES = 2**25
# Only one thread at a time runs Python, so each one's step must take longer the more there are.
STEP_WORK = 600_000  # multiply-adds, times the threads squared
SHARED_FROM = 2**20  # gate values in a layer; fewer do not pay for waking a thread
CACHED_WEIGHTS = 2**22  # with more, and few rows, each thread would spend its time fetching them all
_MOST_THREADS = 8

# Takes a block's steps and rows. It may be called from several threads at once, for different rows.
# The buffers are reused afterwards.
OnBlock = Callable[[slice, slice, Steps], None]
Fill = Callable[[Tensor, Tensor, Tensor], Steps]  # from x, and the h and c before it


def zeros(like: Tensor, *shape: int) -> Tensor:
    """NumPy asks Linux for huge pages, which makes the first writes to a large array four times faster."""
    if like.device.type != "cpu":
        return like.new_zeros(shape)
    return torch.from_numpy(np.zeros(shape, np.float64 if like.dtype == torch.float64 else np.float32))


class Block:
    """The buffers for some steps of some rows, and the calls that fill them.

    Views cost as much as small operations, so the calls are laid out once for all blocks of one shape.
    """

    def __init__(self, equations: Equations, steps: int, rows: int, stepping: bool) -> None:
        layer, like = equations.layer, equations.weight
        self.equations = equations
        inputs = like.new_empty(steps + 1, rows, len(like))
        x, ones, self.h = inputs.split([layer.input_size, 1, layer.output_size], 2)
        ones.fill_(1)
        slices, self.c = (
            like.new_empty(steps, rows, like.shape[1]),
            like.new_empty(steps + 1, rows, equations.size),
        )
        self.steps = Steps(slices, self.c[1:] if equations.count == 4 else None, self.h[1:])
        self.given = x[:-1], self.h[0], self.c[0]
        self.calls = list(
            (self._stepping if stepping or steps == 1 else self._replaying)(inputs[:-1], slices)
        )

    def __call__(self, *given: Tensor) -> Steps:
        for buffer, values in zip(self.given, given, strict=True):
            buffer.copy_(values)
        for call in self.calls:
            call()
        return self.steps

    def _stepping(self, inputs: Tensor, slices: Tensor) -> Calls:
        h, c = self.h.unbind(), self.c.unbind()
        return self.equations.filling(inputs, slices, zip(h, c, h[1:], c[1:], strict=False))

    def _replaying(self, inputs: Tensor, slices: Tensor) -> Calls:
        x, h, c = self.given
        yield partial(self.equations.run_native, x, h[None], c[None], self.steps.hidden)
        yield from self.equations.filling(inputs.flatten(0, 1)[None], slices.flatten(0, 1)[None])
        if self.steps.cell is not None:
            i, f, g, _ = slices.chunk(4, -1)
            yield partial(torch.mul, i, g, out=self.steps.cell)
            yield from _scan(f, self.steps.cell, c)


def _filler(equations: Equations, steps: int, rows: int, stepping: bool) -> Fill:
    block = cache(partial(Block, equations, steps, rows, stepping))
    if stepping or steps == 1 or not FusedLSTM.takes(equations.layer):
        return block()
    kernel = FusedLSTM(equations.layer, steps, rows)
    return lambda *given: Steps(*(kernel(*given) or block()(*given)))


class Course(NamedTuple):
    """How one layer goes over one batch."""

    lengths: list[int]  # the steps computed for each row, in falling order
    order: Tensor | None  # (T, N), for a reverse layer: the model's step for each of the layer's
    threads: int


def run_layer(
    equations: Equations,
    course: Course,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    on_block: OnBlock,
    hidden: Tensor | None,
) -> Tensor:
    """Fills `hidden`, (T, N, size), if it is given, and returns each row's last c.

    `x` is (T, N, D). Blocks come in the layer's order of steps, and those beyond a row's end hold anything.
    """
    (lengths, order, threads), last_cell = course, torch.empty_like(c)
    shares = _shares(equations, lengths, threads)

    @torch.inference_mode()  # which also makes each operation cheaper to call
    @np.errstate(all="ignore")
    def run(rows: slice) -> None:
        h_now, c_now, every_row = h[rows], c[rows], torch.arange(len(h), device=h.device)
        for steps, count, fill, ended in _blocks(equations, lengths[rows], len(shares)):
            live = slice(rows.start, rows.start + count * rows.step, rows.step)
            at = (steps, live) if order is None else (order[steps, live], every_row[live])
            block = fill(x[at], h_now[:count], c_now[:count])
            h_now = block.hidden[-1]
            if block.cell is not None:
                c_now = block.cell[-1]
                if ends := lengths[rows][ended]:
                    last_cell[rows][ended] = block.cell[
                        torch.tensor(ends) - steps.start - 1, every_row[ended]
                    ]
            if hidden is not None:
                hidden[at] = block.hidden
            on_block(steps, live, block)

    # cuDNN and projections warn of slower kernels, which the user cannot act on.
    warns = x.is_cuda or equations.layer.weight_hr is not None
    with (
        warnings.catch_warnings(action="ignore") if warns else nullcontext(),
        torch.autocast(x.device.type, enabled=False),
    ):
        side_by_side(run, shares, threads)
    return last_cell


def _shares(equations: Equations, lengths: list[int], threads: int) -> list[slice]:
    """The rows for each thread. Rows of different lengths are dealt out in turn."""
    rows, weight = len(lengths), equations.weight
    work = sum(lengths) / lengths[0] * weight.numel()  # of an average step
    busy = work >= STEP_WORK * threads**2 or not equations.steps_through(rows)
    large = sum(lengths) * weight.shape[1] >= SHARED_FROM
    cached = weight.numel() < CACHED_WEIGHTS or rows >= 128 * threads
    threads = (
        threads if weight.is_cpu and busy and large and cached and threads <= min(rows, _MOST_THREADS) else 1
    )
    if lengths[0] > lengths[-1]:
        return [slice(first, rows, threads) for first in range(threads)]
    return [slice(rows * i // threads, rows * (i + 1) // threads, 1) for i in range(threads)]


def _blocks(
    equations: Equations, lengths: list[int], threads: int
) -> Iterator[tuple[slice, int, Fill, slice]]:
    """Each stretch of steps, its number of rows, what fills it, and the rows that end in it.

    Those are dropped in bunches.
    """
    live, total = len(lengths), lengths[0]
    values = BLOCK_VALUES if equations.weight.is_cpu else GPU_BLOCK_VALUES
    span = math.ceil(total / math.ceil(total * live * equations.weight.shape[1] / values))
    rows = live
    for start in range(0, total, span):
        stop, ending = min(start + span, total), live
        if start == 0 or stop - start < span or 8 * live <= 7 * rows:
            rows, fill = live, _filler(equations, stop - start, live, equations.steps_through(live * threads))
        while live and lengths[live - 1] <= stop:
            live -= 1
        yield slice(start, stop), rows, fill, slice(live, ending)


def _scan(keep: Tensor, values: Tensor, first: Tensor) -> Calls:
    """Turns `values` into c_t = keep_t · c_{t−1} + values_t in place, in about 2√T vector operations."""
    span = math.isqrt(len(values))
    whole = len(values) // span * span if span > 3 else 0
    if whole:
        # Scan every chunk from zero at once, then add what each chunk inherits from the one before.
        keeps, chunks = keep[:whole].unflatten(0, (-1, span)), values[:whole].unflatten(0, (-1, span))
        kept, inherited = chunks.new_empty(chunks.shape), chunks.new_empty(len(chunks), *first.shape)
        kept_at, value_at = kept.unbind(1), chunks.unbind(1)
        yield partial(kept.copy_, keeps)
        for t in range(1, span):
            yield partial(value_at[t].addcmul_, kept_at[t], value_at[t - 1])
            yield partial(kept_at[t].mul_, kept_at[t - 1])
        yield partial(torch.cat, [first[None], value_at[-1][:-1]], out=inherited)
        yield from _scan(kept_at[-1][:-1], inherited[1:], first)
        yield partial(chunks.addcmul_, kept, inherited[:, None])
        first = values[whole - 1]
    for kept_now, value in zip(keep[whole:], values[whole:], strict=True):
        yield partial(value.addcmul_, kept_now, first)
        first = value
