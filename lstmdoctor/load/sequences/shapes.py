"""Checks inputs and targets against the model, and puts them in the shapes that `Data` promises."""

import math

import numpy as np

from lstmdoctor.errors import InputError, listed
from lstmdoctor.load.records import Expects
from lstmdoctor.load.sequences.columns import (
    Column,
    Columns,
    blocks_of,
    each,
    is_numeric,
    kind_of,
    shape_of,
    widths_of,
)
from lstmdoctor.load.sequences.roles import has_role, is_binary

IGNORED = -100  # the target that PyTorch's losses skip


def is_time_major(columns: Columns, name: str, count: int | None = None) -> bool | None:
    """Whether the input is (steps, sequences, ...); None where the shapes do not tell."""
    x = columns[name]
    if isinstance(x, list) or x.ndim < 2:
        return False
    if x.shape[0] == x.shape[1]:
        return None
    others = [shape_of(column) for key, column in columns.items() if key != name and has_role(key)]
    # A per-step array shares both sizes with x, so it proves nothing.
    counts = [shape[0] for shape in sorted(others, key=len) if shape and shape[:2] != x.shape[:2]]
    return next((size == x.shape[1] for size in (*counts, count) if size in x.shape[:2]), None)


def batch_first(columns: Columns, name: str) -> Columns:
    """Swaps the first two axes of a time-major input, and of all that runs along time as it does."""
    count = shape_of(columns[name])[1]
    turned = dict(columns)
    for key, column in columns.items():
        if isinstance(column, np.ndarray) and column.shape[1:2] == (count,):
            along = len(column) != count or (len(column) == len(columns[name]))
            turned[key] = column.swapaxes(0, 1) if key == name or along else column
    return turned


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
    # Unless the model is known from end to end, its embedding may be for a side input, such as a station id.
    if expects.vocabulary_size and expects.outputs and kind_of(x) == "f" and shape[-1] != expects.features:
        raise InputError(f"the model takes token ids as (sequences, steps), but x has shape {shape}")
    if _are_one_hot_ids(x, expects.features):
        notes.append(f"x holds token ids, which the model takes one-hot in {expects.features} features")
        return _token_ids(x, expects.features or 0)
    if expects.features:
        x = _with_features(x, expects.features, notes)
    if kind_of(x) == "f":
        return x if x[0].itemsize <= 8 else each(x, lambda array: array.astype(np.float64))
    ids = kind_of(x) != "b" and not expects.features and (len(shape) < 3 or expects.vocabulary_size)
    return each(x, _as_ids if ids else lambda array: array.astype(np.float32))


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


def takes(features: int) -> str:
    return f"the model takes {features} feature{'s' * (features > 1)} per step"


def is_whole(array: np.ndarray) -> bool:
    return bool(np.isfinite(array).all() and (array == np.round(array)).all())


def _as_ids(array: np.ndarray) -> np.ndarray:
    mapped = isinstance(array, np.memmap) and array.dtype == np.int32  # which an embedding also takes
    return array if mapped else array.astype(np.int64, copy=False)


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
    return each(x, lambda array: _as_ids(array.reshape(array.shape[:2])))


def _are_one_hot_ids(x: Column, features: int | None) -> bool:
    """Integers that use most of the model's input width, in rows that are not of that width themselves."""
    if not features or features < 3 or kind_of(x) not in "iu" or shape_of(x)[1:] in ((features,), ()):
        return False
    ids = np.concatenate([np.ravel(row) for row in x[:1000]])
    return len(shape_of(x)) == 2 and ids.min() >= 0 and features / 2 <= ids.max() < features


def _with_features(x: Column, features: int, notes: list[str]) -> Column:
    shape = shape_of(x)
    if math.prod(shape[2:]) == features:
        return each(x, lambda array: array.reshape(*array.shape[:2], -1)) if len(shape) > 3 else x
    if isinstance(x, np.ndarray) and shape[1:] == (features,):
        notes.append("each row is a sequence of one step (cut a series up with --window)")
        return x[:, None]
    if isinstance(x, np.ndarray) and len(shape) == 3 and shape[1] == features:
        notes.append("x is (sequences, features, steps), since only that fits the model")
        return x.swapaxes(1, 2)
    remedy = f"expected (sequences, steps, {features})"
    if kind_of(x) in "iu" and len(shape) == 2:
        remedy = "it has no embedding, so encode token ids as in training, or add --model"
    elif len(shape) == 3 and shape[1] * shape[2] == features:
        remedy = "if forward() flattens each sequence into a single step, add --model"
    raise InputError(f"{takes(features)}, but x has shape {shape}: {remedy}")


def _class_ids(y: np.ndarray, expects: Expects, notes: list[str]) -> np.ndarray | None:
    y = y.astype(str)
    names = np.unique(y[y != ""])
    if expects.outputs and len(names) != max(2, expects.outputs):
        notes.append(
            f"the labels are left out: {len(names)} class names cannot be matched to "
            f"{max(2, expects.outputs)} classes (give class ids)"
        )
        return None
    notes.append(f"classes are numbered in sorted order: {listed(names, 4)} (give class ids to change it)")
    return np.where(y == "", IGNORED, np.searchsorted(names, y))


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
