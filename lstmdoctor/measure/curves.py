"""What a loss curve did, told apart from its noise. Nothing here imports torch."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from lstmdoctor.errors import Unavailable
from lstmdoctor.load.logs.records import Log, Row
from lstmdoctor.results import Curve, Diagnosis

BINS = 50  # a longer curve is averaged down to this many levels
FEWEST_POINTS = 5
FEWEST_WATCHED_STEPS = 50


class Shape:
    """The finite part of a curve, as levels that one noisy point does not move."""

    def __init__(self, curve: Curve, by_batch: bool = False) -> None:
        finite = np.isfinite(curve.y)
        self.x, self.y = curve.x[finite], curve.y[finite]
        self.points = len(self.y)
        edges = np.linspace(0, self.points, min(self.points, BINS), endpoint=False).astype(int)
        sizes = np.diff(edges, append=self.points)
        self.at = self.x[edges]
        self.means = np.add.reduceat(self.y / np.repeat(sizes, sizes), edges)
        self.levels = self.means.copy()
        self.levels[1:-1] = np.median([self.means[:-2], self.means[1:-1], self.means[2:]], axis=0)
        self.noise = _noise(self.means)  # of one level

        last = min(max(len(edges) // 5, 1), 5)
        self.end = float(np.median(self.means[-last:]))
        self.levels[-1] = np.median(self.means[-min(last, 3) :])
        self.best_bin = int(self.levels.argmin())
        self.best = float(self.levels[self.best_bin])
        self.lowest, self.lowest_at = float(self.y.min()), float(self.x[self.y.argmin()])

        scatter, first = _noise(self.y), min(max(self.points // 50, 1), 10) if by_batch else 1
        self.start, start_error = float(self.y[:first].mean()), scatter / first**0.5
        # A rate far too high throws the loss up at once, and its way back down is not learning.
        if (
            by_batch
            and self.points > 20
            and scatter < 0.5 * self.end
            and self.y[1:11].mean() > 2 * self.y[0] > 0
        ):
            self.start, start_error = float(self.y[0]), 0.0
        self.scale = max(abs(self.start), abs(self.end), 1e-30)  # of which changes are shares
        self.fall = (self.start - self.end) / self.scale
        self.fall_error = float(np.hypot(start_error, self.noise / last**0.5)) / self.scale

    def drift(self, since: float) -> float:
        """The fitted fall after a share of the run, as a share of the level there."""
        means = self.means[min(int(since * len(self.means)), len(self.means) - 2) :]
        slope = np.polyfit(np.linspace(0, 1, len(means)), means, 1)[0]
        return float(-slope / max(abs(means.mean()), 1e-30))

    def settled(self, within: float) -> int:
        """The first level that comes within a share of the end."""
        return int(np.argmax(self.levels <= self.end + within * abs(self.end)))

    def rose_at(self, level: float) -> float:
        """Where the curve crossed a level on its last way up."""
        below = np.flatnonzero(self.means <= level)
        later = self.x >= self.at[below[-1] if len(below) else 0]
        lasting = np.minimum.accumulate(self.y[later][::-1])[::-1] > level
        crossed = lasting if lasting.mean() > 0.5 else self.y[later] > level
        return float(self.x[later][crossed.argmax()])

    @property
    def peak(self) -> float:
        """The highest point after the best level."""
        return float(self.means[self.best_bin :].max())

    @property
    def thrown(self) -> bool:
        """Whether, past the first quarter, it leapt to thrice its lowest so far, and to a visible height."""
        lowest = np.minimum.accumulate(self.means)
        leaps = (lowest > 0) & (self.means > 3 * lowest) & (self.means > 0.05 * self.scale)
        return bool(leaps[len(leaps) // 4 :].any())

    @property
    def rebound(self) -> float:
        """The highest earlier rise from which the curve came back down, as after a warm restart."""
        rises = self.means - np.minimum.accumulate(self.means)
        back = np.flatnonzero(rises <= 0.25 * rises[-1])
        return float(rises[: back[-1] + 1].max()) if len(back) else 0.0


def _noise(values: np.ndarray) -> float:
    """The standard deviation about a smooth trend, in the later part, unmoved by a few spikes."""
    if len(values) < FEWEST_POINTS:
        return 0.0
    return float(np.median(np.abs(np.diff(values[len(values) // 3 :], 2))) / (0.6745 * 6**0.5))


def broke_at(curve: Curve) -> float | None:
    """Where a curve turned non-finite for good. A gap no longer than earlier ones is a placeholder."""
    finite = np.flatnonzero(np.isfinite(curve.y))
    gaps = np.diff(finite, prepend=-1, append=len(curve.y)) - 1
    return float(curve.x[-gaps[-1]]) if gaps[-1] > gaps[:-1].max(initial=0) else None


@dataclass
class Run:
    """The facts that the training rules read."""

    log: Log
    model: Diagnosis | None = None  # of the last checkpoint
    shapes: dict[str, Shape] = field(init=False)

    def __post_init__(self) -> None:
        self.shapes = {
            name: Shape(curve, self.log.by_batch and name.startswith("train"))
            for name, curve in self.log.curves.items()
            if np.isfinite(curve.y).any()
        }

    @property
    def main(self) -> str:
        """The curve that is judged."""
        for name in ("train", "validation"):
            if name in self.log.curves:
                return name
        raise Unavailable("no loss was logged")

    @property
    def loss(self) -> Shape:
        """The main curve, where it is long enough to have a trend."""
        if self.main in self.breaks:
            raise Unavailable("the loss is not finite")
        shape = self.shapes[self.main]
        brief = self.log.samples is not None and self.log.by_batch and shape.points < FEWEST_WATCHED_STEPS
        if shape.points < FEWEST_POINTS or brief:
            raise Unavailable(f"too few losses to show a trend ({shape.points})")
        return shape

    @property
    def validation(self) -> Shape | None:
        shape = self.shapes.get("validation")
        return shape if shape and shape.points >= 3 else None

    @cached_property
    def breaks(self) -> dict[str, float]:
        curves = {name: self.log.curves.get(name) for name in ("train", "validation")}
        return {name: at for name, curve in curves.items() if curve and (at := broke_at(curve)) is not None}

    @property
    def accuracy(self) -> Shape | None:
        return self.shapes.get("validation_accuracy") or self.shapes.get("train_accuracy")

    @property
    def samples(self) -> list[Row]:
        if self.log.samples is None:
            raise Unavailable("needs a log written by lstmdoctor.watch")
        return self.log.samples

    def sampled(self, key: str) -> list[tuple[int, Any]]:
        return [(row["step"], row[key]) for row in self.log.samples or () if row.get(key) is not None]

    def sampled_curves(self) -> dict[str, Curve]:
        """What `watch` measured, by step. Of several layers, the highest is taken."""
        series = {key: self.sampled(key) for key in ("gradient_norm", "update")}
        for key in ("weight_growth", "pinned"):
            by_step = (
                (step, [layer[key] for layer in layers.values() if key in layer])
                for step, layers in self.sampled("layers")
            )
            series[key] = [(step, np.array(values, float).max()) for step, values in by_step if values]
        return {key: Curve(*np.array(pairs, float).T) for key, pairs in series.items() if pairs}

    @cached_property
    def weight_growth(self) -> float | None:
        """Of the most swollen layer, at the end of the run."""
        if self.model and self.model.layers:
            return max(layer.weight_growth for layer in self.model.layers)
        sampled = self.sampled_curves().get("weight_growth")
        return float(sampled.y[-1]) if sampled else None

    @cached_property
    def clip_at(self) -> float | None:
        """A norm that nine in ten of the gradients stayed under, up to the run's best point."""
        norms = np.array(self.sampled("gradient_norm"), float).reshape(-1, 2)
        norms = norms[np.isfinite(norms[:, 1]) & (norms[:, 1] > 0)]
        if len(norms) and (train := self.shapes.get("train")) and train.end > train.best + train.scale / 4:
            calm = [(self.log.place(step, "step") or 0) <= train.at[train.best_bin] for step in norms[:, 0]]
            norms = norms[: max(sum(calm), 1)]
        return float(f"{np.quantile(norms[:, 1], 0.9, method='lower'):.2g}") if len(norms) else None
