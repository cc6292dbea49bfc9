import pytest

from lstmdoctor.load.construct import construct
from lstmdoctor.measure import script
from lstmdoctor.options import Options

CLASS = """
import torch
from torch import nn
from torch.nn.functional import nll_loss

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 3)
        {start}
    def reset_hidden(self):
        self.hidden = None
    def forward(self, x):
        out, self.hidden = self.lstm(x, self.hidden)
        return out

m = Net()
"""


def built(folder, rest, start="self.hidden = None"):
    (path := folder / "train.py").write_text(CLASS.format(start=start) + rest)
    return construct(Options(model=f"{path}:Net"), None)[0]


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        ("for e in epochs:\n  for x in data:\n    m.reset_hidden()\n    m(x)", "reset_hidden()"),
        ("for x in data:\n  m.hidden = None\n  m(x)", "assigning m.hidden"),
        ("for e in epochs:\n  m.reset_hidden()\n  for x in data:\n    m(x)", None),
        ("for x in data:\n  # m.reset_hidden()\n  m(x)", None),
        ("", "reset_hidden()"),
    ],
)
def test_only_a_reset_for_each_batch_counts(tmp_path, loop, expected):
    assert script.way_to_reset(built(tmp_path, loop), "hidden") == expected


def test_a_reset_that_only_the_constructor_calls_does_not_count(tmp_path):
    assert script.way_to_reset(built(tmp_path, "", start="self.reset_hidden()"), "hidden") is None


def test_comments_and_imports_name_no_loss(tmp_path):
    names = script.names_used(
        script.script_of(built(tmp_path, "# nn.BCELoss()\nloss = nn.CrossEntropyLoss()"))
    )
    assert names & {"BCELoss", "nll_loss", "CrossEntropyLoss"} == {"CrossEntropyLoss"}
