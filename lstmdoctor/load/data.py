"""Reads sequences from a file or from memory."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lstmdoctor.errors import InputError
from lstmdoctor.load.data_files import NOT_DATA, data_format, is_state_dict, read_tensors, reading
from lstmdoctor.load.records import Data, Expects
from lstmdoctor.load.sequences.arrays import EXTRA, read_npy, read_npz, write_npz
from lstmdoctor.load.sequences.assemble import Assembler
from lstmdoctor.load.sequences.batches import Examples, is_piecewise
from lstmdoctor.load.sequences.columns import Column, Columns, columns_of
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
    if not is_piecewise(source):
        return _from_columns(columns_of(source), options, expects)
    examples = Examples(source)
    sample = examples.sample(limit)
    data = Assembler(options, expects, examples.batched)(sample.columns)
    data.notes += sample.notes
    return replace(data, rows=sample.rows, total=sample.total) if sample.total > len(data) else data


def stream_data(source: Any, options: Options, expects: Expects = NOTHING) -> Iterator[Data]:
    """All of the data, in chunks where it comes from a Dataset or a loader."""
    if not is_piecewise(source):
        yield read_data(source, options, expects)
        return
    examples, assemble = Examples(source), Assembler(options, expects)
    for columns in examples.chunks():
        assemble.batched = examples.batched
        yield assemble(columns)


def save_data(path: str | os.PathLike[str], data: Data) -> None:
    write_npz(Path(path), data)


def _read_file(path: Path, options: Options, expects: Expects) -> Data:
    with reading(path):
        kind = data_format(path)
        columns, header, notes = read_npz(path) if kind == "npz" else ({}, {}, [])
        if kind == "npy":
            columns = {"x": read_npy(path)}
        elif kind == "pickled":
            columns = columns_of(read_tensors(path))
    if kind in ("text", "excel", "parquet"):
        from lstmdoctor.load.tables import read_table
        from lstmdoctor.load.tabular.windows import windows_of

        return windows_of(read_table(path), options, expects)
    if header:
        return _restore(columns, header, options, expects)
    if is_state_dict(columns):
        raise InputError(f"{path} {NOT_DATA}")
    data = _from_columns(columns, options, expects)
    data.notes[:0] = notes
    return data


def _from_columns(columns: Columns, options: Options, expects: Expects) -> Data:
    stems, notes = choose_split(columns)
    columns = {stem: columns[name] for name, stem in stems.items()}
    if options.window and len(columns) == 1 and _is_series(*columns.values(), expects):
        return _from_table(*columns.values(), options, expects)
    data = Assembler(options, expects)(columns)
    data.notes[:0] = notes
    if options.window or options.columns or options.target or options.scale or options.scale_from:
        data.notes.append(
            "the data is not a table, so --window, --columns, --target and --scale are not used"
        )
    return data


def _is_series(column: Column, expects: Expects) -> bool:
    return isinstance(column, np.ndarray) and column.ndim in (1, 2) and not expects.vocabulary_size


def _from_table(table: Any, options: Options, expects: Expects) -> Data:
    from lstmdoctor.load.tables import from_frame  # pandas is slow to import
    from lstmdoctor.load.tabular.windows import windows_of

    return windows_of(from_frame(table), options, expects)


def _restore(columns: Columns, header: dict[str, Any], options: Options, expects: Expects) -> Data:
    """What `save_data` wrote. Its padding stands unless the user overrides it."""
    if options.pad_side or options.pad_value is not None:
        if header["lengths_inferred"]:
            columns.pop("lengths", None)
    else:
        options = replace(options, pad_side=header["pad_side"])
    data = Assembler(options, expects)(columns)
    return replace(
        data,
        lengths_inferred=data.lengths_inferred or (header["lengths_inferred"] and data.padded),
        ragged=header["ragged"],
        extras={name.removeprefix(EXTRA): array for name, array in data.extras.items()},
        feature_names=tuple(header["feature_names"]),
        scaling=header["scaling"],
    )
