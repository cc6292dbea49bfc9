"""Which rows are examined, and in what batches."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from lstmdoctor.errors import InputError
from lstmdoctor.load.layers import Layer
from lstmdoctor.load.records import Batch, Data
from lstmdoctor.options import SEED, Options

FEWEST, MOST = 64, 2000  # sequences in a default sample
_WORK = 3e10  # multiply-adds for one pass over a default sample: a fraction of a second on a CPU
_BATCH_VALUES = 2**24
_STEP_VALUES = 2**18  # gate values in one step of a batch, so that they stay in cache


def cost(data: Data, layers: list[Layer]) -> int:
    """Roughly the work for one sequence; activations and statistics count for 200 multiply-adds a unit."""
    return data.steps * sum(layer.parameters + 200 * layer.hidden_size for layer in layers)


def affordable(data: Data, layers: list[Layer], share: float, fewest: int, most: int) -> int:
    """How many sequences a measurement may run, given its share of the default pass's work."""
    return int(np.clip(share * _WORK / cost(data, layers), fewest, most))


def draw(data: Data, layers: list[Layer], options: Options) -> np.ndarray:
    """Files are often sorted by class, so the sample is never the first rows."""
    if options.samples is not None and options.samples < 1:
        raise InputError("--samples must be at least 1")
    count = len(data) if options.all else options.samples or affordable(data, layers, 1, FEWEST, MOST)
    return np.random.default_rng(SEED).choice(len(data), min(count, len(data)), replace=False)


def batch_size(data: Data, layers: list[Layer], model: nn.Module | None) -> int:
    most = max(512, _STEP_VALUES // max(len(layer.weight_ih) for layer in layers))
    widths = [data.x[0, 0].size, *(layer.hidden_size for layer in layers)]
    if model is not None and (data.y is None or data.y.shape[1:2] == (data.steps,)):
        widths += [module.out_features for module in model.modules() if isinstance(module, nn.Linear)]
    return int(np.clip(_BATCH_VALUES // (data.steps * max(widths)), 2, min(most, MOST)))


def split(data: Data, rows: np.ndarray, layers: list[Layer], model: nn.Module | None) -> list[np.ndarray]:
    """Parts of nearly equal size, so that none is left with one row, which many models cannot squeeze."""
    count = -(-len(rows) // batch_size(data, layers, model))
    return np.array_split(rows, max(1, min(count, len(rows) // 2)))


def batches(
    data: Data, rows: np.ndarray, layers: list[Layer], model: nn.Module | None
) -> Iterator[tuple[np.ndarray, Batch]]:
    return ((part, data.batch(part)) for part in split(data, rows, layers, model))


def last_steps(batch: Batch, count: int) -> Batch:
    """The batch cut down to `count` positions, which hold the end of each sequence."""
    rows, steps = batch.real.shape
    if count >= steps:
        return batch
    ends = (batch.real * torch.arange(1, steps + 1)).amax(1)
    at = (ends - count).clamp_min(0)[:, None] + torch.arange(count)

    def cut(values: Tensor) -> Tensor:
        return values[torch.arange(rows)[:, None], at] if values.shape[1:2] == (steps,) else values

    y = None if batch.y is None else cut(batch.y)
    extras = {name: cut(values) for name, values in batch.extras.items()}
    return Batch(cut(batch.x), batch.lengths.clamp_max(count), cut(batch.real), y, extras)
