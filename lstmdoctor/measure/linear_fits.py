"""Linear fits that show how much of the target is there to be read, whatever the model's head makes of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.errors import Unavailable
from lstmdoctor.load.records import Batch
from lstmdoctor.measure import sampling
from lstmdoctor.measure.answers import Answers, last_real
from lstmdoctor.measure.skill import Skill, lead, skill_of

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

FEWEST, MOST = 30, 1000  # sequences
_FEATURES = 256


@dataclass(frozen=True)
class Fit:
    """A ridge regression, scored on each sequence as if that one had been left out."""

    skill: Skill
    model_skill: Skill  # on the same sequences
    lead: float  # a paired z score for the fit making smaller errors than the model


def from_pooled_inputs(exam: Exam) -> Fit:
    """From the mean of the inputs over time, which knows nothing of order."""
    batches = sampling.batches(exam.data, exam.rows[:MOST], exam.layers, None)
    features = torch.cat([_pooled(batch, batch.real, _FEATURES) for _, batch in batches])
    return fit(exam, *_lined_up(exam, features, at_last_step=False))


def missed_early(exam: Exam, context: int) -> float:
    """The share of the model's errors that a linear fit explains from the steps before its last `context`."""
    rows, features = exam.rows[:MOST], []
    for _, batch in sampling.batches(exam.data, rows, exam.layers, None):
        step = batch.real.cumsum(1)
        early = batch.real & (step <= batch.lengths[:, None] - context)
        stretches = [early & (step > low) & (step <= high) for low, high in pairwise((0, 1, 4, 16, math.inf))]
        features.append(torch.cat([_pooled(batch, each, _FEATURES // 4) for each in stretches], 1))
    model, chosen = _lined_up(exam, torch.cat(features), at_last_step=False)
    target, predicted = torch.from_numpy(model.target), torch.from_numpy(model.predicted)
    if exam.problem.kind == "regression":
        errors = (target - torch.from_numpy(model.rescaled().predicted))[:, None]
    else:
        classes = target.unique()
        errors = (target[:, None] == classes).double() - (predicted[:, None] == classes).double()
    return 1 - float((errors - _ridge(chosen, errors)).square().mean() / (errors.var(0).mean() + 1e-30))


def _pooled(batch: Batch, steps: Tensor, buckets: int) -> Tensor:
    """The mean input over some steps. Tokens are counted in buckets."""
    x = batch.x.reshape(*steps.shape, -1)
    if x.is_floating_point():
        total = x.float().masked_fill(~steps[..., None], 0).sum(1)
    else:
        total = torch.zeros(len(x), buckets).scatter_add_(1, x[..., 0].long() % buckets, steps.float())
    return total / steps.sum(1, keepdim=True).clamp_min(1)


def from_final_states(exam: Exam) -> Fit:
    states = exam.main.final_states
    top = next(reversed(states)).removesuffix("_reverse")
    features = torch.cat([states[name] for name in (top, f"{top}_reverse") if name in states], 1)
    if len(features) < min(len(exam.rows), MOST):
        raise Unavailable("the recurrent layer's rows are not the data's rows")
    return fit(exam, *_lined_up(exam, features[: min(len(exam.rows), MOST)], at_last_step=True))


def _lined_up(exam: Exam, features: Tensor, at_last_step: bool) -> tuple[Answers, Tensor]:
    """One of the model's answers for each of the sample's first rows, and those rows' features."""
    problem, answers, rows = exam.problem, exam.answers, exam.rows[: len(features)]
    if problem.per_step and not at_last_step:
        raise Unavailable("the targets are per step")
    place = np.full(len(exam.data), -1)
    place[rows] = np.arange(len(rows))
    kept = (place[answers.row] >= 0) & (answers.column == 0)
    if problem.per_step:
        ends = np.concatenate([last_real(batch.real).numpy() for _, batch in exam.batches(rows)])
        kept &= answers.step == ends[place[answers.row]]
    model = answers.where(kept)
    if len(model.row) < FEWEST:
        raise Unavailable("too few sequences for a linear fit")
    return model, features[place[model.row]].nan_to_num()


def fit(exam: Exam, model: Answers, features: Tensor, stretches: int | None = None) -> Fit:
    """`features` has a row for each of the model's answers. See `_ridge` for `stretches`."""
    problem, target = exam.problem, torch.from_numpy(model.target)
    if problem.kind == "regression":
        predicted = _ridge(features, target[:, None], stretches)[:, 0].numpy()
        fitted = replace(model, predicted=predicted, loss=(predicted - model.target) ** 2)
        model = model.rescaled()  # the fit has seen this data's level, so the model may too
        errors = fitted.loss, model.loss
    else:
        classes, index = target.unique(return_inverse=True)
        scores = _ridge(features, torch.nn.functional.one_hot(index), stretches)
        predicted = classes[scores.argmax(1)].numpy()
        fitted = replace(model, predicted=predicted, margin=scores[:, -1].numpy())
        errors = (predicted != model.target) * 1.0, (model.predicted != model.target) * 1.0
    single = replace(problem, per_step=False)
    return Fit(skill_of(fitted, single), skill_of(model, single), lead(model, *errors))


def _ridge(features: Tensor, targets: Tensor, stretches: int | None = None) -> Tensor:
    """Held-out predictions in closed form, at the best of a few penalties.

    Each row is left out by itself or, where neighbours would give it away, with its stretch of the rows.
    """
    x, y = features.double(), targets.double()
    x = x[:, :: -(-x.shape[1] // _FEATURES)]
    x = (x - x.mean(0)) / (x.std(0) + 1e-6 * x.abs().mean() + 1e-30)
    sizes, axes = torch.linalg.eigh(x.T @ x)
    x, centred = x @ axes, y - y.mean(0)
    residuals = []
    for penalty in (1e-4, 1e-2, 0.3, 10):
        solved = x / (sizes + penalty * len(x))
        residual = centred - solved @ (x.T @ centred)
        if stretches is None:
            residual /= 1 - (solved * x).sum(1, keepdim=True) - 1 / len(x)
        else:
            for left, right, part in zip(*(v.chunk(stretches) for v in (solved, x, residual)), strict=True):
                part[:] = torch.linalg.solve(torch.eye(len(part)) - left @ right.T - 1 / len(x), part)
        residuals.append(residual)
    return y - min(residuals, key=lambda residual: float(residual.square().sum()))
