"""Reads from trained biases which of their slices the initialisation filled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from lstmdoctor.rules.registry import Limits, Threshold

if TYPE_CHECKING:
    from lstmdoctor.measure.weights import Weights

THRESHOLDS = {
    "smallest_fill": Threshold(0.3, "Fills of 0.01 or 0.1 on every bias are common and harmless."),
    "large_sum": Threshold(0.7, "Without the difference, only a slice this large and tight shows a fill."),
}
_DEFAULTS = {name: threshold.value for name, threshold in THRESHOLDS.items()}
_FEWEST_UNITS = 4  # fewer can look alike by chance
_JAMMING = 7
_ROUNDING = 1e-3  # what two vectors that get the same updates drift apart by


def fills(weights: Weights, limits: Limits, parts: list[slice] | None = None) -> list[float]:
    """For each slice, or each of `parts` of the rows, the positive value that it was filled with, or 0."""
    assert weights.biases is not None
    totals, gaps = (list(v) if parts is None else [v.ravel()[p] for p in parts] for v in weights.biases)
    if min(map(len, gaps)) < _FEWEST_UNITS:
        return [0.0] * len(gaps)
    if not _difference_tells(weights):
        return _fills_in_sum(totals, limits)
    # Weight decay shrinks a fill along with the random draws beside it.
    spread = max(gap.std() for gap in gaps)
    drawn = spread > _ROUNDING
    least = limits["smallest_fill"] * (min(1.0, spread * math.sqrt(3) / weights.bound) if drawn else 1.0)
    found = []
    for total, gap in zip(totals, gaps, strict=True):
        size, mean = abs(float(gap.mean())), float(total.mean())
        if (
            abs(gap).max() < _ROUNDING * spread
        ):  # both vectors were filled with one value, which may have been 0
            filled = drawn and mean > max(2 * limits["smallest_fill"], total.std() * (1 if mean > 1 else 2))
            found.append(mean if filled else 0.0)
        else:
            tight = size > max(2.5 * gap.std(), 5 * min(spread, weights.bound) / math.sqrt(len(gap)))
            found.append(size if tight and size > least and mean > 0.3 * size else 0.0)
    return found


def filled_slots(module: Sequence[Weights]) -> list[bool]:
    found = [fills(weights, _DEFAULTS) for weights in module if weights.biases is not None]
    return [any(each[slot] for each in found) for slot in range(len(module[0].layer.cell.slices))]


def chrono_slot(weights: Weights) -> int | None:
    """The forget gate's slot under chrono initialisation, which gives the input gate its biases negated."""
    if weights.biases is None or weights.layer.hidden_size < 2 * _FEWEST_UNITS:
        return None
    for first, *others in weights.biases:
        for slot, values in enumerate(others, 1):
            if abs(values.mean()) > 1 and (first + values).std() < 0.5 * values.std() > 0.1:
                return slot if abs((first + values).mean()) < 0.2 * abs(values.mean()) else None
    return None


def is_jammed(weights: Weights) -> bool:
    """Whether a bias holds a whole gate shut or open."""
    return weights.biases is not None and bool(abs(weights.biases[0].mean(1)).max() > _JAMMING)


def quarter_is_filled(weights: Weights, limits: Limits) -> bool:
    """Whether the rows n//4:n//2 alone were filled, which is an LSTM's forget slice."""
    rows = len(weights.layer.weight_hh)
    starts = [0, rows // 4, rows // 2, 3 * rows // 4, rows]
    found = fills(weights, limits, [slice(*pair) for pair in pairwise(starts)])
    return [bool(value) for value in found] == [False, True, False, False]


def is_unfilled(weights: Weights, slot: int, fill: float) -> bool:
    """Whether a slice clearly lacks a fill of this size. Weight decay can wipe out the evidence."""
    assert weights.biases is not None
    total, gap = (values[slot] for values in weights.biases)
    if _difference_tells(weights) and gap.std() > _ROUNDING:
        return bool(abs(gap.mean()) < min(fill / 3, 2 * gap.std()) and gap.std() > 0.02 * weights.bound)
    return bool(abs(total.mean()) < fill / 4 and total.std() < fill / 2 and weights.recurrent.growth > 0.5)


def _difference_tells(weights: Weights) -> bool:
    """It does not where the vectors are equal, or where one is zero, as in a port from Keras."""
    assert weights.biases is not None
    total, gap = weights.biases
    untrained = gap.std(1).max() < _ROUNDING  # then even a zero vector is the initialisation's own
    return bool(abs(gap).max() > _ROUNDING and (untrained or ((total - gap).any() and (total + gap).any())))


def _fills_in_sum(totals: list[np.ndarray], limits: Limits) -> list[float]:
    means, stds = np.array([(total.mean(), total.std()) for total in totals]).T
    if ((means > limits["large_sum"]) & (means > 2 * stds)).all():  # training never lifts the candidate's too
        return means.tolist()
    # Training blurs a fill, but a larger one stands out all the same.
    margin = np.where(means > 2 * limits["large_sum"], 1.6, 2.5)
    large = (means > limits["large_sum"]) & (means > 1.6 * margin * stds)
    return (means * (large & (means > margin * abs(means[~large]).max(initial=0)))).tolist()
