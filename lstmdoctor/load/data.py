"""Reads sequences from a file or from memory."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lstmdoctor.load.data_files import data_format, reading
from lstmdoctor.load.pickled_data import read_tensors
from lstmdoctor.load.records import Data, Expects
from lstmdoctor.load.sequences.arrays import EXTRA, Saved, read_npy, read_npz, write_npz
from lstmdoctor.load.sequences.assemble import Assembler
from lstmdoctor.load.sequences.batches import Examples, is_piecewise
from lstmdoctor.load.sequences.columns import Columns, columns_of, is_numeric, shape_of
from lstmdoctor.load.sequences.roles import choose_split
from lstmdoctor.options import Options

NOTHING = Expects()


def read_data(source: Any, options: Options, expects: Expects = NOTHING, limit: int | None = None) -> Data:
    """Arrays stay whole and uncopied. Of a Dataset or a loader, a seeded sample of `limit` rows is kept."""
    if isinstance(source, Data):
        return source
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source), options, expects)
    if hasattr(source, "iloc"):
        return _from_table(source, options, expects)
    if not is_piecewise(source, expects):
        return _from_columns(columns_of(source), options, expects)
    examples = Examples(source, expects)
    sample = examples.sample(limit)
    data = Assembler(options, expects, examples.batched)(sample.columns)
    data.notes += sample.notes
    return replace(data, rows=sample.rows, total=sample.total) if sample.total > len(data) else data


def stream_data(source: Any, options: Options, expects: Expects = NOTHING) -> Iterator[Data]:
    """All of the data, in chunks where it comes from a Dataset or a loader."""
    if not is_piecewise(source, expects):
        yield read_data(source, options, expects)
        return
    examples, assemble = Examples(source, expects), Assembler(options, expects)
    for columns in examples.chunks():
        assemble.batched = examples.batched
        yield assemble(columns)


def save_data(path: str | os.PathLike[str], data: Data) -> None:
    write_npz(Path(path), data)


def _read_file(path: Path, options: Options, expects: Expects) -> Data:
    saved, notes = None, list[str]()
    with reading(path):
        kind = data_format(path)
        if kind == "npz":
            columns, saved, notes = read_npz(path)
        elif kind in ("npy", "pickled"):
            columns = columns_of(read_npy(path) if kind == "npy" else read_tensors(path))
    if kind not in ("npz", "npy", "pickled"):
        return _from_table(path, options, expects)
    data = _restored(columns, saved, options, expects) if saved else _from_columns(columns, options, expects)
    data.notes[:0] = notes
    return data


def _from_columns(columns: Columns, options: Options, expects: Expects) -> Data:
    stems, notes = choose_split(columns)
    columns = {stem: columns[name] for name, stem in stems.items()}
    lone = next(iter(columns.values())) if len(columns) == 1 and not expects.vocabulary_size else None
    if options.window and isinstance(lone, np.ndarray) and lone.ndim in (1, 2) and is_numeric(lone):
        data = _from_table(lone, options, expects)
    else:
        data = Assembler(options, expects)(columns)
        if options.window or options.columns or options.target or options.scale:
            notes.append("the data is no table, so --window, --columns, --target and --scale are not used")
    data.notes[:0] = notes
    return data


def _from_table(table: Any, options: Options, expects: Expects) -> Data:
    from lstmdoctor.load.tables import from_frame, read_table  # pandas is slow to import
    from lstmdoctor.load.tabular.windows import windows_of

    return windows_of(read_table(table) if isinstance(table, Path) else from_frame(table), options, expects)


def _restored(columns: Columns, saved: Saved, options: Options, expects: Expects) -> Data:
    """Lengths that were a guess when the file was saved remain one, and yield to the user's overrides."""
    overridden = bool(options.pad_side) or options.pad_value is not None
    lengths = np.asarray(columns.get("lengths", 0))
    if overridden and (saved.lengths_inferred or (lengths == shape_of(columns.get("x", lengths))[1:2]).all()):
        columns.pop("lengths", None)
    side = options.pad_side or saved.pad_side
    data = Assembler(options if overridden else replace(options, pad_side=side), expects)(columns)
    if saved.lengths_inferred and not overridden:
        data.lengths_inferred = True
        data.notes.append(f"{side} padding, as guessed on saving (change with --pad-side, --pad-value)")
    data.extras = {name.removeprefix(EXTRA): array for name, array in data.extras.items()}
    return replace(data, ragged=saved.ragged, feature_names=tuple(saved.feature_names), scaling=saved.scaling)
