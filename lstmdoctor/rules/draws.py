"""Tells weights that are still as they were drawn from ones that have been trained."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lstmdoctor.measure.weights import Matrix, Weights

_ROUNDING = 1.004  # of bfloat16
GONE = 1e-4  # of the initial size: only a matrix that gets no gradient at all decays this far
LARGE = 4.5  # times the default size
WORKING_SIZE = 12  # the same, the most among real working models
_SHARP_EDGE = 2.5  # an untouched draw exceeds this once in millions


def _sharp(matrix: Matrix, fewest: int) -> bool:
    uniform = abs(matrix.largest - matrix.growth) < 0.4 * matrix.largest
    return matrix.entries >= fewest and matrix.edge_blur <= _SHARP_EDGE and uniform


def as_drawn(matrix: Matrix, fewest: int) -> bool:
    if not _sharp(matrix, fewest):
        return False
    within_default = 1 - 20 / matrix.entries < matrix.largest * _ROUNDING and matrix.largest <= 1 + 1e-6
    # At another scale, as after weight decay or Xavier's rule, only a large matrix has an edge sharp enough.
    return within_default or (matrix.entries >= 3000 and abs(matrix.largest / matrix.growth - 1) < 0.03)


def recurrence_untrained(weights: Weights) -> bool:
    # Only plain RNNs are kept orthogonal on purpose.
    orthogonal = weights.layer.cell.kind != "rnn" and weights.orthogonality_error < 1e-5
    return as_drawn(weights.recurrent, 192) or orthogonal or weights.recurrent.growth < GONE


def drawn_large(weights: Weights, size: float = LARGE) -> bool:
    """Training that swells weight_hh gives it outliers and uneven slices, and swells weight_ih too."""
    matrix = weights.recurrent
    if matrix.growth < size or weights.slice_scores.max() > 5:
        return False
    slices, chance = weights.slice_growth[1], 1 / math.sqrt(matrix.entries)
    # Noisy gradients make a random walk of the weights, which looks like a draw but moves both matrices.
    if matrix.growth > weights.input.growth * (
        4 if matrix.entries < 2000 else 2 if matrix.growth < 6 else 1.5
    ):
        return bool(
            slices.max() < (1.05 + 5 * chance) * slices.min() and weights.kurtosis < 3.15 + 15 * chance
        )
    # Both may have been drawn alike, which only a large matrix that is a draw to the last detail shows.
    even = slices.max() < (1 + 7 * chance) * slices.min()
    return bool(matrix.entries >= 4000 and even and abs(weights.kurtosis - 3) < 15 * chance)


def decay_shows(weights: Weights) -> bool:
    """Both bias vectors get the same gradient, so only decay shrinks their difference, if they had one."""
    if weights.biases is None:
        return True
    by_slice = 1 if weights.layer.hidden_size >= 8 else None  # a few units agree by chance
    return bool(weights.biases[1].std(by_slice).min() < 0.4 * weights.bound)


def never_trained(weights: Weights) -> bool:
    as_default = recurrence_untrained(weights) and as_drawn(weights.input, 32)
    return as_default or _shrunk_alike(weights) or _biases_untouched(weights)


def _shrunk_alike(weights: Weights) -> bool:
    """AdamW shrinks a layer that gets no gradient, which leaves both matrices with the same sharp edge."""
    given, recurrent = weights.input, weights.recurrent
    if not all(
        _sharp(each, 500) and abs(each.largest / each.growth - 1) < 0.08 for each in (given, recurrent)
    ):
        return False
    return abs(given.largest / recurrent.largest - 1) < 10 / min(given.entries, recurrent.entries)


def _biases_untouched(weights: Weights) -> bool:
    """Constant biases beside weights with no structure: untrained, whatever drew the weights."""
    if weights.biases is None or weights.layer.hidden_size < 8 or weights.recurrent.growth < GONE:
        return False
    constant = (weights.biases[0] == weights.biases[0][:, :1]).all() and len(weights.layer.cell.gates) > 0
    return bool(constant and weights.slice_scores.max() < 4 and abs(weights.row_likeness[1]).max() < 4)
