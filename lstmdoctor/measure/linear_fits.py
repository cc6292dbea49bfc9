"""Linear fits that show how much of the target is there to be read, whatever the model's head makes of it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.errors import Unavailable
from lstmdoctor.measure import sampling
from lstmdoctor.measure.answers import last_real
from lstmdoctor.measure.skill import Skill, lead, skill_of

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

_FEWEST, _MOST = 30, 1000  # sequences
_FEATURES = 256


@dataclass(frozen=True)
class Fit:
    """A ridge regression, scored on each sequence as if that one had been left out."""

    skill: Skill
    model_skill: Skill  # on the same sequences
    lead: float  # a paired z score for the fit making smaller errors than the model


def from_pooled_inputs(exam: Exam) -> Fit:
    """From the mean of the inputs over time, which knows nothing of order. Tokens are counted in buckets."""
    pooled = []
    for _, batch in sampling.batches(exam.data, exam.rows[:_MOST], exam.layers, None):
        if batch.x.is_floating_point():
            steps = batch.x.reshape(*batch.real.shape, -1).float()
            total = steps.masked_fill(~batch.real[..., None], 0).sum(1)
        else:
            buckets = batch.x.reshape(*batch.real.shape, -1)[..., 0].long() % _FEATURES
            total = torch.zeros(len(buckets), _FEATURES).scatter_add_(1, buckets, batch.real.float())
        pooled.append(total / batch.lengths[:, None])
    return _fit(exam, torch.cat(pooled))


def from_final_states(exam: Exam) -> Fit:
    states = exam.main.final_states
    top = next(reversed(states)).removesuffix("_reverse")
    features = torch.cat([states[name] for name in (top, f"{top}_reverse") if name in states], 1)
    if len(features) < min(len(exam.rows), _MOST):
        raise Unavailable("the recurrent layer's rows are not the data's rows")
    return _fit(exam, features[: min(len(exam.rows), _MOST)], at_last_step=True)


def _fit(exam: Exam, features: Tensor, at_last_step: bool = False) -> Fit:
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
    if len(model.row) < _FEWEST:
        raise Unavailable("too few sequences for a linear fit")

    features = features[place[model.row]].nan_to_num()
    target = torch.from_numpy(model.target)
    if problem.kind == "regression":
        predicted = _ridge(features, target[:, None])[:, 0].numpy()
        fitted = replace(model, predicted=predicted, loss=(predicted - model.target) ** 2)
        errors = fitted.loss, model.loss
    else:
        classes, index = target.unique(return_inverse=True)
        scores = _ridge(features, torch.nn.functional.one_hot(index))
        predicted = classes[scores.argmax(1)].numpy()
        fitted = replace(model, predicted=predicted, margin=scores[:, -1].numpy())
        errors = (predicted != model.target) * 1.0, (model.predicted != model.target) * 1.0
    single = replace(problem, per_step=False)
    return Fit(skill_of(fitted, single), skill_of(model, single), lead(model, *errors))


def _ridge(features: Tensor, targets: Tensor) -> Tensor:
    """Leave-one-out predictions in closed form, at the best of a few penalties."""
    x, y = features.double(), targets.double()
    x = x[:, :: -(-x.shape[1] // _FEATURES)]
    x = (x - x.mean(0)) / (x.std(0) + 1e-6 * x.abs().mean() + 1e-30)
    sizes, axes = torch.linalg.eigh(x.T @ x)
    x, centred = x @ axes, y - y.mean(0)
    residuals = []
    for penalty in (1e-4, 1e-2, 0.3, 10):
        solved = x / (sizes + penalty * len(x))
        leverage = (solved * x).sum(1, keepdim=True) + 1 / len(x)
        residuals.append((centred - solved @ (x.T @ centred)) / (1 - leverage))
    return y - min(residuals, key=lambda residual: float(residual.square().sum()))
