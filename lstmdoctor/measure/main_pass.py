"""The one pass over the whole sample: gate statistics, final states and answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lstmdoctor.errors import InputError, optional
from lstmdoctor.measure.answers import Answers, last_real
from lstmdoctor.measure.replay import Sweep, replaying
from lstmdoctor.measure.sampling import MOST
from lstmdoctor.measure.stats import Stats, Tallies

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

Progress = Callable[[int, int], None]  # sequences done, and in all


@dataclass(frozen=True)
class MainPass:
    stats: dict[str, Stats]  # in running order
    final_states: dict[str, Tensor]  # (n, H) for the first n rows: h at the last real step that a layer reads
    answers: Answers | None


def main_pass(exam: Exam) -> MainPass:
    runner, problem = exam.runner, optional(lambda: exam.problem)
    tallies, answers, done = Tallies(), [], 0
    finals: dict[str, list[Tensor]] = {}

    def observe(sweep: Sweep, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        hidden, last_cell = tallies.observe(sweep, x, h, c)
        if done < MOST:
            final, kept = (
                sweep.at(hidden, last_real(sweep.real.T)),
                finals.setdefault(sweep.layer.name, []),
            )
            order = slice(None) if sweep.unsort is None else sweep.unsort
            earlier = kept.pop() if sweep.continues else final
            kept.append(torch.where(sweep.real.any(0)[order, None], final[order], earlier))
        return hidden, last_cell

    with torch.no_grad(), replaying(runner.model, observe) as replayer:
        for rows, batch in exam.batches(exam.rows):
            replayer.begin(batch.real)
            output = runner(batch)
            if problem:
                answers.append(problem.answers(output, batch, rows))
            done += len(rows)
            exam.progress(done, len(exam.rows))
    if not tallies:
        raise InputError("forward() ran without calling any of the model's recurrent layers")
    states = {name: torch.cat(parts).float().cpu() for name, parts in finals.items()}
    return MainPass(tallies.stats(), states, Answers.join(answers) if answers else None)
