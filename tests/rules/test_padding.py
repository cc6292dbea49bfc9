import pytest
import torch
from torch import nn

from lstmdoctor import examine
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
