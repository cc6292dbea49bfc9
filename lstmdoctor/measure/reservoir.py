"""What an untrained recurrent layer makes of the data: the least that training should achieve."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.errors import Unavailable
from lstmdoctor.measure import sampling
from lstmdoctor.measure.answers import last_real
from lstmdoctor.measure.linear_fits import FEWEST, MOST, Fit, fit
from lstmdoctor.options import SEED

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

_UNITS = 192
_STEPS = 500  # the last ones of a longer sequence
_TOKENS, _EMBEDDING = 1024, 32
_STRETCHES = 20  # held out in turn, since overlapping windows are near copies of each other


def untrained_fit(exam: Exam, last_steps: int = _STEPS, column: int = 0) -> Fit:
    """A linear fit on the states of random leaky units, which get standardised input."""
    data, answers = exam.data, exam.answers
    if exam.problem.per_step and (data.steps > last_steps or answers.step.max() >= data.steps):
        raise Unavailable("the targets are not aligned with the steps")
    rows, batch = next(exam.batches(exam.rows[:MOST]))
    batch = sampling.last_steps(batch, last_steps)
    if batch.y is not None and batch.y.flatten().equal(batch.x.flatten().to(batch.y.dtype)):
        raise Unavailable("an autoencoder's targets are in plain sight of a layer without its bottleneck")
    place = np.full(len(data), -1)
    place[rows] = np.arange(len(rows))
    known = np.flatnonzero((place[answers.row] >= 0) & (answers.column == column))
    known = np.random.default_rng(SEED).permutation(known)[: 3 * MOST]
    model = answers.where(known[answers.row[known].argsort(kind="stable")])  # in the file's order
    if len(model.row) < FEWEST:
        raise Unavailable("too few sequences for a linear fit")
    at = place[model.row]
    steps = model.step.astype(int) if exam.problem.per_step else last_real(batch.real)[at]
    return fit(exam, model, _states(batch.x, batch.real)[steps, at], _STRETCHES)


def _states(x: Tensor, real: Tensor) -> Tensor:
    """(T, N, units), with time scales from one step to the whole sequence."""
    random = torch.Generator().manual_seed(SEED)
    x = x.reshape(*real.shape, -1)
    if x.is_floating_point():
        values = x[real].double()
        x = ((x - values.mean(0)) / (values.std(0) + 1e-30)).to(torch.get_default_dtype()).nan_to_num()
    else:
        x = torch.randn(_TOKENS, _EMBEDDING, generator=random)[x[..., 0].long() % _TOKENS]
    given = torch.randn(x.shape[2], _UNITS, generator=random) / x.shape[2] ** 0.5
    recurrent = 0.9 * torch.randn(_UNITS, _UNITS, generator=random) / _UNITS**0.5
    bias = 0.5 * torch.randn(_UNITS, generator=random)
    leak = float(real.shape[1]) ** -torch.linspace(-0.5, 1, _UNITS).clamp_min(0)
    states = (x @ given * torch.rand(_UNITS, generator=random) + bias).transpose(0, 1)
    h = torch.zeros(len(x), _UNITS)
    for state, counts in zip(states, real.T, strict=True):
        h = state.copy_(h.lerp(torch.addmm(state, h, recurrent).tanh_(), leak * counts[:, None]))
    return states
