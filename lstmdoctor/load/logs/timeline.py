"""From a log's rows to curves on one axis, across resumes."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from lstmdoctor.errors import InputError
from lstmdoctor.load.logs.formats import number
from lstmdoctor.load.logs.names import PERPLEXITIES, axis_column, role_of, split_of, words_of
from lstmdoctor.load.logs.records import Log, Row, Unit
from lstmdoctor.results import Curve

MOST_UNNUMBERED_EPOCHS = 1000  # a longer list with no counter is taken to be by step
SPLIT_COLUMNS = {"split", "phase", "mode", "stage", "set", "subset", "dataset", "type"}
NAME_COLUMNS = {"tag", "name", "metric", "key", "variable"}


class NoLoss(InputError):
    """A readable file that is not a loss log."""


def log_of(rows: list[Row], source: str, chosen: Sequence[str] = ()) -> Log:
    """`chosen` names the training loss and, optionally, the validation loss."""
    rows = [_widened(row) for row in rows] if _is_long(rows) else rows
    names = list(dict.fromkeys(name for row in rows for name in row))
    columns = _columns(rows, names, source, chosen)
    cells = {role: _cells(rows, name, role) for role, name in columns.items()}
    main = "train" if "train" in cells else "validation"
    log = Log(
        notes=[
            " and ".join(f"the {_TITLES[role]} is {columns[role]!r}" for role in _TITLES if role in columns)
            + " (change with --curves)"
        ]
    )

    epochs, steps = (_counter(rows, axis_column(names, unit)) for unit in ("epoch", "step"))
    at = cells[main][0]
    by_epoch = epochs is not None and np.isfinite(epochs[at]).all()
    epochs, steps = _filled(epochs), _filled(steps)
    if (
        epochs is not None
        and steps is not None
        and (np.diff(epochs) >= 0).all()
        and (np.diff(steps) >= 0).all()
    ):
        log.counters = Curve(steps, np.floor(epochs))
    few_epochs = by_epoch and log.counters and len(np.unique(log.counters.y)) < min(5, len(at) / 2)
    if epochs is not None and (by_epoch or steps is None) and not few_epochs:
        axis = epochs
        log.by_batch = bool((np.diff(np.floor(epochs[at])) == 0).sum() > 0.4 * len(at))
    else:
        axis = steps if steps is not None else np.arange(1.0, len(rows) + 1)
        log.unit, log.by_batch = _unit(cells, main, numbered=steps is not None)

    offsets = _offsets(axis[at], cells[main][1], log)
    for role, (where, values) in cells.items():
        curve = _joined(axis[where], values, offsets)
        if len(curve.x):
            log.curves[role] = Curve(_spread(curve.x) if log.unit == "epoch" else curve.x, curve.y)
    return log


_TITLES = {"train": "training loss", "validation": "validation loss"}


def _is_long(rows: list[Row]) -> bool:
    return any(key.casefold() in SPLIT_COLUMNS | NAME_COLUMNS for row in rows[:50] for key in row)


def _widened(row: Row) -> Row:
    """A row that says in a cell which split or which metric it holds, with that in its columns' names."""
    labels = {key.casefold(): cell for key, cell in row.items() if isinstance(cell, str)}
    split = next((labels[key] for key in labels if key in SPLIT_COLUMNS and split_of(labels[key])), "")
    metric = next((labels[key] for key in labels if key in NAME_COLUMNS), None)
    named = ((metric if metric and key.casefold() == "value" else key, cell) for key, cell in row.items())
    return {
        f"{split} {key}" if split and role_of(key) and not split_of(key) else key: cell for key, cell in named
    }


def _columns(rows: list[Row], names: list[str], source: str, chosen: Sequence[str]) -> dict[str, str]:
    ranked = []
    for name in names:
        if role := role_of(name):
            values = [value for row in rows if (value := number(row.get(name))) is not None]
            placeholder = role[0] != "train" and not any(map(math.isfinite, values))
            blank = not values and role[0] == "train" and role[1][0] == 1 and len(rows) > 1
            if (values and not placeholder) or (blank and all(row.get(name, 0) is None for row in rows)):
                # An epoch's mean is preferred to single batches, unless there are too few of them.
                by_batch = bool({"step", "batch"} & set(words_of(name)))
                ranked.append(
                    (
                        not values,
                        len(values) < 2,
                        role[1],
                        len(values) < 5,
                        by_batch,
                        len(ranked),
                        role[0],
                        name,
                    )
                )
    columns = {role: name for *_, role, name in sorted(ranked, reverse=True)}
    for role, wanted in zip(_TITLES, chosen, strict=False):
        match = [name for name in names if name.casefold() == wanted.casefold()]
        if not match or all(number(row.get(match[0])) is None for row in rows):
            raise NoLoss(f"{source} has no column of numbers named {wanted!r}; it has: {_listed(names)}")
        columns[role] = match[0]
    if not columns.keys() & _TITLES.keys():
        raise NoLoss(f"{source} has no loss column; name one with --curves. It has: {_listed(names)}")
    return columns


def _listed(names: list[str]) -> str:
    return ", ".join(names[:12]) + ", ..." * (len(names) > 12) or "no columns"


def _cells(rows: list[Row], name: str, role: str) -> tuple[np.ndarray, np.ndarray]:
    """The rows that hold a column, and its values."""
    values = [number(row.get(name)) for row in rows]
    held = [index for index, value in enumerate(values) if value is not None]
    if role == "train" and held == list(range(len(held))):
        # pandas writes NaN as an empty cell. A row with fewer figures than that is cut off, or a test's.
        usual = {key for key, cell in rows[0].items() if cell is not None}
        blank = [index for index in range(len(held), len(rows)) if name in rows[index]]
        blank = [
            index
            for index in blank
            if {key for key, cell in rows[index].items() if cell is not None} <= usual
        ]
        if len(blank) > 1 or (blank and rows[blank[0]][next(reversed(rows[blank[0]]))] is not None):
            held += blank
    found = np.array([values[index] for index in held], float)
    if role.endswith("accuracy"):
        found /= 100 if np.nanmax(found[np.isfinite(found)]) > 1 else 1
    elif set(words_of(name)) & set(PERPLEXITIES) and not (found <= 0).any():
        found = np.log(found)
    return np.array(held), found


def _counter(rows: list[Row], name: str | None) -> np.ndarray | None:
    if name is None:
        return None
    cells = (row.get(name) for row in rows)
    counts = np.array(
        [number(cell.partition("/")[0] if isinstance(cell, str) else cell) for cell in cells], float
    )
    return counts if np.isfinite(counts).any() else None


def _filled(counts: np.ndarray | None) -> np.ndarray | None:
    """Rows without a count take the one before."""
    if counts is None:
        return None
    known = np.flatnonzero(np.isfinite(counts))
    return counts[known[np.maximum(np.searchsorted(known, np.arange(len(counts)), side="right") - 1, 0)]]


def _unit(cells: dict[str, tuple[np.ndarray, np.ndarray]], main: str, numbered: bool) -> tuple[Unit, bool]:
    count = len(cells[main][0])
    paired = "validation" in cells and main == "train" and len(cells["validation"][0]) > 0.6 * count
    if numbered:
        return "step", not paired and (count > 100 or "validation" in cells)
    by_epoch = paired or (count <= MOST_UNNUMBERED_EPOCHS and (main != "train" or "validation" not in cells))
    return ("epoch", False) if by_epoch else ("step", True)


def _restarts(x: np.ndarray) -> list[int]:
    return [int(index) + 1 for index in np.flatnonzero(np.diff(x) < 0)]


def continues(earlier: np.ndarray, later: np.ndarray) -> bool:
    """Whether losses take up where others left off, and do not start again from the top."""
    if not len(earlier) or not len(later):
        return True
    few = min(max(len(earlier) // 20, 1), 5)
    start, end, next_start = (float(np.median(part)) for part in (earlier[:few], earlier[-few:], later[:few]))
    return abs(next_start - end) < abs(next_start - start) and end < start


def _offsets(x: np.ndarray, y: np.ndarray, log: Log) -> list[float | None]:
    """For each stretch between restarts of the counter, what to add to it; None if it is an earlier run's."""
    offsets: list[float | None] = [0.0]
    begin, shift = 0, 0.0
    for start, stop in pairwise([*_restarts(x), len(x)]):
        if x[start] > x[begin]:
            told = f"the run was resumed at {log.label(x[start] + shift)}; what it had logged past that is left out"
        elif continues(y[begin:start], y[start:stop]):
            shift += x[start - 1] - x[start] + (1 if log.unit == "epoch" else max(x[start], 1))
            told = f"the count starts again at {log.label(x[start] + shift)}, and the loss carries on: read as one run"
        else:
            offsets, begin, shift = [None] * len(offsets), start, 0.0
            told = "the log holds more than one run, and only the last is judged"
        offsets.append(shift)
        if told not in log.notes and len(log.notes) < 5:
            log.notes.append(told)
    return offsets


def _joined(x: np.ndarray, y: np.ndarray, offsets: list[float | None]) -> Curve:
    stretches = list(zip(np.split(x, _restarts(x)), np.split(y, _restarts(x)), strict=True))
    kept, limit = [], math.inf
    for (xs, ys), offset in zip(reversed(stretches), reversed(offsets), strict=False):
        if offset is not None:
            before = xs + offset < limit
            kept.append((xs[before] + offset, ys[before]))
            limit = min(limit, xs[0] + offset)
    return Curve(*(np.concatenate(parts[::-1]) for parts in zip(*kept, strict=True)))


def _spread(epochs: np.ndarray) -> np.ndarray:
    """Places the rows of one epoch evenly within it."""
    if (epochs % 1).any():
        return epochs
    _, first, group, sizes = np.unique(epochs, return_index=True, return_inverse=True, return_counts=True)
    return epochs + (np.arange(len(epochs)) - first[group]) / sizes[group]
