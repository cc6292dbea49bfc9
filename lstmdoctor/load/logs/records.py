"""What the log readers return."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from lstmdoctor.results import Curve

Row = dict[str, Any]  # by column; None is a blank cell, and NaN is a value that was logged as such
Unit = Literal["epoch", "step"]

WATCH_FILE = "watch.jsonl"
WATCH_FORMAT = "lstmdoctor-watch"
WATCH_VERSION = 1


@dataclass
class Log:
    """One run. The curves are "train", "validation", "train_accuracy", "validation_accuracy" and "rate"."""

    unit: Unit = "epoch"
    curves: dict[str, Curve] = field(default_factory=dict)
    by_batch: bool = False  # whether a training loss is one minibatch's, and not an epoch's mean
    counters: Curve | None = None  # epochs (y) by step (x), where the log has both
    notes: list[str] = field(default_factory=list)  # printed among the assumptions
    samples: list[Row] | None = None  # what `watch` measured, each with its "step"

    def place(self, count: float, unit: Unit) -> float | None:
        """Where a step or an epoch lies on the curves' axis."""
        if unit == self.unit:
            return count
        if self.counters is None:
            return None
        steps, epochs = self.counters.x, self.counters.y
        if unit == "step":
            return float(epochs[min(int(np.searchsorted(steps, count)), len(steps) - 1)])
        return float(steps[max(int(np.searchsorted(epochs, count, side="right")) - 1, 0)])

    def label(self, position: float) -> str:
        return f"{self.unit} {int(position):,}"
