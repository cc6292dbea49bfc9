"""Finds which slot of the weights holds the candidate, from the weights alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lstmdoctor.rules.draws import recurrence_untrained
from lstmdoctor.rules.fills import chrono_slot, filled_slots, is_jammed

if TYPE_CHECKING:
    from lstmdoctor.measure.weights import Weights

_CERTAIN = 20.0  # log odds


def candidate_odds(module: Sequence[Weights]) -> np.ndarray:
    """For each slot, the log odds that it holds the candidate, up to a constant."""
    # A forget gate that had no gradient would pass for the candidate, and ruined weights show nothing.
    telling = [
        w
        for w in module
        if 0.1 < w.recurrent.growth < 40 and not (recurrence_untrained(w) or w.units_identical)
    ]
    # A fill in the third slot is on the candidate by mistake, or on a foreign gate: no evidence either way.
    with_biases = not filled_slots(module)[2]
    odds = np.zeros(len(module[0].layer.cell.slices))
    for weights in telling:
        odds += _layer_odds(weights, with_biases) / math.sqrt(len(telling))  # layers learn alike
    for slot in set(filter(None, map(chrono_slot, module))):
        odds[[0, slot]] -= _CERTAIN
    return odds


def candidate_slots(module: Sequence[Weights], least_odds: float) -> set[int]:
    """The slots that may hold the candidate."""
    odds = candidate_odds(module)
    return set(np.flatnonzero(odds >= odds.max() - least_odds).tolist())


def _layer_odds(weights: Weights, with_biases: bool) -> np.ndarray:
    """Flipping a unit's sign flips its candidate row and bias, and its column in every slice, and changes
    no answer. Whatever that would flip must average 0, so each term's sign is known beforehand.

    The sizes come from a logistic fit on the benchmark's models outside the report split, and on real ones.
    """
    alike, same_sign = weights.row_likeness
    moved = _moved_alone(weights) * (not is_jammed(weights))
    if weights.slice_scores.max() < 3.5 and same_sign.max() < 4 and moved.max() < 0.4:  # chance gives as much
        return np.zeros(len(alike))
    odds = 0.75 * np.log(alike + 1e-3) - 0.85 * np.arcsinh(same_sign) + 0.3 * weights.feedback_scores
    odds += 5.2 * moved - 0.9 * weights.slice_scores - 4.6 * weights.slice_cosines.mean(0).sum(1)
    if weights.biases and with_biases:
        odds -= 0.6 * weights.bias_scores
    return odds


def _moved_alone(weights: Weights) -> np.ndarray:
    """From 0 to 1: how far one slice has outgrown the others, while some are still of their default size.

    The candidate gets several times a gate's gradient, so plain SGD moves it first. Adam evens that out.
    """
    given, variances = weights.slice_growth**2
    excess, noise = variances - variances.min(), 2.7 / math.sqrt(weights.recurrent.entries / len(given))
    lead = (excess - np.sort(excess)[-2:][0]).clip(0) / (excess + noise)
    as_drawn = np.clip(2 - variances.min(), 0, 1) * (variances.min() > 0.8)
    return lead * as_drawn * (given >= np.median(given))
