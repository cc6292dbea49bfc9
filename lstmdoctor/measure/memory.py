"""How far back a model looks: gradient by lag and the product of forget gates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lstmdoctor.errors import Unavailable, optional
from lstmdoctor.load.records import Batch
from lstmdoctor.measure import sampling
from lstmdoctor.measure.answers import Problem, at_last_step, last_real
from lstmdoctor.measure.skill import skill_of
from lstmdoctor.measure.traces import Recorder, Recording
from lstmdoctor.results import LagProfile

if TYPE_CHECKING:
    from lstmdoctor.measure.exam import Exam

PROBE_STEPS = 5000  # the longest lag measured
_PROBE_VALUES = 2**21


def probe(exam: Exam) -> Recorder:
    """Traces a few sequences, and sends a gradient back from each one's last answer."""
    data = exam.data
    values = min(data.steps, PROBE_STEPS) * sum(layer.hidden_size for layer in exam.layers)
    _, batch = next(exam.batches(exam.rows[: int(np.clip(_PROBE_VALUES // values, 4, 64))]))
    batch = sampling.last_steps(batch, PROBE_STEPS)
    problem = optional(lambda: exam.problem)
    return exam.record(batch, lambda output: last_answer(output, batch, problem))


def last_answer(output: Tensor, batch: Batch, problem: Problem | None) -> Tensor:
    if problem and problem.per_step and output.shape == batch.real.shape:
        output = output[..., None]
    return at_last_step(output, batch, 0)


@dataclass(frozen=True)
class Memory:
    lag: LagProfile
    sent: float  # the largest gradient that comes in from outside the layer, on the scale of `lag.hidden`
    time_scales: np.ndarray | None  # (H,)

    def reach(self, floor: float) -> tuple[int, int]:
        """The lags from which the gradient, and the product of forget gates, stay below `floor`."""
        product = self.gradient if self.lag.forget_product is None else self.lag.forget_product
        gradient, kept = (
            int(np.flatnonzero(v > floor).max(initial=-1)) + 1 for v in (self.gradient, product)
        )
        return gradient, kept

    def reach_shares(self, floor: float) -> np.ndarray:
        """The same, as shares of the sequence."""
        return np.divide(self.reach(floor), len(self.gradient))

    @property
    def growth(self) -> tuple[float, int]:
        """The largest gradient over the largest that the head itself sends in, and its lag."""
        return float(self.lag.hidden.max() / max(1.0, self.sent)), int(self.lag.hidden.argmax())

    @property
    def gradient(self) -> np.ndarray:
        return self.lag.hidden if self.lag.cell is None else np.maximum(self.lag.hidden, self.lag.cell)


def by_layer(exam: Exam) -> dict[str, Memory]:
    memories = {}
    for name, stats in exam.main.stats.items():
        if name in exam.probe:
            recording = exam.probe[name]
            gate = recording.layer.cell.keep_gate
            keep = stats.gates[gate].mean.double().clamp(1e-9, 1 - 1e-7) if gate else None
            memories[name] = Memory(
                *_lag_profile(recording), None if keep is None else (-1 / keep.log()).cpu().numpy()
            )
    return memories


def _lag_profile(recording: Recording) -> tuple[LagProfile, float]:
    real = recording.in_reading_order("real")
    lengths = real.sum(1)
    lags = torch.arange(max(1, int(lengths.float().quantile(0.75))), device=real.device)
    at = (last_real(real)[:, None] - lags).clamp_min(0)
    every_row, beyond = torch.arange(len(real), device=real.device)[:, None], lags >= lengths[:, None]

    def typical(by_lag: Tensor) -> np.ndarray:
        return by_lag.masked_fill(beyond, torch.nan).nanmedian(0).values.double().cpu().numpy()

    def gradient(name: str, unit_of: str | None = None) -> np.ndarray:
        sizes, unit = (
            typical(recording.in_reading_order(each)[every_row, at].nan_to_num(1e38, 1e38))
            for each in (name, unit_of or name)
        )
        # A reverse layer, or one that is pooled by its maximum, may have none at lag 0.
        return sizes / (unit[0] if unit[0] > 0 else unit.max() or 1.0)

    cell = recording.layer.cell
    product = None
    if cell.keep_gate:
        kept = recording.in_reading_order(cell.keep_gate)[every_row, at].clamp_min(1e-30).log_().cumsum_(1)
        product = np.concatenate([[1.0], typical(kept.clamp_min_(-80).exp_().mean(2))[:-1]])
    profile = LagProfile(
        gradient("hidden_gradient"), gradient("cell_gradient") if cell.kind == "lstm" else None, product
    )
    return profile, 1.0 if len(recording.sweeps) > 1 else float(gradient("read", "hidden_gradient").max())


def rising_cells(exam: Exam) -> dict[str, tuple[float, int]]:
    """The layers whose cell is past tanh's range and still growing at the end: its size, and the steps."""
    rising = {}
    for name, stats in exam.main.stats.items():
        if stats.cell_norm is not None and len(stats.cell_norm) >= 8:
            sizes = stats.cell_norm.flip(0) if name.endswith("_reverse") else stats.cell_norm
            if float(sizes[-1]) > max(3, 1.4 * float(sizes[len(sizes) // 2])):
                rising[name] = float(sizes[-1]), len(sizes)
    return rising


@dataclass(frozen=True)
class LossTrend:
    """The mean loss on the earliest third of the steps, or the shortest sequences, against the last third."""

    early: float
    late: float
    z: float
    late_gain: float


def loss_trend(exam: Exam) -> LossTrend:
    answers = exam.answers
    if not exam.problem.per_step and exam.problem.kind != "regression":
        raise Unavailable("long sequences may be of other classes than short ones")
    steps = answers.step if exam.problem.per_step else exam.data.lengths[answers.row]
    low, high = np.quantile(steps, [1 / 3, 2 / 3])
    if low == high:
        raise Unavailable(
            "the cell grows, and telling whether that hurts needs per-step targets or varied lengths"
        )
    early, late = answers.where(steps <= low), answers.where(steps >= high)
    first, last = (part.by_row(part.loss) / part.by_row(np.ones(len(part.row))) for part in (early, late))
    z = (last.mean() - first.mean()) / (np.sqrt(first.var() / len(first) + last.var() / len(last)) + 1e-30)
    return LossTrend(float(first.mean()), float(last.mean()), float(z), skill_of(late, exam.problem).gain)
