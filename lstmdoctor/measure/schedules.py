"""Runs one layer over a batch, handing out its gates in blocks small enough to stay in cache.

Two schedules fill a block. Stepping does each matmul once, and wins on wide batches on a CPU. Replaying lets
PyTorch's kernel find every h and then gets all gates at once, and wins on long thin batches and on a GPU.
"""

import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from lstmdoctor.measure.equations import Equations, LSTMEquations, Steps

BLOCK_VALUES = 2**19
GPU_BLOCK_VALUES = 2**25
STEPPING_FROM = (
    600_000  # multiply-adds a step; below it, Python's cost per step outweighs the repeated matmul
)

OnBlock = Callable[[int, Steps], None]  # takes the block's first step; the buffers are reused afterwards


def run_layer(
    equations: Equations, x: Tensor, h: Tensor, c: Tensor, lengths: list[int], on_block: OnBlock
) -> tuple[Tensor, Tensor]:
    """Returns every h as (T, N, size), and each row's last c.

    `x` is (T, N, D), with `lengths` in falling order. A row is dropped from the first block past its end.
    """
    total, rows = x.shape[:2]
    size, width, out_size = equations.size, equations.count * equations.size, h.shape[1]
    on_cpu = x.device.type == "cpu"
    span = min(total, max(1, (BLOCK_VALUES if on_cpu else GPU_BLOCK_VALUES) // (rows * width)))
    slice_buffer, cell_buffer = x.new_empty(span * rows * width), x.new_empty(span * rows * size)
    hidden = (x.new_empty if lengths[-1] == total else x.new_zeros)(total, rows, out_size)
    last_cell = torch.empty_like(c)

    for start in range(0, total, span):
        steps = min(span, total - start)
        block = Steps(
            slice_buffer[: steps * rows * width].view(steps, rows, width),
            cell_buffer[: steps * rows * size].view(steps, rows, size),
            hidden[start : start + steps, :rows],
        )
        assert block.cell is not None
        inputs = x[start : start + steps, :rows].contiguous()
        equations.drive(inputs.flatten(0, 1), block.slices.flatten(0, 1))
        wide = on_cpu and rows * width * (out_size + x.shape[2]) >= STEPPING_FROM
        (_step if wide or steps == 1 or equations.native is None else _replay)(equations, inputs, h, c, block)
        on_block(start, block if isinstance(equations, LSTMEquations) else block._replace(cell=None))

        ended = rows
        while rows and lengths[rows - 1] <= start + steps:
            rows -= 1
        if rows < ended:
            last_steps = torch.tensor(lengths[rows:ended]) - 1 - start
            last_cell[rows:ended] = block.cell[last_steps, torch.arange(rows, ended)]
        h, c = block.hidden[-1, :rows], block.cell[-1, :rows].clone()
    return hidden, last_cell


def _step(equations: Equations, x: Tensor, h: Tensor, c: Tensor, block: Steps) -> None:
    assert block.cell is not None
    for slices, next_c, next_h in zip(block.slices, block.cell, block.hidden, strict=True):
        equations.activate(slices, h)
        equations.advance(slices, h, c, next_h, next_c)
        h, c = next_h, next_c


def _replay(equations: Equations, x: Tensor, h: Tensor, c: Tensor, block: Steps) -> None:
    assert block.cell is not None and equations.native is not None
    layer, is_lstm = equations.layer, isinstance(equations, LSTMEquations)
    state = (h[None].contiguous(), c[None]) if is_lstm else h[None].contiguous()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about weight layout and oneDNN, which the user cannot act on
        weights, biased = list(layer.tensors.values()), layer.bias_ih is not None
        hidden = equations.native(x, state, weights, biased, 1, 0.0, False, False, False)[0]
    block.hidden.copy_(hidden)
    equations.activate(block.slices.flatten(0, 1), torch.cat([h[None], hidden[:-1]]).flatten(0, 1))
    if is_lstm:
        i, f, g, _ = block.slices.chunk(4, -1)
        scan(f, LSTMEquations.written(i, g, block.cell), c)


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
