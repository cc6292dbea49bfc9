import h5py
import numpy as np
import pytest
from torch import nn

from lstmdoctor.errors import InputError
from lstmdoctor.load.checkpoint import read_checkpoint
from tests.load.formats.builders import draw, keras_cell, keras_dense, recurrent_outputs, sigmoid, write_keras

every_layout = pytest.mark.parametrize("layout", ["keras", "h5", "weights"])


@pytest.fixture
def read(tmp_path):
    return lambda *layers, layout="keras": read_checkpoint(write_keras(tmp_path / "model", layers, layout))


def keras_lstm(x, kernel, recurrent, bias):
    h = c = np.zeros((len(x), len(recurrent)))
    for step in x.swapaxes(0, 1):
        i, f, g, o = np.split(step @ kernel + h @ recurrent + bias, 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
    return h


def keras_gru(x, kernel, recurrent, bias):
    h = np.zeros((len(x), len(recurrent)))
    for step in x.swapaxes(0, 1):
        (xz, xr, xn), (hz, hr, hn) = (
            np.split(step @ kernel + bias[0], 3, 1),
            np.split(h @ recurrent + bias[1], 3, 1),
        )
        z = sigmoid(xz + hz)
        h = z * h + (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn)
    return h


@every_layout
def test_a_bidirectional_lstm_computes_the_same(read, layout):
    forward, backward, x = (
        keras_cell(3, 4, 4, "forward_a/"),
        keras_cell(3, 4, 4, "backward_a/"),
        draw(2, 6, 3),
    )
    config = {"name": "both", "layer": {"class_name": "LSTM", "config": {"name": "a"}}}
    checkpoint = read(("Bidirectional", config, forward | backward), layout=layout)
    states = recurrent_outputs(checkpoint, "both", nn.LSTM, x)
    np.testing.assert_allclose(states[:, -1, :4], keras_lstm(x, *forward.values()), atol=1e-6)
    np.testing.assert_allclose(states[:, 0, 4:], keras_lstm(x[:, ::-1], *backward.values()), atol=1e-6)
    assert checkpoint.readout == (None if layout == "weights" else "final-padded")


@every_layout
def test_a_gru_computes_the_same_and_tells_where_it_resets(read, layout):
    arrays, x = keras_cell(3, 4, 3, biases=[2]), draw(2, 6, 3)
    after = read(("GRU", {"name": "gru", "reset_after": True}, arrays), layout=layout)
    states = recurrent_outputs(after, "gru", nn.GRU, x)
    np.testing.assert_allclose(states[:, -1], keras_gru(x, *arrays.values()), atol=1e-6)
    assert after.variant == {}
    before = read(("GRU", {"name": "gru", "reset_after": False}, keras_cell(3, 4, 3)), layout=layout)
    assert before.variant == {"gru": "reset-before"}


@pytest.mark.parametrize("layout", ["keras", "h5"])
def test_the_layers_around_it(read, layout):
    hidden, out = keras_dense("hidden", 4, 5, "relu"), keras_dense("out", 5, 2, "softmax")
    norm = {"gamma": draw(5), "beta": draw(5), "moving_mean": draw(5), "moving_variance": draw(5) ** 2}
    checkpoint = read(
        ("Embedding", {"name": "words", "mask_zero": True}, {"embeddings": draw(9, 3)}),
        ("LSTM", {"name": "lstm"}, keras_cell(3, 4, 4)),
        ("Dropout", {"name": "dropout"}, {}),
        hidden,
        ("BatchNormalization", {"name": "norm", "epsilon": 0.001}, norm),
        out,
        layout=layout,
    )
    assert (checkpoint.readout, checkpoint.unrunnable) == ("last", None)
    assert checkpoint.activations == {"lstm": "none", "hidden": "relu", "out": "none"}
    tensors = {name: tensor.numpy() for name, tensor in checkpoint.tensors.items()}
    np.testing.assert_array_equal(tensors["hidden.weight"].T, hidden[2]["kernel"])
    x = draw(3, 5)
    normed = (x - norm["moving_mean"]) / np.sqrt(norm["moving_variance"] + 0.001) * norm["gamma"] + norm[
        "beta"
    ]
    expected = normed @ out[2]["kernel"] + out[2]["bias"]
    np.testing.assert_allclose(x @ tensors["out.weight"].T + tensors["out.bias"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"activation": "relu"}, "relu"), ({"recurrent_activation": "hard_sigmoid"}, "hard_sigmoid")],
)
def test_other_activations_are_declined(read, settings, cause):
    checkpoint = read(("LSTM", {"name": "lstm", **settings}, keras_cell(3, 4, 4)))
    assert cause in checkpoint.unexamined["lstm"]
    assert not checkpoint.tensors


def test_what_cannot_be_rebuilt_keeps_its_weights(read):
    first, second = (("LSTM", {"name": name, "return_sequences": True}, keras_cell(4, 4, 4)) for name in "ab")
    for between, cause in ((("Lambda", {"name": "f"}, {}), "Lambda"), (keras_dense("d", 4, 4), "between")):
        checkpoint = read(first, between, second)
        assert cause in checkpoint.unrunnable
        assert {"a.weight_hh_l0", "b.weight_hh_l0"} < checkpoint.tensors.keys()


def test_other_files_are_not_read_through_it(tmp_path):
    (tmp_path / "private").write_bytes(bytes(16))
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.create_dataset(
            "layers/dense/vars/0", (2, 2), "f4", external=[(str(tmp_path / "private"), 0, 16)]
        )
    with pytest.raises(InputError, match="in another file"):
        read_checkpoint(tmp_path / "model.h5")


def test_a_truncated_file_and_one_that_takes_too_long(tmp_path, monkeypatch):
    path = write_keras(tmp_path / "model.h5", [keras_dense("dense", 2, 2)], "h5")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(InputError, match="truncated or damaged"):
        read_checkpoint(path)
    monkeypatch.setattr("lstmdoctor.load.formats.keras_store.HDF5_SECONDS", 0)
    with pytest.raises(InputError, match="did not end"):
        read_checkpoint(path)
