"""How targets and outputs relate to the inputs in time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from lstmdoctor.errors import Unavailable
from lstmdoctor.load.records import Data
from lstmdoctor.measure.answers import Answers, Problem, last_real
from lstmdoctor.measure.skill import Estimate, saved

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam


@dataclass(frozen=True)
class Persistence:
    """The forecast that repeats the last value of the input feature nearest to the target."""

    feature: int
    answers: np.ndarray  # lined up with the model's
    r_squared: float
    saved: Estimate  # the share of its squared error that the model saves
    tracking: float  # correlation of the model's forecast with it
    # Correlation of forecast and target once the last value is taken out of both. No error of scale or offset
    # changes it, so it holds for a guessed head too.
    foresight: float
    exact: bool  # see `copied_feature`


def persistence(exam: Exam) -> Persistence | None:
    if exam.problem.kind != "regression" or exam.data.x.dtype.kind != "f" or not exam.skill.measures:
        return None
    data, answers = exam.data, exam.answers
    steps = _last_steps(data, answers, exam.problem)
    repeated, features, exact = np.empty(len(steps)), [], copied_feature(data, answers, exam.problem)
    for column in np.unique(answers.column):
        at = np.flatnonzero(answers.column == column)
        nearest = _nearest(data, answers.row[at], steps[at], answers.target[at])[0]
        feature, line = _continued(data, column) or (nearest, np.array([1.0, 0.0]))
        if exact is not None and column == answers.column[0]:
            feature, line = exact, np.array([1.0, 0.0])
        place = np.unravel_index(feature, data.x.shape[2:]) if data.x.ndim > 2 else ()
        repeated[at] = np.polyval(line, data.x[(answers.row[at], steps[at], *place)])
        features.append(feature)
    errors = (repeated - answers.target) ** 2
    r_squared = 1 - errors.sum() / ((answers.target - exam.skill.baseline_answers) ** 2).sum()
    copied = exact is not None or ((answers.predicted - repeated) ** 2).mean() < 0.1 * repeated.var()
    # No forecast, unless the model itself copies that input; or an autoencoder
    if (r_squared <= 0 and not copied) or (exam.problem.per_step and r_squared > 1 - 1e-9):
        return None
    beyond = (
        values - np.polyval(np.polyfit(repeated, values, 1), repeated)
        for values in (answers.predicted, answers.target)
    )
    return Persistence(
        features[0],
        repeated,
        float(r_squared),
        saved(answers, answers.loss, errors),
        correlation(answers.predicted, repeated),
        correlation(*beyond),
        exact is not None,
    )


def copied_feature(data: Data, answers: Answers, problem: Problem) -> int | None:
    """The feature whose last value the answers repeat, far more closely than they meet their targets."""
    if problem.kind != "regression" or data.x.dtype.kind != "f":
        return None
    first = answers.where(answers.column == answers.column[0])
    feature, errors = _nearest(data, first.row, _last_steps(data, first, problem), first.predicted)
    # All but the worst tenth, since a copy falls short on spikes.
    error, loss, spread = np.quantile(errors, 0.9), np.quantile(first.loss, 0.9), first.predicted.var()
    return feature if error < 0.03 * min(2.7 * spread, loss) else None


def _last_steps(data: Data, answers: Answers, problem: Problem) -> np.ndarray:
    """For each answer, the last step that it has seen."""
    if problem.per_step and data.y is not None and data.y.shape[1] == data.steps:
        return answers.step
    return data.lengths[answers.row] - 1 if data.pad_side == "right" else np.full(len(answers.row), -1)


def _nearest(data: Data, rows: np.ndarray, steps: np.ndarray, values: np.ndarray) -> tuple[int, np.ndarray]:
    """The feature that is closest to `values` at these places, and its squared distances."""
    few = slice(None, None, -(-len(rows) // 1000))
    inputs = data.x[rows[few], steps[few]].reshape(len(rows[few]), -1)
    errors = (inputs - values[few, None]) ** 2
    feature = int(errors.mean(0).argmin())
    return feature, errors[:, feature]


def _continued(data: Data, column: int) -> tuple[int, np.ndarray] | None:
    """In sliding windows a target is one of a later row's last inputs: which, and on what scale."""
    rows = min(len(data), 200)
    if data.y is None or data.padded or rows < 20 or data.y.ndim > 2 or data.y.shape[1:] == (data.steps,):
        return None
    targets = data.y[: rows - 1].reshape(rows - 1, -1)[:, column].astype(float)
    last = data.x[:rows, -1].reshape(rows, -1).astype(float)
    for ahead in {1, min(column + 1, rows - 10)}:  # a column is another feature, or a later step
        for feature, values in enumerate(last[ahead:].T):
            if correlation(values, targets[: len(values)]) > 1 - 1e-7:
                return feature, np.polyfit(values, targets[: len(values)], 1)
    return None


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    a, b = a - a.mean(), b - b.mean()
    return float((a * b).sum() / (np.sqrt((a * a).sum()) * np.sqrt((b * b).sum()) + 1e-300))


def targets_are_next_inputs(exam: Exam) -> bool:
    data = exam.data
    if data.y is None:
        raise Unavailable("needs labels")
    if data.y.shape[1:2] != (data.steps,) or data.steps < 3:
        return False
    _, batch = next(exam.batches(exam.rows[:32]))
    assert batch.y is not None
    x, y = (values.reshape(*batch.real.shape, -1).double() for values in (batch.x, batch.y))
    if x.shape[2] > 1 and not batch.y.is_floating_point():  # one-hot tokens
        x = x.argmax(2, keepdim=True).double()
    both = batch.real[:, 1:] & batch.real[:, :-1] & (y[:, :-1, 0] != -100)

    targets = y[:, :-1][both][:, 0].numpy()

    def unexplained(inputs: torch.Tensor) -> float:
        """By the best feature, at any scale: targets often have a scaler of their own."""
        return min(1 - correlation(feature, targets) ** 2 for feature in inputs[both].numpy().T)

    # A series that hardly moves is close to its next value too, but as close to its present one.
    return len(targets) > 3 and unexplained(x[:, 1:]) < 0.01 * unexplained(x[:, :-1])


def look_ahead(exam: Exam) -> float:
    """How far outputs move, relative to their spread, when only later inputs are replaced."""
    _, batch = next(exam.batches(np.resize(exam.rows[:32], max(2, min(32, len(exam.rows))))))
    at = torch.arange(batch.real.shape[1])
    middle = (last_real(batch.real) - batch.lengths // 2)[:, None]
    later = batch.real & (at > middle)
    others = batch.x[batch.real]
    x = batch.x.clone()
    x[later] = others[torch.randint(len(others), (int(later.sum()),))]
    before, again, after = exam.run(batch), exam.run(batch), exam.run(batch._replace(x=x))
    if before.shape[:2] != batch.real.shape:
        raise Unavailable("the outputs are not per step")
    spread = before[batch.real].std(0).square().mean().sqrt()
    moved, noise = ((other - before)[at == middle].square().mean().sqrt() for other in (after, again))
    return float((moved - 2 * noise).clamp_min(0) / (spread + 1e-30))
