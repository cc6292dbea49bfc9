import pytest
import torch
from torch import nn

import lstmdoctor
from lstmdoctor.load.layers import module_layers
from lstmdoctor.measure import onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")


def cells_by_hand(module, x):
    cell, state, cells = nn.LSTMCell(module.input_size, module.hidden_size), None, []
    cell.load_state_dict({name.removesuffix("_l0"): value for name, value in module.state_dict().items()})
    for step in x:
        state = cell(step, state)
        cells.append(state[1])
    return torch.stack(cells)


@pytest.mark.parametrize(
    ("steps", "rows", "inputs", "hidden"),
    [(2, 1, 1, 1), (50, 7, 3, 21), (9, 33, 100, 20), (12, 3, 256, 16), (7, 5, 8, 64), (4, 2, 5, 256)],
)
def test_the_kernels_cells_are_where_they_are_expected(steps, rows, inputs, hidden):
    module, x, start = nn.LSTM(inputs, hidden), torch.randn(steps, rows, inputs), torch.zeros(rows, hidden)
    with torch.inference_mode():
        found = onednn.FusedLSTM(module_layers("", module)[0], steps, rows)(x, start, start)
    torch.testing.assert_close(found[1], cells_by_hand(module, x), atol=1e-5, rtol=0)


@pytest.mark.parametrize("shift", [-16, 16, 4000])
def test_another_layout_changes_no_result(monkeypatch, shift):
    padded = onednn._padded
    monkeypatch.setattr(onednn, "_padded", lambda width: padded(width) + shift)
    module, x = nn.LSTM(3, 40), torch.randn(30, 5, 3)
    cells = lstmdoctor.trace(module, x)["l0"].cell.transpose(0, 1)
    torch.testing.assert_close(cells, cells_by_hand(module, x), atol=1e-5, rtol=0)


def test_a_gap_late_in_a_long_sequence_shows_in_the_gates():
    module, x = nn.LSTM(2, 32), torch.randn(9000, 1, 2)
    x[8000, 0, 1] = torch.nan
    trace = lstmdoctor.trace(module, x)["l0"]
    assert trace.forget[0, :8000].isfinite().all()
    assert trace.forget[0, 8000:].isnan().all()
