"""Checks inputs and targets against the model, and puts them in the shapes that `Data` promises."""

import math
from collections.abc import Callable

import numpy as np

from lstmdoctor.errors import InputError
from lstmdoctor.load.records import Expects
from lstmdoctor.load.sequences.columns import (
    Column,
    Columns,
    blocks_of,
    is_numeric,
    kind_of,
    shape_of,
    widths_of,
)
from lstmdoctor.load.sequences.roles import is_binary, listed, per_row_counts

IGNORED = -100  # the target that PyTorch's losses skip


def is_time_major(columns: Columns, name: str, count: int | None = None) -> bool | None:
    """Whether the input is (steps, sequences, ...); None where the shapes do not tell."""
    x = columns[name]
    if isinstance(x, list) or x.ndim < 2:
        return False
    counts = (
        {count} if count in x.shape[:2] else per_row_counts({k: v for k, v in columns.items() if k != name})
    )
    if x.shape[0] == x.shape[1] or not counts & set(x.shape[:2]):
        return None
    return x.shape[1] in counts


def batch_first(columns: Columns, name: str) -> Columns:
    """Swaps the first two axes of a time-major input, and of all that runs along it."""
    steps, count = shape_of(columns[name])[:2]

    def swap(key: str, column: Column) -> Column:
        if isinstance(column, list) or column.ndim < 2 or column.shape[1] != count:
            return column
        return (
            column.swapaxes(0, 1) if key == name or len(column) == steps or len(column) != count else column
        )

    return {key: swap(key, column) for key, column in columns.items()}


def fit_input(x: Column, expects: Expects, notes: list[str]) -> Column:
    shape = shape_of(x)
    if kind_of(x) in "US":
        raise InputError("the input is text: give the token ids that the model takes")
    if not is_numeric(x) or not shape:
        raise InputError("the input is not an array of numbers, or a list of such sequences")
    if 0 in shape:
        raise InputError(f"the data is empty: x has shape {shape}")
    if isinstance(x, list) and not (widths := widths_of(x)).all():
        raise InputError(f"sequence {widths.argmin()} is empty")
    if isinstance(x, np.ndarray) and x.ndim == 1:
        x = x[None]
        notes.append("the data is one sequence (cut it up with --window)")
    if expects.vocabulary_size and shape[2:] in ((), (1,)):
        return _token_ids(x, expects.vocabulary_size)
    if expects.vocabulary_size and kind_of(x) == "f" and shape[-1] != expects.features:
        raise InputError(f"the model takes token ids as (sequences, steps), but x has shape {shape}")
    if expects.features:
        x = _with_features(x, expects.features, notes)
    if kind_of(x) == "f":
        return x if x[0].itemsize <= 8 else _each(x, lambda array: array.astype(np.float64))
    ids = kind_of(x) != "b" and not expects.features and (len(shape) < 3 or expects.vocabulary_size)
    return _each(x, lambda array: array.astype(np.int64 if ids else np.float32, copy=False))


def fit_target(y: np.ndarray, steps: int, expects: Expects, notes: list[str]) -> np.ndarray | None:
    if y.dtype.kind not in "biufUS" or not y.size:
        raise InputError("the target is not an array of numbers or of class names")
    if y.size == len(y):
        y = y.reshape(len(y))
    if y.dtype.kind in "US":
        return _class_ids(y, expects, notes)
    if _is_one_hot(y, steps, expects.outputs):
        return np.where(y.any(-1), y.argmax(-1), IGNORED)
    classes = (expects.outputs or 0) > 1 and (y.ndim == 1 or y.shape[1:] == (steps,) != (expects.outputs,))
    if y.dtype.kind != "f" or (classes and is_whole(y)):
        return y.astype(np.int64, copy=False)
    return y


def is_whole(array: np.ndarray) -> bool:
    return bool(np.isfinite(array).all() and (array == np.round(array)).all())


def _each(x: Column, change: Callable[[np.ndarray], np.ndarray]) -> Column:
    return change(x) if isinstance(x, np.ndarray) else [change(row[None])[0] for row in x]


def _token_ids(x: Column, vocabulary: int) -> Column:
    for block in blocks_of(x):
        if block.dtype.kind == "f" and not (block == np.round(block)).all():
            raise InputError("the model starts with an embedding and takes token ids, but x holds fractions")
        if block.min() < 0 or block.max() >= vocabulary:
            token = block.min() if block.min() < 0 else block.max()
            raise InputError(
                f"x holds token id {token:.0f}, but the model's vocabulary has ids 0 to {vocabulary - 1}: "
                "encode the data with the vocabulary used in training"
            )
    return _each(x, lambda array: array.reshape(array.shape[:2]).astype(np.int64, copy=False))


def _with_features(x: Column, features: int, notes: list[str]) -> Column:
    shape = shape_of(x)
    if math.prod(shape[2:]) == features:
        return _each(x, lambda array: array.reshape(*array.shape[:2], -1)) if len(shape) > 3 else x
    if isinstance(x, np.ndarray) and shape[1:] == (features,):
        notes.append("each row is a sequence of one step (cut a series up with --window)")
        return x[:, None]
    if isinstance(x, np.ndarray) and len(shape) == 3 and shape[1] == features:
        notes.append("x is (sequences, features, steps), since only that fits the model")
        return x.swapaxes(1, 2)
    raise InputError(
        f"the model takes {features} feature{'s' * (features > 1)} per step, but x has shape {shape}: "
        f"expected (sequences, steps, {features})"
    )


def _class_ids(y: np.ndarray, expects: Expects, notes: list[str]) -> np.ndarray | None:
    names, ids = np.unique(y.astype(str), return_inverse=True)
    if expects.outputs and len(names) != max(2, expects.outputs):
        notes.append(
            f"the labels are left out: {len(names)} class names cannot be matched to "
            f"{max(2, expects.outputs)} classes (give class ids)"
        )
        return None
    notes.append(f"classes are numbered in sorted order: {listed(names, 4)} (give class ids to change it)")
    return ids.reshape(y.shape).astype(np.int64)


def _is_one_hot(y: np.ndarray, steps: int, outputs: int | None) -> bool:
    if y.ndim not in (2, 3) or y.shape[-1] < 2 or (y.ndim == 3 and y.shape[1] != steps):
        return False
    if y.shape[-1] != outputs and (outputs == 1 or y.shape[1:] == (steps,)):  # a yes or no for each step
        return False
    if not is_binary(y[:1]) or not is_binary(y):
        return False
    marks = y.sum(-1)
    if y.ndim == 2:
        return bool((marks == 1).all())
    # Padded steps may have no class, but they lie at one end.
    turns = np.count_nonzero(np.diff(marks, axis=1), axis=1)
    return bool(marks.max() == 1 and turns.max() <= 1 and marks.any(1).all())
