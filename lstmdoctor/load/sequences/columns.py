"""Turns whatever holds sequences into columns: one entry per sequence, by name or by position."""

import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from lstmdoctor.errors import InputError

Column = np.ndarray | list[np.ndarray]  # a list where the rows differ in length
Columns = dict[str, Column]

BLOCK_BYTES = 8 << 20
MAX_FIELDS = 8  # a longer tuple holds sequences, not (x, y, ...)
MAX_KEYS = 100  # a larger dict inside the data is a vocabulary or the like
MAX_NESTING = 8


def columns_of(source: Any) -> Columns:
    """Columns of a whole data set or a batch. Those that have only a position are named 0, 1, ..."""
    if isinstance(source, list | tuple) and source and _holds_records(source):
        return gather([fields_of(item) for item in source])
    if isinstance(source, list) and _holds_fields(source):
        source = tuple(source)
    return {name: column_of(value) for name, value in _flatten(source).items()}


def fields_of(item: Any) -> dict[str, np.ndarray]:
    """The parts of one example, such as a Dataset returns."""
    if isinstance(item, list) and _is_record(item):
        item = tuple(item)
    elif isinstance(item, tuple) and all(isinstance(part, Number) for part in item):
        item = list(item)
    return {name: as_array(value) for name, value in _flatten(item).items()}


def gather(examples: Sequence[Mapping[str, np.ndarray]]) -> Columns:
    if not examples:
        raise InputError("the data holds no sequences")
    if any(example.keys() != examples[0].keys() for example in examples):
        raise InputError("the examples in the data do not all have the same parts")
    return {name: _stack([example[name] for example in examples]) for name in examples[0]}


def column_of(value: Any) -> Column:
    if isinstance(value, PackedSequence):
        value = unpack_sequence(value)
    elif isinstance(value, torch.Tensor) and value.is_nested:
        value = value.unbind()
    elif isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
        value = value.tolist()
    if isinstance(value, list | tuple) and value and not isinstance(value[0], Number | str):
        return _stack([as_array(row) for row in value])
    return as_array(value)


def as_array(value: Any) -> np.ndarray:
    """Shares memory with `value` where it can. What is no array comes back with dtype object."""
    if isinstance(value, Mapping):
        return np.array(None)
    if isinstance(value, torch.Tensor):
        value = value if value.layout == torch.strided else value.to_dense()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        value = [as_array(part) for part in value]
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
        if array.dtype == object:  # as pandas gives for text and for mixed numbers
            array = np.asarray(array.tolist())
    except ValueError:
        return np.array(None)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def shape_of(column: Column) -> tuple[int, ...]:
    """Its shape once its rows are padded to one length."""
    if isinstance(column, np.ndarray):
        return column.shape
    return (len(column), max(map(len, column)), *column[0].shape[1:])


def kind_of(column: Column) -> str:
    """NumPy's letter for the type of its values."""
    return (column if isinstance(column, np.ndarray) else column[0]).dtype.kind


def is_numeric(column: Column) -> bool:
    return kind_of(column) in "biuf"


def widths_of(column: Column) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return np.full(len(column), column.shape[1], np.int64)
    return np.array([len(row) for row in column], np.int64)


def each(column: Column, change: Callable[[np.ndarray], np.ndarray]) -> Column:
    """Applies a function of (sequences, steps, ...) arrays."""
    return change(column) if isinstance(column, np.ndarray) else [change(row[None])[0] for row in column]


def blocks_of(column: Column) -> Iterator[np.ndarray]:
    """Every row, a few at a time, so that a pass over a memory-mapped file takes little memory."""
    if isinstance(column, list):
        yield from (row[None] for row in column)
        return
    size = max(1, BLOCK_BYTES // max(1, column[:1].nbytes))
    for start in range(0, len(column), size):
        yield column[start : start + size]
        release(column)


def release(column: Column) -> None:
    """Hands back the pages that have been read from a file mapped read-only."""
    mapping = getattr(column, "_mmap", None)
    if mapping is not None and getattr(column, "mode", None) == "r" and hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def _stack(rows: list[np.ndarray]) -> Column:
    if len({row.shape for row in rows}) == 1:
        return as_array(np.array(rows))
    if all(row.ndim == 2 for row in rows) and len({len(row) for row in rows}) == 1:
        rows = [row.T for row in rows]  # only time can vary, so these are (features, steps)
    filled = [row for row in rows if row.size] or rows
    if len({row.shape[1:] for row in filled}) > 1 or not all(row.ndim for row in rows):
        first, other = rows[0].shape, next(row.shape for row in rows if row.shape != rows[0].shape)
        raise InputError(f"the sequences differ in more than their length: shapes {first} and {other}")
    dtype = np.result_type(*{row.dtype for row in filled})
    return [row.astype(dtype, copy=False) for row in rows]


def _flatten(value: Any, depth: int = 0) -> dict[str, Any]:
    if depth > MAX_NESTING:
        raise InputError(f"the data is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, PackedSequence):
        return {"0": value}
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif hasattr(value, "__dataclass_fields__"):
        value = {name: getattr(value, name) for name in value.__dataclass_fields__}
    if isinstance(value, Mapping) and not (depth and len(value) > MAX_KEYS):
        parts = {str(key): _flatten(part, depth + 1) for key, part in value.items() if part is not None}
        return {
            key if list(inner) == ["0"] else f"{key}_{name}": leaf
            for key, inner in parts.items()
            for name, leaf in inner.items()
        }
    if isinstance(value, list | tuple) and (
        _holds_fields(value) or (isinstance(value, tuple) and not depth and len(value) <= MAX_FIELDS)
    ):
        leaves = [
            (name, leaf)
            for part in value
            if part is not None
            for name, leaf in _flatten(part, depth + 1).items()
        ]
        return {str(i) if name.isdigit() else name: leaf for i, (name, leaf) in enumerate(leaves)}
    return {"0": value}


def _rank(value: Any) -> int:
    rank = 0
    while isinstance(value, list | tuple) and rank < MAX_NESTING:
        value, rank = value[0] if value else None, rank + 1
    return rank + getattr(value, "ndim", 0)


def _is_record(item: Any) -> bool:
    """Whether this is (x, y) or the like, rather than one sequence."""
    if isinstance(item, Mapping) or hasattr(item, "_asdict"):
        return not isinstance(item, PackedSequence)
    if not isinstance(item, list | tuple) or not 0 < len(item) <= MAX_FIELDS or not _rank(item[0]):
        return False
    return isinstance(item, tuple) or len({_rank(part) for part in item}) > 1


def _holds_records(items: Sequence[Any]) -> bool:
    if len({type(item) for item in items}) > 1 or not all(map(_is_record, items)):
        return False
    if isinstance(items, tuple) and len(items) <= MAX_FIELDS and isinstance(items[0], tuple):
        return len({_rank(part) for part in items[0]}) > 1  # else they are columns, as zip(*batch) gives
    return len({len(item) for item in items}) == 1


def _holds_fields(items: Sequence[Any]) -> bool:
    """Whether this is [x, y], as a DataLoader gives it, rather than a few sequences."""
    if not 0 < len(items) <= MAX_FIELDS:
        return False
    ranks = {-1 if isinstance(item, Mapping) else _rank(item) for item in items if item is not None}
    if len(ranks) != 1 or min(ranks) > 2:
        return True
    tokens = ranks == {2} and len(items) <= 3 and as_array(items[0]).dtype.kind in "iu"
    return tokens and len({len(item) for item in items}) == 1
