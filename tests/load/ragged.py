"""One labelled set of sequences of unequal length, which every form of data must give back."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from lstmdoctor.load.data import read_data
from lstmdoctor.load.records import Expects
from lstmdoctor.options import Options

LENGTHS = torch.tensor([9, 3, 5, 7, 2, 9, 4, 6, 8, 3, 5, 6])
ROWS = [torch.randn(n, 4, generator=torch.Generator().manual_seed(i)) for i, n in enumerate(LENGTHS)]
X, Y = pad_sequence(ROWS, batch_first=True), torch.arange(12) % 3 + 1  # labels that could be lengths
MASK = torch.arange(9) < LENGTHS[:, None]


def read(source, options=Options(), **expects):  # noqa: B008
    return read_data(source, options, Expects(**expects))


def assert_whole(data, labelled=True):
    assert np.array_equal(data.x, X) and np.array_equal(data.lengths, LENGTHS) and not data.extras
    assert np.array_equal(data.y, Y) if labelled else data.y is None
