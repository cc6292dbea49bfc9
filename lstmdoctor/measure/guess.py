"""Tests a rebuilt model's possible readouts and activations against the labels.

On real models a wrong choice often leads by chance, so the usual choice stands unless another one beats it
clearly in a paired test.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.errors import InputError, Unavailable
from lstmdoctor.load.rebuild import Guess, Rebuilt
from lstmdoctor.load.records import Batch
from lstmdoctor.measure import sampling
from lstmdoctor.measure.answers import Answers, Problem
from lstmdoctor.measure.forecast import copied_feature
from lstmdoctor.measure.skill import lead, skill_of

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

CLEAR_LEAD = 3.0  # a z score; about 1 in 700 by chance, and a dozen choices are tried
_CLEAR_SAVING = 0.1  # of the loss; a large sample makes any trifle significant
_THROUGH_PADDING = {
    "last": "padded",
    "final": "final-padded",
    "mean": "mean-padded",
    "attention": "attention-padded",
    "max": "padded",
    "sum": "mean-padded",
}
_SHARPNESS = (1 / 16, 1 / 4, 1 / 2, 1, 2, 4)
_STEPS = 5000  # per-step targets are plenty from few sequences
_VALUES = 2**24  # of states or outputs held at once


@dataclass(frozen=True)
class PaddedRival:
    """Reading the padded position, against reading the true end."""

    lead: float  # a paired z score; positive where the padded position fits the labels better
    changed: int  # predictions that differ
    compared: int


@dataclass(frozen=True)
class Guessed:
    guess: Guess
    problem: Problem | None = None
    answers: Answers | None = None  # calibrated
    rival: PaddedRival | None = None


def calibrated(problem: Problem, output: Tensor, batch: Batch, rows: np.ndarray) -> Answers:
    """Answers at the best temperature. Else anything that merely shrinks overconfident logits would win."""
    scales = (1,) if problem.kind == "regression" or output.numel() > 50_000 else _SHARPNESS
    return min((problem.answers(output, batch, rows, scale) for scale in scales), key=lambda a: a.loss.sum())


def clearly_better(new: Answers, old: Answers, problem: Problem, caution: float = 1.0) -> bool:
    saving, z = (old.loss - new.loss).mean(), lead(new, new.loss, old.loss) / (caution * CLEAR_LEAD)
    # Much of a noisy task's loss cannot be saved by anything, so there a stronger lead stands in for size.
    least = _CLEAR_SAVING * old.loss.mean() / (3 if z > 4 / 3 else 1)
    # Two perfect classifiers differ in loss only by their margins.
    return bool(z > 1 and saving > caution * max(least, 0.0 if problem.kind == "regression" else 0.01))


def fits_better(new: Exam, old: Exam) -> bool:
    """Whether one rebuilt model clearly beats another on the same data."""
    try:
        _ = new.runner, old.runner
    except Unavailable:
        return False
    a, b, problem = new.guessed.answers, old.guessed.answers, old.guessed.problem
    return a is not None and b is not None and problem is not None and clearly_better(a, b, problem)


def choose(
    exam: Exam,
    rows: np.ndarray,
    replayed: bool = False,
    change: Callable[[Batch], Batch] = lambda batch: batch,
) -> Guessed:
    model, data, options = exam.rebuilt, exam.data, exam.options
    assert model is not None
    usual, choices = _choices(model, exam)
    if data.y is None or not model.has_head:
        return Guessed(usual)
    widest = max(model.plan.width, model.plan.head[-1].shape[0] * (usual.readout == "steps"))
    count = sampling.affordable(data, exam.layers, 1 if data.padded else 0.3, 32, 1000)
    count = min(count, max(8, _STEPS // data.steps)) if usual.readout == "steps" else count
    rows = rows[: max(2, min(count, _VALUES // (data.steps * widest)))]
    batch = change(data.batch(rows))

    @cache
    def states(packs: bool) -> Tensor:
        if replayed:
            return model.states(batch.x, batch.lengths, packs)
        with exam.runnable():
            return model.states(batch.x, batch.lengths, packs)

    @cache
    def pooled(readout: Any) -> Tensor:
        # One direction gives the same states at real steps, packed or not.
        packs = (
            model.bidirectional and data.padded and not (readout.endswith("padded") or model.plan.flattens)
        )
        return model.pool(states(packs), batch.lengths, readout)

    @cache
    def answers(guess: Guess) -> Answers:
        return calibrated(problem, model.answer(pooled(guess.readout), guess), batch, rows)

    with torch.no_grad():
        try:
            problem = exam.problem_for(model.answer(pooled(usual.readout), usual), batch)
        except Unavailable:
            return Guessed(usual)
        if not len(answers(usual).row):
            return Guessed(usual)
        if problem.kind != "regression":
            choices.pop("last")
        # A head that gives back an input exactly is the true one, however badly that fits the labels.
        heads = (_changed(usual, "first", value) for value in choices["first"])
        copying = next((g for g in heads if copied_feature(data, answers(g), problem) is not None), None)
        guess = copying or _search(usual, choices, answers, problem)
        rival = None
        if data.padded and data.pad_side == "right" and usual.readout != "steps" and not options.readout:
            true_end = next(
                end for end, through in _THROUGH_PADDING.items() if guess.readout in (end, through)
            )
            through = _THROUGH_PADDING[true_end]
            ended, padded = (answers(_changed(guess, "readout", name)) for name in (true_end, through))
            tolerance = 0.1 * ended.target.std() if problem.kind == "regression" else 0
            changed = int((np.abs(ended.predicted - padded.predicted) > tolerance).sum())
            rival = PaddedRival(lead(padded, padded.loss, ended.loss), changed, len(ended.row))
        return Guessed(guess, problem, answers(guess), rival)


def _choices(model: Rebuilt, exam: Exam) -> tuple[Guess, dict[str, list[Any]]]:
    """The usual guess, and the alternatives for each of its fields that the user has not set."""
    data, options, plan = exam.data, exam.options, model.plan
    linear = [part.name for part in plan.head if part.kind == "linear"]
    readouts = ["final", "last"] if plan.stacks[-1][-1].reverse else ["last"]
    readouts += ["mean", "max", "sum"]
    readouts = ["attention"] * bool(plan.attention) + readouts
    if data.padded:
        through = {_THROUGH_PADDING[name] for name in readouts if name != "max"}
        readouts += sorted(
            name for name in through if data.pad_side == "right" or name.startswith(("mean", "att"))
        )
    # Targets as long as the sequence are per step, unless the head gives just that many values.
    along_time = (
        data.y is not None and data.y.shape[1:2] == (data.steps,) and data.steps > 1 and model.has_head
    )
    whole = along_time and data.y is not None and data.y.ndim == 2 and plan.head[-1].shape[0] == data.steps
    if options.task == "per-step" or (along_time and not plan.flattens and not (whole and _is_real(data.y))):
        readouts = ["steps"]
    if known := options.readout or model.recorded_readout:
        readouts = [known]
        if known.startswith("attention") and not plan.attention:
            raise InputError("--readout attention needs attention weights, and none were recognised")

    choices: dict[str, list[Any]] = {
        "readout": readouts,
        "first": ["none", "relu", "tanh"],
        "between": ["relu", "none", "tanh", "gelu", "leaky-relu", "elu", "silu", "sigmoid"],
        "last": ["none", "sigmoid", "tanh", "relu"],
    }
    if recorded := model.recorded.get(plan.stacks[-1][0].module):
        choices["first"] = [recorded]
    if options.activation:
        choices["between" if len(linear) > 1 else "first"] = [options.activation]
    if all(name in model.recorded for name in linear[:-1]):
        choices["between"] = choices["between"][:1]
    return Guess(**{name: values[0] for name, values in choices.items()}), choices


def _is_real(targets: Any) -> bool:
    return targets.dtype.kind == "f" or targets[:100].max() <= 1


def _changed(guess: Guess, name: str, value: Any) -> Guess:
    return replace(guess, **{name: value})


def _search(
    usual: Guess, choices: dict[str, list[Any]], answers: Callable[[Guess], Answers], problem: Problem
) -> Guess:
    def loss(guess: Guess) -> float:
        return float(answers(guess).loss.sum())

    def descend(names: list[str]) -> Guess:
        best = usual
        for name in 2 * names:
            best = min((_changed(best, name, value) for value in choices[name]), key=loss)
        return best

    # Under a wrong activation a wrong readout can lead, and the other way round, so each is tried first.
    best = min(descend(list(choices)), descend(sorted(choices, key=lambda name: name != "between")), key=loss)
    # Take back each departure that does not earn its place.
    for name in ("between", "last", "first", "readout"):
        plainer = _changed(best, name, getattr(usual, name))
        caution = 1.0 if name == "readout" else 2 / 3  # a wrong activation accuses no one
        pair = answers(best), answers(plainer)
        if name == "readout" and problem.kind == "regression":
            pair = pair[0].rescaled(), pair[1].rescaled()
        best = best if clearly_better(*pair, problem, caution) else plainer
    # A sum can make up for a head that is too small. A head trained on one has found the targets' scale.
    if best.readout == "sum" != usual.readout and problem.kind == "regression":
        best = best if answers(best).rescaled().loss.sum() > 0.85 * loss(best) else usual
    # To blame the padding, it must also beat the readouts that would clear the model.
    for readout in choices["readout"] if best.reads_padding else ():
        innocent = _changed(best, "readout", readout)
        caution = 1.0 if best.readout == f"{readout}-padded" else 0.5
        caution *= 2 if best.readout.startswith(("mean", "att")) else 1  # padding also tells the length
        if not innocent.reads_padding and not clearly_better(
            answers(best), answers(innocent), problem, caution
        ):
            best = innocent
            break
    skilled = any(m.gain.z > CLEAR_LEAD for m in skill_of(answers(best), problem).measures)
    return best if skilled and clearly_better(answers(best), answers(usual), problem, 2 / 3) else usual
