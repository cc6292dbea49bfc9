"""Cuts a table into the windows that a forecaster or a classifier takes."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from lstmdoctor.errors import InputError
from lstmdoctor.load.records import Data, Expects, Scaler
from lstmdoctor.load.sequences.roles import listed
from lstmdoctor.load.sequences.shapes import fit_target, is_whole
from lstmdoctor.load.tables import read_table
from lstmdoctor.load.tabular.figures import readings
from lstmdoctor.load.tabular.timeline import bookkeeping, in_time_order
from lstmdoctor.options import Options, Scale

Statistics = dict[str, tuple[float, float]]  # offset and scale, by column

TARGET_NAME = re.compile(r"target|label|class|y", re.IGNORECASE)
MAX_SCALED = 10  # standardised values stay within this


def windows_of(frame: pd.DataFrame, options: Options, expects: Expects) -> Data:
    if expects.vocabulary_size and not expects.features:
        raise InputError(
            "the model takes token ids, not a table: encode the text and use lstmdoctor.save_data"
        )
    if options.window is None or options.window < 1:
        raise InputError("a table needs --window N: how many rows made one sequence in training")
    notes = list(frame.attrs.get("notes", ()))
    frame = in_time_order(frame, notes)
    inputs, targets = _choose(frame, options, expects, notes)
    frame = _trimmed(frame, list(dict.fromkeys(inputs + targets)), notes)
    labelled = _is_label(frame, inputs, targets, options, expects)
    ahead = 0 if labelled or not targets else (expects.outputs or 1) if len(targets) == 1 else 1
    count = len(frame) - options.window - ahead + 1
    if count < 1:
        raise InputError(f"the table has {len(frame):,} rows, too few for --window {options.window}")

    values = _numbers(frame, inputs)
    statistics, scaling = _statistics(frame, inputs, [] if labelled else targets, options, expects, notes)
    x = sliding_window_view(_scaled(values, inputs, statistics), options.window, axis=0).swapaxes(1, 2)[
        :count
    ]
    y = None
    if labelled:
        y = fit_target(_labels(frame[targets[0]])[options.window - 1 :], 0, expects, notes)
        notes.append(f"a window's class is {targets[0]} at its last row (change with --target)")
    elif targets:
        future = _scaled(_numbers(frame, targets), targets, statistics)[options.window :]
        y = sliding_window_view(future[:, 0], ahead) if ahead > 1 else future
        y = y[:, 0] if y.shape[1] == 1 else y
        when = f"the next {ahead} rows" if ahead > 1 else "the next row"
        notes.append(
            f"a window predicts {listed(targets, 4)} at {when}"
            + " (change with --target)" * (not options.target)
        )
    lengths = np.full(count, options.window, np.int64)
    return Data(x, lengths, y, feature_names=tuple(inputs), scaling=scaling, notes=notes)


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _match(frame: pd.DataFrame, name: str) -> str | None:
    return (
        name if name in frame else next((column for column in frame if _plain(column) == _plain(name)), None)
    )


def _find(frame: pd.DataFrame, names: Iterable[str], where: object = "the table") -> list[str]:
    found = {name: _match(frame, name) for name in names}
    if missing := [name for name, column in found.items() if column is None]:
        raise InputError(f"{where} has no column {missing[0]!r}; its columns are {listed(frame.columns)}")
    return [column for column in found.values() if column is not None]


def _recorded(frame: pd.DataFrame, scaler: Scaler | None) -> list[str]:
    """The columns that a scaler was fitted on, if it names them and the table has them all."""
    found = [_match(frame, name) for name in scaler.columns] if scaler else []
    return [] if None in found else [name for name in found if name]


def _measured(frame: pd.DataFrame) -> list[str]:
    """The columns that could be inputs."""
    skipped = bookkeeping(frame)
    return [
        name
        for name, column in frame.items()
        if name not in skipped
        and column.dtype.kind not in "Mm"
        and column.count()
        and column.dropna()
        .iloc[:200]
        .map(lambda cell: bool(readings(str(cell))) or cell is True or cell is False)
        .mean()
        >= 0.5
    ]


def _choose(
    frame: pd.DataFrame, options: Options, expects: Expects, notes: list[str]
) -> tuple[list[str], list[str]]:
    """The input columns and the target columns."""
    measured, features = _measured(frame), expects.features
    targets = _find(
        frame,
        options.target.split(",")
        if options.target and options.target not in frame
        else filter(None, [options.target]),
    )
    targets = targets or _recorded(frame, expects.target_scaler)
    targets = (
        targets
        or [name for name in frame if TARGET_NAME.fullmatch(name) and "x" not in map(_plain, frame)][:1]
    )
    inputs = _find(frame, options.columns)
    if not inputs:
        others = [name for name in measured if name not in targets]
        own = (
            targets
            if set(targets) <= set(measured) and not _is_label(frame, [], targets, options, expects)
            else []
        )
        choices = [_recorded(frame, expects.scaler), own, others, measured]
        if features is None:
            choices = [choices[0], measured if len(measured) == 1 else [], [] if own else others]
        inputs = next((names for names in choices if names and len(names) == (features or len(names))), [])
        if not inputs:
            wanted = (
                f"the model's {features} input column{'s' * (features > 1)}" if features else "the inputs"
            )
            raise InputError(f"name {wanted} with --columns; the table has {listed(frame.columns)}")
        if len(measured) > 1:
            notes.append(f"the inputs are {listed(inputs, 6)} (change with --columns)")
    if features and len(inputs) != features:
        raise InputError(
            f"the model takes {features} feature{'s' * (features > 1)} per step, but --columns names {len(inputs)}"
        )
    if not targets and len(inputs) not in (1, expects.outputs):
        raise InputError(f"name the column to predict with --target; the table has {listed(frame.columns)}")
    return inputs, targets or inputs


def _is_label(
    frame: pd.DataFrame, inputs: list[str], targets: list[str], options: Options, expects: Expects
) -> bool:
    if len(targets) != 1 or targets[0] in inputs or options.task == "regression":
        return False
    values = pd.to_numeric(frame[targets[0]].dropna(), errors="coerce").to_numpy(float)
    if options.task in ("class", "binary") or np.isnan(values).mean() > 0.5:
        return True
    return is_whole(values) and values.min() >= 0 and values.max() <= max(1, (expects.outputs or 1))


def _labels(column: pd.Series) -> np.ndarray:
    _numbers(column.notna().replace(False, np.nan).to_frame(), [str(column.name)])
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.int64)
    names = column.astype(str).str.strip()
    usual = {_plain(name).rstrip("."): name for name in names.value_counts().index[::-1]}
    return names.map({name: usual[_plain(name).rstrip(".")] for name in names.unique()}).to_numpy(str)


def _trimmed(frame: pd.DataFrame, names: list[str], notes: list[str]) -> pd.DataFrame:
    """Without the incomplete rows at either end, which lags and moving averages leave."""
    complete = np.flatnonzero(frame[names].notna().all(axis=1))
    if not len(complete):
        raise InputError(f"no row has a value in each of {listed(names)}")
    kept = frame.iloc[complete[0] : complete[-1] + 1]
    if len(kept) < len(frame):
        notes.append(f"{len(frame) - len(kept):,} rows with empty cells at the start or end are left out")
    return kept


def _numbers(frame: pd.DataFrame, names: list[str], gaps: bool = False) -> np.ndarray:
    values = np.stack(
        [pd.to_numeric(frame[name], errors="coerce").to_numpy(float, na_value=np.nan) for name in names], 1
    )
    wrong = ~np.isfinite(values) & (frame[names].notna().to_numpy() | (not gaps))
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        cell, remedy = frame[names[column]].iloc[row], "correct it"
        if pd.isna(cell):
            fault, remedy = "is empty", "fill or drop such rows as in training"
        elif isinstance(cell, str) and readings(cell):
            fault, remedy = (
                f"is {cell!r}, which can be read two ways",
                "save it without thousands marks, with decimal points",
            )
        else:
            fault = f"is {str(cell)[:30]!r}, not a finite number"
        more = f" (and {wrong.sum() - 1:,} more cells)" * int(wrong.sum() > 1)
        raise InputError(f"line {frame.index[row]}: {names[column]} {fault}{more}; {remedy}")
    return values


def _statistics(
    frame: pd.DataFrame,
    inputs: list[str],
    targets: list[str],
    options: Options,
    expects: Expects,
    notes: list[str],
) -> tuple[Statistics, Literal["raw", "known", "fitted"]]:
    names = list(dict.fromkeys(inputs + targets))
    if options.scale_from:
        if not options.scale:
            raise InputError("--scale-from needs --scale standard or --scale minmax")
        return _fitted(_training_values(options.scale_from, names), names, options.scale), "known"
    stored = _stored(frame, expects.scaler, inputs, names, _measured(frame))
    if set(inputs) <= set(stored):
        if not options.scale and _already_scaled(_numbers(frame, inputs), inputs, stored):
            notes.append("the values are scaled already (apply the checkpoint's scaler with --scale)")
            return {}, "known"
        notes.append("values are scaled by the checkpoint's scaler (change with --scale-from)")
        return stored | _stored(frame, expects.target_scaler, targets) | {
            name: stored[name] for name in inputs
        }, "known"
    if options.scale:
        notes.append(
            f"{options.scale} scaling is fitted on this table, not the training one (change with --scale-from)"
        )
        return _fitted(_numbers(frame, names), names, options.scale), "fitted"
    notes.append("the values are used unscaled (change with --scale)")
    return {}, "raw"


def _training_values(path: Path, names: list[str]) -> np.ndarray:
    frame = read_table(path)
    found = _find(frame, names, path)
    try:
        return _numbers(frame.dropna(subset=found), found)
    except InputError as error:
        raise InputError(f"{path}, {error}") from None


def _stored(frame: pd.DataFrame, scaler: Scaler | None, *choices: list[str]) -> Statistics:
    if scaler is None:
        return {}
    names = _recorded(frame, scaler) or next((c for c in choices if len(c) == scaler.offset.size), [])
    return dict(zip(names, zip(scaler.offset.flat, scaler.scale.flat, strict=True), strict=False))


def _fitted(values: np.ndarray, names: list[str], kind: Scale) -> Statistics:
    """As scikit-learn's StandardScaler and MinMaxScaler have them."""
    if not len(values):
        raise InputError(f"no row of the training table has a value in each of {listed(names)}")
    offset, scale = (
        (values.mean(0), values.std(0)) if kind == "standard" else (values.min(0), np.ptp(values, 0))
    )
    return dict(zip(names, zip(offset, np.where(np.ptp(values, 0) > 0, scale, 1), strict=True), strict=True))


def _scaled(values: np.ndarray, names: list[str], statistics: Statistics) -> np.ndarray:
    offset, scale = np.array([statistics.get(name, (0, 1)) for name in names]).T
    return ((values - offset) / scale).astype(np.float32)


def _already_scaled(values: np.ndarray, names: list[str], statistics: Statistics) -> bool:
    """Small values that the scaler would squash flat or push far out."""
    again = _scaled(values, names, statistics)
    squashed = (again.std(0) < values.std(0) / 20).any()
    return bool(
        np.abs(values).max() <= MAX_SCALED and (squashed or np.abs(again).mean(0).max() > MAX_SCALED / 2)
    )
