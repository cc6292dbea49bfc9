"""Reads sequences from a file or from memory."""

import os
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lstmdoctor.errors import InputError
from lstmdoctor.load.arrays import EXTRA, read_npy, read_npz, write_npz
from lstmdoctor.load.assemble import Assembler
from lstmdoctor.load.batches import Examples, is_piecewise
from lstmdoctor.load.columns import Columns, columns_of
from lstmdoctor.load.records import Data, Expects
from lstmdoctor.load.roles import choose_split
from lstmdoctor.options import Options

NOTHING = Expects()


def read_data(source: Any, options: Options, expects: Expects = NOTHING, limit: int | None = None) -> Data:
    """Arrays stay whole and uncopied. Of a Dataset or a loader, a seeded sample of `limit` rows is kept."""
    if isinstance(source, Data):
        return source
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source), options, expects)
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
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"cannot read {path}: {(error.strerror or '').lower()}") from error
    if start.startswith(b"\x93NUMPY"):
        return _from_columns({"x": read_npy(path)}, options, expects)
    columns, header, notes = read_npz(path)
    data = _from_columns(columns, options, expects)
    data.notes[:0] = notes
    return data


def _from_columns(columns: Columns, options: Options, expects: Expects) -> Data:
    stems, notes = choose_split(columns)
    data = Assembler(options, expects)({stem: columns[name] for name, stem in stems.items()})
    data.notes[:0] = notes
    return data
