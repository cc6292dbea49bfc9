"""Small experiments on a model, which differ from each other in one thing only."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.load.records import Batch, Data
from lstmdoctor.load.seeding import seeded
from lstmdoctor.options import SEED


def outputs(run: Callable[[Batch], Tensor], batch: Batch, seed: int = SEED) -> Tensor:
    """Under one seed, so that a model's own randomness is not taken for the effect of a change."""
    with seeded(seed), torch.no_grad():
        return run(batch).cpu()


def differ(a: Tensor, b: Tensor) -> bool:
    """Beyond rounding. The runs compared have the same shapes, so there is next to none."""
    if a.shape != b.shape or not a.is_floating_point():
        return not a.equal(b)
    size = float(a.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(a, b, 0, max(1e-6, 4 * torch.finfo(a.dtype).eps) * size, equal_nan=True)


def spread_rows(data: Data, count: int) -> np.ndarray:
    """Rows in random order, since neighbours are often overlapping windows or of one class."""
    return np.random.default_rng(SEED).choice(len(data), min(count, len(data)), replace=False)


def with_new_content(batch: Batch, replaced: Tensor) -> Batch:
    """The `replaced` rows hold another row's steps, stretched to their own length.

    Every tensor keeps its shape, packed or not. The same kernels then run and round alike, and a model
    that depends on the longest length in the batch is not mistaken for one that mixes rows.
    """
    x = batch.x.clone()
    for row in replaced.nonzero()[:, 0].tolist():
        donor = (row + 1) % len(x)  # no mere reordering, which a mean over the batch would not notice
        steps = batch.x[donor, batch.real[donor]]
        x[row, batch.real[row]] = steps[torch.linspace(0, len(steps) - 1, int(batch.lengths[row])).long()]
    return batch._replace(x=x)
