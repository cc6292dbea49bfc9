import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator
from torch import nn

from lstmdoctor.errors import InputError
from lstmdoctor.load.checkpoint import read_checkpoint
from tests.load.formats.builders import Net, assert_same, draw, onnx_weights, recurrent_outputs, write_onnx

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::UserWarning"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("kind", "slices", "settings"), [("LSTM", 4, {}), ("GRU", 3, {"linear_before_reset": 1})]
)
def test_a_layer_computes_what_onnx_says(path, kind, slices, settings):
    write_onnx(
        path, [make_node(kind, list("xWRB"), ["y"], hidden_size=4, **settings)], onnx_weights(3, 4, slices)
    )
    x = draw(2, 6, 3)
    (expected,) = ReferenceEvaluator(str(path)).run(None, {"x": x.swapaxes(0, 1)})
    states = recurrent_outputs(read_checkpoint(path), kind.lower(), getattr(nn, kind), x)
    np.testing.assert_allclose(states, expected[:, 0].swapaxes(0, 1), atol=1e-6)


def test_a_gru_resets_first_by_default(path):
    write_onnx(path, [make_node("GRU", list("xWRB"), ["y"])], onnx_weights(3, 4, 3))
    assert read_checkpoint(path).variant == {"gru": "reset-before"}


class Reading(Net):
    def __init__(self, read, **settings):
        super().__init__(num_layers=2, **settings)
        self.read = read

    def forward(self, x):
        return self.head(self.read(*self.rnn(self.embedding(x))))


def exported(net, path, **settings):
    torch.onnx.export(net.eval(), (torch.zeros(2, 5, dtype=torch.long),), path, dynamo=False, **settings)
    return read_checkpoint(path)


@pytest.mark.parametrize(
    ("read", "settings", "readout"),
    [
        (lambda out, _: out[:, -1], {}, "padded"),
        (lambda out, _: out, {}, "steps"),
        (lambda out, _: out.mean(1), {}, "mean-padded"),
        (lambda _, h: torch.cat([h[0][-2], h[0][-1]], 1), {"bidirectional": True}, "final-padded"),
    ],
)
@pytest.mark.parametrize("folded", [True, False])
def test_an_exported_model_comes_back_as_it_was(path, read, settings, readout, folded):
    net = Reading(read, **settings)
    checkpoint = exported(net, path, do_constant_folding=folded)
    assert_same(checkpoint.tensors, net.state_dict())
    assert (checkpoint.readout, checkpoint.unrunnable) == (readout, None)
    assert checkpoint.activations["head.0"] == "tanh"


@pytest.mark.parametrize(
    "read", [lambda _, h: h[0][0], lambda out, _: out[-1], lambda out, _: 2 * out[:, -1]]
)
def test_any_other_graph_is_not_rebuilt(path, read):
    checkpoint = exported(Reading(read), path)
    assert checkpoint.unrunnable
    assert "rnn.weight_hh_l1" in checkpoint.tensors


@pytest.mark.parametrize(
    ("more", "settings", "cause"),
    [
        (["", "", "", "P"], {}, "peephole"),
        ([], {"clip": 1.0}, "clips"),
        ([], {"activations": ["HardSigmoid", "Tanh", "Tanh"]}, "hardsigmoid"),
    ],
)
def test_other_equations_are_declined(path, more, settings, cause):
    node = make_node("LSTM", [*"xWRB", *more], ["y"], **settings)
    write_onnx(path, [node], onnx_weights(3, 4, 4) | {"P": draw(1, 12)})
    assert cause in read_checkpoint(path).unexamined["lstm"]


def test_external_data_is_read_only_from_the_models_folder(path, tmp_path):
    write_onnx(path, [make_node("LSTM", list("xWRB"), ["y"])], onnx_weights(3, 4, 4))
    expected = read_checkpoint(path).tensors
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights", size_threshold=0)
    assert_same(read_checkpoint(path).tensors, expected)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = "../weights"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="must lie beside it"):
        read_checkpoint(tmp_path / "inner/model.onnx")
