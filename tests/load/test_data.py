import collections
import itertools

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from lstmdoctor.errors import InputError
from lstmdoctor.load.data import stream_data
from lstmdoctor.options import Options
from tests.load.ragged import LENGTHS, MASK, ROWS, X, Y, assert_whole, read

Pair = collections.namedtuple("Pair", "label features")


@pytest.mark.parametrize(
    "source",
    [
        *(
            (X, *rest)
            for n in (1, 2, 3)
            for rest in itertools.permutations((Y, LENGTHS, MASK), n)
            if any(r is Y for r in rest)
        ),
        [X, Y],
        ((X, LENGTHS), Y),
        (X.numpy(), Y.tolist()),
        (X.tolist(), Y[:, None]),
        (ROWS, Y),
        (pack_sequence(ROWS, enforce_sorted=False), Y),
        (X.transpose(0, 1), Y),
        (X, torch.eye(4)[Y]),
        list(zip(ROWS, Y.tolist(), strict=True)),
        list(zip(X, LENGTHS, Y, strict=True)),
        [{"seq": row, "label": y, "name": "a"} for row, y in zip(ROWS, Y, strict=True)],
        {"inputs": X, "Labels": Y, "seq_lens": LENGTHS, "classes": ["a", "b"]},
        {"train": (X[:2], Y[:2]), "test": (X, Y)},
        Pair(Y, X),
    ],
)
def test_labelled_data_in_every_usual_form(source):
    assert_whole(read(source))


@pytest.mark.parametrize(
    "source",
    [
        X,
        X.numpy(),
        X.clone().requires_grad_(),
        (X,),
        (X, LENGTHS),
        (X, MASK),
        ROWS,
        [r.tolist() for r in ROWS],
    ],
)
def test_unlabelled_data(source):
    assert_whole(read(source), labelled=False)


def test_a_tensor_is_neither_copied_nor_chunked():
    (data,) = stream_data(X, Options())
    assert np.shares_memory(data.x, X.numpy())


def test_padding_that_the_reader_adds_is_marked_and_uses_the_pad_id():
    data = read([[4, 5, 0], [6]], vocabulary_size=9, pad_id=1)
    assert data.ragged and data.x.tolist() == [[4, 5, 0], [6, 1, 1]] and not read(X).ragged


def test_ragged_targets_are_skipped_at_the_padding():
    data = read([([4, 5, 6], ["b", "a", "b"]), ([7], ["a"])])
    assert data.y.tolist() == [[1, 0, 1], [0, -100, -100]]


def test_lengths_beside_labels_need_no_padding_to_show_them():
    noise = torch.randn(X.shape)
    for source in ((noise, LENGTHS, Y), (noise, Y, LENGTHS)):
        data = read(source)
        assert np.array_equal(data.lengths, LENGTHS) and np.array_equal(data.y, Y)
    assert np.array_equal(read((noise, LENGTHS)).y, LENGTHS)


def test_further_inputs_are_kept():
    static = torch.randn(12, 2)
    assert np.array_equal(read({"x": X, "y": Y, "static": static}).extras["static"], static)
    data = read((X, static, Y))
    assert np.array_equal(data.extras["1"], static) and np.array_equal(data.y, Y)


@pytest.mark.parametrize(
    ("shape", "features", "fitted"),
    [
        ((6, 9), 1, (6, 9)),
        ((6, 4), 4, (6, 1, 4)),
        ((6, 4, 9), 4, (6, 9, 4)),
        ((6, 4, 4), 4, (6, 4, 4)),
        ((9,), 1, (1, 9)),
    ],
)
def test_shapes_are_fitted_to_the_model(shape, features, fitted):
    assert read(torch.randn(shape), features=features).x.shape == fitted


def test_an_embedding_may_serve_a_side_input():
    assert read({"x": X, "station": Y}, vocabulary_size=4).extras.keys() == {"station"}


def test_number_types():
    ids = np.arange(1.0, 13).reshape(3, 4)
    assert read(ids, vocabulary_size=13).x.dtype == read(ids.astype("u2")).x.dtype == np.int64
    assert read(ids.astype(int), features=1).x.dtype == read(X.bfloat16()).x.dtype == np.float32
    assert torch.equal(read(X.numpy().astype(">f4")).batch(slice(None)).x, X)


def test_targets():
    several = torch.eye(4)[Y]
    several[0] = 1
    assert read((X, several)).y.shape == (12, 4)
    one_step_marked = torch.eye(9)[Y]
    assert read({"x": X, "y": one_step_marked}, outputs=1).y.shape == (12, 9)
    assert read((X, Y.float()), outputs=4).y.dtype == np.int64
    assert read((X, Y.float()), outputs=1).y.dtype == np.float32
    named = read((X, ["no", "yes", "maybe"] * 4))
    assert named.y[:3].tolist() == [1, 2, 0] and "maybe, no, yes" in named.notes[-1]
    assert read((X, ["no", "yes"] * 6), outputs=3).y is None


@pytest.mark.parametrize(
    ("source", "expects", "cause"),
    [
        (X, {"features": 5}, r"takes 5 features per step, but x has shape \(12, 9, 4\)"),
        (X, {"vocabulary_size": 5, "outputs": 2}, "takes token ids"),
        (X[..., 0], {"vocabulary_size": 5}, "fractions"),
        ([[1, 7]], {"vocabulary_size": 5}, "token id 7.*0 to 4"),
        ((X, Y[:5]), {}, "12 sequences, but y"),
        (X[:0], {}, "empty"),
        ([], {}, "empty"),
        ([[1, 2], []], {}, "sequence 1 is empty"),
        ([torch.ones(2, 3), torch.ones(4, 5)], {}, "differ in more than"),
        (["a cat", "a dog"], {}, "text"),
        ({"a": X, "b": X}, {}, "which of a, b"),
        ({}, {}, "no arrays"),
        (None, {}, "not an array"),
        (3, {}, "not an array"),
    ],
)
def test_bad_data_gets_its_cause(source, expects, cause):
    with pytest.raises(InputError, match=cause):
        read(source, **expects)
