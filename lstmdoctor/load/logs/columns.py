"""Picks a log's curves and counters out of its rows."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from lstmdoctor.errors import InputError, listed
from lstmdoctor.load.logs import names as spelling
from lstmdoctor.load.logs.formats import number
from lstmdoctor.load.logs.records import Row

TITLES = {"train": "training loss", "validation": "validation loss"}


class NoLoss(InputError):
    """A readable file that is not a loss log."""


class Column(NamedTuple):
    name: str
    rows: np.ndarray  # those that hold a value
    values: np.ndarray


def names_in(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def widened(rows: list[Row]) -> list[Row]:
    """Where a cell says which split or which metric a row holds, moves that into the columns' names."""
    names = names_in(rows)
    splits = [name for name in names if name.casefold() in spelling.SPLIT_COLUMNS]
    metrics = [name for name in names if name.casefold() in spelling.METRIC_COLUMNS]

    @cache
    def renamed(name: str, split: str, metric: str) -> str:
        name = metric if metric and name.casefold() == "value" else name
        unsplit = spelling.role_of(name) and not spelling.split_of(name)
        return f"{split} {name}" if unsplit and spelling.split_of(split) else name

    def label(row: Row, columns: list[str]) -> str:
        return " ".join(cell for column in columns if isinstance(cell := row.get(column), str))

    if not splits and not metrics:
        return rows
    labels = ((row, label(row, splits), label(row, metrics)) for row in rows)
    return [{renamed(name, *label): cell for name, cell in row.items()} for row, *label in labels]


def curve_columns(rows: list[Row], source: str, chosen: Sequence[str], notes: list[str]) -> dict[str, Column]:
    """By the curves' names. `chosen` names the training loss and, optionally, the validation loss."""
    names = names_in(rows)
    ranks: dict[str, tuple[object, ...]] = {}
    columns: dict[str, Column] = {}
    for name in names:
        if (found := spelling.role_of(name)) is None:
            continue
        role, column = found[0], _column(rows, name)
        if role != "train" and not np.isfinite(column.values).any():
            notes += [f"{name!r} is never a finite number, and is left out"] * bool(len(column.rows))
            continue
        # An epoch's mean is preferred to single batches, unless there are too few of them.
        by_batch = bool({"step", "batch"} & set(spelling.words_of(name)))
        rank = (-min(len(column.rows), 2), found[1], len(column.rows) < 5, by_batch)
        if role not in ranks or rank < ranks[role]:
            ranks[role], columns[role] = rank, column
    if columns.keys() >= TITLES.keys() and not spelling.comparable(*(columns[role].name for role in TITLES)):
        del columns["validation"]

    offered = listed(names) or "no columns"
    for role, wanted in zip(TITLES, chosen, strict=False):
        columns[role] = _column(
            rows, next((name for name in names if name.casefold() == wanted.casefold()), "")
        )
        if not len(columns[role].rows):
            raise NoLoss(f"{source} has no column of numbers named {wanted!r}; it has: {offered}")
    if "train" in columns:
        columns["train"] = _with_trailing_blanks(rows, columns["train"], columns.get("validation"))
    columns = {role: _in_our_units(role, column) for role, column in columns.items() if len(column.rows)}
    if not columns.keys() & TITLES.keys():
        raise NoLoss(f"{source} has no loss column; name one with --curves. It has: {offered}")
    read_as = [f"the {title} is {columns[role].name!r}" for role, title in TITLES.items() if role in columns]
    notes.insert(0, f"{' and '.join(read_as)} (change with --curves)")
    return columns


def counter(rows: list[Row], unit: str) -> np.ndarray | None:
    """Each row's epoch or step, which may be written as 3/50; NaN where it has none."""
    name = spelling.axis_column(names_in(rows), unit)
    cells = (row.get(name) for row in rows) if name else ()
    counts = np.array([number(c.partition("/")[0] if isinstance(c, str) else c) for c in cells], float)
    return counts if np.isfinite(counts).any() else None


def _column(rows: list[Row], name: str) -> Column:
    values = [number(row.get(name)) for row in rows]
    held = [index for index, value in enumerate(values) if value is not None]
    return Column(name, np.array(held, int), np.array([values[index] for index in held], float))


def _with_trailing_blanks(rows: list[Row], loss: Column, validation: Column | None) -> Column:
    """pandas writes NaN as an empty cell, so a full column that stops while the rows go on has turned NaN."""
    count = len(loss.rows)
    if (count and loss.rows[-1] != count - 1) or (validation and validation.rows[-1] >= count):
        return loss
    usual = {name for name, cell in rows[0].items() if cell is not None}
    blank = [
        index
        for index, row in enumerate(rows[count:], count)
        if row.get(loss.name, 0) is None and all(cell is None or name in usual for name, cell in row.items())
    ]
    cut_off = len(blank) == 1 and [*rows[blank[0]].values()][-1] is None
    if cut_off or not (count or "loss" in spelling.words_of(loss.name)):
        return loss
    return Column(
        loss.name, np.append(loss.rows, blank).astype(int), np.append(loss.values, [math.nan] * len(blank))
    )


def _in_our_units(role: str, column: Column) -> Column:
    values = column.values
    if role.endswith("accuracy") and values[np.isfinite(values)].max() > 1:
        values = values / 100
    elif spelling.kind_of(column.name) in spelling.PERPLEXITIES and not (values <= 0).any():
        values = np.log(values)
    return column._replace(values=values)
