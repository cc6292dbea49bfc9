"""Reads Datasets, DataLoaders and other iterables one example at a time."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lstmdoctor.errors import InputError
from lstmdoctor.load.records import Expects
from lstmdoctor.load.seeding import seeded
from lstmdoctor.load.sequences.columns import Columns, columns_of, fields_of, gather, is_numeric, shape_of
from lstmdoctor.load.sequences.roles import has_role, input_name
from lstmdoctor.load.sequences.shapes import batch_first, is_time_major
from lstmdoctor.options import SEED

Example = dict[str, np.ndarray]

CHUNK_ROWS = 1024
CHUNK_BYTES = 16 << 20
MAX_UNSIZED_ROWS = 100_000  # a source without a length may never end, so a sample is drawn from its start


class Sample(NamedTuple):
    columns: Columns
    rows: np.ndarray
    total: int
    notes: list[str]


class Examples:
    """The examples of a source that is read piece by piece."""

    def __init__(self, source: Any, expects: Expects) -> None:
        self.source, self.expects = source, expects
        self.batched = isinstance(source, DataLoader) and source.batch_sampler is not None

    def sample(self, limit: int | None) -> Sample:
        """A uniform sample of at most `limit` examples, in the source's order."""
        source, notes = self.source, []
        rng = np.random.default_rng(SEED)
        with _own_randomness(source, SEED):
            places = self._places() if limit else ()
            if limit and len(places) > limit:
                rows = np.sort(np.asarray(places)[rng.choice(len(places), limit, replace=False)])
                return Sample(gather(list(self._read(rows.tolist()))), rows, len(places), [])
            endless = bool(limit) and not isinstance(getattr(source, "dataset", source), Sized)
            kept: list[tuple[int, Example]] = []
            total = 0
            for total, example in enumerate(islice(self._read(), MAX_UNSIZED_ROWS if endless else None), 1):
                slot = total - 1 if not limit or total <= limit else int(rng.integers(total))
                if not limit or slot < limit:  # a copy, since a view would keep its whole batch alive
                    kept[slot : slot + 1] = [(total - 1, {k: np.array(v) for k, v in example.items()})]
        if endless and total == MAX_UNSIZED_ROWS:
            notes.append(f"the first {total:,} sequences stand for the rest (change with all=True)")
        kept.sort(key=lambda entry: entry[0])
        return Sample(
            gather([example for _, example in kept]), np.array([row for row, _ in kept]), total, notes
        )

    def chunks(self) -> Iterator[Columns]:
        examples = self._read()
        for number in count():
            chunk, largest = [], 0
            with _own_randomness(self.source, SEED + number):
                for example in examples:
                    chunk.append(example)
                    largest = max(largest, sum(part.nbytes for part in example.values()))
                    if len(chunk) == CHUNK_ROWS or len(chunk) * largest >= CHUNK_BYTES:
                        break
            if number and not chunk:
                return
            yield gather(chunk)

    def _places(self) -> range | list[int]:
        """The indices of the examples, where any of them can be read without reading the rest."""
        source = self.source
        if type(source) is DataLoader:
            plain = source.batch_size and not source.worker_init_fn and _is_indexed(source.dataset)
            places = list(islice(source.sampler, len(source.dataset))) if plain else []  # type: ignore[arg-type]
            return places if all(isinstance(place, int | np.integer) for place in places) else []
        return range(len(source) if _is_indexed(source) else 0)

    def _read(self, rows: list[int] | None = None) -> Iterator[Example]:
        source = self.source
        if isinstance(source, DataLoader):
            if rows is not None:
                source = DataLoader(
                    source.dataset, source.batch_size, sampler=rows, collate_fn=source.collate_fn
                )
        elif _is_indexed(source):
            source = map(source.__getitem__, range(len(source)) if rows is None else rows)
        items = iter(source)
        first = list(islice(items, 1))
        if not _is_indexed(self.source) or isinstance(self.source, list):
            self.batched = self.batched or any(_is_batch(item, self.expects) for item in first)
        if self.batched:
            yield from self._unbatch(chain(first, items), _batch_sizes(source))
        else:
            yield from map(fields_of, chain(first, items))

    def _unbatch(self, batches: Iterable[Any], sizes: Iterator[int | None]) -> Iterator[Example]:
        stacked = getattr(self.source, "collate_fn", None) is default_collate  # then a list is never ragged

        def split(batch: Any) -> Columns:
            fields = stacked and isinstance(batch, list) and getattr(batch[0], "ndim", 0) > 1
            return columns_of(tuple(batch) if fields else batch)

        tables, held, time_major = map(split, batches), [], None
        for columns in islice(tables, 8):  # a batch as wide as it is long does not show its layout
            held.append(columns)
            if (time_major := is_time_major(columns, input_name(columns), next(sizes, None))) is not None:
                break
        for columns in chain(held, tables):
            name = input_name(columns)
            if time_major and isinstance(columns[name], np.ndarray):
                columns = batch_first(columns, name)
            rows = shape_of(columns[name])[:1]
            if not rows:
                raise InputError("a batch of the data holds no array of numbers")
            parts = {key: column for key, column in columns.items() if shape_of(column)[:1] == rows}
            if len(parts) == 1 and any(
                shape_of(columns[key]) for key in columns if key != name and has_role(key)
            ):
                shapes = " and ".join(str(shape_of(column)) for column in columns.values())
                raise InputError(f"the parts of a batch do not match row for row: shapes {shapes}")
            for row in range(rows[0]):
                yield {key: column[row] for key, column in parts.items()}


def _batch_sizes(source: Any) -> Iterator[int | None]:
    """How many sequences each batch holds, where a loader says."""
    size = source.batch_size if isinstance(source, DataLoader) else None
    if size and isinstance(source.sampler, Sized):
        return (min(size, left) for left in range(len(source.sampler), 0, -size))
    return iter([size])


def is_piecewise(source: Any, expects: Expects) -> bool:
    """Whether this is a Dataset, a loader, a generator or a list of batches."""
    if isinstance(source, list) and len({type(item) for item in source}) == 1:
        shapes = [item.shape for item in source[:4] if hasattr(item, "shape")]
        if shapes:  # [x, y] has ranks that differ, or one number of rows
            pair = len(shapes) == 2 and shapes[0][:1] == shapes[1][:1]
            if pair or len({len(shape) for shape in shapes}) > 1:
                return False
        return _is_batch(source[0], expects)
    if isinstance(source, list | tuple | Mapping | str | bytes | os.PathLike) or hasattr(source, "__array__"):
        return False
    return isinstance(source, Iterable) or _is_indexed(source)


def _is_batch(item: Any, expects: Expects) -> bool:
    """Whether an item holds several sequences, rather than one."""
    fields = fields_of(item)
    x = fields[input_name(dict(fields))]
    if any(not part.ndim and is_numeric(part) for key, part in fields.items() if has_role(key)):
        return False  # one label
    plain = expects.features == 1 or (x.dtype.kind in "iu" and not expects.features)
    return x.ndim == 3 or (x.ndim == 2 and x.shape[1] > 1 and plain)


def _is_indexed(source: Any) -> bool:
    return (
        hasattr(source, "__getitem__")
        and isinstance(source, Sized)
        and not isinstance(source, IterableDataset)
    )


def _own_randomness(source: Any, seed: int) -> AbstractContextManager[None]:
    """Shuffling and augmentation draw from seeded generators, the loader's own among them."""
    return seeded(
        seed, (getattr(each, "generator", None) for each in (source, getattr(source, "sampler", None)))
    )
