"""Scores the model on scaled inputs, to tell whether it was trained on such."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from lstmdoctor.errors import Unavailable
from lstmdoctor.load.records import Batch
from lstmdoctor.measure import guess, sampling
from lstmdoctor.measure.skill import Skill, skill_of
from lstmdoctor.options import Scale

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam


@dataclass(frozen=True)
class Rescaling:
    """A regression is scored at its best offset and scale, since its targets may be unscaled too."""

    scale: Scale  # the one that scores best
    scaled: Skill
    as_is: Skill


def try_rescaling(exam: Exam) -> Rescaling:
    problem = exam.problem
    rows, batch = next(exam.batches(exam.rows[: sampling.affordable(exam.data, exam.layers, 0.1, 32, 256)]))
    if not batch.x.is_floating_point():
        raise Unavailable("the inputs are token ids")

    def skill_on(offset: torch.Tensor | float, spread: torch.Tensor) -> Skill:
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
        return skill_of(answers.rescaled() if problem.kind == "regression" else answers, problem)

    values = batch.x[batch.real]
    skills: dict[Scale, Skill] = {
        "standard": skill_on(values.mean(0), values.std(0)),
        "minmax": skill_on(values.amin(0), values.amax(0) - values.amin(0)),
        "symmetric": skill_on((values.amax(0) + values.amin(0)) / 2, (values.amax(0) - values.amin(0)) / 2),
    }
    best = max(skills, key=lambda scale: skills[scale].gain)
    return Rescaling(best, skills[best], skill_on(0.0, values.new_ones(())))
