"""Small models, right and wrong, in the ways people write them. Also given to `--model`."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

FEATURES, HIDDEN, CLASSES, TOKENS = 3, 12, 3, 10


class LastStep(nn.Module):
    layer = {"batch_first": True}  # noqa: RUF012
    width = HIDDEN

    def __init__(self, input_size=FEATURES, num_classes=CLASSES):
        super().__init__()
        self.lstm = nn.LSTM(input_size, HIDDEN, **self.layer)
        self.fc = nn.Linear(self.width, num_classes)

    def forward(self, x):
        return self.fc(self.lstm(x)[0][:, -1])


def pack(x, lengths):
    return pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)


# Padding


class FinalState(LastStep):
    def forward(self, x):
        return self.fc(self.lstm(x)[1][0][-1])


class Packed(LastStep):
    def forward(self, x, lengths):
        return self.fc(self.lstm(pack(x, lengths))[1][0][-1])


class UnpackThenLast(LastStep):
    def forward(self, x, lengths):
        return self.fc(pad_packed_sequence(self.lstm(pack(x, lengths))[0], batch_first=True)[0][:, -1])


class Gather(LastStep):
    def forward(self, x, lengths):
        return self.fc(self.lstm(x)[0][torch.arange(len(x)), lengths - 1])


class MeanPool(LastStep):
    def forward(self, x):
        return self.fc(self.lstm(x)[0].mean(1))


class MaskedPool(LastStep):
    def forward(self, x, mask):
        return self.fc((self.lstm(x)[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class Attention(LastStep):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(HIDDEN, 1)

    def attend(self, x, hide=None):
        out = self.lstm(x)[0]
        scores = self.score(out)[..., 0]
        weights = (scores if hide is None else scores.masked_fill(hide, -1e9)).softmax(1)
        return self.fc((out * weights[..., None]).sum(1)), weights

    def forward(self, x):
        return self.attend(x)


class MaskedAttention(Attention):
    def forward(self, x, lengths):
        return self.attend(x, torch.arange(x.size(1)) >= lengths[:, None])


# Axes


class NoBatchFirst(LastStep):
    layer = {}  # noqa: RUF012


class ViewOnInput(NoBatchFirst):
    def forward(self, x):
        return self.fc(self.lstm(x.view(x.size(1), x.size(0), -1))[0][-1])


class ViewBeforePacking(NoBatchFirst):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x.view(x.size(1), x.size(0), -1), lengths, enforce_sorted=False)
        return self.fc(self.lstm(packed)[1][0][-1])


class Permutes(NoBatchFirst):
    def forward(self, x):
        return self.fc(self.lstm(x.permute(1, 0, 2))[0][-1])


class TimeMajor(NoBatchFirst):
    def forward(self, x):
        return self.fc(self.lstm(x)[0][-1])


class TimeMajorViewOnState(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.fc = nn.LSTM(3, 6, bidirectional=True), nn.Linear(12, 3)

    def forward(self, x, lengths):
        final = self.lstm(pack_padded_sequence(x, lengths, enforce_sorted=False))[1][0]
        return self.fc(final.reshape(x.size(1), -1))


class TimeMajorTagger(NoBatchFirst):
    """Right or wrong, depending on what it is trained on."""

    def forward(self, x):
        return self.fc(self.lstm(x)[0])


class NeverUnsorted(LastStep):
    def forward(self, x, lengths):
        lengths, order = lengths.sort(descending=True)
        return self.fc(self.lstm(pack_padded_sequence(x[order], lengths, batch_first=True))[1][0][-1])


class Unsorts(NeverUnsorted):
    def forward(self, x, lengths):
        return super().forward(x, lengths)[lengths.sort(descending=True)[1].argsort()]


class DemandsSorted(LastStep):
    def forward(self, x, lengths):
        return self.fc(self.lstm(pack_padded_sequence(x, lengths, batch_first=True))[1][0][-1])


class LengthsTooLong(LastStep):
    def forward(self, x, lengths):
        return self.fc(self.lstm(pack(x[:, ::2], lengths))[1][0][-1])


class ConvolutionsFirst(LastStep):
    def __init__(self):
        super().__init__(input_size=6)
        self.front = nn.Sequential(nn.Conv1d(FEATURES, 6, 3), nn.BatchNorm1d(6), nn.ReLU(), nn.Dropout(0.1))

    def forward(self, x):
        return super().forward(self.front(x.transpose(1, 2)).transpose(1, 2))


# Directions and stacks


class BidirectionalLast(LastStep):
    layer = {"batch_first": True, "bidirectional": True}  # noqa: RUF012
    width = 2 * HIDDEN


class BothDirections(BidirectionalLast):
    def forward(self, x):
        h_n = self.lstm(x)[1][0]
        return self.fc(torch.cat([h_n[-2], h_n[-1]], dim=1))


class ViewOnState(BidirectionalLast):
    def forward(self, x):
        return self.fc(self.lstm(x)[1][0].view(len(x), -1))


class OneDirection(FinalState):
    layer = BidirectionalLast.layer


class BidirectionalTagger(BidirectionalLast):
    def forward(self, x):
        return self.fc(self.lstm(x)[0])


class BottomOfStack(LastStep):
    layer = {"batch_first": True, "num_layers": 2}  # noqa: RUF012

    def forward(self, x):
        _, (h_n, c_n) = self.lstm(x)
        return self.fc(h_n[0]), (h_n, c_n)


class AuxiliaryHead(LastStep):
    def __init__(self):
        super().__init__()
        self.side, self.side_fc, self.spare = (
            nn.GRU(HIDDEN, 4, batch_first=True),
            nn.Linear(4, 1),
            nn.Linear(4, 1),
        )

    def forward(self, x):
        out = self.lstm(x)[0]
        return self.fc(out[:, -1].relu()), self.side_fc(self.side(out)[0][:, -1])


class PlainList(LastStep):
    def __init__(self):
        super().__init__()
        self.between = [nn.Linear(HIDDEN, HIDDEN)]

    def forward(self, x):
        return self.fc(self.between[0](self.lstm(x)[0][:, -1]))


# State


class RandomState(LastStep):
    def forward(self, x):
        state = torch.randn(1, len(x), HIDDEN), torch.randn(1, len(x), HIDDEN)
        return self.fc(self.lstm(x, state)[0][:, -1])


class CarriedState(LastStep):
    hidden = None

    def forward(self, x):
        if self.hidden is not None and self.hidden[0].size(1) != len(x):
            self.hidden = None
        out, state = self.lstm(x, self.hidden)
        self.hidden = tuple(part.detach() for part in state)
        return self.fc(out[:, -1])


class ResetByCaller(CarriedState):
    def reset_state(self):
        self.hidden = None


class LearnedState(LastStep):
    def __init__(self):
        super().__init__()
        self.start = nn.Parameter(torch.randn(2, 1, 1, HIDDEN))

    def forward(self, x):
        return self.fc(self.lstm(x, tuple(self.start.repeat(1, 1, len(x), 1)))[0][:, -1])


class StatePassedIn(LastStep):
    def init_hidden(self, batch_size):
        return torch.zeros(1, batch_size, HIDDEN), torch.zeros(1, batch_size, HIDDEN)

    def forward(self, x, hidden):
        out, hidden = self.lstm(x, hidden)
        return self.fc(out[:, -1]), hidden


class StepLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.fc = nn.LSTMCell(FEATURES, HIDDEN), nn.Linear(HIDDEN, CLASSES)

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return self.fc(state[0])


# Heads


class Softmax(LastStep):
    def forward(self, x):
        return F.softmax(super().forward(x), dim=1)


class SoftmaxInEval(LastStep):
    def forward(self, x):
        return super().forward(x) if self.training else super().forward(x).softmax(1)


class LogSoftmax(LastStep):
    def forward(self, x):
        return F.log_softmax(super().forward(x), dim=1)


class SoftmaxOverBatch(LastStep):
    def forward(self, x):
        return F.log_softmax(super().forward(x), dim=0)


class Sigmoid(LastStep):
    def __init__(self):
        super().__init__(num_classes=1)

    def forward(self, x):
        return torch.sigmoid(super().forward(x)).squeeze()


class DropoutInEval(LastStep):
    def forward(self, x):
        return self.fc(F.dropout(self.lstm(x)[0][:, -1], 0.5))


class DropoutOnOneLayer(LastStep):
    layer = {"batch_first": True, "dropout": 0.3}  # noqa: RUF012


class Regressor(LastStep):
    def __init__(self):
        super().__init__(num_classes=1)


class DeadRelu(Regressor):
    def __init__(self):
        super().__init__()
        nn.init.constant_(self.fc.bias, -4.0)

    def forward(self, x):
        return super().forward(x).relu()


class DeadAfterTwoLayers(DeadRelu):
    def __init__(self):
        super().__init__()
        self.top = nn.LSTM(HIDDEN, HIDDEN, batch_first=True)

    def forward(self, x):
        return self.fc(self.top(self.lstm(x)[0])[0][:, -1]).relu()


# Time


class WindowAsOneStep(LastStep):
    def __init__(self, input_size=16 * FEATURES):
        super().__init__(input_size)

    def forward(self, x):
        return super().forward(x.reshape(len(x), 1, -1))


class LanguageModel(nn.Module):
    both = False

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, 8)
        self.lstm = nn.LSTM(8, HIDDEN, batch_first=True, bidirectional=self.both)
        self.fc = nn.Linear(HIDDEN * (1 + self.both), TOKENS)

    def forward(self, x):
        return self.fc(self.lstm(self.embedding(x))[0]).reshape(-1, TOKENS)


class BidirectionalLanguageModel(LanguageModel):
    both = True


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = (
            nn.LSTM(FEATURES, HIDDEN, batch_first=True),
            nn.LSTM(1, HIDDEN, batch_first=True),
        )
        self.fc = nn.Linear(HIDDEN, 1)

    def forward(self, src, trg, teacher_forcing_ratio=0.5):
        state, step, outputs = self.encoder(src)[1], src[:, -1:, :1], []
        for t in range(trg.size(1)):
            out, state = self.decoder(step, state)
            outputs.append(self.fc(out))
            step = trg[:, t : t + 1] if random.random() < teacher_forcing_ratio else outputs[-1]
        return torch.cat(outputs, dim=1)
