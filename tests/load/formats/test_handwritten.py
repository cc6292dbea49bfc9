from pathlib import Path

import pytest
import torch
from torch import nn

from lstmdoctor.load.checkpoint import interpret
from tests.load.formats.builders import assert_same


def read(state):
    return interpret(dict(state), Path(__file__))


def linears(**sizes):
    return nn.ModuleDict({name: nn.Linear(*size) for name, size in sizes.items()}).state_dict()


@pytest.mark.parametrize(
    ("names", "gates", "turned"),
    [
        (("W_x{}.weight", "W_h{}.weight", "W_x{}.bias", "W_h{}.bias"), "ifco", False),
        (("W_i{}", "W_h{}", "b_i{}", "b_h{}"), "ifgo", True),
        (
            ("{}_x.weight", "{}_h.weight", "{}_x.bias", "{}_h.bias"),
            ("input_gate", "forgetGate", "candidate", "out"),
            False,
        ),
        (("U{}", "W{}", "bx{}", "bh{}"), "ifco", False),
    ],
)
def test_per_gate_cells_are_ordered_by_name(names, gates, turned):
    reference = nn.LSTMCell(3, 5).state_dict()
    state = {
        f"lstm.{name.format(gates[slot])}": part.T if turned and part.ndim == 2 else part
        for slot in (1, 3, 0, 2)
        for name, tensor in zip(names, reference.values(), strict=True)
        for part in [tensor.chunk(4)[slot]]
    }
    checkpoint = read(state)
    assert_same(checkpoint.tensors, {f"lstm.{name}": tensor for name, tensor in reference.items()})
    assert (checkpoint.unknown_order, checkpoint.unrunnable) == (set(), None)
    assert_same(checkpoint.stored, state)


def test_fused_cells_keep_their_order_and_their_place():
    state = linears(embed=(7, 3), h2h1=(5, 20), x2h1=(3, 20), x2h2=(5, 20), h2h2=(5, 20), fc=(5, 2))
    checkpoint = read(state)
    assert checkpoint.unknown_order == {"cell1", "cell2"}
    assert [name for name in checkpoint.tensors if "weight" in name][::5] == ["embed.weight", "fc.weight"]
    assert checkpoint.tensors["cell2.weight_hh"].equal(state["h2h2.weight"])
    assert checkpoint.tensors["cell1.bias_hh"].equal(state["h2h1.bias"])


@pytest.mark.parametrize("names", [("W", "U", "bias"), ("weight_ih", "weight_hh", "bias")])
def test_bare_matrices_are_turned_upright(names):
    tensors = torch.randn(3, 20), torch.randn(5, 20), torch.randn(20)
    checkpoint = read({f"lstm.{name}": tensor for name, tensor in zip(names, tensors, strict=True)})
    assert checkpoint.unknown_order == {"lstm"}
    assert checkpoint.tensors["lstm.weight_ih"].equal(tensors[0].T)


def test_a_joined_matrix_is_split_where_the_feedback_shows():
    recurrent, inputs = torch.randn(160, 40), torch.randn(160, 3)
    assert "before or after" in read({"cell.gates.weight": torch.cat([recurrent, inputs], 1)}).unrunnable
    recurrent[80:120] += 2 * torch.eye(40)
    for joined in ([recurrent, inputs], [inputs, recurrent]):
        checkpoint = read({"cell.gates.weight": torch.cat(joined, 1)})
        assert checkpoint.tensors["cell.weight_hh"].equal(recurrent)
        assert checkpoint.unrunnable is None


def test_cells_with_other_equations_are_not_run():
    gru = {f"{side}_{gate}": (size, 5) for gate in "zrn" for side, size in (("x", 3), ("h", 5))}
    assert "equations vary" in read(linears(**gru)).unrunnable
    peepholes = {f"W_c{gate}": torch.zeros(5) for gate in "ifo"}
    assert "beyond a plain cell" in read(linears(Wx=(3, 20), Wh=(5, 20)) | peepholes).unrunnable
    assert read({"convlstm.conv.weight": torch.zeros(8, 3, 3, 3)}).unexamined == {
        "convlstm": "its gates are convolutions"
    }


@pytest.mark.parametrize(
    "state",
    [
        nn.TransformerEncoderLayer(8, 2, 32).state_dict(),
        nn.LSTMCell(3, 4).state_dict(),
        linears(gate_proj=(8, 32), up_proj=(8, 32), down_proj=(32, 8)),
        linears(input=(5, 32), hidden=(32, 8), hidden_out=(8, 32), output=(32, 5)),
        linears(fc_mu=(8, 32), fc_logvar=(8, 32)),
        linears(w_q=(8, 8), w_k=(8, 8), w_v=(8, 8), w_o=(8, 8)),
        linears(input=(8, 8), hidden=(8, 8), output=(8, 8)),
    ],
)
def test_other_layers_are_not_taken_for_cells(state):
    checkpoint = read(state)
    assert_same(checkpoint.tensors, state)
    assert (checkpoint.origin, checkpoint.unexamined) == ({}, {})
