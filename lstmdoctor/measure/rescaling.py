"""Scores the model on scaled inputs, to tell whether it was trained on such."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from lstmdoctor.errors import Unavailable
from lstmdoctor.load.records import Batch
from lstmdoctor.measure import guess, sampling
from lstmdoctor.measure.answers import Answers
from lstmdoctor.measure.skill import Skill, skill_of
from lstmdoctor.options import Scale

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam


@dataclass(frozen=True)
class Rescaling:
    scale: Scale  # the one that scores best
    scaled: Skill
    as_is: Skill


def try_rescaling(exam: Exam) -> list[Rescaling]:
    """A regression is scored again at its best offset and scale, as its targets may be unscaled too."""
    problem = exam.problem
    rows, batch = next(exam.batches(exam.rows[: sampling.affordable(exam.data, exam.layers, 0.1, 32, 256)]))
    if not batch.x.is_floating_point():
        raise Unavailable("the inputs are token ids")

    def answers_on(offset: torch.Tensor | float, spread: torch.Tensor) -> Answers:
        def scaled(batch: Batch) -> Batch:
            x = batch.x.clone()
            x[batch.real] = (x[batch.real] - offset) / torch.where(spread > 0, spread, 1)
            return batch._replace(x=x)

        if exam.rebuilt:  # the head that suits the wrong scale need not be the true one
            answers = guess.choose(exam, rows, change=scaled).answers
        else:
            answers = problem.answers(exam.run(scaled(batch)), batch, rows)
        if answers is None or not len(answers.row):
            raise Unavailable("needs labels")
        return answers

    values = batch.x[batch.real]
    low, high = values.amin(0), values.amax(0)
    trials: dict[Scale, Answers] = {
        "standard": answers_on(values.mean(0), values.std(0)),
        "minmax": answers_on(low, high - low),
        "symmetric": answers_on((high + low) / 2, (high - low) / 2),
    }
    as_is = answers_on(0.0, values.new_ones(()))

    def best(adjust: Callable[[Answers], Answers]) -> Rescaling:
        skills = {scale: skill_of(adjust(answers), problem) for scale, answers in trials.items()}
        scale = max(skills, key=lambda scale: skills[scale].gain)
        return Rescaling(scale, skills[scale], skill_of(adjust(as_is), problem))

    return [
        best(lambda answers: answers),
        *([best(Answers.rescaled)] if problem.kind == "regression" else []),
    ]
