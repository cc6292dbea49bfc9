"""Runs the model on the last few steps of each sequence alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.errors import InputError, Unavailable, optional
from lstmdoctor.measure import sampling
from lstmdoctor.measure.answers import Answers, last_real
from lstmdoctor.measure.lazy import fact
from lstmdoctor.measure.memory import PROBE_STEPS, last_answer
from lstmdoctor.measure.skill import Skill, lead, skill_of
from lstmdoctor.results import Curve

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

SAME_ANSWER = 0.1  # of the outputs' spread between sequences


@dataclass(frozen=True)
class Context:
    steps: int  # about the fewest last steps that give the same answers as all of them
    typical_length: int


@dataclass(frozen=True)
class Shortening:
    """The number of last steps that scores best."""

    steps: int
    loss: float
    whole_loss: float
    lead: float  # a paired z score against the whole sequences
    gain: float
    whole_gain: float


class Truncation:
    def __init__(self, exam: Exam) -> None:
        self.exam, self.problem = exam, optional(lambda: exam.problem)
        count = sampling.affordable(exam.data, exam.layers, 0.05, 16, 256)
        self.rows, batch = next(exam.batches(exam.rows[:count]))
        self.batch = sampling.last_steps(batch, PROBE_STEPS)
        self.longest = int(self.batch.lengths.max())
        self.shorter = [2**power for power in range((self.longest - 1).bit_length())]
        self.outputs: dict[int, Tensor | None] = {}
        self.whole = last_answer(exam.run(self.batch), self.batch, self.problem)

    def _output(self, kept: int) -> Tensor | None:
        """None where a convolution or a flattening head needs more steps."""
        if kept not in self.outputs:
            part = sampling.last_steps(self.batch, kept)
            try:
                output = last_answer(self.exam.run(part), part, self.problem)
                self.outputs[kept] = output if output.shape == self.whole.shape else None
            except (InputError, Unavailable):
                self.outputs[kept] = None
        return self.outputs[kept]

    @fact
    def context(self) -> Context:
        if len(self.rows) < 2:
            raise Unavailable("needs more than one sequence")
        typical, spread = int(self.batch.lengths.median()), self.whole.var(0).mean().sqrt()

        def suffice(kept: int) -> bool:
            output = self._output(kept)
            return output is not None and bool(
                (output - self.whole).square().mean().sqrt() <= SAME_ANSWER * spread
            )

        kept = next(filter(suffice, self.shorter), self.longest)
        if self.shorter and all(output is None for output in self.outputs.values()):
            raise Unavailable("the model takes no shorter sequence")
        return Context(kept * 3 // 4 if kept >= 16 and suffice(kept * 3 // 4) else kept, typical)

    @fact
    def _scored(self) -> dict[int, tuple[Answers, Skill]]:
        """Each sequence's last answer, by the steps kept."""
        problem, y = self.exam.problem, self.batch.y
        assert y is not None
        if problem.per_step:
            if y.shape[1] != self.batch.x.shape[1]:
                raise Unavailable("the targets are not aligned with the steps")
            y = y[torch.arange(len(y)), last_real(self.batch.real)]
        single, scored = replace(problem, per_step=False), {}
        for kept, output in {**{k: self._output(k) for k in self.shorter}, self.longest: self.whole}.items():
            if output is not None:
                answers = single.answers(output, self.batch._replace(y=y), self.rows)
                if not len(answers.row):
                    raise Unavailable("the last steps have no targets")
                scored[kept] = answers, skill_of(answers, single)
        return scored

    @fact
    def best(self) -> Shortening:
        kept = min(self._scored, key=lambda steps: self._scored[steps][0].loss.mean())
        (answers, skill), (whole, whole_skill) = self._scored[kept], self._scored[self.longest]
        losses = float(answers.loss.mean()), float(whole.loss.mean())
        return Shortening(
            kept, *losses, lead(answers, answers.loss, whole.loss), skill.gain, whole_skill.gain
        )

    @fact
    def curve(self) -> Curve | None:
        """The score's metric, by the steps kept."""
        scores = {}
        for kept, (_, skill) in self._scored.items():
            values = skill.others | {measure.metric: measure.value for measure in skill.measures}
            for main in self.exam.skill.measures[:1]:
                if main.metric in values:
                    scores[kept] = values[main.metric]
        return Curve(np.array(list(scores)), np.array(list(scores.values()))) if len(scores) > 1 else None
