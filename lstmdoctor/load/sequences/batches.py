"""Reads Datasets, DataLoaders and other iterables one example at a time."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from lstmdoctor.errors import InputError
from lstmdoctor.load.sequences.columns import Columns, columns_of, fields_of, gather, shape_of
from lstmdoctor.load.sequences.roles import input_name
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

    def __init__(self, source: Any) -> None:
        self.source = source
        self.batched = isinstance(source, DataLoader) and source.batch_sampler is not None
        self.time_major: bool | None = None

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
        source, size = self.source, None
        if isinstance(source, DataLoader):
            size = source.batch_size
            if size and isinstance(source.dataset, Sized):
                size = min(size, len(source.dataset if rows is None else rows))
            if rows is not None:
                source = DataLoader(source.dataset, size, sampler=rows, collate_fn=source.collate_fn)
        elif _is_indexed(source):
            source = map(source.__getitem__, range(len(source)) if rows is None else rows)
        items = iter(source)
        first = list(islice(items, 1))
        self.batched = self.batched or any(map(is_batch, first))
        if self.batched:
            yield from self._unbatch(chain(first, items), size)
        else:
            yield from map(fields_of, chain(first, items))

    def _unbatch(self, batches: Iterable[Any], size: int | None) -> Iterator[Example]:
        tables = (
            columns_of(
                tuple(batch)
                if isinstance(batch, list) and size and len(batch) < min(size, 4) and _parts(batch)
                else batch
            )
            for batch in batches
        )
        held = []
        for columns in islice(tables, 8):  # a batch as wide as it is long does not show its layout
            held.append(columns)
            self.time_major = is_time_major(columns, input_name(columns), size)
            if self.time_major is not None:
                break
            size = None if len(held) > 1 else size
        for columns in chain(held, tables):
            name = input_name(columns)
            if self.time_major and isinstance(columns[name], np.ndarray):
                columns = batch_first(columns, name)
            rows = shape_of(columns[name])[:1]
            parts = {key: column for key, column in columns.items() if shape_of(column)[:1] == rows != ()}
            if name not in parts or len(parts) == 1 < sum(map(bool, map(shape_of, columns.values()))):
                shapes = " and ".join(str(shape_of(column)) for column in columns.values())
                raise InputError(f"the parts of a batch do not match row for row: shapes {shapes}")
            for row in range(rows[0]):
                yield {key: column[row] for key, column in parts.items()}


def _parts(batch: list[Any]) -> bool:
    return len({np.shape(part)[:1] for part in batch if isinstance(part, torch.Tensor)}) == 1


def is_piecewise(source: Any) -> bool:
    """Whether this is a Dataset, a loader, a generator or a list of batches."""
    if isinstance(source, list) and source:
        alike = len({type(item) for item in source}) == 1
        return alike and is_batch(source[0]) and (len(source) > 3 or not hasattr(source[0], "shape"))
    if isinstance(source, list | tuple | Mapping | str | bytes) or hasattr(source, "__array__"):
        return False
    return isinstance(source, Iterable) or _is_indexed(source)


def is_batch(item: Any) -> bool:
    fields = fields_of(item)
    x = fields[input_name(dict(fields))]
    return x.ndim == 3 or (x.ndim == 2 and x.dtype.kind in "iu" and _has_vector(fields, len(x)))


def _has_vector(fields: Example, size: int) -> bool:
    return any(part.shape == (size,) for part in fields.values())


def _is_indexed(source: Any) -> bool:
    return (
        hasattr(source, "__getitem__")
        and isinstance(source, Sized)
        and not isinstance(source, IterableDataset)
    )


@contextmanager
def _own_randomness(source: Any, seed: int) -> Iterator[None]:
    """Shuffling and augmentation draw from seeded generators, and the caller's are put back."""
    held = (getattr(owner, "generator", None) for owner in (source, getattr(source, "sampler", None)))
    generators = {torch.default_generator, *(g for g in held if isinstance(g, torch.Generator))}
    states = [(generator, generator.get_state()) for generator in generators]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        random.seed(seed)
        np.random.seed(seed)
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in states:
            generator.set_state(state)
