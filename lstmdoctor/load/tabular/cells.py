"""Finds a table's columns by name, and takes out their values or names the cell that is wrong."""

import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

from lstmdoctor.errors import InputError, listed
from lstmdoctor.load.records import Scaler
from lstmdoctor.load.tabular.figures import readings


def folded(name: str) -> str:
    """Without the differences of case, spacing and Unicode form that typing brings."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split()).rstrip(".")


def find_columns(frame: pd.DataFrame, names: Iterable[str]) -> list[str]:
    found = []
    for name in names:
        if (column := _match(frame, name)) is None:
            raise InputError(f"the table has no column {name!r}; its columns are {listed(frame.columns)}")
        found.append(column)
    return found


def fitted_columns(frame: pd.DataFrame, scaler: Scaler | None) -> list[str]:
    """The columns that a scaler was fitted on, if it names them and the table has them all."""
    found = [_match(frame, name) for name in scaler.columns] if scaler else []
    return [] if None in found else [name for name in found if name]


def holds_numbers(column: pd.Series) -> bool:
    """Whether most of its cells are numbers. The others are reported if the column is used."""
    if column.dtype.kind != "O":
        return column.dtype.kind in "biuf" and bool(column.count())
    cells = column.dropna().iloc[:200].tolist()
    numbers = sum(isinstance(cell, bool) or bool(readings(str(cell))) for cell in cells)
    return 2 * numbers >= len(cells) > 0


def numbers_in(frame: pd.DataFrame, names: list[str]) -> np.ndarray:
    """(rows, columns), all finite."""
    values = np.empty((len(frame), len(names)))
    for i, name in enumerate(names):
        values[:, i] = pd.to_numeric(frame[name], errors="coerce").to_numpy(float, na_value=np.nan)
        _refuse(frame[name], ~np.isfinite(values[:, i]))
    return values


def labels_in(frame: pd.DataFrame, name: str) -> np.ndarray:
    """Class ids, or class names each in its commonest spelling."""
    if holds_numbers(frame[name]):
        return numbers_in(frame, [name])[:, 0].astype(np.int64)
    _refuse(frame[name], frame[name].isna().to_numpy())
    names = frame[name].astype(str)
    spellings = names.value_counts().index
    usual = {folded(spelling): spelling.strip() for spelling in spellings[::-1]}
    return names.map({spelling: usual[folded(spelling)] for spelling in spellings}).to_numpy(str)


def _match(frame: pd.DataFrame, name: str) -> str | None:
    return name if name in frame else next((c for c in frame if folded(c) == folded(name)), None)


def _refuse(column: pd.Series, wrong: np.ndarray) -> None:
    if not wrong.any():
        return
    cell = column.iloc[wrong.argmax()]
    if pd.isna(cell):
        fault = "is empty; fill or drop such rows as in training"
    elif isinstance(cell, str) and readings(cell):
        fault = f"is {cell!r}, which is ambiguous; use decimal points and no thousands marks"
    else:
        fault = f"is {str(cell)[:30]!r}, not a finite number"
    more = f" (and {wrong.sum() - 1:,} more)" if wrong.sum() > 1 else ""
    raise InputError(f"line {column.index[wrong.argmax()]}{more}: {column.name} {fault}")
