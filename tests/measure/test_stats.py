import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lstmdoctor


class Unpacked(nn.Module):
    def __init__(self, recurrent):
        super().__init__()
        self.rnn = recurrent

    def forward(self, x):
        return self.rnn(x)[0][:, -1]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("wrap", [lambda module: module, Unpacked])
def test_statistics_are_those_of_the_real_steps_of_the_trace(kind, wrap):
    model = wrap(kind(3, 6, 2, batch_first=True, bidirectional=True))
    x, lengths = 5 * torch.randn(700, 15, 3), torch.randint(1, 16, (700,))
    x[torch.arange(15) >= lengths[:, None]] = 0
    traces, stats = (
        lstmdoctor.trace(model, x, lengths),
        lstmdoctor.gate_stats(model, {"x": x, "lengths": lengths}),
    )
    assert stats.keys() == traces.keys()
    for name, trace in traces.items():
        assert stats[name].count == lengths.sum()
        for gate, actual in stats[name].gates.items():
            values, (low, high) = trace.values[gate], (-0.8, 0.8) if gate == "candidate" else (0.1, 0.9)
            real = values[trace.real]
            by_step = [values[:, t][trace.real[:, t]] for t in range(15)]
            expected = [
                real.mean(0),
                real.std(0, correction=0),
                (real < low).float().mean(0),
                (real > high).float().mean(0),
            ]
            expected += [
                torch.stack([v.mean() for v in by_step]),
                torch.stack([v.std(correction=0) for v in by_step]),
            ]
            torch.testing.assert_close(list(vars(actual).values()), expected, atol=3e-4, rtol=0)
        sizes = [trace.hidden[:, t][trace.real[:, t]].square().mean().sqrt() for t in range(15)]
        torch.testing.assert_close(stats[name].hidden_norm, torch.stack(sizes))


def test_left_padding_is_left_out_and_steps_count_from_the_first_real_one():
    model, x = Unpacked(nn.LSTM(2, 4, batch_first=True)), torch.randn(20, 9, 2)
    x[::2, :5] = 0
    stats, forget = lstmdoctor.gate_stats(model, x)["rnn.l0"], lstmdoctor.trace(model, x)["rnn.l0"].forget
    assert stats.count == 10 * 9 + 10 * 4
    torch.testing.assert_close(stats.forget.step_mean[0], torch.cat([forget[::2, 5], forget[1::2, 0]]).mean())


def test_a_loader_gives_the_same_statistics_as_its_tensor():
    model, x = Unpacked(nn.LSTM(2, 4, batch_first=True)), torch.randn(100, 9, 2)
    whole, streamed = (
        lstmdoctor.gate_stats(model, data)["rnn.l0"] for data in (x, DataLoader(TensorDataset(x), 7))
    )
    torch.testing.assert_close(streamed.forget.mean, whole.forget.mean)


def test_a_stream_is_never_held_whole():
    alive, most = weakref.WeakSet(), 0

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            nonlocal most
            for _ in range(60):
                alive.add(batch := torch.randn(256, 20, 16))
                most = max(most, len(alive))
                yield batch

    stats = lstmdoctor.gate_stats(nn.LSTM(16, 2, batch_first=True), DataLoader(Stream(), batch_size=None))
    assert stats["l0"].count == 60 * 256 * 20
    assert most < 30


def test_a_checkpoints_path_gives_the_statistics_of_its_own_class(samples):
    from samples.train import Classifier

    model = Classifier()
    model.load_state_dict(torch.load(samples / "healthy.pt"))
    own, rebuilt = (
        lstmdoctor.gate_stats(each, samples / "vowels.npz") for each in (model, samples / "healthy.pt")
    )
    torch.testing.assert_close(rebuilt["lstm.l1"].forget.mean, own["lstm.l1"].forget.mean)


def test_steps_that_no_sequence_reaches_are_left_out():
    data = {"x": torch.randn(3, 10, 2), "lengths": [7, 3, 5]}
    stats = lstmdoctor.gate_stats(nn.LSTM(2, 4, batch_first=True), data)["l0"]
    assert stats.step_count.tolist() == [3, 3, 3, 2, 2, 1, 1] and stats.hidden_norm.isfinite().all()


def test_another_default_device_changes_nothing():
    model, x = Unpacked(nn.LSTM(2, 4, batch_first=True)), torch.randn(20, 9, 2)
    with torch.device("meta"):
        stats = lstmdoctor.gate_stats(model, x)["rnn.l0"]
        report = lstmdoctor.examine(model, x)
    assert str(report) == str(lstmdoctor.examine(model, x))
    torch.testing.assert_close(stats.forget.mean, lstmdoctor.trace(model, x)["rnn.l0"].forget.mean((0, 1)))
