"""Cuts a table into the windows that a forecaster or a classifier takes."""

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from lstmdoctor.errors import InputError, listed
from lstmdoctor.load.records import Data, Expects
from lstmdoctor.load.sequences.shapes import fit_target, is_whole, takes
from lstmdoctor.load.tabular.cells import find_columns, fitted_columns, folded, holds_numbers, labels_in
from lstmdoctor.load.tabular.scaling import Statistics, choose_scaling, scaled
from lstmdoctor.load.tabular.series import by_series
from lstmdoctor.load.tabular.timeline import bookkeeping, in_time_order
from lstmdoctor.options import Options

TARGET_NAMES = ("target", "label", "class", "y")
_COPIED_VALUES = 2**27


def windows_of(frame: pd.DataFrame, options: Options, expects: Expects) -> Data:
    if expects.vocabulary_size and not expects.features:
        raise InputError(
            "the model takes token ids, not a table: encode the text and use lstmdoctor.save_data"
        )
    window = options.window
    if window is None or window < 1:
        raise InputError("a table needs --window N: how many rows made one sequence in training")
    notes = list(frame.attrs.get("notes", ()))
    frame = in_time_order(frame, notes)
    frame, series = by_series(frame)
    skipped = bookkeeping(frame)
    measured = [name for name in frame if name not in skipped and holds_numbers(frame[name])]

    targets = _named_targets(frame, options, expects)
    label = targets[0] if len(targets) == 1 and _holds_classes(frame[targets[0]], options, expects) else None
    if series in measured and expects.features not in (len(measured), len(set(measured) - set(targets))):
        measured.remove(series)
    inputs = _inputs(frame, measured, targets, label, options, expects)
    if not options.columns and len(measured) > 1:
        notes.append(f"the inputs are {listed(inputs, 6)} (change with --columns)")
    if label in inputs and options.task not in ("class", "binary"):
        label = None
    targets = [] if label else _forecast_targets(frame, inputs, targets, options, expects)
    frame = _trimmed(frame, [*inputs, *targets, *([label] if label else [])], notes)

    ahead = (expects.outputs or 1) if len(targets) == 1 else int(bool(targets) or label in inputs)
    count = len(frame) - window - ahead + 1
    if count < 1:
        raise InputError(f"the table has {len(frame):,} rows, too few for --window {window}")
    scaling = choose_scaling(frame, inputs, targets, measured, options, expects)
    x = sliding_window_view(scaled(frame, inputs, scaling.inputs), window, axis=0).swapaxes(1, 2)[:count]

    kept = _within_series(frame[series], window + ahead, x[0].size, notes) if series else slice(None)

    def reading(statistics: Statistics, start: int) -> tuple[np.ndarray, str]:
        values = scaled(frame, targets, statistics)[start:]
        values = values[:, 0] if len(targets) == 1 else values
        rows = "its last row" if start < window else f"the next {ahead} rows" if ahead > 1 else "the next row"
        raw = "" if statistics is scaling.targets else ", unscaled, which fits the model's outputs better"
        note = f"a window predicts {listed(targets, 4)} at {rows}{raw} (change with --target)"
        return (sliding_window_view(values, ahead) if ahead > 1 else values)[:count][kept], note

    notes += filter(None, [scaling.note])
    y, others = None, []
    if label:
        y = fit_target(labels_in(frame, label)[window - 1 + ahead :][kept], 0, expects, notes)
        notes.append(
            f"a window's class is {label} at {'the next' if ahead else 'its last'} row (change with --target)"
        )
    elif targets:
        maybe_raw = not expects.target_scaler and not set(targets).isdisjoint(scaling.targets)
        # A column that the model does not read, such as remaining life, is as often estimated as forecast.
        starts = [window, *[window - 1] * (ahead == 1 and set(targets).isdisjoint(inputs))]
        scalings: list[Statistics] = [scaling.targets, *[{}] * maybe_raw]
        (y, note), *others = (reading(statistics, start) for start in starts for statistics in scalings)
        notes.append(note)
    x, names = x[kept], tuple(inputs)
    return Data(
        x,
        np.full(len(x), window),
        y,
        feature_names=names,
        scaling=scaling.kind,
        other_targets=others,
        notes=notes,
    )


def _within_series(names: pd.Series, span: int, size: int, notes: list[str]) -> np.ndarray:
    """The windows that lie in one series with their targets. Too many to copy are thinned."""
    values = names.to_numpy()
    kept = np.flatnonzero(values[: len(values) - span + 1] == values[span - 1 :])
    if not len(kept):
        raise InputError(f"no {names.name} has the {span:,} rows that a window and its target take")
    every = -(-len(kept) * size // _COPIED_VALUES)
    notes.append(
        f"{names.name} marks {names.nunique():,} series, and no window spans two"
        + f"; one window in {every} is kept" * (every > 1)
        + " (remove that column to join them)"
    )
    return kept[::every]


def _named_targets(frame: pd.DataFrame, options: Options, expects: Expects) -> list[str]:
    """The target that the user, the checkpoint or the table itself names."""
    if _wants_none(frame, options):
        return []
    if options.target:
        return find_columns(frame, [options.target] if options.target in frame else options.target.split(","))
    names = {folded(name): name for name in frame}
    if "x" in names:  # then y is a coordinate
        names.pop("y", None)
    named = [names[name] for name in TARGET_NAMES if name in names]
    if (expects.outputs or 0) > 1:
        named += [
            name
            for name in frame
            if not holds_numbers(frame[name]) and frame[name].nunique() == expects.outputs
        ]
    return fitted_columns(frame, expects.target_scaler) or named[:1]


def _wants_none(frame: pd.DataFrame, options: Options) -> bool:
    return options.target == "none" and "none" not in frame


def _holds_classes(column: pd.Series, options: Options, expects: Expects) -> bool:
    if options.task == "regression" or not column.count():
        return False
    if not holds_numbers(column):
        return True
    values = pd.to_numeric(column, errors="coerce").dropna().to_numpy(float)
    fits = len(values) > 0 and values.min() >= 0 and values.max() <= (expects.outputs or 1)
    return is_whole(values) and (bool(fits) or options.task in ("class", "binary"))


def _inputs(
    frame: pd.DataFrame,
    measured: list[str],
    targets: list[str],
    label: str | None,
    options: Options,
    expects: Expects,
) -> list[str]:
    features = expects.features
    if options.columns:
        if features and len(options.columns) != features:
            raise InputError(f"{takes(features)}, but --columns names {len(options.columns)}")
        return find_columns(frame, options.columns)
    others = [name for name in measured if name not in targets]
    choices = [fitted_columns(frame, expects.scaler), *([others] if label else [])]
    if features or len(measured) == 1:
        choices += [[name for name in targets if name in measured], others, measured]
    for names in choices:
        if names and len(names) == (features or len(names)):
            return names
    wanted = f"{takes(features)}: choose" if features else "choose the inputs"
    raise InputError(f"{wanted} with --columns; the table has {listed(frame.columns)}")


def _forecast_targets(
    frame: pd.DataFrame, inputs: list[str], targets: list[str], options: Options, expects: Expects
) -> list[str]:
    if _wants_none(frame, options):
        return []
    if len(inputs) == expects.outputs and len(targets) < len(inputs) and set(targets) <= set(inputs):
        return inputs  # the head has one output for each column
    if not targets and (len(inputs) > 1 or options.task in ("class", "binary")):
        raise InputError(f"name the column to predict with --target; the table has {listed(frame.columns)}")
    return targets or inputs


def _trimmed(frame: pd.DataFrame, names: list[str], notes: list[str]) -> pd.DataFrame:
    """Without the incomplete rows at either end, which lags and moving averages leave."""
    complete = np.flatnonzero(frame[names].notna().all(axis=1))
    if not len(complete):
        raise InputError(f"no row has a value in each of {listed(dict.fromkeys(names))}")
    kept = frame.iloc[complete[0] : complete[-1] + 1]
    if dropped := len(frame) - len(kept):
        notes.append(f"incomplete rows at the start or end are left out ({dropped:,} of {len(frame):,})")
    return kept
