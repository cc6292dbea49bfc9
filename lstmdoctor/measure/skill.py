"""How a model's answers compare with a trivial baseline, and how sure that is."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lstmdoctor.measure.answers import Answers, Problem

_FAINT_MARGIN = 0.05
_SKEWED = 0.65  # of one class; beyond it accuracy mostly measures the skew


class Estimate(NamedTuple):
    value: float
    stderr: float

    @property
    def z(self) -> float:
        return self.value / max(self.stderr, 1e-12)


@dataclass(frozen=True)
class Measure:
    metric: Any  # one of Score's
    value: float
    stderr: float
    baseline: float
    baseline_name: str

    @property
    def gain(self) -> Estimate:
        """The share of the way from the baseline to a perfect score."""
        room = (0.0 if self.metric == "cross-entropy" else 1.0) - self.baseline
        return Estimate((self.value - self.baseline) / room, self.stderr / abs(room))


@dataclass(frozen=True)
class Skill:
    measures: list[Measure]  # the fittest for the task first; empty when every target is the same
    samples: int
    others: dict[str, float]
    baseline_answers: np.ndarray

    @property
    def gain(self) -> float:
        return self.measures[0].gain.value if self.measures else 0.0

    @property
    def gains(self) -> list[Estimate]:
        """By the fittest metric and by accuracy: a good ranking does not make wrong answers right."""
        return [m.gain for m in self.measures if m is self.measures[0] or m.metric in self.others]


def skill_of(answers: Answers, problem: Problem) -> Skill:
    samples = len(answers.by_row(answers.loss))
    if problem.kind == "regression":
        means = np.bincount(answers.column, answers.target) / np.maximum(np.bincount(answers.column), 1)
        baseline = means[answers.column]
        others = {"RMSE": math.sqrt(answers.loss.mean())}
        if not (spread := (answers.target - baseline) ** 2).sum() > 1e-12 * (answers.target**2).sum():
            return Skill([], samples, others, baseline)
        r_squared = saved(answers, answers.loss, spread)
        return Skill([Measure("R²", *r_squared, 0.0, "always answering the mean")], samples, others, baseline)

    counts = np.bincount(answers.target, minlength=2)
    commonest, share = int(counts.argmax()), counts.max() / counts.sum()
    right = answers.predicted == answers.target
    baseline = np.full(len(right), commonest)
    others = {"accuracy": float(right.mean()), "cross-entropy": float(answers.loss.mean())}
    if share == 1:
        return Skill([], samples, others, baseline)

    # The error that a model no better than the baseline would show, so that a perfect score has one too.
    stderr = max(math.sqrt(share * (1 - share) / len(right)), _clustered(answers, right - right.mean()))
    name = f"always answering class {commonest + problem.first_label}"
    measures = [Measure("accuracy", float(right.mean()), stderr, float(share), name)]
    present = counts[counts > 0]
    if problem.classes == 2:
        ranked = Measure("AUC", *_auc(answers), 0.5, "guessing")
    else:
        recall = np.bincount(answers.target, right)[counts > 0] / present
        chance = 1 / len(present)
        # Answers that ignore the labels hit a class as often as they name it; a tiny class cannot show that.
        named = np.bincount(answers.predicted, minlength=len(counts))[: len(counts)][counts > 0] / len(right)
        hit = (named * present + 2 * chance) / (present + 2)
        stderr = math.sqrt((hit * (1 - hit) / present).sum()) * chance
        ranked = Measure("balanced accuracy", float(recall.mean()), stderr, chance, name)
        # Class weights trade accuracy for this. A broken model can have a little of it too.
        if share > max(0.4, 3 * chance) and ranked.gain.value > 0.2 and not problem.per_step:
            others[ranked.metric] = ranked.value
    measures.insert(0 if share > _SKEWED else 1, ranked)
    if problem.per_step and problem.kind == "class":
        surprise = -np.log(counts[answers.target] / counts.sum())
        entropy, gain = float(surprise.mean()), saved(answers, answers.loss, surprise)
        spread = Measure(
            "cross-entropy", others["cross-entropy"], gain.stderr * entropy, entropy, "class frequencies"
        )
        measures.insert(0, spread)
    return Skill(measures, samples, others, baseline)


def by_column(answers: Answers, skill: Skill) -> tuple[np.ndarray, np.ndarray]:
    """The std and R² of each of a regression's targets. In the pooled R², the largest ones decide."""
    spread = np.bincount(answers.column, (answers.target - skill.baseline_answers) ** 2) + 1e-300
    counts = np.maximum(np.bincount(answers.column), 1)
    return np.sqrt(spread / counts), 1 - np.bincount(answers.column, answers.loss) / spread


def saved(answers: Answers, loss: np.ndarray, reference: np.ndarray) -> Estimate:
    """The share of the reference's loss that `loss` saves, paired by sequence."""
    mine, theirs = answers.by_row(loss), answers.by_row(reference)
    total = max(float(theirs.sum()), 1e-300)
    ratio = float(mine.sum()) / total
    if len(mine) < 2:
        return Estimate(1 - ratio, math.inf)
    return Estimate(1 - ratio, float((mine - ratio * theirs).std(ddof=1)) * math.sqrt(len(mine)) / total)


def lead(answers: Answers, loss: np.ndarray, reference: np.ndarray) -> float:
    """A paired z score for `loss` being the lower.

    A few spikes can swamp squared errors, so absolute errors count too where they agree in direction.
    """

    def z(power: float) -> float:
        gains = answers.by_row(reference.astype(float) ** power - loss.astype(float) ** power)
        return (
            float(gains.mean() / (gains.std(ddof=1) + 1e-30)) * math.sqrt(len(gains))
            if len(gains) > 1
            else 0.0
        )

    plain = z(1)
    robust = z(0.5) if answers.target.dtype.kind == "f" else 0.0
    return robust if robust * plain > plain**2 else plain


def _clustered(answers: Answers, deviations: np.ndarray) -> float:
    return math.sqrt((answers.by_row(deviations) ** 2).sum()) / len(deviations)


def _auc(answers: Answers) -> Estimate:
    # Differences too small to move a probability can rank well by accident, even in an untrained model.
    margins = answers.margin * (answers.margin.std() > _FAINT_MARGIN)
    _, group, sizes = np.unique(margins, return_inverse=True, return_counts=True)
    ranks = (sizes.cumsum() - (sizes - 1) / 2)[group]
    positive = answers.target == 1
    ones, zeros = int(positive.sum()), int((~positive).sum())
    area = (ranks[positive].sum() - ones * (ones + 1) / 2) / (ones * zeros)
    return Estimate(float(area), math.sqrt((ones + zeros + 1) / (12 * ones * zeros)))
