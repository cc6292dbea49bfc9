"""How much gates, states and outputs move, and where they sit."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from lstmdoctor.errors import Unavailable
from lstmdoctor.measure.forecast import correlation
from lstmdoctor.measure.traces import Recording

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

PINNED = 0.01  # from 0 or 1


@dataclass(frozen=True)
class Activity:
    """One layer over real steps."""

    pinned: float  # share of gate values at the rails; of h for a plain RNN
    response: dict[str, float]  # by gate: a typical unit's std between sequences at the same step
    input_size: np.ndarray  # (D,), root mean square of what the layer is fed
    drive: float  # root mean square of the input's share of the pre-activations
    drive_spread: float  # its std, between steps and sequences
    final_spread: np.ndarray  # (H,), std of the final state between sequences; NaN for a single sequence
    late_motion: float  # how far h moves a step in the second half, over the same in the first steps
    longest: int  # steps


def by_layer(exam: Exam) -> dict[str, Activity]:
    finals = exam.main.final_states
    return {
        name: _activity(recording, finals[name]) for name, recording in exam.probe.items() if name in finals
    }


def _activity(recording: Recording, finals: Tensor) -> Activity:
    layer, real = recording.layer, recording["real"]
    weight, count = real[..., None].float(), real.sum(0)[:, None]
    pinned, response = [], {}
    for gate in layer.cell.gates:
        values = recording[gate].float()
        pinned.append(float(((values - 0.5).abs_().gt_(0.5 - PINNED) * weight).mean() / weight.mean()))
        # A single sequence has only its own steps to differ from.
        centre = (values * weight).sum(0) / count.clamp_min(1) if len(real) > 1 else values.mean(1)
        response[gate] = float(
            (((values - centre) * weight).square_().sum((0, 1)) / weight.sum()).sqrt().mean()
        )
    hidden = recording.in_reading_order("hidden").float()
    if not layer.cell.gates:
        pinned = [
            float((recording["hidden"][real].abs() > 1 - 2 * PINNED).float().mean()) * (not layer.variant)
        ]

    x = recording["x"][real].float()
    x = x[:: -(-len(x) // 1000)]
    drive = x @ layer.weight_ih.float().T
    spread = finals.std(0) if len(finals) > 1 else torch.full_like(finals[0], torch.nan)
    return Activity(
        sum(pinned) / len(pinned),
        response,
        x.double().square().mean(0).sqrt().cpu().numpy(),
        float(drive.double().square().mean().sqrt()),
        float(drive.double().var(0, correction=0).mean().sqrt()),
        spread.numpy(),
        _late_motion(hidden, recording.in_reading_order("real")),
        real.shape[1],
    )


def _late_motion(hidden: Tensor, real: Tensor) -> float:
    moves = torch.linalg.vector_norm(hidden.diff(dim=1), dim=2)
    along = (real.cumsum(1) / real.sum(1, keepdim=True).clamp_min(1))[:, 1:]
    both = real[:, 1:] & real[:, :-1]
    early, late = moves[both & (along <= 0.25)], moves[both & (along > 0.5)]
    return float(late.mean() / early.mean()) if len(early) and len(late) else float("nan")


@dataclass(frozen=True)
class Variation:
    """How the predictions vary, and the linear layer in which they stop doing so."""

    spread: float  # std of the predictions over that of the targets; for classes, of the probabilities
    offset: float  # distance between the two means, in the targets' std
    correlation: float  # of predictions and targets, for a regression
    last_linear: str | None
    dead_linear: str | None  # one whose outputs are never positive, and after which nothing varies
    reach: tuple[float, float] | None  # the lowest and highest output that the head can give from |h| ≤ 1


def variation(exam: Exam) -> Variation:
    problem, answers = exam.problem, exam.answers
    if len(answers.row) < 8:
        raise Unavailable("too few samples")
    _, batch = next(exam.batches(exam.rows[:64]))
    seen: list[tuple[str, nn.Linear, Tensor, Tensor]] = []

    def keep(name: str, module: nn.Linear, arguments: tuple[Any, ...], output: Tensor) -> None:
        if arguments:
            seen.append((name, module, arguments[0].flatten(0, -2).clone(), output.flatten(0, -2).clone()))

    with ExitStack() as hooks:
        for name, module in exam.runner.model.named_modules():
            if isinstance(module, nn.Linear):
                hook = module.register_forward_hook(partial(keep, getattr(module, "lstmdoctor_name", name)))
                hooks.callback(hook.remove)
        output = exam.run(batch)
    flat = output.reshape(-1, output.shape[-1] if output.ndim > 1 else 1)
    constant = float((flat - flat[0]).abs().max()) < 1e-6
    dead = next(
        (name for name, _, _, out in seen if constant and float(out.max()) <= 0 < float(out.std(0).max())),
        None,
    )

    if problem.kind == "regression":
        centres = np.bincount(answers.column, answers.predicted) / np.maximum(np.bincount(answers.column), 1)
        predicted, targets = (
            answers.predicted - centres[answers.column],
            answers.target - exam.skill.baseline_answers,
        )
        scale = targets.std() + 1e-300
        offset = np.abs(centres[answers.column] - exam.skill.baseline_answers).mean() / scale
        measured = float(predicted.std() / scale), float(offset), correlation(predicted, targets)
    else:
        chances = (
            flat if problem.probabilities else flat.softmax(1) if problem.kind == "class" else flat.sigmoid()
        )
        shares = np.bincount(answers.target) / len(answers.target)
        scale = np.sqrt((shares * (1 - shares)).sum() / (2 if problem.kind == "binary" else 1)) + 1e-300
        measured = float(chances.var(0, correction=0).sum().sqrt()) / float(scale), 0.0, 0.0

    reach = None
    if seen and float(seen[-1][2].abs().max()) <= 1 and len(seen[-1][3]) == len(flat):
        last = seen[-1][1]
        if torch.allclose(seen[-1][3].float().cpu().flatten(), flat.flatten()):
            span, bias = last.weight.detach().abs().sum(1), 0 if last.bias is None else last.bias.detach()
            reach = float((bias - span).min()), float((bias + span).max())
    return Variation(*measured, seen[-1][0] if seen else None, dead, reach)
