import itertools
import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lstmdoctor.errors import InputError
from lstmdoctor.load.data import read_data, stream_data
from lstmdoctor.load.records import Expects
from lstmdoctor.load.sequences import batches
from lstmdoctor.options import Options


class Sentences(Dataset):
    """Each starts with its own number plus 100, and its label is that number modulo 3."""

    def __init__(self, count=70):
        self.count, self.reads = count, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        words = np.random.default_rng(index).integers(2, 90, 1 + index * 7 % 11)
        return torch.tensor([index + 100, *words]), index % 3


def collate(batch, lengths=False, **how):
    rows, labels = zip(*batch, strict=True)
    parts = pad_sequence(rows, **({"batch_first": True} | how)), torch.tensor(labels)
    return (*parts, torch.tensor([len(row) for row in rows])) if lengths else parts


def check(data):
    """Every row is the sentence that it says it is, with its label."""
    batch = data.batch(slice(None))
    numbers = []
    for row, real, label in zip(batch.x, batch.real, batch.y, strict=True):
        numbers.append(int(row[real][0]) - 100)
        words, expected = Sentences()[numbers[-1]]
        assert torch.equal(row[real], words) and label == expected
        assert (row[~real] == data.pad_value).all()
    return numbers


COLLATORS = {
    "right": collate,
    "left with 1": lambda batch: collate(batch, padding_side="left", padding_value=1),
    "with lengths": lambda batch: collate(batch, lengths=True),
    "time-major": lambda batch: collate(batch, batch_first=False),
    "dict": lambda batch: dict(zip(("input_ids", "labels"), collate(batch), strict=True)),
    "packed": lambda batch: (
        pack_sequence([x for x, _ in batch], False),
        torch.tensor([y for _, y in batch]),
    ),
    "columns": lambda batch: tuple(zip(*batch, strict=True)),
    "untouched": lambda batch: batch,
}


@pytest.mark.parametrize("name", COLLATORS)
@pytest.mark.parametrize("size", [1, 3, 12])
def test_loaders_whose_batches_differ_in_width(name, size, monkeypatch):
    monkeypatch.setattr(batches, "CHUNK_ROWS", 23)
    loader = DataLoader(Sentences(), size, collate_fn=COLLATORS[name])
    whole = read_data(loader, Options())
    assert check(whole) == list(range(70))
    assert whole.ragged == (size == 1 or name in ("packed", "columns", "untouched"))
    chunks = list(stream_data(loader, Options()))
    assert len(chunks) == 4 and [n for chunk in chunks for n in check(chunk)] == list(range(70))


def test_a_list_or_generator_of_batches():
    loader = DataLoader(Sentences(), 8, collate_fn=collate)
    for source in (list(loader), iter(loader)):
        assert check(read_data(source, Options())) == list(range(70))


def test_time_major_batches_with_per_step_targets():
    x = torch.randint(50, (20, 4))
    loader = DataLoader(x, 8, collate_fn=lambda rows: (torch.stack(rows).T, torch.stack(rows).T + 1))
    data = read_data(loader, Options())
    assert (data.x == x.numpy()).all() and (data.y == data.x + 1).all()


@pytest.mark.parametrize("size", [1, 2, 5, 7, 64])
@pytest.mark.parametrize("shapes", [[(5,)], [(5,), (5,)], [(5, 3), ()], [(5, 1), (2, 1)], [(5, 3), (5,)]])
def test_the_default_collation_is_undone(size, shapes):
    tensors = [torch.randn(12, *shape) for shape in shapes]
    for source in (TensorDataset(*tensors), DataLoader(TensorDataset(*tensors), size)):
        data = read_data(source, Options())
        assert np.array_equal(data.x, tensors[0])
        assert data.y is None if len(tensors) == 1 else np.array_equal(data.y, tensors[1])


@pytest.mark.parametrize("loaded", [False, True])
def test_a_sample_reads_only_its_own_rows(loaded):
    dataset = Sentences(5000)
    source = DataLoader(dataset, 16, shuffle=True, collate_fn=collate) if loaded else dataset
    data = read_data(source, Options(), limit=200)
    assert (len(data), data.total, dataset.reads) == (200, 5000, 200)
    assert check(data) == data.rows.tolist() and 2000 < data.rows.mean() < 3000


def test_a_stream_is_sampled_uniformly():
    data = read_data(iter(DataLoader(Sentences(2000), 16, collate_fn=collate)), Options(), limit=200)
    assert (len(data), data.total) == (200, 2000) and check(data) == data.rows.tolist()
    assert np.histogram(data.rows, 4, (0, 2000))[0].min() > 30


def test_an_endless_source_is_cut_off(monkeypatch):
    monkeypatch.setattr(batches, "MAX_UNSIZED_ROWS", 500)
    data = read_data(itertools.repeat(torch.randn(10, 4, 3)), Options(), limit=50)
    assert len(data) == 50 and "first 500" in data.notes[-1]


def test_streaming_reads_no_further_than_it_must():
    dataset = Sentences(5000)
    next(stream_data(DataLoader(dataset, 16, collate_fn=collate), Options()))
    assert dataset.reads == batches.CHUNK_ROWS


class Augmented(Sentences):
    def __getitem__(self, index):
        return torch.randn(4, 2) + random.random() + np.random.rand(), index


@pytest.mark.parametrize("own_generator", [False, True])
def test_reading_is_repeatable_and_leaves_the_random_state_alone(own_generator):
    generator = torch.Generator() if own_generator else None
    loader = DataLoader(Augmented(), 8, shuffle=True, generator=generator)

    def state():
        own = generator.get_state().tolist() if generator else None
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist(), own

    results = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = state()
        results.append(read_data(loader, Options(), limit=20).x)
        for chunk in stream_data(loader, Options()):
            results.append(chunk.x)
            assert state() == before
    assert np.array_equal(results[0], results[2]) and np.array_equal(results[1], results[3])


def test_batches_of_one_feature_are_told_from_single_sequences():
    items = [(torch.randn(6, 9), torch.randn(6)) for _ in range(5)]
    assert read_data(items, Options(), Expects(features=1)).x.shape == (30, 9)
    assert read_data(items, Options(), Expects(features=9)).x.shape == (5, 6, 9)


def test_an_empty_loader():
    for read in (read_data, lambda *given: list(stream_data(*given))):
        with pytest.raises(InputError, match="no sequences"):
            read(DataLoader(Sentences(0)), Options())


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x, y, lengths: (y, x),
        lambda x, y, lengths: (y, x, lengths),
        lambda x, y, lengths: (["a.txt"] * len(x), x, y),
        lambda x, y, lengths: {"review": x, "sentiment": y},
    ],
)
def test_the_sequences_need_not_come_first(arrange):
    loader = DataLoader(Sentences(), 16, collate_fn=lambda batch: arrange(*collate(batch, lengths=True)))
    data = read_data(loader, Options())
    assert len(data) == 70
    check(data)


def test_labels_are_not_taken_for_the_input_beside_raw_text():
    with pytest.raises(InputError, match="the input is text"):
        read_data((["good film", "bad film"], [1, 0]), Options())
