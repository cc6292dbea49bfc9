"""Scores the model on scaled inputs, to tell whether it was trained on such."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from lstmdoctor.errors import Unavailable
from lstmdoctor.measure import sampling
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
        x = batch.x.clone()
        x[batch.real] = (x[batch.real] - offset) / torch.where(spread > 0, spread, 1)
        answers = problem.answers(exam.run(batch._replace(x=x)), batch, rows)
        if not len(answers.row):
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
