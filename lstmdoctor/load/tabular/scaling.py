"""Scales a table's values as they were scaled in training."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from lstmdoctor.errors import InputError
from lstmdoctor.load.records import Expects, Scaler
from lstmdoctor.load.tables import from_frame, read_table
from lstmdoctor.load.tabular.cells import find_columns, fitted_columns, numbers_in
from lstmdoctor.options import Options, Scale

Statistics = dict[str, tuple[float, float]]  # offset and scale, by column

MAX_SCALED = 10  # standardised values stay within this
MAX_SQUASH = 20  # a scaler that shrinks such small values by more was not made for them


class Scaling(NamedTuple):
    kind: Literal["raw", "known", "fitted"]
    inputs: Statistics
    targets: Statistics
    note: str = ""


def choose_scaling(
    frame: pd.DataFrame,
    inputs: list[str],
    targets: list[str],
    measured: list[str],
    options: Options,
    expects: Expects,
) -> Scaling:
    """`measured` lists every column that the checkpoint's scaler may have been fitted on."""
    names = list(dict.fromkeys(inputs + targets))
    own = _stored(frame, expects.target_scaler, [targets])
    if options.scale_from is not None:
        if not options.scale:
            raise InputError("--scale-from needs --scale standard, minmax or symmetric")
        trained = _fitted(_training_values(options.scale_from, names), names, options.scale)
        return Scaling("known", trained, trained | own)

    stored = _stored(frame, expects.scaler, [inputs, names, measured])
    if set(inputs) <= set(stored):
        if not options.scale and _looks_scaled(frame, inputs, stored):
            return Scaling("known", {}, {}, "the values are scaled already (scale them anyway with --scale)")
        note = "values are scaled by the checkpoint's scaler (change with --scale-from)"
        return Scaling("known", stored, stored | own, note)
    if options.scale:
        fitted = _fitted(numbers_in(frame, names), names, options.scale)
        note = f"{options.scale} scaling is fitted on this table itself (change with --scale-from)"
        return Scaling("fitted", fitted, fitted | own, note)
    return Scaling("raw", {}, own, "the values are used as they are (change with --scale)")


def scaled(frame: pd.DataFrame, names: list[str], statistics: Statistics) -> np.ndarray:
    offset, scale = np.array([statistics.get(name, (0, 1)) for name in names]).T
    with np.errstate(all="ignore"):  # what overflows is reported as non-finite input
        return ((numbers_in(frame, names) - offset) / scale).astype(np.float32)


def _training_values(table: Path | pd.DataFrame, names: list[str]) -> np.ndarray:
    frame, path = (read_table(table), table) if isinstance(table, Path) else (from_frame(table), "scale_from")
    try:
        found = find_columns(frame, names)
        if (frame := frame.dropna(subset=found)).empty:
            raise InputError("no row has a value in every column that is used")
        return numbers_in(frame, found)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _stored(frame: pd.DataFrame, scaler: Scaler | None, choices: list[list[str]]) -> Statistics:
    """By the names that the scaler records, or else for the first choice of columns of its size."""
    if scaler is None:
        return {}
    names = fitted_columns(frame, scaler) or next((c for c in choices if len(c) == scaler.offset.size), [])
    return dict(zip(names, zip(scaler.offset.flat, scaler.scale.flat, strict=True), strict=False))


def _fitted(values: np.ndarray, names: list[str], kind: Scale) -> Statistics:
    """As scikit-learn's StandardScaler and MinMaxScaler have them."""
    spread = np.ptp(values, axis=0)
    offset, scale = (values.mean(0), values.std(0)) if kind == "standard" else (values.min(0), spread)
    if kind == "symmetric":  # feature_range=(-1, 1)
        offset, scale = offset + scale / 2, scale / 2
    return dict(zip(names, zip(offset, np.where(spread > 0, scale, 1), strict=True), strict=True))


def _looks_scaled(frame: pd.DataFrame, names: list[str], statistics: Statistics) -> bool:
    """Small values, which the scaler would squash flat or push far out."""
    values, again = scaled(frame, names, {}), scaled(frame, names, statistics)
    if np.abs(values).max() > MAX_SCALED:
        return False
    return bool((again.std(0) < values.std(0) / MAX_SQUASH).any() or np.abs(again).mean(0).max() > MAX_SCALED)
