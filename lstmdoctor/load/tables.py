"""Reads CSV, TSV, Excel and Parquet tables as people save them."""

import io
import re
import warnings
import zipfile
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

from lstmdoctor.errors import InputError, listed
from lstmdoctor.load.data_files import data_format, reading
from lstmdoctor.load.tabular.figures import decimal_mark, to_numbers
from lstmdoctor.load.tabular.headers import layout_of

MAX_BYTES = 2 << 30  # of text, or of a workbook once unpacked
MAX_CELLS = 200_000_000
MAX_COLUMNS = 20_000
MAX_LINE = 1 << 20
PROBE_LINES = 200  # the header is looked for in these
PROBE_CELLS = 20_000
MAX_FOOTER = 10
SUMMARY = re.compile(r"(grand |sub-?)?(totals?|sum|mean|average)\b.{0,20}", re.IGNORECASE)


def read_table(path: Path, sparse: bool = False) -> pd.DataFrame:
    """The data rows, indexed by their line in the file, without title, units, empty or total rows.

    Empty cells are NaN. With `sparse`, as a loss log needs, they are None, and NaN is a cell that says so.
    A column of numbers that also holds some text keeps both. `attrs["notes"]` lists what was left out.
    """
    with reading(path), warnings.catch_warnings(action="ignore"):
        kind = data_format(path)
        if kind == "parquet":
            frame = from_frame(_read_parquet(path))
            return frame.astype(object).where(frame.notna(), None) if sparse else frame
        if kind == "excel":
            return _read_text(io.StringIO(_sheet_as_text(path)), path, sparse)
        if kind != "text":
            raise InputError(f"{path} is not a table")
        _check_size(path.stat().st_size, MAX_BYTES, "bytes", path)
        with path.open(encoding="utf-8-sig", errors="replace") as stream:
            return _read_text(stream, path, sparse)


def from_frame(frame: pd.DataFrame | pd.Series | np.ndarray) -> pd.DataFrame:
    """A table from memory in the same form as one from a file."""
    frame = pd.DataFrame(frame)
    if frame.index.name or isinstance(frame.index, pd.DatetimeIndex):
        frame = frame.reset_index(allow_duplicates=True)
    names = [str(name[0] if isinstance(name, tuple) else name) for name in frame.columns]
    frame = frame.set_axis(_distinct(names), axis=1).set_axis(range(1, len(frame) + 1))
    frame.attrs = {"notes": []}
    return frame


def _check_size(size: int, limit: int, unit: str, path: Path) -> None:
    if size > limit:
        raise InputError(f"{path} holds {size:,} {unit}, and the limit for a table is {limit:,}")


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import parquet

    metadata = parquet.read_metadata(path)
    _check_size(metadata.num_rows * metadata.num_columns, MAX_CELLS, "cells", path)
    return pd.read_parquet(path)


def _sheet_as_text(path: Path) -> str:
    """The sheet with the most cells, so that one reader copes with titles and numbers typed as text."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()), MAX_BYTES, "bytes", path)
    with pd.ExcelFile(path) as book:
        for sheet in getattr(book.book, "worksheets", ()):
            _check_size((sheet.max_row or 0) * (sheet.max_column or 0), MAX_CELLS, "cells", path)
        sheets = book.parse(None, header=None, dtype=object, na_filter=False).values()
    fullest = max(sheets, key=lambda sheet: int((sheet != "").to_numpy().sum()))
    return str(fullest.to_csv(sep="\t", header=False, index=False, lineterminator="\n"))


def _read_text(stream: IO[str], path: Path, sparse: bool) -> pd.DataFrame:
    separator, header, start, body = layout_of(_first_lines(stream, path))
    if not any(map(any, body)):
        raise InputError(f"{path} has no rows of data")
    width = max(map(len, [header, *body]))
    _check_size(width, MAX_COLUMNS, "columns", path)
    mark = decimal_mark(islice((cell for row in body for cell in row), PROBE_CELLS))

    stream.seek(0)
    for _ in range(start):
        stream.readline()
    try:
        frame = pd.read_csv(
            stream,
            sep=r"\s+" if separator == " " else separator,
            names=range(width),
            dtype=str if mark == "," else None,
            skipinitialspace=separator != "\t",
            skip_blank_lines=False,
            keep_default_na=not sparse,
            na_values=[""],
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        line = re.search(r"fields in line (\d+)", str(error))
        fault = (
            f"line {int(line[1]) + start} has too many fields" if line else "a quotation mark is not closed"
        )
        raise InputError(f"{path}: {fault}") from error
    frame.index = pd.RangeIndex(start + 1, start + 1 + len(frame))
    frame = _named(frame, header, path)
    cells = {name: to_numbers(frame[name], mark) for name in frame.select_dtypes(exclude=["number", "bool"])}
    filled = frame.drop(columns=list(cells)).notna().any(axis=1)
    for name, column in cells.items():
        frame[name] = _typed(column)
        filled |= np.not_equal(column.to_numpy(), np.array(None))
    frame = _without_summaries(frame[filled], path)
    if sparse:
        for name in frame:
            frame[name] = cells.get(name, frame[name].astype(object).where(frame[name].notna(), None))
    return frame


def _typed(column: pd.Series) -> pd.Series:
    numbers = pd.api.types.infer_dtype(column) in ("floating", "empty")
    return column.astype(float) if numbers else column


def _first_lines(stream: IO[str], path: Path) -> list[str]:
    lines: list[str] = []
    size = 0
    while len(lines) < PROBE_LINES and size < MAX_LINE and (line := stream.readline(MAX_LINE + 1)):
        _check_size(len(line), MAX_LINE, "characters or more on one line", path)
        lines.append(line.rstrip("\n"))
        size += len(line) if len(lines) > 10 else 0
    return lines


def _named(frame: pd.DataFrame, header: list[str], path: Path) -> pd.DataFrame:
    if not header:
        return frame.dropna(axis=1, how="all").rename(columns=str)
    beyond = frame.iloc[:, len(header) :].notna().any(axis=1)
    if beyond.mean() > 0.9 and frame.shape[1] == len(header) + 1:  # R leaves out the row names' heading
        header = ["", *header]
    elif beyond.any():
        raise InputError(f"{path}: line {beyond.idxmax()} has more fields than the header")
    header = [header[0].removeprefix("#").strip(), *header[1:]]
    keep = [i for i, name in enumerate(header) if name or frame[i].notna().any()]
    last = keep[-1] if keep else 0
    if not pd.api.types.is_numeric_dtype(frame[last]):  # files that were joined repeat their header
        frame = frame[frame[last] != header[last]]
    return frame[keep].set_axis(_distinct([header[i] for i in keep]), axis=1)


def _distinct(names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    distinct = []
    for position, name in enumerate(names):
        name = " ".join(name.split()) or f"Unnamed: {position}"
        distinct.append(f"{name}.{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return distinct


def _without_summaries(frame: pd.DataFrame, path: Path) -> pd.DataFrame:
    if frame.empty:
        raise InputError(f"{path} has no rows of data")
    lines, labels = [], frame.iloc[:, 0]
    if labels.dtype == object:  # among dates or row numbers, a total may stand anywhere
        words = {line: cell for line, cell in labels.items() if isinstance(cell, str) and cell[0].isalpha()}
        if 2 * len(words) < len(frame):
            lines = [
                line
                for line, cell in words.items()
                if SUMMARY.fullmatch(cell) or (line == labels.index[-1] and cell.isalpha())
            ]
    frame = _without(frame, lines)
    for _ in range(MAX_FOOTER):
        if len(frame) < 2 or not _is_summary(frame):
            break
        lines.append(frame.index[-1])
        frame = _without(frame, lines[-1:])
    left_out = f"totals and footnotes are left out (line {listed(sorted(lines), 4)})"
    frame.attrs["notes"] = [left_out] if lines else []
    return frame


def _without(frame: pd.DataFrame, lines: list[int]) -> pd.DataFrame:
    if not lines:
        return frame
    return frame.drop(lines).apply(lambda column: _typed(column) if column.dtype == object else column)


def _is_summary(frame: pd.DataFrame) -> bool:
    """Whether the last row is labelled as a total, adds up the others, or is only a remark."""
    last = frame.iloc[-1].dropna()
    words = {name: cell for name, cell in last.items() if isinstance(cell, str)}
    if any(SUMMARY.fullmatch(cell) and (frame[name] == cell).sum() == 1 for name, cell in words.items()):
        return True
    if len(words) == len(last) == 1 and not last.iloc[0][0].isdigit():
        return frame.shape[1] > 1 or not isinstance(frame.iloc[-2, 0], str)
    above = frame.iloc[:-1].select_dtypes("number")
    return any(
        abs(last[name]) > 3 * above[name].abs().max() and np.isclose(last[name], above[name].sum(), rtol=1e-5)
        for name in above
        if name in last
    )
