"""From a log's rows to curves on one axis, across resumes."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from lstmdoctor.load.logs.columns import Column, counter, curve_columns, widened
from lstmdoctor.load.logs.records import Log, Row, Unit
from lstmdoctor.results import Curve

MOST_UNNUMBERED_EPOCHS = 1000  # a longer list with no counter is taken to be by step
ONLY_THE_LAST = "the log holds more than one run, and only the last is judged"


def log_of(rows: list[Row], source: str, chosen: Sequence[str] = ()) -> Log:
    log, rows = Log(), widened(rows)
    columns = curve_columns(rows, source, chosen, log.notes)
    main = columns.get("train") or columns["validation"]
    axis = _axis(rows, columns, main, log)
    x = axis[main.rows]
    # A resume repeats some counts. Where none is repeated, a spreadsheet has sorted the rows.
    shuffled = len(np.unique(x)) == len(x) and (log.unit == "epoch" or (np.diff(x) < 0).all())
    offsets = [0.0] if shuffled else _offsets(x, main.values, log)
    for role, column in columns.items():
        order = np.argsort(axis[column.rows], kind="stable") if shuffled else slice(None)
        curve = _joined(axis[column.rows][order], column.values[order], offsets)
        log.curves[role] = Curve(_spread(curve.x) if log.unit == "epoch" else curve.x, curve.y)
    return log


def _axis(rows: list[Row], columns: dict[str, Column], main: Column, log: Log) -> np.ndarray:
    """Each row's position: its epoch if every loss has one, else its step. Sets the log's unit."""
    epochs, steps = counter(rows, "epoch"), counter(rows, "step")
    by_epoch = epochs is not None and (steps is None or np.isfinite(epochs[main.rows]).all())
    if epochs is not None and steps is not None:
        both = np.isfinite(epochs + steps)
        if both.any() and not _restarts(epochs[both]) and not _restarts(steps[both]):
            log.counters = Curve(steps[both], np.floor(epochs[both]))
            by_epoch = by_epoch and len(np.unique(log.counters.y)) >= min(5, len(main.rows) / 2)
    epochs, steps = _filled(epochs), _filled(steps)
    if epochs is not None and by_epoch:
        log.by_batch = bool((np.diff(np.floor(epochs[main.rows])) == 0).sum() > 0.4 * len(main.rows))
        return epochs
    held = columns.get("validation") if "train" in columns else None
    log.unit, log.by_batch = _unit(len(main.rows), len(held.rows) if held else 0, numbered=steps is not None)
    return np.arange(1.0, len(rows) + 1) if steps is None else steps


def _filled(counts: np.ndarray | None) -> np.ndarray | None:
    """Rows without a count take the one before."""
    if counts is None:
        return None
    known = np.flatnonzero(np.isfinite(counts))
    return counts[known[np.maximum(np.searchsorted(known, np.arange(len(counts)), side="right") - 1, 0)]]


def _unit(losses: int, validations: int, numbered: bool) -> tuple[Unit, bool]:
    """Without epochs to go by, losses are by batch if they are many, or outnumber the validations."""
    most = 100 if numbered else MOST_UNNUMBERED_EPOCHS
    by_batch = validations < 0.6 * losses if validations else losses > most
    return "step" if numbered or by_batch else "epoch", by_batch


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
            told = f"the run was resumed at {log.label(x[start] + shift)}; older rows past that are left out"
        elif continues(y[begin:start], y[start:stop]):
            shift += x[start - 1] - x[start] + (1 if log.unit == "epoch" else max(x[start], 1))
            told = (
                f"the count restarts at {log.label(x[start] + shift)} and the loss goes on: read as one run"
            )
        else:
            offsets, begin, shift = [None] * len(offsets), start, 0.0
            told = ONLY_THE_LAST
        offsets.append(shift)
        if told not in log.notes and len(log.notes) < 5:
            log.notes.append(told)
    return offsets


def _joined(x: np.ndarray, y: np.ndarray, offsets: Sequence[float | None]) -> Curve:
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
