"""Scores a model with its gates read in other orders."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from lstmdoctor.errors import Unavailable
from lstmdoctor.load.layers import Layer
from lstmdoctor.measure import guess, sampling
from lstmdoctor.measure.answers import Answers
from lstmdoctor.measure.replay import replaying
from lstmdoctor.measure.skill import Skill, lead, skill_of

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

_SCREENED, _FEWEST = 10, 48  # sequences

Reading = tuple[str, float]  # a gate order, and what is added to the forget bias


class Trial(NamedTuple):
    reading: Reading | None  # None: the weights as they are
    answers: Answers
    skill: Skill

    @property
    def loss(self) -> float:
        return float(self.answers.loss.mean())

    def lead_over(self, other: Trial) -> float:
        """A few confident errors can swamp the loss, so for classes their count is tested too."""
        mine, theirs = self.answers, other.answers
        by_loss = lead(mine, mine.loss, theirs.loss)
        if mine.target.dtype.kind == "f" or by_loss < 0:
            return by_loss
        return max(by_loss, lead(mine, mine.predicted != mine.target, theirs.predicted != theirs.target))


@dataclass(frozen=True)
class Trials:
    as_is: Trial
    others: list[Trial]  # the best first


def trials(exam: Exam, modules: list[str], readings: list[Reading], any_scale: bool) -> Trials:
    """With `any_scale`, a regression gets no credit for merely landing at a better level."""
    problem, runner = exam.problem, exam.runner
    affordable = sampling.affordable(exam.data, exam.layers, 0.2, 1, 400)

    def trial(reading: Reading | None, count: int) -> Trial:
        rows, batch = next(exam.batches(exam.rows[:count]))

        def change(layer: Layer) -> Layer:
            return layer.read_as(*reading) if reading and layer.module in modules else layer

        with torch.no_grad(), replaying(runner.model, change=change):
            if exam.rebuilt:  # each order gets the head that suits it, or a better head would pass for it
                answers = guess.choose(exam, rows, replayed=True).fittest
            else:
                answers = guess.calibrated(problem, runner(batch), batch, rows)
        if answers is None or not len(answers.row):
            raise Unavailable("needs labels")
        compared = answers.rescaled() if any_scale and problem.kind == "regression" else answers
        return Trial(reading, compared, skill_of(answers, problem))

    def tried(readings: list[Reading], count: int) -> Trials:
        return Trials(
            trial(None, count), sorted((trial(each, count) for each in readings), key=lambda t: t.loss)
        )

    if affordable < _SCREENED:  # a huge model: only the two likeliest get a full trial, if they show promise
        screened = tried(readings, _SCREENED)
        likeliest = screened.others[:2]
        readings = [
            t.reading
            for t in likeliest
            if t.reading and (t.loss < 0.8 * screened.as_is.loss or t.skill.gain > 0.5)
        ]
        if not readings:
            return screened
    return tried(readings, max(affordable, _FEWEST))
