import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import lstmdoctor
from lstmdoctor.load.reset_before import ResetBeforeGRU
from lstmdoctor.measure import schedules
from lstmdoctor.measure.equations import Equations, LSTMEquations
from lstmdoctor.measure.onednn import FusedLSTM
from lstmdoctor.measure.replay import replaying
from lstmdoctor.measure.traces import Recorder
from lstmdoctor.measure.workers import cores
from tests.measure import reference_lstm

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(
    params=[("stepping", 1), ("stepping", 3), ("replaying", 1), ("fused", 3)],
    ids=str,
    scope="module",
    autouse=True,
)
def schedule(request):
    way, threads = request.param
    with pytest.MonkeyPatch.context() as patch, cores(threads):
        patch.setattr(schedules, "SHARED_FROM", 0)
        patch.setattr(schedules, "STEP_WORK", 0)
        for equations in (Equations, LSTMEquations):
            patch.setattr(equations, "stepping_from", 0 if way == "stepping" else float("inf"))
        if way != "fused":
            patch.setattr(FusedLSTM, "takes", lambda layer: False)
        patch.setattr(schedules, "BLOCK_VALUES", 1500)  # several blocks, with rows ending inside them
        yield


@st.composite
def calls(draw):
    """A module of any shape, and arguments for it."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    kind = draw(st.sampled_from(["lstm", "projected", "gru", "tanh", "relu"]))
    rows, steps, features, hidden = (
        draw(st.integers(low, top)) for low, top in [(1, 5), (1, 70), (1, 4), (2, 7)]
    )
    layers, both, batch_first = draw(st.integers(1, 3)), draw(st.booleans()), draw(st.booleans())
    extra = {"projected": {"proj_size": hidden - 1}, "relu": {"nonlinearity": "relu"}}.get(kind, {})
    cls = {"lstm": nn.LSTM, "projected": nn.LSTM, "gru": nn.GRU}.get(kind, nn.RNN)
    module = cls(
        features,
        hidden,
        layers,
        bias=draw(st.booleans()),
        batch_first=batch_first,
        bidirectional=both,
        **extra,
    )
    x = torch.randn((rows, steps, features) if batch_first else (steps, rows, features))
    state = None
    if draw(st.booleans()):
        h, c = (torch.randn(layers * (1 + both), rows, size) for size in (module.proj_size or hidden, hidden))
        state = (h, c) if cls is nn.LSTM else h
    if draw(st.booleans()):
        x = pack_padded_sequence(x, torch.randint(1, steps + 1, (rows,)), batch_first, enforce_sorted=False)
    return module, x, state


def flat(result):
    output, state = result
    return [
        output.data if isinstance(output, PackedSequence) else output,
        *(state if isinstance(state, tuple) else [state]),
    ]


@given(calls())
@settings(max_examples=80)
def test_replayed_outputs_and_input_gradients_are_torchs(call):
    module, x, state = call
    values = (x.data if isinstance(x, PackedSequence) else x).requires_grad_()
    expected = flat(module(x, state))
    with replaying(module, Recorder().observe):
        actual = flat(module(x, state))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    seeds = [torch.randn_like(part) for part in expected]
    torch.testing.assert_close(
        torch.autograd.grad(actual, values, seeds),
        torch.autograd.grad(expected, values, seeds),
        atol=1e-4,
        rtol=1e-4,
    )


@given(calls())
def test_trace_of_a_bare_module_is_batch_first_in_the_callers_row_order(call):
    module, x, state = call
    output = module(x, state)[0]
    if isinstance(x, PackedSequence):
        output = pad_packed_sequence(output, batch_first=True)[0]
    elif not module.batch_first:
        output = output.transpose(0, 1)
    traces = lstmdoctor.trace(module, x, state=state)
    top = [trace.hidden for name, trace in traces.items() if name.startswith(f"l{module.num_layers - 1}")]
    torch.testing.assert_close(torch.cat(top, 2), output, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("kind", "hidden"), [(nn.LSTM, 288), (nn.GRU, 560), (nn.RNN, 560)])
def test_a_layer_large_enough_for_onednn(kind, hidden):
    module, x = kind(8, hidden, batch_first=True), torch.randn(9, 6, 8, requires_grad=True)
    expected = module(x)[0]
    with replaying(module, Recorder().observe):
        actual = module(x)[0]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), x) for y in (actual, expected)), atol=1e-4, rtol=0
    )


@pytest.fixture
def reference():
    module, x, readout = (
        nn.LSTM(3, 4, batch_first=True).double(),
        torch.randn(1, 40, 3).double(),
        np.random.default_rng(0).normal(size=4),
    )
    weights = [parameter.detach().numpy() for parameter in module.parameters()]
    return module, x, weights, readout, reference_lstm.forward(weights, x[0].numpy())


def test_every_gate_matches_the_numpy_lstm(reference):
    module, x, _, _, expected = reference
    trace = lstmdoctor.trace(module, x)["l0"]
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(trace, name)[0], values, atol=1e-12)


@pytest.mark.parametrize("name", ["hidden", "cell"])
def test_gradient_by_lag_matches_numpy_backpropagation_which_matches_finite_differences(reference, name):
    module, x, weights, readout, values = reference
    expected = reference_lstm.backward(weights, values, readout)[name]
    for step in (30, 36, 39):
        for unit, nudge in enumerate(np.eye(4) * 1e-6):
            up, down = (
                reference_lstm.forward(weights, x[0].numpy(), (name, step, n))["hidden"][-1]
                for n in (nudge, -nudge)
            )
            assert (up - down) @ readout / 2e-6 == pytest.approx(expected[step, unit], abs=1e-6)

    recorder = Recorder()
    with replaying(module, recorder.observe):
        _, (h_n, _) = module(x)
    recorder.backpropagate(h_n[0, 0], torch.from_numpy(readout))
    np.testing.assert_allclose(
        recorder["l0"][f"{name}_gradient"][0], np.linalg.norm(expected, axis=1), rtol=1e-9
    )


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_loop_over_a_cell_is_one_trace_whose_gradients_are_autograds(cell):
    module, x, states = cell(3, 5), torch.randn(4, 9, 3), []

    def loop():
        state = None
        for step in x.unbind(1):
            state = module(step, state)
            states.append(state[0] if isinstance(state, tuple) else state)
        return states[-1]

    mix, recorder = torch.randn(4, 5), Recorder()
    gradients = torch.autograd.grad(loop(), list(states), mix)
    hidden = torch.stack(states, 1)
    with replaying(module, recorder.observe):
        recorder.backpropagate(loop(), mix)
    torch.testing.assert_close(lstmdoctor.trace(module, x)["l0"].hidden, hidden, atol=1e-5, rtol=0)
    torch.testing.assert_close(recorder["l0"]["hidden_gradient"], torch.stack(gradients, 1).norm(dim=2))


def test_gru_gates_satisfy_torchs_equations():
    module, x = nn.GRU(3, 4, batch_first=True), torch.randn(2, 30, 3)
    trace = lstmdoctor.trace(module, x)["l0"]
    before = torch.cat([torch.zeros(2, 1, 4), trace.hidden[:, :-1]], 1)
    x_r, x_z, x_n = (x @ module.weight_ih_l0.T + module.bias_ih_l0).chunk(3, 2)
    h_r, h_z, h_n = (before @ module.weight_hh_l0.T + module.bias_hh_l0).chunk(3, 2)
    expected = [(x_r + h_r).sigmoid(), (x_z + h_z).sigmoid(), (x_n + (x_r + h_r).sigmoid() * h_n).tanh()]
    torch.testing.assert_close([trace.reset, trace.update, trace.candidate], expected)


def test_a_gru_that_resets_before_the_matmul():
    module, x = ResetBeforeGRU(3, 4), torch.randn(12, 2, 3, requires_grad=True)
    (w_r, w_z, w_n), (b_r, b_z, b_n) = module.weight_hh_l0.chunk(3), module.bias_hh_l0.chunk(3)
    h = torch.zeros(2, 4)
    for step in x:
        x_r, x_z, x_n = (step @ module.weight_ih_l0.T + module.bias_ih_l0).chunk(3, 1)
        r, z = (x_r + h @ w_r.T + b_r).sigmoid(), (x_z + h @ w_z.T + b_z).sigmoid()
        h = z * h + (1 - z) * (x_n + (r * h) @ w_n.T + b_n).tanh()
    with replaying(module, Recorder().observe):
        actual = module(x)[1][0]
    torch.testing.assert_close(actual, h)
    torch.testing.assert_close(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(h.sum(), x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_traced_in_float32(dtype):
    module, x = nn.LSTM(3, 8, 2, batch_first=True).to(dtype), torch.randn(2, 20, 3).to(dtype)
    hidden = lstmdoctor.trace(module, x)["l1"].hidden
    torch.testing.assert_close(hidden, module.float()(x.float())[0], atol=1e-5, rtol=0)


def test_direct_forward_calls_and_subclasses_are_traced_and_the_classes_restored():
    class Wrapped(nn.LSTM):
        def forward(self, x):
            return super().forward(2 * x)[0]

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Wrapped(3, 4, batch_first=True), nn.GRU(4, 5, batch_first=True)

        def forward(self, x):
            return self.second.forward(self.first(x))[0]

    model, x, forward = Model(), torch.randn(2, 6, 3), nn.LSTM.forward
    traces = lstmdoctor.trace(model, x)
    assert list(traces) == ["first.l0", "second.l0"]
    torch.testing.assert_close(traces["second.l0"].hidden, model(x))
    assert nn.LSTM.forward is forward


def test_lengths_keep_the_inputs_width_and_zero_the_padding():
    module, x = nn.LSTM(2, 3, batch_first=True, bidirectional=True), torch.randn(3, 10, 2)
    trace = lstmdoctor.trace(module, x, [4, 8, 1])["l0_reverse"]
    assert trace.forget.shape == (3, 10, 3)
    assert trace.real.sum(1).tolist() == [4, 8, 1]
    assert not trace.forget[~trace.real].any()
    torch.testing.assert_close(trace.hidden[0, :4], module(x[:1, :4])[0][0, :, 3:])


@pytest.mark.parametrize(
    "state", [torch.zeros(2, 4, 8), (torch.zeros(4, 2, 8),) * 2, (torch.zeros(1, 4, 8),) * 2]
)
def test_a_state_that_torch_would_refuse_is_refused(state):
    with pytest.raises(lstmdoctor.InputError, match="state must be"):
        lstmdoctor.trace(nn.LSTM(3, 8, 2, batch_first=True), torch.randn(4, 10, 3), state=state)
