"""Finds the columns that only say when a row was taken, and puts the rows in time order."""

import re
import warnings

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_numeric_dtype
from pandas.tseries.api import guess_datetime_format

from lstmdoctor.errors import InputError
from lstmdoctor.load.tabular.cells import holds_numbers

TIME_NAME = re.compile(r"(unix|date)?[ _]?(date|time)[ _]?(stamp)?|unix|year|ds|t", re.IGNORECASE)
INDEX_NAME = re.compile(r"unnamed: \d+|index|idx|id|row|no\.?|step", re.IGNORECASE)
DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}|\d[ -][a-z]{3}|[a-z]{3}\.?[ -]\d", re.IGNORECASE)
MIN_ONE_WAY = 0.9  # of the steps between dates that lack a century, and so go back where it turns
MAX_REPEATS = 0.1  # a clock change or a double entry repeats a few dates; several series repeat most


def bookkeeping(frame: pd.DataFrame) -> list[str]:
    """Numeric columns that count rows or time, unless there are no others."""
    names, numeric = [], frame.select_dtypes("number")
    for name, values in zip(numeric, numeric.to_numpy(float, na_value=np.nan).T, strict=True):
        with np.errstate(invalid="ignore"):
            steps = np.diff(values)
        ordered = (steps >= 0).all() or (steps <= 0).all()
        if (steps == 1).all() or INDEX_NAME.fullmatch(name) or (ordered and TIME_NAME.fullmatch(name)):
            names.append(name)
    return names if any(name not in names and holds_numbers(frame[name]) for name in frame) else []


def in_time_order(frame: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    name, times = next(((name, t) for name in frame if (t := _times(frame[name])) is not None), ("", None))
    if times is None:
        return frame
    if times.isna().any():
        line = times.isna().idxmax()
        cell = "empty" if pd.isna(frame[name][line]) else f"{str(frame[name][line])[:30]!r}"
        raise InputError(f"line {line}: {name} is {cell}, not a date like the others")
    ordered = times.is_monotonic_increasing or times.is_monotonic_decreasing
    if times.duplicated().mean() > MAX_REPEATS:
        series = _series_column(frame, times)
        if series or not ordered:
            raise InputError(
                f"{name} repeats, as in several series: keep the rows of one {series or 'series'}"
            )
    forward = times.is_monotonic_increasing
    if not ordered and not re.search(r"\d{4}", str(frame[name].iloc[0])):
        share = (times.diff().iloc[1:] >= pd.Timedelta(0)).mean()
        if 1 - MIN_ONE_WAY < share < MIN_ONE_WAY:
            raise InputError(f"the rows are not in order of {name}: sort them, or write the years in full")
        ordered, forward = True, share >= MIN_ONE_WAY
    if forward:
        return frame
    notes.append(
        f"rows are put in order of {name}, oldest first (remove that column to keep the file's order)"
    )
    return frame.iloc[::-1] if ordered else frame.loc[times.sort_values(kind="stable").index]


def _times(column: pd.Series) -> pd.Series | None:
    if is_datetime64_any_dtype(column):
        return column
    if is_numeric_dtype(column):  # only a strict order shows that it is more than an hour of the day
        falls = TIME_NAME.fullmatch(str(column.name)) and column.is_monotonic_decreasing and column.is_unique
        return column if falls else None
    first = str(column.dropna().iloc[0]) if column.count() else ""
    if not DATE.search(first) or holds_numbers(column):
        return None
    text = column.astype(str).where(column.notna())
    with warnings.catch_warnings(action="ignore"):
        formats = [guess_datetime_format(first, dayfirst) for dayfirst in (False, True)]
        if re.match(r"\d{4}-\d\d-\d\d", first):
            formats = ["ISO8601"]
        readings = [
            pd.to_datetime(text, format=form, errors="coerce", utc=True, dayfirst=dayfirst)
            for form, dayfirst in dict.fromkeys((form or "mixed", bool(i)) for i, form in enumerate(formats))
        ]
    # Day first or month first: the reading that fits every row, and then the one that jumps about least
    best = min(readings, key=lambda times: (times.isna().sum(), times.diff().abs().dt.days.sum()))
    return best if best.notna().mean() > 0.5 else None


def _series_column(frame: pd.DataFrame, times: pd.Series) -> str | None:
    """A column of names, such as a ticker, that tells apart the rows of one date."""
    for name in frame.select_dtypes(exclude=["number", "datetime", "datetimetz"]):
        clock = ":" in str(frame[name].iloc[0])
        if not clock and not pd.concat([times, frame[name]], axis=1).duplicated().any():
            return str(name)
    return None
