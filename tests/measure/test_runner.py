"""Every model here computes the same function as `reference`, behind another calling convention."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

from lstmdoctor import examine
from lstmdoctor.errors import InputError
from lstmdoctor.load.records import Data
from lstmdoctor.measure.borrow import borrowed
from lstmdoctor.measure.failures import PackingFailed
from lstmdoctor.measure.runner import Runner

ROWS, STEPS, HIDDEN = 20, 9, 6
rng = np.random.default_rng(0)
DATA = Data(rng.normal(size=(ROWS, STEPS, 3)), np.full(ROWS, STEPS), rng.integers(4, size=ROWS))
PADDED = replace(DATA, lengths=rng.integers(2, STEPS, size=ROWS))


class Base(nn.Module):
    def __init__(self, features=3):
        super().__init__()
        self.lstm, self.fc = nn.LSTM(features, HIDDEN, batch_first=True), nn.Linear(HIDDEN, 4)
        self.batch_size, self.hidden = 16, (torch.zeros(1, 16, HIDDEN),) * 2

    def steps(self, x, state=None):
        return self.fc(self.lstm(x, state)[0])

    def last(self, x, state=None):
        return self.steps(x, state)[:, -1]

    def final(self, x):
        return self.fc(self.lstm(x)[1][0][-1])


def model_with(forward, **methods):
    return type("Model", (Base,), {"forward": forward, **methods})()


def run(model, data, rows=slice(12), **options):
    with borrowed(model):
        return Runner(model, data, **options)(data.batch(rows))


def reference(model, data, rows=slice(12)):
    batch = data.batch(rows)
    return model.steps(batch.x.float())[torch.arange(len(batch.x)), batch.lengths - 1]


def keeps_state(self, x):
    out, self.hidden = self.lstm(x.view(self.batch_size, STEPS, 3), self.hidden)
    return self.fc(out[:, -1])


def gather(self, x, mask):
    return self.steps(x)[torch.arange(len(x)), mask.sum(1) - 1]


FIXED = {
    "squeezes": lambda self, x: self.last(x).squeeze(),
    "keeps the layer axis": lambda self, x: self.fc(self.lstm(x)[1][0]),
    "time-major": lambda self, x: self.last(x.transpose(0, 1)),
    "channels first": lambda self, x: self.last(x.permute(0, 2, 1)),
    "a state": lambda self, x, hidden: (self.last(x, hidden), hidden),
    "two states": lambda self, x, h, c: self.last(x, (h, c)),
    "a dict in and out": lambda self, batch: {
        "features": batch["signal"].sum(1),
        "logits": self.last(batch["signal"]),
    },
    "features first": lambda self, x: (self.lstm(x)[0][:, -1], self.last(x)),
    "a fixed batch size": keeps_state,
    "another machine's device": lambda self, x: self.last(
        x.cuda(), (torch.zeros(1, len(x), HIDDEN).to("cuda:1"),) * 2
    ),
    "one sequence at a time": lambda self, x: self.last(x.view(1, len(x), 3))[0],
    "works in place": lambda self, x: self.last(x.mul_(2) / 2),
}
RAGGED = {
    "lengths": lambda self, x, text_lengths: self.final(pack_padded_sequence(x, text_lengths, True, False)),
    "optional lengths": lambda self, x, lens=None: self.final(
        x if lens is None else pack_padded_sequence(x, lens, True, False)
    ),
    "sorted lengths": lambda self, x, lengths: self.final(pack_padded_sequence(x, lengths, True)),
    "time-major packing": lambda self, x, lengths: self.final(pack_padded_sequence(x, lengths, False, False)),
    "a pair": lambda self, pair: self.final(pack_padded_sequence(*pair, True, False)),
    "a mask": gather,
    "a mask of the padding": lambda self, x, mask: gather(self, x, ~mask),
    "a list": lambda self, xs: self.final(pack_sequence(xs + [], enforce_sorted=False)),  # noqa: RUF005
}


@pytest.mark.parametrize("rows", [slice(12), slice(1)], ids=["batch", "one row"])
@pytest.mark.parametrize("name", [*FIXED, *RAGGED])
def test_the_convention_is_found(name, rows):
    model, data = model_with({**FIXED, **RAGGED}[name]), DATA if name in FIXED else PADDED
    torch.testing.assert_close(run(model, data, rows), reference(model, data, rows))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.steps(x).reshape(-1, 4),
        lambda self, x: self.steps(x).transpose(0, 1).reshape(-1, 4),
        lambda self, x: self.steps(x).transpose(0, 1),
        lambda self, x: self.steps(x).transpose(1, 2),
        lambda self, x, lengths: self.fc(
            pad_packed_sequence(self.lstm(pack_padded_sequence(x, lengths, True, False))[0], True)[0]
        ),
        lambda self, x: self.steps(x.view(1, len(x), 3))[0],
    ],
)
def test_outputs_at_every_step_come_batch_first(forward):
    model, batch = model_with(forward), PADDED.batch(slice(12))
    torch.testing.assert_close(run(model, PADDED)[batch.real], model.steps(batch.x.float())[batch.real])


def test_a_series_gains_its_feature_axis_and_extras_go_by_name():
    model = type("Model", (Base,), {"forward": lambda self, x, age: self.last(x) + age[:, None]})(features=1)
    data = replace(DATA, x=DATA.x[..., 0], extras={"age": np.arange(ROWS, dtype=float)})
    expected = reference(model, replace(DATA, x=DATA.x[..., :1])) + torch.arange(12)[:, None]
    torch.testing.assert_close(run(model, data), expected)


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: model.last(x),
        lambda model, x, lengths: model.last(x[:, : lengths.max()]),
        lambda x: MODEL.last(x),
        lambda x, lengths: MODEL.last(x[:, : lengths.max()]),
    ],
)
def test_forward_is_called_by_its_signature(forward):
    output = run(MODEL, DATA, forward=forward)
    torch.testing.assert_close(output, reference(MODEL, DATA))
    assert output.requires_grad


MODEL = Base()


def test_state_does_not_leak_between_calls_unless_asked():
    model, batch = model_with(keeps_state), DATA.batch(slice(8))
    with borrowed(model):
        runner = Runner(model, DATA)
        assert torch.equal(runner(batch), runner(batch))
        assert not torch.equal(runner(batch), runner(batch, keep_state=True))


def test_state_left_by_training_is_zeroed_and_handed_back():
    model = model_with(keeps_state)
    model(torch.randn(16, STEPS, 3))
    left = model.hidden[1].clone()
    torch.testing.assert_close(run(model, DATA), reference(model, DATA))
    assert model.hidden[1].equal(left) and model.hidden[1].grad_fn is not None


def test_a_decoder_never_sees_the_target_it_answers():
    model = model_with(lambda self, x, decoder_input: decoder_input + 0 * self.steps(x)[..., :1])
    data = replace(DATA, y=rng.normal(size=(ROWS, STEPS, 1)))
    torch.testing.assert_close(run(model, data)[:, 1:], data.batch(slice(12)).y[:, :-1].float())


def test_as_given_changes_nothing():
    model = model_with(lambda self, x: x.shape)
    assert run(model, DATA, as_given=True) == (12, STEPS, 3)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (
            lambda self, x: self.fc(self.lstm(x)),
            r"test_runner.py:\d+: .*self.fc\(self.lstm\(x\)\).*\nFix: .*unpack it",
        ),
        (lambda self, x: self.last(x[..., :2]), "takes 3 features per step and got 2"),
        (lambda self, x: self.last(x).tolist(), "returned no tensor"),
    ],
)
def test_a_failure_shows_the_line_and_the_fix(forward, message):
    with pytest.raises(InputError, match=message):
        run(model_with(forward), DATA)


@pytest.mark.parametrize(("change", "cause"), [(-2, "zero"), (3, "beyond")])
def test_a_packing_error_is_kept_for_its_rule(change, cause):
    model = model_with(
        lambda self, x, lengths: self.final(pack_padded_sequence(x, lengths + change, True, False))
    )
    with pytest.raises(PackingFailed) as failure:
        run(model, PADDED)
    assert failure.value.cause == cause


def test_a_wrapper_is_called_as_the_model_inside_it():
    model = model_with(lambda self, x, lengths: self.steps(x)[torch.arange(len(x)), lengths - 1])
    torch.testing.assert_close(run(nn.DataParallel(model), PADDED), reference(model, PADDED))


def test_a_cuda_tensor_type_is_redirected():
    model = model_with(lambda self, x: self.last(x.type(torch.cuda.FloatTensor)))
    torch.testing.assert_close(run(model, DATA), reference(model, DATA))


def test_a_time_major_model_that_can_save_little_of_its_loss_is_known_by_its_lead():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.fc = nn.LSTM(3, 8), nn.Linear(8, 3)

        def forward(self, x):
            return self.fc(self.lstm(x)[0])

    model, x = Tagger(), torch.randn(200, 60, 3)
    model.lstm.bias_ih_l0.data[8:16] = 3
    model.fc.bias.data.zero_()
    model.fc.weight.data *= 2
    y = torch.distributions.Categorical(logits=model(x.transpose(0, 1))).sample().T
    right, wrong = (
        nn.functional.cross_entropy(out.flatten(0, 1), y.flatten()).item()
        for out in (model(x.transpose(0, 1)).transpose(0, 1), model(x))
    )
    assert 0.95 < right / wrong < 0.99
    assert examine(model, (x, y)).score.value == pytest.approx(right, abs=1e-4)
