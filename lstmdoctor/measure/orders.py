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

Reading = tuple[str, float]  # a gate order, and what is added to the forget bias


class Trial(NamedTuple):
    reading: Reading | None  # None: the weights as they are
    answers: Answers
    skill: Skill

    @property
    def loss(self) -> float:
        return float(self.answers.loss.mean())

    def lead_over(self, other: Trial) -> float:
        return lead(self.answers, self.answers.loss, other.answers.loss)


@dataclass(frozen=True)
class Trials:
    as_is: Trial
    others: list[Trial]  # the best first


def trials(exam: Exam, modules: list[str], readings: list[Reading]) -> Trials:
    problem, runner = exam.problem, exam.runner
    count = sampling.affordable(exam.data, exam.layers, 0.2, 48, 400)
    rows, batch = next(exam.batches(exam.rows[:count]))

    def trial(reading: Reading | None) -> Trial:
        def change(layer: Layer) -> Layer:
            return layer.read_as(*reading) if reading and layer.module in modules else layer

        with torch.no_grad(), replaying(runner.model, change=change):
            if exam.rebuilt:  # the best head under a wrong order need not be the true one
                answers = guess.choose(exam, rows, replayed=True).answers
            else:
                answers = guess.calibrated(problem, runner(batch), batch, rows)
        if answers is None or not len(answers.row):
            raise Unavailable("needs labels")
        return Trial(reading, answers, skill_of(answers, problem))

    return Trials(trial(None), sorted(map(trial, readings), key=lambda each: each.loss))
