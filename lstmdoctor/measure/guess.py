"""Tests a rebuilt model's possible readouts and activations against the labels.

On real models a wrong choice often leads by chance, so the usual choice stands unless another one beats it
clearly in a paired test.
"""

from __future__ import annotations

import math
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
_SOME_GAIN = 0.3  # in a regression, the best of many wrong heads reaches less
_SUM_GAIN = 0.7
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
    fittest: Answers | None = None  # of the choice with the least loss, however slight its lead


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
        output = model.answer(pooled(guess.readout), guess) + model.added(batch.x, batch.lengths, guess)
        return calibrated(problem, output, batch, rows)

    def predicting_change(plain: Guess, like: Tensor) -> Guess:
        """Adding the last input lifts any dead head to a copy's score, so it must beat that too."""
        size = model.size
        spans = [range(size)] if like.shape[-1] == size else [range(i, i + 1) for i in range(min(size, 32))]
        best = min((_changed(usual, "adds", span) for span in spans), key=lambda g: answers(g).loss.sum())
        copy = problem.answers(0 * like + model.added(batch.x, batch.lengths, best), batch, rows)
        needed = answers(best).loss.sum() < answers(plain).loss.sum() / 2  # a true one is lost without it
        wins = needed and clearly_better(answers(best), copy, problem)
        return best if wins and skill_of(answers(best), problem).gain > _SOME_GAIN else plain

    with torch.no_grad():
        try:
            problem = exam.problem_for(output := model.answer(pooled(usual.readout), usual), batch)
        except Unavailable:
            return Guessed(usual)
        if not len(answers(usual).row):
            return Guessed(usual)
        if problem.kind != "regression":
            choices.pop("last")
        # A head that gives back an input exactly is the true one, however badly that fits the labels.
        heads = (_changed(usual, "first", value) for value in choices["first"])
        copying = next((g for g in heads if copied_feature(data, answers(g), problem) is not None), None)
        fittest = copying or _fittest(usual, choices, answers)
        guess = copying or _earned(fittest, usual, choices["readout"], answers, problem)
        if (
            problem.kind == "regression"
            and batch.x.is_floating_point()
            and not (copying or model.recorded_readout)
        ):
            guess = predicting_change(guess, output)
            fittest = guess if guess.adds else fittest
        rival = None
        if data.padded and data.pad_side == "right" and usual.readout != "steps" and not options.readout:
            true_end = next(
                end for end, through in _THROUGH_PADDING.items() if guess.readout in (end, through)
            )
            through = _THROUGH_PADDING[true_end]
            ended, padded = (answers(_changed(guess, "readout", name)) for name in (true_end, through))
            changed = int(_differing(ended, padded, problem).sum())
            rival = PaddedRival(lead(padded, padded.loss, ended.loss), changed, len(ended.row))
        return Guessed(guess, problem, answers(guess), rival, answers(fittest))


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


def _fittest(usual: Guess, choices: dict[str, list[Any]], answers: Callable[[Guess], Answers]) -> Guess:
    def loss(guess: Guess) -> float:
        return float(answers(guess).loss.sum())

    def descend(names: list[str]) -> Guess:
        best = usual
        for name in 2 * names:
            best = min((_changed(best, name, value) for value in choices[name]), key=loss)
        return best

    # Under a wrong activation a wrong readout can lead, and the other way round, so each is tried first.
    return min((descend([first, *choices]) for first in ("readout", "first", "between")), key=loss)


def _earned(
    best: Guess, usual: Guess, readouts: list[Any], answers: Callable[[Guess], Answers], problem: Problem
) -> Guess:
    """Takes back each departure from the usual guess that does not earn its place."""

    def plainest(best: Guess, name: str, value: Any, caution: float) -> Guess:
        plainer = _changed(best, name, value)
        pair = answers(best), answers(plainer)
        # A readout can make up for a head that is off the targets' scale, a sum above all.
        if name == "readout" and problem.kind == "regression" and not _on_scale(pair[0]):
            caution = math.inf if best.readout == "sum" else caution
            pair = pair[0].rescaled(), pair[1].rescaled()
        return best if clearly_better(*pair, problem, caution) else plainer

    # Under a sum the head's bias counts for little, which flatters many a model that never read one.
    summed = best.readout == "sum" and usual.readout != "sum"
    if summed and skill_of(answers(best), problem).gain < _SUM_GAIN:
        best = _changed(best, "readout", "mean")
    if best.readout == "mean-padded" and "padded" in readouts:
        best = plainest(best, "readout", "padded", 1)
    for name in ("between", "last", "first"):
        best = plainest(best, name, getattr(usual, name), 2 / 3)  # a wrong activation accuses no one
    # Packed models hardly ever fit their padded end better, so less will do where it changes their answers.
    telling = (
        _differing(answers(best), answers(_changed(best, "readout", usual.readout)), problem).mean() > 0.05
    )
    at_the_end = best.readout in ("padded", "final-padded") and telling
    best = plainest(best, "readout", usual.readout, 2 / 3 if at_the_end else 1)
    # To blame the padding, it must also beat the readouts that would clear the model.
    for readout in readouts:
        if best.reads_padding and not readout.endswith("padded"):
            pooled = best.readout.startswith(("mean", "att"))  # which also learns the length from the padding
            caution = (0.5 + 0.5 * (best.readout == f"{readout}-padded")) * (1 + pooled)
            best = plainest(best, "readout", readout, caution)
    skill = skill_of(answers(best), problem)
    skilled = any(m.gain.z > CLEAR_LEAD for m in skill.measures)
    skilled &= problem.kind != "regression" or skill.gain > _SOME_GAIN
    return best if skilled and clearly_better(answers(best), answers(usual), problem, 2 / 3) else usual


def _differing(first: Answers, second: Answers, problem: Problem) -> np.ndarray:
    return np.abs(first.predicted - second.predicted) > 0.1 * first.target.std() * (
        problem.kind == "regression"
    )


def _on_scale(answers: Answers) -> bool:
    """No other offset or scale would do much better, as in a head that was trained on this readout."""
    return bool(answers.rescaled().loss.sum() > 0.65 * answers.loss.sum())
