"""What the head does with the states: how far its outputs can reach, and how much they vary."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.measure import sampling
from lstmdoctor.measure.forecast import correlation

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

_FEWEST = 8


@dataclass(frozen=True)
class Head:
    outputs: Tensor  # (values, width), for a few sequences
    last_linear: str | None
    dead_linear: str | None  # one whose outputs vary but are never positive, and after which nothing varies
    reach: tuple[float, float] | None  # the lowest and highest output that it can give from |h| ≤ 1


def follow_head(exam: Exam) -> Head:
    _, batch = next(exam.batches(exam.rows[: sampling.affordable(exam.data, exam.layers, 0.1, 16, 64)]))
    seen: list[tuple[str, nn.Linear, Tensor, Tensor]] = []

    def keep(name: str, module: nn.Linear, arguments: tuple[Any, ...], output: Tensor) -> None:
        if arguments:
            seen.append((name, module, arguments[0].clone(), output.reshape(-1, output.shape[-1]).clone()))

    with ExitStack() as hooks:
        for name, module in exam.runner.model.named_modules():
            if isinstance(module, nn.Linear):
                hook = module.register_forward_hook(partial(keep, getattr(module, "lstmdoctor_name", name)))
                hooks.callback(hook.remove)
        output = exam.run(batch)
    flat = output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1)
    constant = len(flat) >= _FEWEST and float((flat - flat[0]).abs().max()) < 1e-6
    dead = next(
        (name for name, _, _, out in seen if constant and out.max() <= 0 and out.std(0).max() > 1e-4), None
    )
    if not seen:
        return Head(flat, None, None, None)

    name, last, given, answered = seen[-1]
    reach = None
    if (
        given.abs().max() <= 1
        and not optional(lambda: exam.problem.log_rate)
        and answered.numel() == flat.numel()
        and torch.allclose(answered.float().cpu().flatten(), flat.flatten())
    ):
        span, bias = last.weight.detach().abs().sum(1), 0 if last.bias is None else last.bias.detach()
        reach = float((bias - span).min()), float((bias + span).max())
    return Head(flat, name, dead, reach)


@dataclass(frozen=True)
class Variation:
    spread: float  # std of the predictions over that of the targets; for classes, of the probabilities
    offset: float  # for a regression: distance between the two means, in the targets' std
    correlation: float  # for a regression: of predictions and targets


def variation(exam: Exam) -> Variation:
    problem, answers = exam.problem, exam.answers
    if len(answers.row) < _FEWEST:
        raise Unavailable("too few samples")
    if problem.kind == "regression":
        means = np.bincount(answers.column, answers.predicted) / np.maximum(np.bincount(answers.column), 1)
        centres, baseline = means[answers.column], exam.skill.baseline_answers
        predicted, targets = answers.predicted - centres, answers.target - baseline
        scale = targets.std() + 1e-300
        return Variation(
            predicted.std() / scale,
            np.abs(centres - baseline).mean() / scale,
            correlation(predicted, targets),
        )
    chances = exam.head.outputs
    if not problem.probabilities:
        chances = chances.softmax(1) if problem.kind == "class" else chances.sigmoid()
    shares = np.bincount(answers.target) / len(answers.target)
    scale = np.sqrt((shares * (1 - shares)).sum() / (2 if problem.kind == "binary" else 1)) + 1e-300
    return Variation(float(chances.var(0, correction=0).sum().sqrt()) / scale, 0.0, 0.0)
