import pytest
import torch
from torch import nn

from lstmdoctor import examine
from lstmdoctor.options import Options
from lstmdoctor.preparing import Subject, examining
from samples.train import Classifier
from tests.trained import Net, classes, faults, fit, saved, skipped


def test_rounding_in_bfloat16_is_no_padded_readout(samples):
    model = Classifier()
    model.load_state_dict(torch.load(samples / "healthy.pt"))
    assert examine(model.bfloat16(), samples / "vowels.npz").verdict == "healthy"


def test_a_tie_over_the_padding_is_skipped_with_its_stake(tmp_path):
    def ragged():
        x, lengths = torch.randn(300, 8, 3), torch.randint(7, 9, (300,))
        x[lengths == 7, 7] = 0
        return x, lengths, x.sum(1).argmax(1)

    x, _, y = ragged()
    report = examine(
        saved(fit(Net(), x, y), tmp_path), dict(zip(("x", "lengths", "y"), ragged(), strict=True))
    )
    assert faults(report) == []
    assert "predictions depend on the padding" in skipped(report)["padded-readout"]


def test_unpadded_sequences_are_run_unpadded():
    model, (x, y) = fit(Net(), *classes()), classes(steps=30)
    sequences = [row[-int(length) :] for row, length in zip(x, torch.randint(8, 31, (400,)), strict=True)]
    right = torch.stack([model(row[None])[0].argmax() for row in sequences]) == y
    report = examine(model, list(zip(sequences, y, strict=True)))
    assert report.verdict == "healthy"
    assert report.score.value == pytest.approx(right.float().mean().item())


@pytest.mark.parametrize(("short", "found"), [(0, []), (1, ["padded-readout"])])
def test_lengths_that_are_packed_one_short(short, found):
    class Packing(Net):
        def forward(self, x, lengths):
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths - short, True, False)
            return self.fc(self.lstm(packed)[1][0][-1])

    x, lengths = torch.randn(300, 10, 3), torch.randint(4, 11, (300,))
    x[torch.arange(10) >= lengths[:, None]] = 0
    model = Packing()
    model.load_state_dict(fit(Net(), *classes()).state_dict())
    assert faults(examine(model, {"x": x, "lengths": lengths, "y": model(x, lengths).argmax(1)})) == found


def test_a_checkpoint_that_may_have_read_the_padding_is_not_told_to_remember_longer(tmp_path):
    x = torch.cat([torch.randn(400, 40, 3), torch.zeros(400, 30, 3)], 1)
    data = {"x": x, "y": x[:, 0].argmax(1), "lengths": [40] * 400}
    path = saved(fit(Net(), x, data["y"], steps=30, rate=0.002), tmp_path)
    assert "forgets within the padding" in skipped(examine(path, data))["short-memory"]
    assert "short-memory" in faults(examine(path, data, readout="last"))


def test_rounding_that_chaos_magnifies_is_no_padded_readout():
    class Indexing(Net):
        def forward(self, x, lengths):
            jitter = 1e-6 * x.shape[1]  # stands in for rounding that depends on the batch's shape
            return self.fc(self.lstm(x + jitter)[0][torch.arange(len(x)), lengths - 1])

    model, x, lengths = Indexing(hidden=48), torch.randn(200, 60, 3), torch.randint(40, 61, (200,))
    nn.init.normal_(model.lstm.weight_hh_l0, std=1.5)
    x[torch.arange(60) >= lengths[:, None]] = 0
    with examining(Subject("", module=model), {"x": x, "lengths": lengths}, Options()) as exam:
        assert exam.padding.moved > 0.002
    assert "padded-readout" not in faults(examine(model, {"x": x, "lengths": lengths}))
