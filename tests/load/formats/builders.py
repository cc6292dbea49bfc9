"""Small models, and files that hold them, made without Keras or an ONNX exporter."""

import io
import json
import zipfile

import h5py
import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn


class Net(nn.Module):
    def __init__(self, recurrent=nn.LSTM, **settings):
        super().__init__()
        self.embedding = nn.Embedding(7, 3)
        self.rnn = recurrent(3, 4, batch_first=True, **settings)
        width = 8 if settings.get("bidirectional") else 4
        self.head = nn.Sequential(nn.Linear(width, 5), nn.Dropout(), nn.Tanh(), nn.Linear(5, 2))

    def forward(self, x):
        return self.head(self.rnn(self.embedding(x))[0][:, -1])


def assert_same(actual, expected, tolerance=0.0):
    assert list(actual) == list(expected)
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=tolerance)


def draw(*shape):
    return torch.randn(shape).numpy() / 2


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def recurrent_outputs(checkpoint, module, kind, x):
    """Runs a converted module in PyTorch."""
    own = {
        k.removeprefix(f"{module}."): t for k, t in checkpoint.tensors.items() if k.startswith(f"{module}.")
    }
    hidden, both = own["weight_hh_l0"].shape[1], "weight_hh_l0_reverse" in own
    layer = kind(x.shape[-1], hidden, batch_first=True, bidirectional=both)
    layer.load_state_dict(own)
    return layer(torch.from_numpy(x))[0].detach().numpy()


def write_keras(path, layers, layout):
    """`layers` are (class, config, arrays by their path in the layer). `layout` is keras, h5 or weights."""
    entries = [{"class_name": kind, "config": config} for kind, config, _ in layers]
    description = json.dumps({"class_name": "Sequential", "config": {"name": "model", "layers": entries}})
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        if layout == "keras":
            _write_numbered(file, layers)
        else:
            root = file if layout == "weights" else file.create_group("model_weights")
            root.attrs["layer_names"] = [config["name"].encode() for _, config, _ in layers]
            for _, config, arrays in layers:
                group = root.create_group(config["name"])
                named = {f"{config['name']}/{name}:0": array for name, array in arrays.items()}
                group.attrs["weight_names"] = [name.encode() for name in named]
                group.update(named)
            if layout == "h5":
                file.attrs["model_config"] = description
    if layout == "keras":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("config.json", description)
            archive.writestr("model.weights.h5", buffer.getvalue())
    else:
        path.write_bytes(buffer.getvalue())
    return path


def _write_numbered(file, layers):
    for position, (kind, _, arrays) in enumerate(layers):
        earlier = sum(other == kind for other, _, _ in layers[:position])
        folder = {"BatchNormalization": "batch_normalization"}.get(kind, kind.lower())
        folder += f"_{earlier}" if earlier else ""
        for name, array in arrays.items():
            side = next((f"{way}_layer/" for way in ("forward", "backward") if name.startswith(way)), "")
            group = file.require_group(f"layers/{folder}/{side}{'cell/' * ('cell' in name)}vars")
            group[str(len(group))] = array


def keras_cell(size, hidden, slices, prefix="", biases=()):
    rows = hidden * slices
    shapes = {"kernel": (size, rows), "recurrent_kernel": (hidden, rows), "bias": (*biases, rows)}
    return {f"{prefix}rnn_cell/{name}": draw(*shape) for name, shape in shapes.items()}


def keras_dense(name, size, units, activation="linear"):
    return (
        "Dense",
        {"name": name, "activation": activation},
        {"kernel": draw(size, units), "bias": draw(units)},
    )


def write_onnx(path, nodes, arrays):
    """A graph from the input x to the last node's first output."""
    x, y = ([helper.make_tensor_value_info(name, 1, None)] for name in ("x", nodes[-1].output[0]))
    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "model", x, y, stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def onnx_weights(size, hidden, slices, directions=1):
    rows = hidden * slices
    return {
        "W": draw(directions, rows, size),
        "R": draw(directions, rows, hidden),
        "B": draw(directions, 2 * rows),
    }
